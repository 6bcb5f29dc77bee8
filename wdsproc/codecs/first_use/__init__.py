"""The check of the fast engine against the publisher's model, when a machine first meets a codec's weights.

Read `check.py` first. `Encoder.encode` calls it before any tokens leave, and it goes this way:

1. `memory.py` says whether this machine has passed the check before, and lets one rank go first.
2. `excerpts.py` takes a few seconds from the job's clips, and adds some made-up sound.
3. `publisher.py` has the reference engine encode them in a child process, which is `child.py`.
4. `judging.py` tells a near-tie from a wrong engine.
"""
