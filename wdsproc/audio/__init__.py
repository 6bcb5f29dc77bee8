"""Turning the bytes of audio files into mono clips, and making sure that no sound is lost on the way.

Read `recordings.py` first. Its `decode_audio` takes one file through these modules, in this order:

    containers/        finds where the sound lies in the bytes, and whether it is all there
    decoders.py        decodes it into `[samples, channels]` blocks, with libsndfile, FFmpeg or dr_flac
    flac_decoding.py   chooses among those decoders for a FLAC, and checks the sound against its MD5
    mixing.py          checks each block against the limits, and averages its channels or keeps them apart
    destinations.py    keeps the mono sound in memory, on disk, or nowhere

The pipeline's stages are built on that: `decoding.py` decodes each sample's members, and `cutting.py`
replaces a long recording by its pieces.
"""
