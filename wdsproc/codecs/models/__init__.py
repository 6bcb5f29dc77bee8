"""The codecs, one module each. `codecs/registry.py` says how to add one.

Read `mimi.py` first. The `load` function of every codec takes the same steps:

1. It finds the config and the tensor file behind `--weights`.
2. It extracts from the config, which it calls `raw_config`, the keys that shape the encoder.
3. It describes the stream in a `StreamInfo`.
4. It builds either the fast engine's encoder from `layers/`, or a `ReferenceCodec` around the publisher's
   model, while the tensor file is hashed.

Some modules are not codecs. `recurrent.py` is the encoder that EnCodec, SpeechTokenizer and WavTokenizer
share. A module with an underscore in its name, such as `hubert_fast.py`, is a part of the codec it names.
"""
