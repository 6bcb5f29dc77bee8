import argparse
import os
import subprocess
import sys
from unittest import mock

import gpu_check
import pytest
import torch
from benchmarks import peers
from gpu import check, command, layers
from gpu.corpus import SMALL, Corpus

from devkit import seeded
from wdsproc import CodecSettings
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.kernels.verdict import Verdict
from wdsproc.codecs.layers.quantizer import ResidualQuantizer

CPU = torch.device("cpu")


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path / "in", SMALL[1], seeded.sound(9000, 16000))


def test_it_passes_on_the_device_at_hand(capsys, tiny_weights, monkeypatch):
    monkeypatch.setattr(seeded, "make", mock.Mock(return_value=tiny_weights("snac")))
    assert gpu_check.main(["--small", "--codecs", "snac"]) == 0
    printed = capsys.readouterr().out
    tools = ("The encoder alone", "auto, out of memory", "upstream padded", "upstream loop", "auto fp32 |")
    assert [printed.count(tool) for tool in tools] == [1, 1, 2, 3, 3]
    assert printed.count("(too short a run) |") == 3


def test_a_job_is_watched_only_while_it_works(corpus, tiny_weights, tmp_path, monkeypatch):
    def watch(child, device):
        """By these readings, the machine always has 3 cores at work, of which the rank has half of one."""
        return [each._replace(all_cores=3 * each.time, rank=each.time / 2) for each in real(child, device)]

    real = command._watch
    monkeypatch.setattr(command, "_watch", watch)
    job = command.run_job(corpus.shards(3), tmp_path / "out", CodecSettings("snac", tiny_weights("snac")))
    assert (job.cores, job.rank_cores, job.gpu_busy) == (
        pytest.approx(3, 0.01),
        pytest.approx(0.5, 0.01),
        None,
    )
    assert job.summary["shards"]["done"] == 3 and job.seconds < job.summary["run"]["seconds"]


def test_a_command_that_fails_costs_one_row(corpus, tmp_path):
    row = check.Check("mimi", corpus, tmp_path / "out", CPU).command(CodecSettings("no-such-codec"), 1)
    assert "exited with 2" in row.agreement and "no-such-codec" in row.agreement
    assert row.agreement.endswith(check.FAILED)


def test_each_layer_is_timed_once(tiny_weights):
    pytest.importorskip("triton")
    encoder = Encoder(
        [CodecSettings("wavtokenizer", tiny_weights("wavtokenizer"), device="cpu", kernels="triton")]
    )
    _, timed = layers.time_encoder(encoder, [(seeded.sound(500, 16000), 16000)])
    assert "resample_block" in [layer.name for layer in timed]
    kernels = {layer.name.partition(",")[0] for layer in timed}
    assert {"walk", "product", "LSTM steps"} < kernels and "lstm_step" not in kernels
    assert min(layer.seconds for layer in timed) > 0, "the rest would be below 0 if any were counted twice"


def test_a_gpu_gets_shards_for_its_speed_and_for_its_workers(corpus, monkeypatch):
    monkeypatch.setattr(gpu_check, "cores_per_rank", lambda: 16)
    gpu = torch.device("cuda")
    assert [gpu_check.shards_for(corpus, *job) for job in ((0, CPU), (5, gpu), (99.5, gpu))] == [1, 32, 100]


def test_kernels_that_crashed_in_their_trial_are_not_run_again(monkeypatch, capsys):
    monkeypatch.setattr(gpu_check.devices, "choose_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(gpu_check.trial, "obtain_verdict", lambda _: Verdict("crashed (Segmentation fault)"))
    monkeypatch.setattr(gpu_check, "encoder_speed", lambda *_: 1.0)
    monkeypatch.setattr(gpu_check, "rows_of", rows_of := mock.Mock(return_value=[]))
    flags = argparse.Namespace(device=None, kernels=["triton", "torch"], precisions=["fp32"], small=True)
    assert not gpu_check.check_codec("mimi", "weights", [None] * 3, flags)
    assert [settings.kernels for settings in rows_of.call_args.args[1]] == ["torch"]
    assert "crashed (Segmentation fault)" in capsys.readouterr().out


def test_where_the_publishers_model_cannot_run_the_first_job_is_the_oracle(
    corpus, tiny_weights, tmp_path, monkeypatch
):
    monkeypatch.setattr(peers, "tokenize", mock.Mock(side_effect=RuntimeError("cuDNN error")))
    checked = check.Check("mimi", corpus, tmp_path / "out", CPU)
    settings = CodecSettings("mimi", tiny_weights("mimi"), device="cpu")
    assert checked.upstream(peers, None, 1, warm_up=False).agreement == "cannot: cuDNN error"
    assert checked.command(settings, 1).agreement == ""
    assert checked.out_of_memory(settings).agreement == "100.000% with auto fp32"

    quantize = ResidualQuantizer.__call__
    monkeypatch.setattr(ResidualQuantizer, "__call__", lambda self, x: quantize(self, 1.05 * x))
    assert checked.out_of_memory(settings).agreement.endswith(check.FAILED)


def test_a_torchaudio_that_does_not_load_is_one_line(tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('Could not load this library')")
    command, environment = [sys.executable, gpu_check.__file__], os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1) and "Could not load this library" in run.stderr
