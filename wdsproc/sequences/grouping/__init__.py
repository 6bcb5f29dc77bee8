"""Put several samples in one passage: a voice prompt before a sample, or the turns of a conversation.

A group is the samples of one folder and one split that share the value of a field. It may lie in any number
of shards, so the work is done on disk. Read `planner.py` first. The main path is:

1. `members.py` notes what must be known of each sample, while its shard is surveyed.
2. `planner.py` sorts all members into their groups.
3. `pairs.py` or `turns.py` makes the passages of a group.
4. `passages.py` holds a shard's passages, with copies of the samples that they need from other shards.

The passages depend on the folder and the settings alone, so they are the same at any world size.
"""
