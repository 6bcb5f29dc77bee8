"""One module for each layout, which is a way in which a corpus arranges its files. Read `mls.py` first.

To add a layout, write a module here with the functions `files` and `utterances`. Then import that module in
`corpus/registry.py`, and give it a line in `LAYOUTS` there, above the general layouts "table" and "audio".

This is a whole layout, for folders in which each line of a `prompts.lst` reads `a1 hello there`, and the
recording of that line is `sound/a1.wav`:

    import os

    from wdsproc.corpus.tables.lines import split_name_and_value
    from wdsproc.corpus.utterances import Utterance


    def files(corpus):
        return corpus.files_named("prompts[.]lst", "lst")


    def utterances(corpus):
        for split, path in corpus.assign_splits(files(corpus)):
            list_path = os.path.join(corpus.folder, path)
            for number, name, text in split_name_and_value(corpus.read_lines(list_path)):
                yield Utterance(
                    name=name,
                    audio=os.path.join(os.path.dirname(list_path), "sound", f"{name}.wav"),
                    metadata={"text": text},
                    place=f"{path}, line {number}",
                    split=split,
                )

`wdsproc pack FOLDER -o shards --dry-run` then shows how a folder is read. `corpus` is a `CorpusSource`.

`files(corpus)` recognizes the layout.

- It returns the layout's own files, such as its lists, as paths below `corpus.folder`. It returns an empty
  list for any other corpus. `corpus.files_named` and `corpus.files_with_extension` find files quickly.
- It is called for corpora of every kind, and more than once, so it must be quick and change nothing.

`utterances(corpus)` lists the samples.

- It yields the same records in the same order every time, because every rank lists the corpus for itself,
  and a rerun compares the listing with what is stored. It reads no sound, except to find leaks among rows
  that hold their own.
- Each `Utterance` needs a `name`, an `audio` path that can be opened as it is, and a `place` for messages.
  The `text` and the `speaker` go into `metadata`, which must be fit for JSON and is not shared with another
  utterance. A part of a recording also has a `start` and an `end` in seconds, and perhaps a `channel`.
- The `split` must come from `corpus.assign_splits`, which applies `--split`. By default that goes by the
  folders in each path. Give it `splits.split_of_file` to count the file's own name too.
- A bad row is yielded with a `fault`, so that it is reported. A row or a file that is left out on purpose
  goes to `corpus.leave_out`. A corpus that cannot be read at all raises UsageError.
- A file that the layout reads must be marked as used, or a note will say that it was not packed.
  `corpus.read_lines` does that, and also applies `--encoding`. For any other way of reading, call
  `corpus.files.mark_used`.

The shared code does the rest. It marks the recordings as used, rejects rows whose files are missing, makes
the keys unique, applies `--drop-columns` and `--speaker-from`, finds repeats and leaks, and cuts the shards.
It stores pieces after whole recordings, and gives a repeated name a `~2`, which also shows in exported ids.
`locating.py` finds recordings whose paths start in an unknown folder, and `tables/` reads CSV and JSON.

`tokenize` takes a folder without tars for a corpus. If a user is to name a single file with a new extension
as the source, that takes `--kind`, or an entry in `corpus/detection.py`.
"""
