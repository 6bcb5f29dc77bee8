extends: tts
row: [bos, <|audio_start|>, audio, <|audio_end|>, <|text_start|>, text, <|text_end|>]
