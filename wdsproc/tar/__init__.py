"""Reading and writing tars. Read `scanner.py` first.

A shard is read in this order:

1. `cursors.py` presents a download as the tar's uncompressed bytes, through `decompression.py` if need be.
2. `scanner.py` walks from header to header, which `headers.py` parses, and yields members and problems.
   Where a header is missing, `damage.py` judges what has happened.
3. `keys.py` splits a member's name into its key and field, by which `wdsproc.samples` groups the members.

`writer.py` writes a tar.
"""
