"""Reading the bytes of a row, in each of the forms in which a corpus may store them.

Read `loader.py` first, which chooses among the others. `zips.py` takes a recording out of a zip,
and `tensors.py` reads a `.pt` file. `parquet_files.py` reads a row of a parquet or Arrow file, and `cells.py`
turns that row into a sample, with the help of `arrow_types.py` and `wav.py`. `recordings.py` names the
members. Nothing here decodes sound.
"""
