"""Where a file's sound lies, and whether it is all there.

Only what libsndfile and FFmpeg do not say is parsed here. Without a word, they read a cut file short, stop
at the first of several joined ones, or take a tag for sound.
"""
