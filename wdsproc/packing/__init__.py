"""`pack`, which copies a corpus's files into shards without decoding them.

`job.py` is the whole package. `runtime/sealed_job.py` lists the corpus unless it is unchanged since the last
run, and `runtime/corpus_job.py` lays its rows out in shards. Each worker then claims a shard, reads its
files, and publishes it, within the run of `runtime/driver.py`.
"""
