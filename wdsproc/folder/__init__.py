"""The output folder: what `pack`, `tokenize` and `repair` write, and what every other command reads.

Only this package knows the folder's layout, except that `storage/` looks at the recipe and the receipts to
tell whether a folder counts as input. Read `folder/state.py` first.

A shard goes by its name, which is the path of its tar without `.tar`. Here that name is `train/000000`:

    OUT/
      README.md                       the dataset card, for Hugging Face `datasets`
      train/000000.tar                the shard's samples
      train/sizes.json                the number of samples in each tar beside it
      __wdsproc__/
        recipe.json                   all settings that decide the content; every run must have the same
        runs/RUN.json                 the shards that a run set out to make, and their splits
        runs/RUN.lease                the shards that a running job is about to write
        index/train/000000.jsonl      a line for each sample: its place in the tar, its frames, its hashes
        receipts/train/000000.json    what became of the shard, with the hashes of its tar and index
        comparisons/RUN.json          the finished shards that a rerun found to be corrupt or changed
        replacing/                    a shard's new index and receipt, while its tar is being replaced
        summary.json                  a cache of the receipts
        joins.json                    with `--metadata`: a note that no row has gone to two sounds
        lookups/train/000000.json     with one table for all shards: what the shard has asked of it
        card.md                       the card, if the user's edits keep README.md from being updated
        rows/train/000000.json        for a corpus: the rows that the shard stands for
        left-out/                     for a corpus: what was neither written nor rejected, and why
        corpus.json                   for a corpus: the fingerprint by which a rerun sees no change

Two rules hold throughout. A receipt is written last, so a shard is finished only if its receipt says so and
its tar and index fit that receipt. And a rerun may add samples and correct their text, but needs the user's
consent (`--redo changed` or `--redo all`) to take a sample, its sound or its text out of the folder.

A job goes through the package in this order:

1. It takes a snapshot of the folder, a `FolderState`, and checks its recipe (`folder/output.py`).
2. It finds the finished shards whose sources have changed (`folder/source_changes.py`). For a corpus, it
   decides which rows go into which shard (`folder/growth.py`).
3. It makes the shards that could disturb finished work in a dry run, and stops if they would lose anything
   without consent (`folder/guard.py`).
4. It leases its shards and records the run (`folder/opening.py`).
5. It writes each shard, asks the guard again, and publishes tar, index and receipt (`folder/sink.py`).
6. It updates `sizes.json` and the card (`folder/output.py`), and sums up (`folder/summary.py`).

A reader opens the folder (`folder/output.py`), asks the `FolderState` for the shards of a split, and gets
their samples, checked against the receipts (`folder/stored_shards.py`).

What is stored?
    The path of each file, and how it is parsed         folder/records.py
    The fields of recipe, receipt and run               folder/recipe.py, folder/receipts.py, folder/runs.py
    The fields of a line of the index                   folder/stored_shards.py
    The dataset card, and the user's edits to it        folder/card.py, folder/readme.py
    The types that the card declares                    folder/field_types.py
    The forms that earlier releases stored              folder/migration.py

How is a folder read?
    Which shards are finished, and in which split?      folder/state.py
    How far has the job come?                           folder/summary.py
    Is a tar or an index intact?                        folder/stored_shards.py
    How do a tar's bytes become samples?                folder/stored_samples.py
    Which axis of an array is time?                     folder/streams.py
    Which stored samples meet `--where`?                folder/filtering.py
    Which are held out by `--holdout`?                  folder/holdout.py
    What do tables of newer text and scores change?     folder/overlays/
    Can these folders be mixed?                         folder/mixing.py
    How long is each sample?                            folder/index_lengths.py
    Which shards are worked on together?                folder/bundles.py
    Does an input shard lie in an output folder?        folder/parent_folders.py

How is a shard written?
    What does a worker prepare for the rank?            folder/drafts.py
    In what order are a shard's files stored?           folder/sink.py
    What if a job is killed while it replaces a shard?  folder/replacing.py
    What if two jobs run at once?                       folder/leases.py
    Has a row of `--metadata` gone to two sounds?       folder/joins.py

How is finished work kept safe?
    Which tokens can a rerun keep?                      folder/stored_tokens.py
    Does a changed table concern this shard?            folder/lookups.py
    Has a source changed?                               folder/source_changes.py
    May this run change what the folder holds?          folder/guard.py
    When are two samples the same?                      folder/contents.py
    What would a replacement lose?                      folder/losses.py
    Does another shard hold these samples already?      folder/repeats.py
    How do such samples leave their earlier shard?      folder/trimming.py
    Is a file of the user's in the way?                 folder/foreign.py

How does the folder of a corpus grow?
    Which shard does each row go into?                  folder/growth.py
    Where did an earlier run put this row?              folder/matching.py, folder/packed_rows.py
    Must the corpus be listed again at all?             folder/seals.py

The fields of a stored `Struct` are the folder's format. Never rename or reorder one, or change its default.
`docs/output.md` and `docs/reruns.md` say what users are promised.
"""
