"""Encoding several windows at once, each on a thread of its own.

On a CPU each lane has one core, which scales better than splitting every small product. On a GPU
there are two, each with a CUDA stream, so that one's copies and host work overlap the other's compute.
A GPU's lanes only encode. The caller's thread copies the sound for them, and keeps one batch waiting.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import torch

from wdsproc.codecs.devices import keep_freed_memory
from wdsproc.codecs.encoder import Encoder, Sound
from wdsproc.folder.streams import token_field
from wdsproc.runtime.windows import Window
from wdsproc.samples.events import Clip, Sample
from wdsproc.tokenizing.capacity import pool_bytes

_GPU_LANES = 2
_CPU_SECONDS_PER_LANE = 500  # in flight; very long clips then take turns, which bounds memory
_WAITING_PER_LANE = 8  # finished windows that wait for an earlier one
_EVENT_BYTES = 2048  # about what Python needs for one, so that samples without sound count too


class _Load:
    """What a lane encodes in one call: a window, or a pool of them for a codec that needs many clips."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.windows: list[Window] = []
        self.seconds, self._bytes = 0.0, 0
        self._sounds: list[Sound] = []
        self._places: list[tuple[Sample, str]] = []

    def add(self, window: Window) -> None:
        window.started, waves = time.time(), []
        for sample in window.events:
            if isinstance(sample, Sample):
                for field, (wave, samples, rate, channels) in sample.clips.items():
                    waves.append((wave, rate))
                    self._places.append((sample, field))
                    sample.clips[field] = Clip(None, samples, rate, channels)
        self._sounds.append(self.encoder.take(waves))
        self.windows.append(window)
        self.seconds += window.seconds
        self._bytes += sum(wave.nbytes for wave, _ in waves) + window.size + _EVENT_BYTES * len(window.events)

    def wants_more(self, most_bytes: float) -> bool:
        clips = len(self._places)
        return clips > 0 and self._bytes < most_bytes and self.encoder.wants_more(clips, self.seconds)

    def encode(self) -> None:
        results = self.encoder.encode(self._sounds)
        self._sounds.clear()
        for info, arrays in zip(self.encoder.infos, results, strict=True):
            axis = info.axes.index("frames")
            for (sample, field), array in zip(self._places, arrays, strict=True):
                name = token_field(field, info.name)
                sample.arrays[name], sample.frames[name] = array, array.shape[axis]


def encode_windows(
    incoming: Iterable[Window | None], encoder: Encoder
) -> Generator[Window | None, None, None]:
    """The windows in their order, their samples now holding arrays. None passes through.

    None also says that the input has stalled, so a pool that is not full goes to a lane if one is free.
    """
    threads, on_gpu = torch.get_num_threads(), encoder.device.type == "cuda"
    lanes = 1 if not encoder.thread_safe else _GPU_LANES if on_gpu else threads
    most = lanes + encoder.copies_waves  # a CPU is slow enough that a waiting window is better left unclaimed
    budget = float("inf") if on_gpu else lanes * _CPU_SECONDS_PER_LANE
    most_bytes = pool_bytes(torch.cuda.device_count() if on_gpu else 1)
    keep_freed_memory()

    def begin_lane() -> None:
        torch.set_num_threads(1 if encoder.thread_safe else threads)
        torch.set_flush_denormal(encoder.thread_safe)  # subnormals slow an Intel CPU many times over
        if on_gpu:
            torch.cuda.set_device(encoder.device)
            torch.cuda.synchronize()  # the weights were copied on another stream
            torch.cuda.set_stream(torch.cuda.Stream())

    pool = ThreadPoolExecutor(lanes, "wdsproc-lane", begin_lane)
    pending: deque[tuple[Future[None], _Load]] = deque()
    batch = _Load(encoder)
    try:
        for window in incoming:
            if window:
                batch.add(window)
                due = not batch.wants_more(most_bytes)
            else:
                yield None
                due = sum(not future.done() for future, _ in pending) < lanes
            if due and batch.windows:
                pending.append((pool.submit(batch.encode), batch))
                batch = _Load(encoder)
            while True:
                running = {future: each.seconds for future, each in pending if not future.done()}
                if pending and pending[0][0] not in running:
                    yield from _finished(*pending.popleft())
                    continue
                waiting = sum(len(each.windows) for future, each in pending if future not in running)
                busy = len(running) >= most or sum(running.values()) >= budget
                if not busy and waiting < _WAITING_PER_LANE * lanes:
                    break
                wait(running, return_when=FIRST_COMPLETED)
        if batch.windows:
            pending.append((pool.submit(batch.encode), batch))
        while pending:
            yield from _finished(*pending.popleft())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(threads)


def _finished(future: Future[None], batch: _Load) -> list[Window]:
    future.result()
    return batch.windows
