"""Run the kernels in Triton's interpreter with a tensor core's arithmetic, beside the publisher's model.

The interpreter rounds its sums properly, which a tensor core does not. Here each 16 exact products are added
to the running sum, and that is then cut to 24 bits. This is a model of the hardware, not a measurement of it.
HuBERT's features are compared as units, with 500 of the publisher's own frames for centroids.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from benchmarks import jobs
from benchmarks.common import SPEECH, print_table
from triton.runtime import interpreter

from devkit.shapes import codec_of
from wdsproc.codecs.encoder import Encoder, Wave
from wdsproc.codecs.settings import CodecSettings
from wdsproc.inspecting.verifying import Agreement

LEAST_SHARE = 0.9999
SECONDS = {"mimi": 250, "encodec": 70, "speechtokenizer": 70, "hubert": 100}  # over an hour in all
_SECONDS_OF_OTHERS = 20
_TERMS = 16
_KEPT_BITS = -1 << 29  # of a float64's 53
_CACHED_VALUES = 1 << 15


def truncating_dot(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
    left, right, sums = (torch.from_numpy(np.array(x)).double().contiguous() for x in (a, b, total))
    rows, slabs = max(_CACHED_VALUES // b.shape[1], 16), right.split(_TERMS)
    for part, out in zip(left.split(rows), sums.split(rows), strict=True):
        for terms, slab in zip(part.split(_TERMS, 1), slabs, strict=True):
            out.addmm_(terms, slab).view(torch.int64).bitwise_and_(_KEPT_BITS)
    return sums.float().numpy()


def tensor_cores() -> AbstractContextManager[Any]:
    def dot(_: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
        assert a.data.dtype == b.data.dtype == np.float16
        return interpreter.TensorHandle(truncating_dot(a.data, b.data, total.data), total.dtype.scalar)

    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot)


def compare(settings: CodecSettings, waves: Sequence[Wave]) -> tuple[Agreement, Agreement | None]:
    """Of the codes, and of the features that they come from where those can be had."""
    with tensor_cores():
        (ours,) = Encoder([replace(settings, kernels="triton")])(waves)
    (theirs,) = Encoder([replace(settings, engine="reference")])(waves)
    if ours[0].dtype.kind != "f":
        return _agreement(ours, theirs), None
    frames = np.concatenate(theirs).astype(np.float64)
    centroids = frames[:: max(len(frames) // 500, 4)][:500]
    ours_units, their_units = (
        [(x @ centroids.T - (centroids**2).sum(1) / 2).argmax(1)[None] for x in side]
        for side in (ours, theirs)
    )
    return _agreement(ours_units, their_units), _agreement(ours, theirs)


def _agreement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Agreement:
    found = Agreement()
    for pair in zip(ours, theirs, strict=True):
        found.add(*pair)
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_codecs_flag(parser)
    parser.add_argument("--speech", type=Path, default=SPEECH, help="a folder with shards named en-*.tar")
    parser.add_argument("--seconds", type=float, help="of speech, in place of each codec's own amount")
    parser.add_argument("--longest", type=float, default=20, help="longer clips are left out")


def run(arguments: argparse.Namespace) -> bool:
    clips = [clip for clip in jobs.speech_clips(arguments) if len(clip) <= arguments.longest * jobs.RATE]
    clips.insert(0, clips.pop(int(np.argmax([len(clip) for clip in clips]))))  # an LSTM's error may grow
    ends = np.cumsum([len(clip) / jobs.RATE for clip in clips])
    good = []
    print(f"The longest clip lasts {ends[0]:.1f} s\n")

    def rows(scratch: Path) -> Iterator[tuple[str, ...]]:
        for name in arguments.codecs:
            last = min(
                int(ends.searchsorted(arguments.seconds or SECONDS.get(name, _SECONDS_OF_OTHERS))),
                len(clips) - 1,
            )
            settings = CodecSettings(codec_of(name), jobs.weights_for(name, scratch), device="cpu")
            codes, features = compare(settings, [(clip, jobs.RATE) for clip in clips[: last + 1]])
            good.append(codes.passes and (codes.share or 0) >= LEAST_SHARE)
            figures = (
                f"{codes.frames * len(codes.equal):,}",
                jobs.in_words(codes),
                jobs.in_words(features) if features else "",
            )
            yield name, f"{ends[last]:.0f}", *figures, "ok" if good[-1] else "FAILED"

    with tempfile.TemporaryDirectory() as scratch:
        print_table(("Codec", "Seconds", "Codes", "Equal", "Features", "Result"), rows(Path(scratch, "run")))
    return all(good)
