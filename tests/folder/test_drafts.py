"""A window's samples are laid out before their tokens are known."""

import io
import json
import tarfile

import numpy as np

from wdsproc.folder.drafts import make_draft
from wdsproc.samples.arrays import PackedTokens
from wdsproc.samples.events import Clip, Sample
from wdsproc.tar.scanner import Member

KEYS = ["{0}", "ü" * 80 + "%s}}", "plain"]


def test_tokens_fill_their_holes_and_the_index_finds_each_sample():
    samples = []
    for key, recordings in zip(KEYS, (["wav"], ["{en}.wav", "fr.wav"], ["wav"]), strict=True):
        sample = Sample(key, 0, {"txt": Member(f"{key}.txt", 0, 2, b"hi")}, row="{row}")
        sample.clips = {name: Clip(None, 80, 8000, 1) for name in recordings}
        sample.arrays["clip.npy"] = np.zeros((1, 77), np.int32)
        samples.append(sample)
    codes = PackedTokens(np.arange(20, dtype=np.int16).reshape(2, 10), [1, 2, 3, 4], axis=1)
    features = PackedTokens(np.arange(40_006, dtype=np.float32).reshape(-1, 2), [20_000, 1, 1, 1], axis=0)

    draft = make_draft(samples, ["a", "b"])
    draft.fill([codes, features])
    tar = b"".join(draft.chunks)
    rows = [json.loads(line) for line in draft.format_index_lines([codes, features], offset=512).splitlines()]

    assert [(row["key"], row["row"]) for row in rows] == [(key, "{row}") for key in KEYS]
    assert rows[1]["frames"] == {"{en}.a.npy": 2, "fr.a.npy": 3, "{en}.b.npy": 1, "fr.b.npy": 1}
    assert rows[-1]["offset"] + rows[-1]["size"] == 512 + len(tar)
    with tarfile.open(fileobj=io.BytesIO(tar[rows[1]["offset"] - 512 :][: rows[1]["size"]])) as second:
        members = {each.name.removeprefix(f"{KEYS[1]}."): second.extractfile(each).read() for each in second}
    assert list(members) == ["clip.npy", *rows[1]["frames"], "txt"]
    assert np.load(io.BytesIO(members["fr.a.npy"])).tolist() == [[3, 4, 5], [13, 14, 15]]
    assert np.load(io.BytesIO(members["fr.b.npy"])).tolist() == [[40_002, 40_003]]
    assert dict(draft.list_field_types([codes, features]))["b.npy"] == "float32[][]"
