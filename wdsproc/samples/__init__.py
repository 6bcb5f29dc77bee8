"""Samples, and the pipeline stages that need no sound decoder. Read `events.py` first.

A shard's samples go this way:

1. `reading.py` turns each source into events, and `grouping.py` gathers the tar's members into samples.
2. `pieces.py` finds the pieces into which a recording is to be cut.
3. `choosing.py` applies `--where`, once before the sound is decoded and once after it is measured.
   `expression.py` parses and evaluates that condition, and `comparing.py` compares its values.
4. `captions.py` finds the captions, and adds their ids from `clip_tokenizer.py`.
5. `arrays.py` joins the clips of many samples for a codec.

`selection.py` holds the settings of these stages. `fields.py` parses members, `metadata.py` reads a sample's
JSON, `channels.py` names the channels that are encoded apart, and `ids.py` gives the id under which a sample
is exported.
"""
