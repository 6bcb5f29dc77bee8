"""Encoding several windows at once, each on a thread of its own, which is called a lane.

On a CPU each lane has one core, which scales better than splitting every small product. On a GPU there are
two lanes, each with a CUDA stream, so that one's copies and host work overlap the other's compute.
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
from wdsproc.runtime.usage import RANK, SHARDS, WORKERS, WRITING, DeviceMeter
from wdsproc.runtime.windows import Window
from wdsproc.tokenizing.capacity import max_pool_bytes

_GPU_LANES = 2
_CPU_SECONDS_PER_LANE = 500  # With more sound in flight, very long clips take turns, which bounds memory.
_WAITING_WINDOWS_PER_LANE = 8  # This many finished windows may wait for an earlier one.
_EVENT_BYTES = 2048  # Python needs about this much for an event, so samples without sound count too.


def encode_windows(
    windows: Iterable[Window | None], encoder: Encoder, meter: DeviceMeter
) -> Generator[Window | None, None, None]:
    """Yield the windows in their order, with tokens in place of their waves.

    None passes through. It says that the input has stalled, so a batch that is not full then goes to a lane
    if one is free. Before each step that may wait, the `meter` is told what the device would be waiting for.
    """
    with closing(_Lanes(encoder, meter)) as lanes:
        gpus = torch.cuda.device_count() if encoder.on_gpu else 1
        max_bytes = max_pool_bytes(gpus)
        batch = _Batch(encoder)
        for window in windows:
            meter.set_idle_cause(RANK)
            if window:
                meter.note_window(window.worker_times)
                batch.add(window)
                is_due = not batch.wants_more(max_bytes)
            else:
                meter.set_idle_cause(WRITING)
                yield None
                is_due = lanes.has_free_lane()
            if is_due and batch.windows:
                lanes.submit(batch)
                batch = _Batch(encoder)
            yield from lanes.collect_until(lanes.has_room, idle_cause=RANK)
            meter.set_idle_cause(WORKERS)
        if batch.windows:
            lanes.submit(batch)
        yield from lanes.collect_until(lanes.is_empty, idle_cause=SHARDS)
        meter.set_idle_cause(WRITING)


class _Batch:
    """What a lane encodes in one call: one window, or a pool of windows for a codec that needs many clips."""

    def __init__(self, encoder: Encoder) -> None:
        self.windows: list[Window] = []
        self.seconds = 0.0
        self._encoder = encoder
        self._clip_count = 0
        self._bytes = 0
        self._sounds: list[WindowAudio] = []

    def add(self, window: Window) -> None:
        """Add a window and take its waves from it, so that the worker can have its shared memory back."""
        assert window.waves is not None
        window.started = time.time()
        self.windows.append(window)
        self._sounds.append(self._encoder.take_window(window.waves))
        self.seconds += window.seconds
        self._clip_count += len(window.waves.lengths)
        self._bytes += window.waves.samples.nbytes + window.member_bytes
        event_count = len(window.events) + len(window.draft or ())
        self._bytes += _EVENT_BYTES * event_count
        window.waves = None

    def wants_more(self, max_bytes: float) -> bool:
        """Tell whether the batch should wait for another window. A batch without sound never waits."""
        if self._clip_count == 0 or self._bytes >= max_bytes:
            return False
        return self._encoder.wants_more(self._clip_count, self.seconds)

    def encode(self, meter: DeviceMeter) -> None:
        """Give each window its tokens. This runs on a lane."""
        with meter.lane_at_work():
            tokens_by_window = self._encoder.encode(self._sounds)
        self._sounds.clear()
        for window, tokens in zip(self.windows, tokens_by_window, strict=True):
            window.tokens = tokens


class _Lanes:
    """The threads that encode, and the batches that they have been given, in order."""

    def __init__(self, encoder: Encoder, meter: DeviceMeter) -> None:
        self._encoder = encoder
        self._meter = meter
        self._callers_threads = torch.get_num_threads()
        if not encoder.thread_safe:
            self._lane_count = 1
        elif encoder.on_gpu:
            self._lane_count = _GPU_LANES
        else:
            self._lane_count = self._callers_threads
        self._executor = ThreadPoolExecutor(
            max_workers=self._lane_count, thread_name_prefix="wdsproc-lane", initializer=self._prepare_lane
        )
        self._submitted: deque[tuple[Future[None], _Batch]] = deque()
        keep_freed_memory()
        meter.start(lanes_needed=1 if encoder.on_gpu else self._lane_count)

    def submit(self, batch: _Batch) -> None:
        future = self._executor.submit(batch.encode, self._meter)
        self._submitted.append((future, batch))

    def has_free_lane(self) -> bool:
        return len(self._find_unfinished()) < self._lane_count

    def is_empty(self) -> bool:
        return not self._submitted

    def has_room(self) -> bool:
        """Tell whether to take another window. On a CPU, one that would wait is better left unclaimed."""
        unfinished = self._find_unfinished()
        max_unfinished = self._lane_count
        if self._encoder.copies_waves:  # A waiting batch then holds none of a worker's shared memory.
            max_unfinished += 1
        if len(unfinished) >= max_unfinished:
            return False
        if not self._encoder.on_gpu and sum(unfinished.values()) >= self._lane_count * _CPU_SECONDS_PER_LANE:
            return False
        waiting_windows = sum(
            len(batch.windows) for future, batch in self._submitted if future not in unfinished
        )
        return waiting_windows < _WAITING_WINDOWS_PER_LANE * self._lane_count

    def collect_until(self, is_enough: Callable[[], bool], idle_cause: str) -> Iterator[Window]:
        """Yield the encoded windows in order, and wait for more until `is_enough` says so.

        While this waits, the time of idle lanes is booked to `idle_cause`.
        """
        while True:
            unfinished = self._find_unfinished()
            oldest_is_done = bool(self._submitted) and self._submitted[0][0] not in unfinished
            if oldest_is_done:
                future, batch = self._submitted.popleft()
                future.result()  # This raises the lane's exception, if it had one.
                self._meter.set_idle_cause(WRITING)
                yield from batch.windows
            elif is_enough():
                return
            else:
                self._meter.set_idle_cause(idle_cause)
                wait(unfinished, return_when=FIRST_COMPLETED)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(self._callers_threads)  # A lane has changed the default for new threads.

    def _find_unfinished(self) -> dict[Future[None], float]:
        """Return the seconds of sound in each batch that is not done, by its future."""
        return {future: batch.seconds for future, batch in self._submitted if not future.done()}

    def _prepare_lane(self) -> None:
        """Set torch up in a new lane's thread: its number of threads, and on a GPU its own stream."""
        encoder = self._encoder
        # torch resets a new thread to the process's default at its first call, so that call must come first.
        torch.get_num_threads()
        # torch's threads spin between calls. Beside a GPU they would take the cores of the workers.
        if encoder.thread_safe or encoder.on_gpu:
            torch.set_num_threads(1)
        else:
            torch.set_num_threads(self._callers_threads)
        torch.set_flush_denormal(encoder.thread_safe)  # Subnormal numbers slow an Intel CPU many times over.
        if encoder.device.type == "cuda":
            torch.cuda.set_device(encoder.device)
            torch.cuda.synchronize()  # The weights were copied on another stream.
            torch.cuda.set_stream(torch.cuda.Stream())
