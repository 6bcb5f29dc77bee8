"""Finding where the sound lies in an audio file, and whether it is all there.

Only what libsndfile and FFmpeg do not report is parsed here. Without a word, those decoders read a cut file
short, stop at the first of several joined files, or take a tag for sound. They still do all the decoding.

Read `parsing.py` first. Its `find_parts` skips tags (`tags.py`), recognises a format by its first bytes, and
calls that format's reader, which returns an `AudioPart` (`parts.py`). It then looks for a further file.

    Reader     Formats                               Its headers are parsed in
    flac.py    FLAC                                  flac.py, flac_crc.py
    mpeg.py    MP3, MP2, and AAC in ADTS             mpeg_frames.py
    ogg.py     Vorbis, Opus and FLAC in Ogg          ogg_pages.py
    sized.py   WAV, AIFF, Wave64, CAF, AU, SPHERE    sized.py, chunks.py
    boxed.py   MP4, Matroska and WebM, WavPack       boxed.py

In the tables of these modules, offsets and sizes count bytes, and bit fields are listed from the highest bit.
"""
