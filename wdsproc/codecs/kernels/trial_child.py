"""The trial's child process.

It runs the job's codec, with the job's weights, on Triton's plain kernels, on torch's kernels, and then with
each design. It prints the verdict, in the format of `verdict.py`, for `trial.py` to read.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wdsproc.codecs.encoder import GPU_WINDOW_SECONDS, Encoder, Wave
from wdsproc.codecs.kernels.designs import DESIGNS, force_designs
from wdsproc.codecs.kernels.verdict import PASSED, Fault, describe_kept
from wdsproc.codecs.settings import DEFAULT_CODEBOOKS, CodecSettings
from wdsproc.samples.arrays import Waves

_TOLERANCE = 1e-3  # wdsproc promises this, for the share of codes and for the error of features alike.
_MAX_TIME_RATIO = 0.99  # Kernels count as faster only if they are clearly so.
_GPU_WINDOWS = 4  # As in a job, kernels that can pool several windows for an LSTM may do so.
_GPU_REPEATS = 3
_SHORTEST_CLIP_SECONDS = 0.05
_LONGEST_CLIP_SECONDS = 30
_RATES = (44100, 16000)

Heartbeat = Callable[[], None]
"""Tells the parent that the child has not stalled."""


class _Measurement(NamedTuple):
    """What one choice of kernels has made of the generated clips."""

    arrays: Sequence[np.ndarray]  # each clip's codes or features
    seconds: float  # the best time of the repeats
    repeatable: bool  # whether every repeat gave the same arrays
    applicable_designs: Collection[str] = ()


class _Reference(NamedTuple):
    """The right arrays, and how far from them Triton's may be."""

    arrays: Sequence[np.ndarray]
    tolerance: float

    def find_objection(self, measurement: _Measurement, seconds_to_beat: float) -> str | None:
        """Say why the measured kernels must not be used, or return None if they are right and faster."""
        if not measurement.repeatable:
            return "gave other results each time"
        distance = measure_distance(measurement.arrays, self.arrays)
        if not distance <= self.tolerance:  # This also catches NaN.
            return f"differed from them by {distance:.2%}"
        if measurement.seconds > _MAX_TIME_RATIO * seconds_to_beat:
            return f"took {measurement.seconds / seconds_to_beat:.2f} times as long"
        return None


def main(settings_json: str) -> None:
    """Print the verdict on these `CodecSettings` to the parent, and end the process."""
    with open(os.dup(1), "w", errors="replace") as parent:
        # Triton prints the code that it could not compile, so all other output goes to standard error.
        os.dup2(2, 1)
        tell_parent = partial(print, file=parent, flush=True)
        try:
            settings = CodecSettings(**json.loads(settings_json))
            for line in judge(settings, heartbeat=tell_parent):
                tell_parent(line)
        except Exception as error:  # Whatever the error is, the job goes on without Triton.
            tell_parent(_describe_failure(error))
    sys.stderr.flush()
    os._exit(0)  # A spoiled CUDA context may not shut down.


def judge(settings: CodecSettings, heartbeat: Heartbeat) -> Iterator[str]:
    """Yield the lines of the verdict: on the plain kernels against torch's, and then on each design.

    A design is added to the designs that were kept before it, and must make the whole encoder faster.
    """
    waves = generate_clips(0.5 if settings.device == "cpu" else GPU_WINDOW_SECONDS)

    def measure_triton(designs: Sequence[str]) -> _Measurement:
        with force_designs(designs):
            return _measure(replace(settings, kernels="triton"), waves, heartbeat)

    best = measure_triton([])
    on_torch = _measure(replace(settings, kernels="torch"), waves, heartbeat)
    reference = _make_reference(settings, on_torch, waves, heartbeat)
    objection = reference.find_objection(best, seconds_to_beat=on_torch.seconds)
    if objection:
        yield objection
        return
    yield PASSED

    kept_designs: list[str] = []
    for design in DESIGNS:
        if design not in best.applicable_designs:
            continue
        try:
            candidate = measure_triton([*kept_designs, design])
        except Exception as error:  # Triton may be too old for the design, for example.
            yield f"{design}: {_describe_failure(error)}"
            continue
        objection = reference.find_objection(candidate, seconds_to_beat=best.seconds)
        if objection:
            yield f"{design}: {objection}"
            continue
        yield f"{describe_kept(design)}, as it took {candidate.seconds / best.seconds:.2f} times as long"
        kept_designs.append(design)
        best = candidate


