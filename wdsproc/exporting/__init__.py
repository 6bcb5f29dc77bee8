"""`export` turns token shards into the files that trainers read.

Read `steps.py` first. To add a format, read `formats/base.py` and `registry.py`. The main path is:

1. `job.py` checks the options, opens the folders (`tokens.py`), and looks the format up in `registry.py`.
2. `choosing.py` chooses the samples by `--where` and `--holdout`, and groups them. `dividing.py` cuts them
   into the parts of `parts.py`, after `mixing.py` has given each folder its share.
3. `steps.py` has the format prepare, write each part, and finish. `tasks.py` spreads that work over all
   workers of all ranks.
4. `delivery.py` keeps what the tasks have written, so that a rerun goes on from there.
5. `replacing.py` decides what becomes of earlier exports in the folder (`destination.py`), by the records
   that they have left (`record.py`), and puts the new files in place.
6. With `--push`, `hub.py` uploads the export.
"""
