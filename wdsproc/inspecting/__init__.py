"""The commands that look at an output folder and change nothing in it.

    statuses.py    `status` says how far the folder is.
    verifying.py   `verify` checks the tars, and encodes a few recordings again to compare their tokens.
    listening.py   `listen` turns one sample's codes back into sound.
    reporting.py   `report` writes one HTML page, with `page/` and `excerpts.py`.
    sounds.py      `wdsproc.recordings` gives each sample's sound, as it was cut.

Read `verifying.py` first, as `listen` and `report` take the same path. It opens the folder, loads the
codecs that made it (`models.py`), chooses a few samples (`sampling.py`), finds their recordings in the
sources (`runtime/originals.py`), and then compares.
"""
