"""`pack`, which copies a corpus's files into shards without decoding them.

`job.py` is the whole package. `runtime/corpus_job.py` lists the corpus and lays its rows out in shards. Each
worker then claims a shard, reads its files, and publishes it, within the run of `runtime/driver.py`.
"""
