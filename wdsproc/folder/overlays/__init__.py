"""Tables laid over finished folders: the `--metadata` of `export` and `report`, and `load(metadata=)`.

No file of a folder changes. The tables are resolved once into the corrections of each shard, and the samples
are amended as they are read. So whatever reads a `FolderState` needs to know nothing of tables.

    tables > rows > the samples that each row names > each shard's corrections > the user's cache
    a shard's tar + its corrections > amended samples

Read `laying.py` first. The main path is:

1. `corpus/side_tables/late_rows.py` reads the rows.
2. `sample_names.py` finds the samples that have a name, and `placing.py` decides which a row is about.
3. `placed_rows.py` checks that a sample's rows agree, and that their text covers all of it.
4. `corrections.py` carries a shard's result to its readers, and `amending.py` applies it to one sample.
"""
