"""The trial, with a real child process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from wdsproc import CodecSettings
from wdsproc.codecs.kernels import trial, trial_child
from wdsproc.codecs.kernels.verdict import PASSED


@pytest.fixture(autouse=True)
def held(tmp_path, monkeypatch):
    """The trials that were held."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trials, hold = [], trial._run_trial
    monkeypatch.setattr(trial, "_run_trial", lambda settings: trials.append(settings) or hold(settings))
    return trials


def contestant(manner):
    return CodecSettings("tests.support.contestant:load", manner, device="cpu")


def verdict(settings):
    return "\n".join(trial_child.judge(settings, lambda: None))


def test_ranks_share_one_silent_trial_that_keeps_only_the_right_and_faster_designs(held, notices):
    settings = contestant("designs")
    assert trial.read_kept_designs(settings) == [] and not held
    with ThreadPoolExecutor(3) as ranks:
        assert all(ranks.map(trial.passes, [settings] * 3))
    assert len(held) == 1 and not notices()
    trial._own_verdicts.clear()  # as in a later job
    assert trial.read_kept_designs(replace(settings, kernels="triton")) == ["depthwise_units"]
    beginnings = [
        "passed",
        "narrow_blocks: failed (RuntimeError: CUDA error",
        "first_stage: differed from them",
        "depthwise_units: kept, as it took 0.",
        "wide_products: took",
        "the next design crashed (Segmentation fault)",
    ]
    for line, beginning in zip(trial.obtain_verdict(settings).text.splitlines(), beginnings, strict=True):
        assert line.startswith(beginning)


@pytest.mark.parametrize(
    ("manner", "said"),
    [
        ("crash", "crashed (Segmentation fault)"),
        ("fault", "failed (RuntimeError: CUDA error: an illegal memory access was encountered);"),
        ("hang", "gave no answer (no data came for 8 s)"),
    ],
)
def test_a_child_that_does_not_come_through_costs_one_line(manner, said, notices, monkeypatch, capfd):
    monkeypatch.setattr(trial, "_STALL_SECONDS", 8 if manner == "hang" else 120)
    before = psutil.Process().children(recursive=True)
    assert not trial.passes(contestant(manner))
    (line,) = notices()
    assert trial.obtain_verdict(contestant(manner)).fault
    assert said in line and "\n" not in line and capfd.readouterr() == ("", "")
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize(
    ("manner", "said"),
    [("wrong", "differed from them by 100"), ("racy", "other results"), ("slow", "as long")],
)
def test_it_must_agree_and_be_faster(manner, said):
    assert said in verdict(contestant(manner))


@pytest.mark.parametrize(("name", "precision"), [("mimi", "fp32"), ("hubert", "bf16")])
def test_the_real_kernels_agree_and_are_too_slow_in_the_interpreter(name, precision, tiny_weights):
    pytest.importorskip("triton")
    settings = CodecSettings(name, tiny_weights(name), device="cpu", precision=precision)
    assert verdict(replace(settings, layer=1) if name == "hubert" else settings).endswith("as long")


@pytest.mark.parametrize(("error", "said"), [(0.015, PASSED), (0.1, "differed from them by 10.00%")])
def test_at_bf16_torchs_own_error_hides_no_fault(monkeypatch, error, said):
    def run(settings, waves, alive):
        ours = settings.kernels == "triton"
        off = error if ours else {"fp32": 0, "tf32": 0.01, "bf16": 0.6}[settings.precision]
        return trial_child._Measurement([np.full((2, 3), 1.0 + off)], 1 if ours else 2, True)

    monkeypatch.setattr(trial_child, "_measure", run)
    monkeypatch.setattr(trial_child, "GPU_WINDOW_SECONDS", 1)
    assert verdict(CodecSettings("hubert", device="cuda:0", precision="bf16")) == said


def test_features_that_are_not_numbers_do_not_agree():
    good = [np.ones((2, 3), np.float16)] * 2
    assert trial_child.measure_distance(good, good) == 0
    assert not trial_child.measure_distance([good[0], good[0] * np.nan], good) <= 1


def test_what_a_verdict_is_kept_for(held, monkeypatch, tmp_path, notices):
    verdicts = iter(["was slow", *[PASSED] * 5])
    monkeypatch.setattr(trial, "_run_trial", lambda settings: held.append(settings) or next(verdicts))

    def after_two_days():
        for path in tmp_path.glob("wdsproc/trials/*"):
            os.utime(path, (0, time.time() - 48 * 3600))
        return trial.passes(contestant(""))

    assert [trial.passes(contestant("")) for _ in range(2)] == [False, False]
    assert (len(held), len(notices())) == (1, 2)
    assert after_two_days() and after_two_days() and len(held) == 2
    changes = [(trial, "_driver_version", lambda: b"1.2"), (trial, "_device_name", lambda _: "another GPU")]
    for count, change in enumerate([*changes, (torch, "__version__", "9.9")], 3):
        monkeypatch.setattr(*change)
        assert trial.passes(contestant("")) and len(held) == count
    assert trial.passes(replace(contestant(""), precision="bf16")) and len(held) == 6


def test_it_needs_no_cache(monkeypatch, tmp_path):
    (tmp_path / "wdsproc").write_text("not a folder")
    monkeypatch.setattr(trial, "_run_trial", lambda _: "passed\nbest_scores: kept")
    assert trial.passes(contestant("")) and trial.read_kept_designs(contestant("")) == ["best_scores"]
