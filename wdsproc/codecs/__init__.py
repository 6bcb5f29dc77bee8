"""The codecs, which turn clips of sound into arrays of tokens. Nothing here knows of tars.

Read `encoder.py` first, and then `models/mimi.py` as an example of a codec. The main path is:

1. `settings.py` holds what the user asked for.
2. `registry.py` finds the codec's module in `models/` by name, and calls its `load`.
3. `load` finds the model's files (`weights.py`, with `hub.py` and `parts.py`), checks its config
   (`configs.py`), and builds a `Codec` (`protocol.py`) for one of two engines:
   - The fast engine (`fast.py`) reads the tensors (`checkpoint.py`) into wdsproc's own `layers/`. These
     encode many clips at once, packed end to end (`packed.py`), on `kernels/`.
   - The reference engine (`reference.py`) runs the publisher's model, one clip at a time.
4. `encoder.py` uploads a window of clips, resamples them (`resample.py`), runs each codec, and downloads
   the tokens. Before the first tokens, `first_use/` compares the two engines on weights that are new.
"""
