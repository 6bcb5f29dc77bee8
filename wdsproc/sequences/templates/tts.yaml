markers: [<|text_start|>, <|text_end|>, <|audio_start|>, <|audio_end|>, <|padding|>]
row: [bos, <|text_start|>, text, <|text_end|>, <|audio_start|>, audio, <|audio_end|>]
