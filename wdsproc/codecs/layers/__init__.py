"""The layers that the fast engine's models share. They run on many clips at once, a tile at a time.

Read `flows.py` first: it explains how clips are packed, padded and tiled. A model then takes these steps:

1. A stack of convolutions turns samples into frames: `seanet.py`, `snakenet.py` or `smooth_snakenet.py`.
   HuBERT has a stack of its own, whose first layer takes statistics from `patches.py`. S3Tokenizer begins
   with `mel.py`, and the conformer of X-Codec2 with `filterbanks.py`.
2. A sequence model mixes the frames of each clip: `lstm.py`, `transformer.py` or `conformer.py`.
3. `quantizer.py` or `scalar_quantizer.py` turns the frames into codes.

`clipwise.py` pads, thins out and measures packed clips between those steps.

Activations are time-major, `[rows, channels]`. A row is one step in time at the layer's own rate, and a
convolution's taps are its kernel size. "Upstream" is the publisher's own implementation of a model.
"""
