import argparse
import os
import subprocess
import sys
from unittest import mock

import gpu_check
import pytest
from benchmarks import jobs, peers

from devkit import seeded
from devkit.toy import TOY
from wdsproc import CodecSettings
from wdsproc.codecs.layers.quantizer import ResidualQuantizer


@pytest.fixture(autouse=True)
def weights_made_once(monkeypatch, tiny_weights):
    folders = {name: tiny_weights(name) for name in jobs.USUAL}
    monkeypatch.setattr(seeded, "make", lambda name, folder, **config: folders[name])


def test_it_passes_on_the_device_at_hand(capsys):
    assert gpu_check.main(["--small"]) == 0
    table = capsys.readouterr().out
    tools = ("auto chooses", "auto fp32, out of memory", "upstream padded", "upstream loop", "auto fp32 |")
    assert [table.count(tool) for tool in tools] == [9, 9, 18, 27, 27]


def test_a_job_is_made_longer_until_it_means_something(tmp_path):
    corpus = gpu_check.Corpus(tmp_path / "in", gpu_check.SMALL[-1], seeded.sound(9000, 16000))
    check = gpu_check.Check("toy", CodecSettings(TOY, device="cpu"), corpus, tmp_path / "out")
    job, sizes = check._job, []
    check._job = lambda settings, shards: sizes.append(shards) or (job(settings, shards)[0], 1 + shards / 10)
    assert check.ours("auto", "fp32", 4)[3:6] == ("33", "3.2", "10.3")
    assert sizes == [1, 4, 12, 22]
    check._row = lambda tool, audio, took, exact: (f"{audio / took:.1f}", "")
    assert check.ours("auto", "fp32", 0)[0] == "1.4 (too short a run)"


def test_kernels_that_crashed_in_their_trial_are_not_run_again(monkeypatch):
    monkeypatch.setattr(gpu_check.trial, "verdict_on", lambda _: "crashed (Segmentation fault)")
    monkeypatch.setattr(gpu_check.encoder, "Encoder", mock.MagicMock())
    monkeypatch.setattr(peers, "upstream", mock.Mock())
    monkeypatch.setattr(gpu_check, "Check", check := mock.MagicMock())
    flags = argparse.Namespace(kernels=["torch", "triton"], precisions=["fp32"])
    rows = list(
        gpu_check.rows_of("mimi", CodecSettings(device="cuda:0"), [mock.MagicMock()] * 3, flags, mock.Mock())
    )
    assert rows[1][-1] == "crashed (Segmentation fault): FAILED"
    ran = check.return_value.ours.call_args_list + check.return_value.out_of_memory.call_args_list
    assert [call.args[0] for call in ran] == ["torch"] * 4


def test_where_the_publishers_model_cannot_run_the_kernels_check_each_other(capsys, monkeypatch):
    def refused(*_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(peers, "tokenize", refused)
    assert gpu_check.main(["--small", "--codecs", "mimi", "--kernels", "torch", "auto"]) == 0
    table = capsys.readouterr().out
    assert (table.count("cannot: cuDNN"), table.count("100.000% with torch fp32")) == (5, 5)


def test_a_torchaudio_that_does_not_load_is_one_line(tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('Could not load this library')")
    command, environment = [sys.executable, gpu_check.__file__], os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1) and "Could not load this library" in run.stderr


def test_it_fails_on_wrong_codes(capsys, monkeypatch):
    quantize = ResidualQuantizer.__call__
    monkeypatch.setattr(ResidualQuantizer, "__call__", lambda self, x: quantize(self, 1.05 * x))
    assert gpu_check.main(["--small", "--codecs", "mimi"]) == 1
    assert "FAILED" in capsys.readouterr().out
