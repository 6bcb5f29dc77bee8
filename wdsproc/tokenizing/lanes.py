"""Encoding several windows at once, each on a thread of its own.

On a CPU each lane has one core, which scales better than splitting every small product. On a GPU
there are two, each with a CUDA stream, so that one's copies and host work overlap the other's compute.
A GPU's lanes only encode. The caller's thread copies the sound for them, and keeps one batch waiting.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing

import torch

from wdsproc.codecs.devices import keep_freed_memory
from wdsproc.codecs.encoder import Encoder, WindowAudio
from wdsproc.runtime.usage import WORKERS, DeviceMeter
from wdsproc.runtime.windows import Window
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
        self.seconds = 0.0
        self._clips = 0
        self._bytes = 0
        self._sounds: list[WindowAudio] = []

    def add(self, window: Window) -> None:
        """Take the window's sound from it."""
        assert window.waves is not None
        window.started = time.time()
        self.windows.append(window)
        self._sounds.append(self.encoder.take(window.waves))
        self.seconds += window.seconds
        self._clips += len(window.waves.lengths)
        self._bytes += window.waves.samples.nbytes + window.size
        self._bytes += _EVENT_BYTES * (len(window.events) + len(window.draft or ()))
        window.waves = None

    def wants_more(self, max_bytes: float) -> bool:
        has_room = self._clips > 0 and self._bytes < max_bytes
        return has_room and self.encoder.wants_more(self._clips, self.seconds)

    def encode(self, meter: DeviceMeter) -> None:
        """Give each window its tokens."""
        with meter.lane_at_work():
            results = self.encoder.encode(self._sounds)
        self._sounds.clear()
        for window, tokens in zip(self.windows, results, strict=True):
            window.tokens = tokens


def encode_windows(
    incoming: Iterable[Window | None], encoder: Encoder, meter: DeviceMeter
) -> Generator[Window | None, None, None]:
    """Give the windows in their order, with tokens in place of their waves. None passes through.

    None also says that the input has stalled, so a pool that is not full goes to a lane if one is free.
    """
    with closing(_Lanes(encoder, meter)) as lanes:
        max_bytes = pool_bytes(torch.cuda.device_count() if encoder.on_gpu else 1)
        load = _Load(encoder)
        for window in incoming:
            meter.rank_turns_to("rank")
            if window:
                meter.received(window.effort)
                load.add(window)
                due = not load.wants_more(max_bytes)
            else:
                meter.rank_turns_to("writing")
                yield None
                due = lanes.one_is_free()
            if due and load.windows:
                lanes.submit(load)
                load = _Load(encoder)
            yield from lanes.finish_until(lanes.has_room, "rank")
            meter.rank_turns_to(WORKERS)
        if load.windows:
            lanes.submit(load)
        yield from lanes.finish_until(lanes.is_empty, "shards")
        meter.rank_turns_to("writing")


class _Lanes:
    """The threads that encode, and the loads that they have been given, in order."""

    def __init__(self, encoder: Encoder, meter: DeviceMeter) -> None:
        self._encoder = encoder
        self._meter = meter
        self._callers_threads = torch.get_num_threads()
        self._count = 1
        if encoder.thread_safe:
            self._count = _GPU_LANES if encoder.on_gpu else self._callers_threads
        self._pool = ThreadPoolExecutor(self._count, "wdsproc-lane", self._begin_lane)
        self._pending: deque[tuple[Future[None], _Load]] = deque()
        keep_freed_memory()
        meter.start(lanes_needed=1 if encoder.on_gpu else self._count)

    def submit(self, load: _Load) -> None:
        self._pending.append((self._pool.submit(load.encode, self._meter), load))

    def one_is_free(self) -> bool:
        return len(self._running()) < self._count

    def is_empty(self) -> bool:
        return not self._pending

    def has_room(self) -> bool:
        """Tell whether to take another window. On a CPU, one that would wait is better left unclaimed."""
        running = self._running()
        finished = sum(len(load.windows) for future, load in self._pending if future not in running)
        if len(running) >= self._count + self._encoder.copies_waves:
            return False
        if not self._encoder.on_gpu and sum(running.values()) >= self._count * _CPU_SECONDS_PER_LANE:
            return False
        return finished < _WAITING_PER_LANE * self._count

    def finish_until(self, enough: Callable[[], bool], cause: str) -> Iterator[Window]:
        """Give the windows that are done, and wait for more until `enough`. Idle lanes wait for `cause`."""
        while True:
            running = self._running()
            if self._pending and self._pending[0][0] not in running:
                future, load = self._pending.popleft()
                future.result()
                self._meter.rank_turns_to("writing")
                yield from load.windows
            elif enough():
                return
            else:
                self._meter.rank_turns_to(cause)
                wait(running, return_when=FIRST_COMPLETED)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(self._callers_threads)  # a lane has changed the default for new threads

    def _running(self) -> dict[Future[None], float]:
        """Return the seconds of sound in each load that is not done."""
        return {future: load.seconds for future, load in self._pending if not future.done()}

    def _begin_lane(self) -> None:
        """torch's threads spin between calls. Beside a GPU they would take the cores of the workers."""
        encoder = self._encoder
        # torch resets a new thread to the process's default at its first call, so that must come first.
        torch.get_num_threads()
        torch.set_num_threads(1 if encoder.thread_safe or encoder.on_gpu else self._callers_threads)
        torch.set_flush_denormal(encoder.thread_safe)  # subnormals slow an Intel CPU many times over
        if encoder.device.type == "cuda":
            torch.cuda.set_device(encoder.device)
            torch.cuda.synchronize()  # the weights were copied on another stream
            torch.cuda.set_stream(torch.cuda.Stream())
