"""What any job that fills an output folder needs: planning, ranks, workers, publishing and progress.

Read `driver.py` first. Its `FolderJob.run` is the life of a run, and the other modules serve its steps:

1. `team.py` connects the ranks, through `store_connection.py`, with the records of `messages.py`.
2. `shard_job.py`, `corpus_job.py` or `sealed_job.py` finds the sources.
3. `job_plan.py` or `corpus_plan.py` decides which shards are left to write. `table_lookups.py` tells them
   which shards a change to a side table concerns.
4. `dry_run.py` finds what writing those shards would cost the folder.
5. `sharing.py` deals the shards out to ranks and workers, and `workers.py` forks the workers.
6. `windows.py` cuts a shard's samples into windows, which `mailbox.py` carries to the rank's process.
7. `publishing.py` writes the windows into tars, and puts each finished tar into the folder.
8. `run_summary.py` sums up. Meanwhile `progress.py` and `usage.py` report on the work.

`tasks.py` is the simpler runtime of `export`, whose work is numbered tasks.

`tokenized_sound.py` reads a finished folder's sound again. It finds the recordings in the job's sources with
`originals.py`, and compares them with the index with `sound_checks.py`.
"""