def _make_reference(
    settings: CodecSettings, on_torch: _Measurement, waves: Sequence[Wave], heartbeat: Heartbeat
) -> _Reference:
    """Take the right arrays from torch's kernels in fp32, and decide how far Triton's may stray from them.

    At a lower precision, Triton's kernels may stray about as far as torch's do in tf32. That is Triton's
    arithmetic at bf16 too, where torch's own error is so large that it would hide a fault.
    """
    accurate = on_torch
    if settings.precision != "fp32":
        accurate = _measure(replace(settings, kernels="torch", precision="fp32"), waves, heartbeat)
    rough = on_torch
    if settings.precision == "bf16" and settings.device != "cpu":
        rough = _measure(replace(settings, kernels="torch", precision="tf32"), waves, heartbeat)
    torch_error = measure_distance(rough.arrays, accurate.arrays)
    return _Reference(arrays=accurate.arrays, tolerance=max(_TOLERANCE, 2 * torch_error))


def _describe_failure(error: Exception) -> str:
    """Report an exception in one line of the verdict."""
    lines = str(error).strip().splitlines() or [""]
    # A compiler's message begins with the place, and ends with the cause. The module tells whose error it
    # is, because importing Triton for its exception classes may be the very thing that failed.
    from_triton = type(error).__module__.startswith("triton")
    cause = lines[-1] if from_triton else lines[0]
    return Fault.FAILED.describe(f"{type(error).__name__}: {cause[:200]}")


def generate_clips(seconds: float) -> list[Wave]:
    """Generate that much of a voice-like sound, in clips of very different lengths and at two rates."""
    random = np.random.default_rng(0)
    waves: list[Wave] = []
    seconds_left = seconds
    while seconds_left > 0:
        if waves:
            drawn_seconds = _LONGEST_CLIP_SECONDS * random.uniform() ** 2
            clip_seconds = max(min(drawn_seconds, seconds_left), _SHORTEST_CLIP_SECONDS)
        else:
            clip_seconds = _SHORTEST_CLIP_SECONDS
        rate = _RATES[len(waves) % len(_RATES)]
        waves.append((_generate_voice(clip_seconds, rate, random), rate))
        seconds_left -= clip_seconds
    return waves


def _generate_voice(seconds: float, rate: int, random: np.random.Generator) -> np.ndarray:
    """Return `[samples]` of a noisy tone whose pitch, timbre and loudness take new values every 0.1 s."""
    times = np.arange(int(seconds * rate)) / rate
    knots = np.arange(0, seconds + 0.1, 0.1)
    knot_values = random.uniform(size=(3, len(knots)))
    pitch, timbre, loudness = (np.interp(times, knots, values) for values in knot_values)
    hertz = 90 + 170 * pitch
    phase = (np.cumsum(hertz) / rate % 1 * 2 * np.pi).astype(np.float32)
    tone = np.sin(phase + 6 * timbre * np.sin(phase))
    noise = 0.1 * random.standard_normal(len(times))
    return (0.3 * loudness * (tone + noise)).astype(np.float32)


def measure_distance(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the share of codes that differ, or for features the worst clip's relative error.

    Each array holds one clip's features, or its `[codebooks, frames]` codes. A near-tie changes all the later
    codebooks of its frame, so only the first codebooks count.
    """
    pairs = list(zip(actual, expected, strict=True))
    if any(array.shape != right.shape for array, right in pairs):
        return 1.0
    if actual[0].dtype.kind == "f":
        errors = []
        for array, right in pairs:
            array = array.astype(np.float32)
            right = right.astype(np.float32)
            errors.append(np.linalg.norm(array - right) / np.linalg.norm(right))
        return float(np.max(errors))
    differences = [(array != right)[:DEFAULT_CODEBOOKS] for array, right in pairs]
    return float(np.concatenate(differences, 1).mean())


def _measure(settings: CodecSettings, waves: Sequence[Wave], heartbeat: Heartbeat) -> _Measurement:
    """Load the codec and encode the clips once, which compiles the kernels. Then time some repeats."""
    encoder = Encoder([settings])
    heartbeat()
    window = encoder.take_window(Waves.from_clips(waves))
    ((first_tokens,),) = encoder.encode([window])  # There is one window, and one codec.

    if settings.device == "cpu":
        windows = [window]
        repeats = 1
    else:
        windows = [window] * _GPU_WINDOWS
        repeats = _GPU_REPEATS
    times = []
    repeatable = True
    for _ in range(repeats):
        heartbeat()
        start = time.perf_counter()
        results = encoder.encode(windows)
        times.append(time.perf_counter() - start)
        if not all(np.array_equal(tokens.whole, first_tokens.whole) for (tokens,) in results):
            repeatable = False

    (kernels,) = encoder.list_kernels()
    return _Measurement(
        arrays=first_tokens.split_by_clip(),
        seconds=min(times),
        repeatable=repeatable,
        applicable_designs=kernels.applicable_designs,
    )
