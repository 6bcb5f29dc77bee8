"""The one reader of tables, for `pack`, `tokenize` and `--metadata`.

    file > lines > records > utterances > utterances in their splits

Read `reader.py` first.

1. `opening.py` opens a file, and `lines.py` reads its lines within the limits of a row.
2. `reader.py` finds the table's form, and reads each row into a `Record`, which `records.py` defines. The
   forms are parsed by `delimited.py` (CSV and TSV), `json_lines.py`, `json_lists.py` and `fairseq.py`.
   `text_columns.py` names the columns of a list that has no header.
3. `rows.py` turns each record into an utterance. `manifests.py` knows the rows of NeMo, lhotse and YODAS,
   and `times.py` applies the columns of start, end and channel, which `time_columns.py` finds and parses.
4. `row_splits.py` gives each utterance its split.
"""
