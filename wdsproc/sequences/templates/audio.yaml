extends: tts
row: [bos, <|audio_start|>, audio, <|audio_end|>]
