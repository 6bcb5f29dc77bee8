import os

# Each new set of tiny weights would start the publisher's model in a child. test_first_use.py turns this on.
os.environ["WDSPROC_CHECK_WEIGHTS"] = "no"
