"""The quick reading of lengths gives what a JSON parser gives, and refuses what that refuses."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.folders import write_folder
from wdsproc import DataError, Transfer
from wdsproc.folder import index_lengths
from wdsproc.folder.index_lengths import find_lengths, read_lengths
from wdsproc.folder.output import open_folder
from wdsproc.folder.stored_shards import FramesRow, StoredShard, hash_index

PARTS = [', "frames": {', '"frames":', "frames", '"a.npy": 7}', "a.npy", *'{}"\\\n, 19é']
TEXTS = st.lists(st.sampled_from(PARTS), max_size=4).map("".join)
FIELDS = st.sampled_from(["a.npy", "ch0.a.npy", "é.npy", "frames", '{b}, "frames": {.npy'])
COUNTS = st.integers(0, 120) | st.integers(0, 2**31 - 1) | st.sampled_from([10**9 - 1, 10**9])


def make_shard(rows):
    index = "".join(json.dumps(row) + "\n" for row in rows).encode()
    shard = StoredShard("0.tar", 0, "", count=len(rows), index_url="0.jsonl", index_xxh3=hash_index(index))
    return shard, index


@st.composite
def index_rows(draw):
    usual_fields = draw(st.lists(FIELDS, unique=True, max_size=3))
    rows = []
    for _ in range(draw(st.integers(1, 4))):
        fields = usual_fields
        if draw(st.integers(0, 7)) == 7:
            fields = draw(st.lists(FIELDS, unique=True, max_size=3))
        frames = {field: draw(COUNTS) for field in fields}
        source = {draw(TEXTS): {"samples": 5, "rate": 8000, "channels": 1}}
        row = {"key": draw(TEXTS), "offset": 0, "size": 512, "frames": frames, "source": source}
        rows.append(row | {"row": draw(TEXTS)})
    return rows


@settings(max_examples=250)
@given(index_rows(), st.lists(FIELDS, unique=True, min_size=1, max_size=3))
def test_lengths_equal_those_of_a_parser(rows, fields):
    lengths = find_lengths(*make_shard(rows), fields)
    assert lengths.dtype == np.int32
    assert lengths.tolist() == [max(row["frames"].get(field, 0) for field in fields) for row in rows]


def test_an_index_that_tokenizing_writes_needs_no_parser(tmp_path, monkeypatch):
    frames = [1, 10, 999, 4]
    samples = [(f'{count}, "frames": {{', {}, np.zeros((8, count), np.int16)) for count in frames]
    state = open_folder(str(write_folder(tmp_path, "mimi", {"0": samples, "1": samples[:1]})), Transfer())
    monkeypatch.setattr(index_lengths, "_parse_frames", pytest.fail)
    found = read_lengths(state, ["1", "0"], ["mimi.npy"])
    assert [(name, lengths.tolist()) for name, lengths in found] == [("1", [1]), ("0", frames)]


def test_an_index_that_does_not_fit_its_receipt_is_refused():
    shard, index = make_shard([{"key": "a", "frames": {"a.npy": 12}, "source": {}}] * 2)
    without_hash = replace(shard, index_xxh3=None)
    assert find_lengths(without_hash, index, ["a.npy"]).tolist() == [12, 12]
    for wrong_shard, wrong_index in [
        (shard, None),
        (shard, b""),
        (shard, index.replace(b"12", b"13")),
        (replace(shard, count=3), index),
        (without_hash, index.replace(b"{}}", b"{}?")),
    ]:
        with pytest.raises(DataError, match="0.jsonl (is missing|does not fit its receipt)"):
            find_lengths(wrong_shard, wrong_index, ["a.npy"])


@pytest.mark.parametrize("release", ["release_1", "release_2"])
def test_folders_of_earlier_releases_give_their_lengths(tmp_path, release):
    with tarfile.open(Path(__file__).parents[1] / release / "stored.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    for folder in ("tokens", "repaired"):
        state = open_folder(str(tmp_path / folder), Transfer())
        names = [name for name, receipt in state.finished.items() if receipt.counts.written]
        expected = {}
        for name, rows in state.read_indexes(names, FramesRow):
            expected[name] = [row.frames.get("toy.npy", 0) for row in rows]
        found = {name: lengths.tolist() for name, lengths in read_lengths(state, names, ["toy.npy"])}
        assert found and found == expected
