"""The formats that `export` writes. Read `base.py` first: it says what a format must do, with an example.

Codes and features are written by `npy.py`, `fairseq.py`, `parquet.py` and `trainers.py`. A language model's
rows are written by `row_parquet.py`, `megatron.py` and `memmap.py`, which build on `templated.py`.

`tables.py` has what all parquet formats share. `columns.py` and `json_types.py` find the columns of
`parquet.py`.

`omnivoice.py` and `cosyvoice.py` write numbered files and a list of them, and build on `listed.py`.
`embeddings.py` finds the speaker embeddings of `cosyvoice.py`.
"""
