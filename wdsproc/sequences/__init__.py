"""Turn codes and text into a language model's ids, and ids back into codes.

A template says how a sample's text and codes are laid out as one row of ids. `export` and `load` both make
their rows here, so they give the same ones. Read `fitting.py` first. The main path is:

1. `spec.py` reads a template's file.
2. `fitting.py` fits the template to a folder's codec and to a tokenizer, which `vocabulary.py` handles.
3. The result is the `RowLayout` of `layout.py`, which knows the id of every marker and code.
4. `rows.py` turns stored samples into ids with that layout, and ids into the arrays that a trainer takes.
5. With `pack`, `filling.py` decides which samples share a row.

`template.py` has the public `Template`, which makes prompts and turns a model's output back into codes, and
`id_template.py` implements it for these rows. `decoding.py` turns codes into sound, and `chat.py` wraps a
prompt as Llasa's trainer wraps its rows.

Templates whose rows keep `[frames, codebooks]`, as CSM's, Dia's and Moshi's do, are in `frames/`.
"""
