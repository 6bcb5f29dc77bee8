"""Joining a side table, the `--metadata` of `tokenize`, to the samples of shards.

Read `joining.py` first, whose `join_table` is the stage of the pipeline. The main path is:

1. `read_side_rows` reads the table, in any form that `corpus/tables/` knows, into one `SideRow` for each row.
2. `SideTable` keeps those rows on disk, by the name of the recording that each is about.
3. `preview_join` looks at a few shards before the job starts, and stops it if the table cannot fit them.
4. For each sample, `join_table` finds the rows with `matching.py`. `spans.py` gives those rows their times,
   and the sample then either gets a piece for each row, or has the row's fields merged in by `merging.py`.

`late_rows.py` stands apart. It reads the tables that `folder/overlays/laying.py` lays over finished samples.
"""
