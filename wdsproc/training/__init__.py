"""`load` reads token shards as a trainer's input.

Read `reader.py` first, from `load` at its end. The main path is:

1. `settings.py` checks what the user has asked for.
2. `catalog.py` lists the shards to read (`catalog_shard.py`), and their samples' lengths (`lengths.py`) if
   those are needed. `choosing.py` finds which samples are read. With a template, `id_rows.py` packs the rows,
   and `passage_file.py` keeps those that have several samples.
3. `plan.py` works out one rank's order and batches for an epoch, from the catalog alone.
4. `feed.py` follows the plan. It reads each sample through `files.py`, has `samples.py` or `id_rows.py`
   turn it into what the trainer wants, and has `batches.py` pad it into a batch.

`position.py` keeps the place in an epoch, for resuming. `runtime/loaders.py` finds out which loader calls.

An item is what the reader yields: a batch, or a sample where the reader makes no batches.
"""
