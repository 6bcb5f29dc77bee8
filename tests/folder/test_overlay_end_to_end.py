"""`export --metadata` and `load(metadata=)` give the same as a folder made with the table's values."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch

import wdsproc
from devkit.folders import byte_tokenizer, random_codes, write_folder
from devkit.shards import audio, write_tar
from devkit.toy import TOY
from wdsproc.samples.captions import make_clip_ids

KEYS = {shard: [f"{shard}-{number}" for number in range(8)] for shard in "012"}
NEW = {
    key: {"text": f"the right text of {key}", "speaker": f"voice {number % 4}", "score": number}
    for keys in KEYS.values()
    for number, key in enumerate(keys)
}


def write_table(values, name="t.jsonl"):
    Path(name).write_text("".join(json.dumps({"key": key} | row) + "\n" for key, row in values.items()))
    return name


def read_rows(out):
    paths = sorted(Path(out).rglob("*.parquet"))
    return {str(path.relative_to(out)): pyarrow.parquet.read_table(path).to_pylist() for path in paths}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """`old` and `new` have the same codes, and only `new` has the values of the table."""
    monkeypatch.chdir(tmp_path)
    for out, values in {"old": dict.fromkeys(NEW, {"text": "old", "speaker": "nobody"}), "new": NEW}.items():
        random = np.random.default_rng(0)
        shards = {
            shard: [(key, values[key], random_codes("mimi", 0.3, random)) for key in keys]
            for shard, keys in KEYS.items()
        }
        write_folder(Path(out), "mimi", shards)


@pytest.mark.parametrize(
    "flags",
    [
        ["--format", "parquet", "--where", "score > 1", "--holdout", "speaker=0.52"],
        ["--template", "tts", "--where", "score > 1"],
        ["--template", "tts", "--prompt-from", "speaker"],
    ],
    ids=["columns", "template", "pairs"],
)
def test_an_export_sees_the_table(cli, flags):
    if "--template" in flags:
        flags = [*flags, "--tokenizer", byte_tokenizer(Path("tokenizer"))]
    table = write_table(NEW | {"gone": {"score": 1}})
    result = cli("export", "old", "-o", "amended", "--metadata", table, *flags)
    assert result.status == 0 and "no sample fits 1 of the 25 rows" in result.out + result.err, result.err
    assert cli("export", "new", "-o", "stored", *flags).status == 0
    assert any(read_rows("stored").values()) and read_rows("amended") == read_rows("stored")


def test_a_refused_table_writes_nothing(cli):
    result = cli(
        "export", "old", "-o", "rows", "--format", "parquet", "--metadata", write_table({"x": {"n": 1}})
    )
    assert result.status == 2 and "no row of t.jsonl fits" in result.err and not Path("rows").exists()


def test_the_reader_follows_a_corrected_table_in_its_workers():
    settings = {"template": "tts", "tokenizer": byte_tokenizer(Path("tokenizer")), "where": "score > 1"}

    def read_ids(out, **more):
        loader = torch.utils.data.DataLoader(wdsproc.load(out, **settings, **more), None, num_workers=2)
        return {row["__key__"]: row["input_ids"].tolist() for row in loader}

    stored = read_ids("new")
    assert len(stored) == 18 and read_ids("old", metadata=write_table(NEW)) == stored
    write_table(NEW | {"1-5": NEW["1-5"] | {"text": "short"}, "2-7": {"score": 0}})
    corrected = read_ids("old", metadata="t.jsonl")
    assert {key for key in stored if corrected.get(key) != stored[key]} == {"1-5", "2-7"}


def test_from_recordings_to_fresh_clip_ids_where_keys_restart(cli):
    for shard in range(2):
        members = {"a.flac": audio(0.2 + 0.1 * shard, seed=shard), "a.txt": b"old"}
        write_tar(Path(f"in/{shard}.tar"), members)
    assert cli("tokenize", "in", "-o", "out", "--codec", TOY).status == 0
    table = write_table({key: {"text": f"{len(wave)} values"} for key, wave, _ in wdsproc.recordings("out")})
    wanted = ["3200 values", "4800 values"]
    wanted_ids = make_clip_ids(wanted)[0].tolist()

    samples = sorted(wdsproc.load("out", metadata=table), key=lambda sample: sample["__url__"])
    assert [sample["text"] for sample in samples] == wanted
    assert [sample["clip"].tolist() for sample in samples] == wanted_ids
    assert cli("export", "out", "-o", "rows", "--format", "parquet", "--metadata", table).status == 0
    (rows,) = read_rows("rows").values()
    assert [row["txt"] for row in rows] == wanted and [row["clip_tokens"][0] for row in rows] == wanted_ids
