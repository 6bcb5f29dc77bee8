"""The encoder alone: its speed on one lane, and the time of each layer that a Triton kernel runs."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from wdsproc.codecs.encoder import Encoder, Wave
from wdsproc.samples.arrays import Waves

REST = "torch's kernels, copies and gaps"
_SHAPE = ("channels", "hidden", "width", "taps", "stride", "entries")

Timer = Callable[[], float]
"""Gives a launch's seconds, once the device has caught up."""


class LayerTime(NamedTuple):
    name: str
    launches: int
    seconds: float


def time_encoder(encoder: Encoder, waves: Sequence[Wave]) -> tuple[float, list[LayerTime]]:
    """Return the median seconds for these clips, and the layers of one more run, the slowest first."""
    window = encoder.take_window(Waves.from_clips(waves))

    def encode() -> float:
        began = time.perf_counter()
        encoder.encode([window])
        return time.perf_counter() - began

    if encoder.on_gpu:
        encode()  # which may have to compile
    seconds = statistics.median(encode() for _ in range(3 if encoder.on_gpu else 1))
    if encoder.list_kernels()[0].name != "triton":
        return seconds, []
    with _timed_launches(encoder.on_gpu) as timers:
        whole = encode()
    layers = [LayerTime(name, len(each), sum(timer() for timer in each)) for name, each in timers.items()]
    layers.append(LayerTime(REST, 0, whole - sum(layer.seconds for layer in layers)))
    return seconds, sorted(layers, key=lambda layer: -layer.seconds)


@contextmanager
def _timed_launches(on_gpu: bool) -> Iterator[dict[str, list[Timer]]]:
    """Time each launch inside, by the name of its layer. All steps of an LSTM's block count as one launch."""
    from wdsproc.codecs.kernels.triton.launcher import Launcher

    timers: dict[str, list[Timer]] = defaultdict(list)
    launch = Launcher.launch
    repeat = Launcher.repeat

    def timed_launch(self: Launcher, kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> Any:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        with _timing(timers[_layer_name(kernel, given)], on_gpu):
            return launch(self, kernel, grid, *arguments, **constants)

    def timed_steps(self: Launcher, kernel: Any, launches: Any, **constants: Any) -> None:
        with _timing(timers["LSTM steps"], on_gpu), mock.patch.object(Launcher, "launch", launch):
            repeat(self, kernel, launches, **constants)

    with mock.patch.multiple(Launcher, launch=timed_launch, repeat=timed_steps):
        yield timers


@contextmanager
def _timing(timers: list[Timer], on_gpu: bool) -> Iterator[None]:
    """Add a timer for what is launched inside. A GPU takes the time itself, as it runs behind the host."""
    if on_gpu:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        timers.append(lambda: start.elapsed_time(end) / 1000)
    else:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        timers.append(lambda: seconds)


def _layer_name(kernel: Any, given: dict[str, Any]) -> str:
    """Name the kernel, and the sizes that tell one layer from another."""
    sizes = {name.lower(): value for name, value in given.items() if isinstance(value, int)}
    return ", ".join([kernel.fn.__name__, *(f"{name} {sizes[name]}" for name in _SHAPE if name in sizes)])
