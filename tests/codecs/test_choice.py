"""`--kernels`, and whole jobs through Triton's interpreter."""

import json
from functools import partial

import numpy as np
import pytest

from devkit.seeded import sound
from devkit.shards import speech_shards, tars_of
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.kernels import choice
from wdsproc.codecs.kernels.designs import DESIGNS
from wdsproc.samples.arrays import Waves


@pytest.fixture
def tokenize(cli, tiny_weights, tmp_path):
    speech_shards(tmp_path / "in", 2, 2)
    return partial(
        cli, "tokenize", "-o", tmp_path / "out", "--weights", tiny_weights("mimi"), "--device", "cpu"
    )


def test_a_folder_begun_on_some_kernels_is_finished_on_others(cli, tokenize, tmp_path):
    pytest.importorskip("triton")
    assert tokenize(tmp_path / "in" / "000.tar", "--kernels", "torch").status == 0
    first = tars_of(tmp_path / "out")
    assert tokenize(tmp_path / "in", "--kernels", "triton").status == 0
    assert tars_of(tmp_path / "out").items() > first.items()
    records = [json.loads(path.read_text()) for path in tmp_path.glob("out/__wdsproc__/runs/*")]
    assert sorted(record["codecs"]["mimi"]["kernels"] for record in records) == ["torch", "triton"]
    assert sorted(len(record["codecs"]["mimi"].get("designs", ())) for record in records) == [0, len(DESIGNS)]
    assert cli("verify", tmp_path / "out").status == 0


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--kernels triton", "needs a GPU, or TRITON_INTERPRET=1"),
        ("--kernels native --precision bf16", "needs --device cpu and --precision fp32"),
        ("--kernels triton --engine reference", "is for the fast engine"),
    ],
)
def test_kernels_that_cannot_run_are_refused(tokenize, tmp_path, monkeypatch, flags, said):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    result = tokenize(tmp_path / "in", *flags.split())
    assert result.status == 2 and said in result.err


def test_a_triton_that_passed_once_and_can_no_longer_compile_costs_one_line(monkeypatch, notices):
    def full(*_, **__):
        raise OSError("Disk quota exceeded")

    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "_name_fastest", lambda *_: "triton")
    assert choice.choose_kernels(CodecSettings("mimi", device="cpu")).name == "triton" and not notices()
    monkeypatch.setattr("wdsproc.codecs.kernels.triton.launcher.Launcher.launch", full)
    assert choice.choose_kernels(CodecSettings("mimi", device="cpu")).name == "torch"
    (line,) = notices()
    assert "Disk quota exceeded" in line
    with pytest.raises(UsageError, match="Disk quota exceeded"):
        choice.choose_kernels(CodecSettings("mimi", device="cpu", kernels="triton"))


def test_an_lstm_takes_several_windows_at_once_with_the_same_codes(tiny_weights):
    pytest.importorskip("triton")
    names = ("speechtokenizer", "mimi")
    encoder = Encoder(
        [CodecSettings(name, tiny_weights(name), device="cpu", kernels="triton") for name in names]
    )
    plain = Encoder([CodecSettings(name, tiny_weights(name), device="cpu") for name in names])
    assert encoder.wants_more(199, 100) and not encoder.wants_more(200, 100) and not plain.wants_more(1, 1)
    waves, sizes = [(sound(n, 16000, n), 16000) for n in (900, 1300, 300)], []
    for codec in encoder.codecs:
        codec._encode = lambda clips, encode=codec._encode: sizes.append(len(clips)) or encode(clips)
    first, empty, last = encoder.encode(
        [encoder.take_window(Waves.from_clips(part)) for part in (waves[:1], [], waves[1:])]
    )
    assert (sizes, empty) == ([3, 1, 2], [])
    for early, late, theirs in zip(first, last, plain(waves), strict=True):
        ours = early.split_by_clip() + late.split_by_clip()
        assert all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True))
