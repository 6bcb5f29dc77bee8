"""The small parts that every other package needs. They form no path of their own.

Read `errors.py` first, which has the errors that wdsproc raises on purpose. `problems.py` has the faults in
data, which are reported and not raised. `ranks.py` tells who this process is among those of a job, `text.py`
has the one rule for decoding text, and `limits.py` has the bounds on input.
"""
