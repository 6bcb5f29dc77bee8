"""The backends, with one module for each scheme. Read `file.py` first, which is the plainest.

`registry.py`, one folder up, says which scheme has which backend. `http.py` and `hub.py` share
`downloads.py`, which resumes a broken transfer. `s3.py` calls the aws CLI through `aws.py`, and
`aws_options.py` decides which of the user's options each call gets.
"""
