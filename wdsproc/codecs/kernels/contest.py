"""The trial's child: a codec with its own weights, on torch's kernels, on Triton's, and with each design."""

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
from wdsproc.codecs.kernels.designs import DESIGNS, trying
from wdsproc.codecs.kernels.trial import KEPT, PASSED
from wdsproc.codecs.settings import DEFAULT_CODEBOOKS, CodecSettings
from wdsproc.samples.arrays import Waves

_TOLERANCE = 1e-3  # the promise, for the share of codes and for the error of features alike
_CLEARLY_FASTER = 0.99
_WINDOWS = 4  # as in a job, kernels that can pool them for an LSTM may


class _Result(NamedTuple):
    arrays: Sequence[np.ndarray]
    seconds: float
    steady: bool
    fitting: Collection[str] = ()


class _Standard(NamedTuple):
    """The right arrays, and how far from them a contestant may be."""

    arrays: Sequence[np.ndarray]
    tolerance: float

    def fault_of(self, result: _Result, seconds_to_beat: float) -> str | None:
        if not result.steady:
            return "gave other results each time"
        found = distance(result.arrays, self.arrays)
        if not found <= self.tolerance:
            return f"differed from them by {found:.2%}"
        if result.seconds > _CLEARLY_FASTER * seconds_to_beat:
            return f"took {result.seconds / seconds_to_beat:.2f} times as long"
        return None


def hold_contest(settings: str) -> None:
    with open(os.dup(1), "w", errors="replace") as parent:
        os.dup2(2, 1)  # Triton prints the code that it could not compile
        say = partial(print, file=parent, flush=True)
        try:
            for line in judge(CodecSettings(**json.loads(settings)), alive=say):
                say(line)
        except Exception as error:  # whatever it is, the job goes on without Triton
            say(_failure(error))
    sys.stderr.flush()
    os._exit(0)  # a spoiled CUDA context may not shut down


def judge(settings: CodecSettings, alive: Callable[[], None]) -> Iterator[str]:
    """Give the lines of the verdict: on the plain kernels against torch's, and then on each design.

    A design is added to those that were kept before it, and must make the whole encoder faster.
    """
    waves = sound(0.5 if settings.device == "cpu" else GPU_WINDOW_SECONDS)

    def on_triton(designs: Sequence[str]) -> _Result:
        with trying(designs):
            return _run(replace(settings, kernels="triton"), waves, alive)

    best = on_triton([])
    theirs = _run(replace(settings, kernels="torch"), waves, alive)
    standard = _standard(settings, theirs, lambda other: _run(other, waves, alive))
    fault = standard.fault_of(best, theirs.seconds)
    yield fault or PASSED
    if fault:
        return

    kept: list[str] = []
    for design in DESIGNS:
        if design not in best.fitting:
            continue
        try:
            result = on_triton([*kept, design])
        except Exception as error:  # such as a Triton that is too old for it
            yield f"{design}: {_failure(error)}"
            continue
        fault = standard.fault_of(result, best.seconds)
        if fault:
            yield f"{design}: {fault}"
            continue
        yield f"{design}: {KEPT}, as it took {result.seconds / best.seconds:.2f} times as long"
        kept.append(design)
        best = result


def _standard(settings: CodecSettings, theirs: _Result, run: Callable[[CodecSettings], _Result]) -> _Standard:
    """At a lower precision, Triton's kernels may stray from fp32 about as far as torch's do in tf32.

    That is their arithmetic at bf16 too, where torch's own error is so large that it would hide a fault.
    """
    truth = rough = theirs
    if settings.precision != "fp32":
        truth = run(replace(settings, kernels="torch", precision="fp32"))
    if settings.precision == "bf16" and settings.device != "cpu":
        rough = run(replace(settings, kernels="torch", precision="tf32"))
    return _Standard(truth.arrays, max(_TOLERANCE, 2 * distance(rough.arrays, truth.arrays)))


def _failure(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # A compiler's message begins with the place, and ends with the cause.
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"failed ({type(error).__name__}: {line[:200]})"


def sound(seconds: float) -> list[Wave]:
    """A voice of sorts, in clips from a twentieth of a second to 30 s, at two rates."""
    random = np.random.default_rng(0)
    waves: list[Wave] = []
    while seconds > 0:
        length = max(min(30 * random.uniform() ** 2, seconds), 0.05) if waves else 0.05
        rate = (44100, 16000)[len(waves) % 2]
        times, knots = np.arange(int(length * rate)) / rate, np.arange(0, length + 0.1, 0.1)
        pitch, colour, level = (np.interp(times, knots, row) for row in random.uniform(size=(3, len(knots))))
        phase = (np.cumsum(90 + 170 * pitch) / rate % 1 * 2 * np.pi).astype(np.float32)
        voice = np.sin(phase + 6 * colour * np.sin(phase)) + 0.1 * random.standard_normal(len(times))
        waves.append(((0.3 * level * voice).astype(np.float32), rate))
        seconds -= length
    return waves


def distance(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """The share of codes that differ, or the worst clip's relative error.

    A near-tie changes all the later codebooks of its frame, so only the first ones count.
    """
    pairs = list(zip(ours, theirs, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return 1.0
    if ours[0].dtype.kind == "f":
        wide = [(a.astype(np.float32), b.astype(np.float32)) for a, b in pairs]
        return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in wide]))
    return float(np.concatenate([(a != b)[:DEFAULT_CODEBOOKS] for a, b in pairs], 1).mean())


def _run(settings: CodecSettings, waves: Sequence[Wave], alive: Callable[[], None]) -> _Result:
    encoder = Encoder([settings])
    alive()
    window, times, steady = encoder.take(Waves.of(waves)), [], True
    ((first,),) = encoder.encode([window])
    windows = [window] * (1 if settings.device == "cpu" else _WINDOWS)
    for _ in range(1 if settings.device == "cpu" else 3):
        alive()
        began = time.perf_counter()
        again = encoder.encode(windows)
        times.append(time.perf_counter() - began)
        steady &= all(np.array_equal(tokens.whole, first.whole) for (tokens,) in again)
    (kernels,) = encoder.kernels()
    return _Result(first.of_each_clip(), min(times), steady, kernels.fitting)
