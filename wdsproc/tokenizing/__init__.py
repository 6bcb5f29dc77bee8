"""The main job, which turns shards or a corpus into shards of tokens, and `kmeans`.

Read `pipeline.py` first: its `build_pipeline` is the whole way of a sample, one stage a line.

1. `job.py` is `tokenize`. It finds the input, loads the codecs, and has `runtime/driver.py` run the job.
2. `capacity.py` chooses the number of workers, and `conditions.py` checks `--where` against the samples.
3. In the workers, `vad.py` and `speech_spans.py` find where to cut long recordings, and `keeping.py` gives
   a clip the tokens that the folder has for it already.
4. In the rank's process, `lanes.py` encodes the windows.
5. For the summary, `unused.py` notes the rows of a side table that no sample took.

`clustering.py` (`kmeans`) and `wdsproc.stages` run some of the same stages. `single.py` (`AudioTokenizer`)
gives the same tokens for clips in memory.
"""
