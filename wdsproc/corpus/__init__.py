"""Reading a corpus as it is distributed, and working out what it says about each sample.

A corpus is a folder of recordings, a table that names recordings, an archive or a set of parquet files. Every
kind is turned into one plain record, the `Utterance`. Read `listing.py` first, as it runs steps 1 to 5:

1. `source.py` holds the source that the user named, and `archives.py` unpacks the source if necessary.
2. `registry.py` recognizes the layout. That layout's module in `layouts/` lists the utterances, often with
   the table reader in `tables/`. `splits.py` says which split each utterance is in.
3. `gathering.py` completes each utterance, and joins the pieces of one recording into one row.
4. `checks.py` looks at the corpus as a whole, and finds sounds that are repeated or leak into training.
   `parquet_leaks.py` finds the leaks among rows that hold their own sound.
5. `batches.py` cuts the rows into one batch for each shard, and `keys.py` gives each row its key.
6. Later, in the workers, `reading/loader.py` reads the bytes of each row.

Every rank runs steps 1 to 5 for itself, so those steps must be cheap and give the same result everywhere.

`side_tables/` has a job of its own. It joins the rows of `--metadata` to the samples of existing shards.
To add a layout, see `layouts/__init__.py`.
"""
