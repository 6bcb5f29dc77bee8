"""Reading and writing bytes, wherever they are stored. Read `backend.py` first.

An input goes this way:

1. `lists.py` expands what the user typed into a list of `Source` records, which `sources.py` defines.
2. `names.py` gives each source the name that its output will have.
3. `registry.py` picks the backend for a source's scheme from `backends/`, which opens a `Download`.
   `prefetch.py` opens the next source early, and `retrying.py` repeats a transfer that has failed.

An output grows in a `StagedFile` of `scratch.py`, and a `Store` of `stores.py` publishes the finished file.
`disk_map.py` keeps on disk what would grow too large for memory.
"""
