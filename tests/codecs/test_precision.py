"""TF32 is as `--precision` says while a codec runs, and as the caller had it afterwards."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import backends

from devkit.models import clips_of, engines
from wdsproc.codecs.precision import use_precision

CUDA = torch.device("cuda")
CALLERS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.enable_cudnn_sdp(False)",
]
pytestmark = pytest.mark.skipif(not hasattr(backends, "fp32_precision"), reason="needs torch 2.9's switches")


def in_tf32():
    return [
        each.fp32_precision == "tf32"
        for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    ]


def all_switches():
    def read(switch):
        try:
            return eval(switch)
        except RuntimeError:  # torch refuses to read the older ones once they disagree with the newer
            return None

    parts = ("", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn", ".mkldnn.matmul")
    older = (
        "backends.cudnn.allow_tf32",
        "backends.cuda.matmul.allow_tf32",
        "torch.get_float32_matmul_precision()",
    )
    newer = (f"backends{part}.fp32_precision" for part in parts)
    return [read(switch) for switch in (*newer, *older, "backends.cuda.cudnn_sdp_enabled()")]


def forked(function, *arguments):
    """The switches cannot be put back to never having been set."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def around(caller, precision, foreign):
    exec(caller)
    before = all_switches()
    with use_precision(precision, CUDA, foreign):
        inside = in_tf32()
    return before, inside, all_switches()


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("foreign", [False, True])
def test_inside_as_asked_and_afterwards_as_before(caller, precision, foreign):
    before, inside, after = forked(around, caller, precision, foreign)
    assert inside == [precision == "tf32"] * 3
    assert after == before


def test_a_lane_that_leaves_does_not_switch_under_one_that_stays():
    entered, left, seen, before = threading.Event(), threading.Event(), [], in_tf32()

    def lane():
        with use_precision("tf32", CUDA):
            entered.set()
            left.wait(30)
            seen.append(in_tf32())

    thread = threading.Thread(target=lane)
    with use_precision("tf32", CUDA):
        thread.start()
        assert entered.wait(30)
    left.set()
    thread.join()
    assert seen == [[True] * 3] and in_tf32() == before != seen[0]


def test_a_callers_autocast_changes_no_feature(tiny_weights):
    clips = clips_of([3000], 16000)
    for codec in engines("hubert", tiny_weights("hubert")):
        with torch.autocast("cpu", torch.bfloat16):
            (inside,) = codec.encode(clips)
            assert torch.is_autocast_enabled("cpu")
        assert torch.equal(inside, codec.encode(clips)[0])
