"""Follows docs/transcribing.md as it is printed, with the real Whisper. Only the codec is the toy."""

import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import wdsproc
from devkit.shards import read_tar
from devkit.toy import TOY, Toy
from tests.support.rows import parquet_rows
from wdsproc.tokenizing.demos import EXAMPLES

PAGE = (Path(__file__).parent.parent / "docs/transcribing.md").read_text()
RATE = 16000
PAUSE = np.zeros(2 * RATE, np.float32)


def example(key):
    data = read_tar(EXAMPLES / f"speech-00000{key[3]}.tar")[f"{key}.flac"]
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def write_podcast(name, sentences):
    """Return the recording as it was stored."""
    path = Path("podcasts", f"{name}.flac")
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.concatenate([part for wave in sentences for part in (PAUSE, wave)]), RATE)
    return soundfile.read(path, dtype="float32")[0]


@pytest.mark.filterwarnings("ignore")
def test_long_recordings_become_filtered_rows_and_meet_the_codec_once(
    cli, published, published_tokenizer, tmp_path, monkeypatch
):
    published("openai/whisper-tiny")
    published_tokenizer("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    backwards = example("utt001")[::-1]  # This sounds like speech, but has no words.
    podcasts = {
        "monday": write_podcast("monday", [example("utt002"), backwards]),
        "tuesday": write_podcast("tuesday", [example("utt105"), example("utt007")]),
    }
    words = {"monday-00000": "blue folder", "tuesday-00000": "end of March", "tuesday-00001": "We counted"}
    encode = Toy.encode
    encoded = []
    monkeypatch.setattr(Toy, "encode", lambda self, clips: encoded.extend(clips) or encode(self, clips))

    tokenize, script, export = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
    # The pieces are under 4 s, so with this limit even these short podcasts are cut.
    result = cli(*shlex.split(tokenize.replace("20", "6"))[1:], "--codec", TOY)
    assert result.status == 0, result.err
    spans = {sample["__key__"]: sample["json"] for sample in wdsproc.load("tokens")}
    assert spans.keys() == {*words, "monday-00001"}
    clips_of_one_pass = len(encoded)

    with monkeypatch.context() as launched:
        launched.setenv("WORLD_SIZE", "2")
        for rank in range(2):
            launched.setenv("RANK", str(rank))
            exec(script, {})
    tables = {path.name: path.read_text().splitlines() for path in Path("asr").iterdir()}
    assert {name: len(lines) for name, lines in tables.items()} == {"0.jsonl": 2, "1.jsonl": 2}
    texts = {row["key"]: row["text"] for lines in tables.values() for row in map(json.loads, lines)}
    assert texts.keys() == spans.keys() and all(texts.values())

    result = cli(*shlex.split(export)[1:])
    assert result.status == 0, result.err
    template = wdsproc.Template.open("rows")
    rows = parquet_rows(Path("rows"))
    assert sorted(row["id"] for row in rows) == sorted(words)
    for row in rows:
        span = spans[row["id"]]
        wave = podcasts[span["recording"]][round(span["start"] * RATE) : round(span["end"] * RATE)]
        (codes,) = encode(Toy(4), [torch.from_numpy(wave)])
        assert np.array_equal(template.codes(row["input_ids"]), codes)
        assert words[row["id"]] in template.tokenizer.decode(row["input_ids"])
    assert len(encoded) == clips_of_one_pass == len(spans)
