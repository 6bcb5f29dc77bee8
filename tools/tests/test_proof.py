"""What can be shown of the Triton kernels without a GPU."""

import os
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from benchmarks import jobs  # noqa: E402
from proofs import count, emulate  # noqa: E402
from proofs.tracing import Recorder, clip_lengths, encode, shapes_only  # noqa: E402

from devkit.models import DISTINCT  # noqa: E402
from devkit.seeded import sound  # noqa: E402
from devkit.shapes import codec_of  # noqa: E402
from wdsproc import CodecSettings  # noqa: E402
from wdsproc.codecs.kernels.designs import DESIGNS  # noqa: E402
from wdsproc.codecs.kernels.triton.kernels import TritonKernels  # noqa: E402
from wdsproc.codecs.kernels.triton.launcher import BlockSizes, Launcher  # noqa: E402

PROOF = Path(__file__).parents[2] / "tools" / "proof.py"


def proof(*words, **environment):
    run = subprocess.run(
        [sys.executable, PROOF, *words], capture_output=True, text=True, env=os.environ | environment
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_all_kernels_compile_onto_tensor_cores_without_spills(tmp_path):
    """Each GPU takes over a minute, so this is for the H100 alone. The tool itself compiles for three."""
    flags = ["--quick", "--targets", "90", "--codecs", "mimi", "encodec", "hubert", "snac"]
    table = proof("compile", *flags, TRITON_CACHE_DIR=str(tmp_path))
    assert (table.count("| ok |"), table.count("| HGMMA |")) == (16, 9)


def test_a_window_keeps_to_its_launches_and_bytes():
    assert proof("count", "--codecs", *count.HALVED).count("| ok |") == 6


def test_the_count_of_a_known_product():
    recorder = Recorder()
    linear, x = (
        recorder.kernels().linear(torch.empty(256, 128, device="meta")),
        torch.empty(1000, 128, device="meta"),
    )
    with count.TorchCosts() as watched:
        linear(x)[:, ::2].T.reshape(-1)
    assert [cost.bytes for cost in watched.costs] == [2 * 4 * 1000 * 128]
    assert count.cost_of(*recorder.launches).bytes == 4 * (1000 * (128 + 256) + 256 * (128 + 2))


@pytest.mark.parametrize("name", [name for name in jobs.MODELS if name in DISTINCT])
def test_no_window_needs_a_variant_that_the_trial_did_not_try(name):
    """As Triton tells them apart: by constants, and by which numbers and addresses are multiples of 16."""

    def variants(lengths):
        recorder = Recorder()
        for designs in ((), DESIGNS):
            encode(shapes_only(name, recorder.kernels(designs=designs)), lengths)
        return {
            (launch.name, *(kind(launch, key, value) for key, value in launch.named.items()))
            for launch in recorder.launches
        }

    def kind(launch, key, value):
        if key in launch.constants or value is None:
            return value
        if any(
            key in (names or ()) for option, names in launch.kernel.kwargs.items() if "specialize" in option
        ):
            return "any"
        if isinstance(value, tuple):
            return tuple(part.data_ptr() % 16 == 0 for part in value)
        return value.data_ptr() % 16 == 0 if torch.is_tensor(value) else (value == 1, value % 16 == 0)

    tried = variants(clip_lengths(600, 0.05, 30))
    for lengths in ([1111], [44100 * 16], [44100 * 201 + 1, 1111], clip_lengths(700, 0.03, 0.5)):
        assert variants(lengths) <= tried


def test_the_emulation_shows_why_sums_are_drained():
    torch.manual_seed(0)
    weight, x, errors = torch.rand(16, 4096), torch.rand(16, 4096), []
    for depth in (64, 4096):
        kernels = TritonKernels(
            Launcher(x.device, BlockSizes(depth=depth, fit_to_input=True)), "fp32", 1 << 30
        )
        with emulate.tensor_cores():
            errors.append(
                float((kernels.linear(weight)(x) / (x.double() @ weight.double().T) - 1).abs().max())
            )
    assert errors[0] < 1e-6 < 5e-6 < errors[1]


@pytest.mark.parametrize("name", DISTINCT)
def test_emulated_tensor_cores_give_the_publishers_codes(name, tiny_weights):
    """With loud and quiet clips side by side. With so few codes, 99.99% is all of them.

    One frame is allowed for a near-tie.
    """
    settings = CodecSettings(codec_of(name), tiny_weights(name), device="cpu")
    # The interpreter is slow, so each model gets about as much sound as gives it a few dozen frames.
    count, longest = (4, 4000) if codec_of(name) in ("encodec", "dac", "xcodec2") else (6, 9000)
    lengths = np.random.default_rng(0).integers(500, longest, count)
    gains = cycle((1, 1e-4, 1, 30))
    waves = [(sound(n, 16000, n) * next(gains), 16000) for n in lengths]
    codes, features = emulate.compare(settings, waves)
    assert not codes.wrong_shapes
    assert codes.frames > 20 and min(codes.equal) >= codes.frames - 1 and codes.wrong_last_frames <= 1
    assert features is None or features.relative_error < 3e-6
