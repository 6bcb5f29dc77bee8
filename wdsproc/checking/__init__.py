"""`check`, which finds the faults of shards, and `repair`, which copies their whole samples.

Read `job.py` first, which is `check`:

1. `expectations.py` reads what the files beside each shard say of it.
2. The tar scanner reads the shard, and `inspection.py` decodes each sample's members.
3. `findings.py` collects the problems, and adds those that show only when the samples are compared.

`repairing.py` is `repair`, whose stage in `regrouping.py` puts a shard's samples together again and drops the
bad ones. `numbered.py` lists shards for the flags that come from LAION's `check_tars.py`.
"""
