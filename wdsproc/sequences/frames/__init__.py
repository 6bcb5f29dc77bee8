"""Templates whose rows keep the codes as `[frames, codebooks]`, for models that take a frame in each step.

A template's `kind` chooses a `FrameLayout`, which knows all that is special about one kind of model. Read
`layout.py` first.

    kind      layout       for                            and to feed transformers' model
    frames    delayed.py   Dia, MusicGen and the like
    csm       csm.py       CSM                            csm_model.py
    moshi     moshi.py     Moshi, with `word_times.py`    moshi_model.py

`spec.py` has the keys of their files, and `fitting.py` fits one to a folder. `rows.py` and `template.py` put
a layout behind the `RowMaker` and the `Template` that the rest of wdsproc knows.
"""
