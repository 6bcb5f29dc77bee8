"""A job's first use of some weights compares the fast engine with the publisher's model."""

import multiprocessing
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import webdataset as wds

from devkit.models import changed_copy, clips_of
from devkit.shards import speech_members, tars_of, write_tar
from wdsproc import AudioTokenizer, CodecSettings, UsageError, stages
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.first_use import check
from wdsproc.codecs.first_use.judging import describe_mismatch
from wdsproc.codecs.layers.transformer import Transformer

SILENCE = (np.zeros(160_000, np.float32), 16000)


def sound(seconds):
    return clips_of([int(16000 * seconds)], 16000)[0].numpy(), 16000


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.delenv("WDSPROC_CHECK_WEIGHTS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "wdsproc" / "checked"


@pytest.fixture
def comparisons(monkeypatch, tmp_path):
    """List the seconds of sound in each comparison. The reference runs in this process, which is quicker."""
    log = tmp_path / "comparisons"
    log.touch()

    def encode_here(settings, info, waves):
        with log.open("a") as file:
            print(sum(len(samples) / rate for samples, rate in waves), file=file)
        return Encoder([replace(settings, engine="reference", precision="fp32", kernels="auto")])(waves)[0]

    monkeypatch.setattr(check, "encode_as_publisher", encode_here)
    return lambda: [float(line) for line in log.read_text().split()]


@pytest.fixture
def wrong_layer(monkeypatch):
    """Have the fast engine skip the first block of each transformer."""
    build = Transformer.__init__
    monkeypatch.setattr(
        Transformer, "__init__", lambda self, blocks, **others: build(self, blocks[1:], **others)
    )


@pytest.fixture
def shard(tmp_path):
    write_tar(tmp_path / "000.tar", speech_members(3, seconds=2.5))
    return tmp_path / "000.tar"


@pytest.fixture
def mimi(tiny_weights):
    return CodecSettings("mimi", str(tiny_weights("mimi")), device="cpu")


def checked(settings):
    return Encoder([settings], check_weights=True)


def test_a_wrong_layer_stops_the_job_before_any_token(wrong_layer, cli, mimi, shard, cache, tmp_path):
    command = ["tokenize", shard, "-o", tmp_path / "out", "--weights", mimi.weights]
    result = cli(*command)
    assert result.status == 2
    assert "frames differ" in result.err and "--engine reference" in result.err
    assert not list((tmp_path / "out").rglob("*.tar")) and not list(cache.glob("*.json"))
    assert cli(*command, "--engine", "reference").status == 0
    assert (tmp_path / "out/000.tar").exists()


def test_shards_that_were_made_unchecked_are_not_kept_after_a_mismatch(
    wrong_layer, comparisons, cli, mimi, shard, tmp_path, monkeypatch
):
    def tokenize(out, *flags):
        return cli("tokenize", f"{tmp_path}/0*.tar", "-o", tmp_path / out, "--weights", mimi.weights, *flags)

    def fail_to_compare(*_):
        raise check.NoComparison("the package is missing")

    with monkeypatch.context() as patch:
        patch.setattr(check, "encode_as_publisher", fail_to_compare)
        assert tokenize("out").status == 0
    write_tar(tmp_path / "001.tar", speech_members(2, seed=1, seconds=2.5))
    assert "frames differ" in tokenize("out").err
    refused = tokenize("out", "--engine", "reference")
    assert refused.status == 2 and "1 shard" in refused.err and "--redo all" in refused.err
    for out, flags in (("out", ["--redo", "all"]), ("out", []), ("fresh", [])):
        assert tokenize(out, "--engine", "reference", *flags).status == 0
    assert tars_of(tmp_path / "out") == tars_of(tmp_path / "fresh")

    monkeypatch.setattr(check, "encode_as_publisher", fail_to_compare)
    remembered = tokenize("other")
    assert remembered.status == 2 and "frames differ" in remembered.err


def test_every_way_to_tokens_is_stopped(wrong_layer, comparisons, cli, tiny_weights, mimi, shard, tmp_path):
    result = cli("kmeans", shard, "-o", tmp_path / "k", "--clusters", 3, "--weights", tiny_weights("hubert"))
    assert result.status == 2 and "relative error" in result.err and not (tmp_path / "k").exists()

    steps = [stages.read_shards(), stages.decode(), stages.encode(mimi), stages.to_dicts()]
    with pytest.raises(UsageError, match="frames differ"):
        next(iter(wds.DataPipeline(wds.SimpleShardList(str(shard)), *steps)))

    with pytest.raises(UsageError, match="frames differ"):
        AudioTokenizer(mimi).encode(sound(2.5))

    for settings in (mimi, replace(mimi, precision="bf16")):
        encoder = checked(settings)
        for _ in range(2):
            with pytest.raises(UsageError, match="frames differ"):
                encoder([SILENCE])


def test_a_pass_is_remembered_and_changes_no_byte(comparisons, cli, mimi, shard, tmp_path, monkeypatch):
    def tokenize(out, *flags):
        assert cli("tokenize", shard, "-o", tmp_path / out, "--weights", mimi.weights, *flags).status == 0
        return tars_of(tmp_path / out)

    assert tokenize("checked") == tokenize("remembered")
    assert len(comparisons()) == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other cache"))
    tokenize("checked")
    tokenize("reference", "--engine", "reference")
    monkeypatch.setenv("WDSPROC_CHECK_WEIGHTS", "no")
    tokenize("switched off")
    assert len(comparisons()) == 1


def test_whatever_changes_values_is_checked_anew(comparisons, mimi, tmp_path, monkeypatch):
    other_weights = changed_copy(mimi.weights, tmp_path / "w", lambda t: {k: 1.01 * v for k, v in t.items()})
    changes = [{}, {"codebooks": 2}, {"precision": "bf16"}, {"weights": str(other_weights)}]
    for change in changes * 2:
        checked(replace(mimi, **change))([sound(2.5)])
    monkeypatch.setattr(check, "VERSION", "99.0")
    checked(mimi)([sound(2.5)])
    assert len(comparisons()) == len(changes) + 1


def test_silence_and_a_tiny_clip_are_not_remembered(comparisons, mimi, cache):
    encoder = checked(mimi)
    for wave in (SILENCE, sound(0.3), SILENCE):
        encoder([wave])
    assert len(comparisons()) == 1 and not list(cache.iterdir())
    encoder([(np.concatenate([SILENCE[0], sound(4)[0], SILENCE[0]]), 16000)])
    assert len(comparisons()) == 2 and max(comparisons()) < 7
    assert len(list(cache.iterdir())) == 1


def test_a_cache_that_cannot_be_written_stops_nothing(comparisons, mimi, tmp_path):
    (tmp_path / "cache").touch()
    for _ in range(2):
        checked(mimi)([sound(2.5)])
    assert len(comparisons()) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seconds", [0.3, 2.5])
def test_processes_share_one_comparison(seconds, comparisons, mimi):
    encoder = checked(mimi)
    workers = [
        multiprocessing.get_context("fork").Process(target=encoder, args=([sound(seconds)],))
        for _ in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert len(comparisons()) == 1


def test_a_missing_package_is_said_once(cli, mimi, shard, cache, tmp_path, monkeypatch, notices):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delattr(subprocess, "Popen")
    assert cli("tokenize", shard, "-o", tmp_path / "out", "--weights", mimi.weights).status == 0
    (said,) = notices()
    assert "unchecked" in said and "pip install '.[transformers]'" in said and "wdsproc verify" in said
    assert not list(cache.iterdir())


@pytest.mark.parametrize(
    ("code", "cause"),
    [("print('hello'); 1 / 0", "ZeroDivisionError"), ("import os; os.kill(os.getpid(), 9)", "was killed")],
)
def test_a_reference_that_fails_does_not_end_the_job(code, cause, mimi, tmp_path, monkeypatch, notices):
    encoder = checked(mimi)
    (tmp_path / "torch.py").write_text(code)  # Only the child has yet to import torch.
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        assert encoder([sound(2.5)])[0][0].size
    (said,) = notices()
    assert "unchecked" in said and cause in said


def test_near_ties_are_told_from_faults():
    def judge(change, theirs):
        ours = [codes.copy() for codes in theirs]
        for number, codes in enumerate(ours):
            change(number, codes)
        return describe_mismatch(ours, theirs, frame_axis=1)

    def two_near_ties(number, codes):
        if number < 2:
            codes[1:, -1] += 1

    def one_tie_in_a_steady_tone(number, codes):
        if number == 0:
            codes[3:] += 1

    def wrong_padding(number, codes):
        codes[-1, -1] += 1

    def wrong_last_codebook(number, codes):
        codes[-1, ::10] += 1

    short = list(np.random.default_rng(0).integers(1024, size=(4, 8, 12)))
    long = list(np.random.default_rng(0).integers(1024, size=(4, 8, 150)))
    assert judge(two_near_ties, short) is None
    assert judge(one_tie_in_a_steady_tone, [np.ones((8, 100), int), *short]) is None
    assert judge(wrong_padding, long) == "the last frame differs in 4 of 4 clips"
    assert "60 of 600 frames differ, from codebook 8" in judge(wrong_last_codebook, long)
    two_units = [codes[:1] % 2 for codes in long]
    assert "frames differ" in judge(lambda number, codes: codes.fill(0), two_units)
    assert "shape" in describe_mismatch([short[0][:, 1:]], [short[0]], frame_axis=1)
    assert "error of nan" in describe_mismatch([np.full((3, 2), np.nan)], [np.ones((3, 2))], frame_axis=0)
