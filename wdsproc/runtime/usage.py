"""Measuring how busy a rank's device was, and what it waited for.

The rank keeps a clock of the device's idle time, and books each part of that time to what the rank was doing
then. While the rank waited for its workers, each of them was reading, decoding, or without a shard.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec import Struct

from wdsproc.runtime.windows import Window, WorkerTimes

T = TypeVar("T")

# The causes of idle time, as a summary names them.
DECODING = "decoding"  # The workers were computing.
READING = "reading"  # The workers were waiting for their input.
SHARDS = "shards"  # No shard was left for a worker, a lane or a rank.
WRITING = "writing"  # The rank was waiting for the publisher.
RANK = "rank"  # The rank's own thread was busy with the next window.
CAUSES = (DECODING, READING, SHARDS, WRITING, RANK)
WORKERS = "workers"  # The rank was waiting for a window. This is shared out among the first three causes.


class Usage(Struct):
    """The seconds in which one rank's device was `busy`, and by cause, the seconds that it `waited`."""

    busy: float = 0.0
    waited: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        return self.busy + sum(self.waited.values())


def summarize_usage(usages: Sequence[Usage]) -> dict[str, Any] | None:
    """Return the shares of all ranks' time for a summary's `device`, or None if no clock has run.

    A rank that ended before the last one had run out of shards.
    """
    longest = max((usage.seconds for usage in usages), default=0.0)
    if not longest:
        return None
    total = longest * len(usages)
    waited = {cause: sum(usage.waited.get(cause, 0.0) for usage in usages) for cause in CAUSES}
    waited[SHARDS] += sum(longest - usage.seconds for usage in usages)
    return {
        "busy": sum(usage.busy for usage in usages) / total,
        "waited_for": {cause: seconds / total for cause, seconds in waited.items()},
    }


class WorkerClock:
    """Provides two stages of a loader worker, which together note in each window what its time went on."""

    def __init__(self) -> None:
        self._reading_seconds = 0.0  # since the last window

    def time_reading(self, events: Iterable[T]) -> Iterator[T]:
        """Pass the events on, and count the time that the stages before this one take."""
        began = time.perf_counter()
        for event in events:
            self._reading_seconds += time.perf_counter() - began
            yield event
            began = time.perf_counter()

    def time_windows(self, windows: Iterable[Window]) -> Iterator[Window]:
        """Give each window its `worker_times`. Reading that kept the processor at work counts as decoding."""
        began = time.perf_counter()
        cpu_began = time.thread_time()
        for window in windows:
            seconds = time.perf_counter() - began
            cpu_seconds = time.thread_time() - cpu_began
            waiting_seconds = max(seconds - cpu_seconds, 0.0)
            reading = min(self._reading_seconds, waiting_seconds)
            window.worker_times = WorkerTimes(worker=os.getpid(), reading=reading, decoding=seconds - reading)
            self._reading_seconds = 0.0
            yield window
            began = time.perf_counter()
            cpu_began = time.thread_time()


class DeviceMeter:
    """The clock of one rank's device. The lanes tell it when they work, and the rank what it is doing.

    `workers` is how many workers the rank would start if there were enough shards.
    """

    def __init__(self, workers: int = 0) -> None:
        self._workers = max(workers, 1)
        self._lock = threading.Lock()
        self._lanes_needed = 1
        self._lanes_at_work = 0
        self._last_tick: float | None = None  # None while the clock is stopped
        self._idle_cause = WORKERS
        self._busy_seconds = 0.0
        self._idle_seconds: dict[str, float] = defaultdict(float)  # by cause
        self._worker_seconds = {READING: 0.0, DECODING: 0.0}  # of all workers together
        # By worker, how long the rank had waited for its workers when this one sent its last window.
        self._waited_at_last_window: dict[int, float] = {}

    def start(self, lanes_needed: int) -> None:
        """Start the clock. The device is fully busy while that many lanes work."""
        self._lanes_needed = lanes_needed
        self._last_tick = time.perf_counter()

    def set_idle_cause(self, cause: str) -> None:
        """Book idle time to this cause from now on."""
        with self._lock:
            self._tick()
            self._idle_cause = cause

    def note_window(self, times: WorkerTimes) -> None:
        """Note that a worker has sent a window, and so had work until now."""
        self._worker_seconds[READING] += times.reading
        self._worker_seconds[DECODING] += times.decoding
        self._waited_at_last_window[times.worker] = self._idle_seconds[WORKERS]

    @contextmanager
    def lane_at_work(self) -> Iterator[None]:
        """Count one more lane as working for the time of the block."""
        self._add_lanes(1)
        try:
            yield
        finally:
            self._add_lanes(-1)

    def stop(self) -> Usage:
        """Stop the clock, and share out the time in which the rank waited for its workers.

        Until its last window a worker was reading or decoding. After that it had no shard.
        """
        self.set_idle_cause(WORKERS)
        self._last_tick = None
        waited = {cause: self._idle_seconds[cause] for cause in CAUSES}
        waited_for_workers = self._idle_seconds[WORKERS]
        mean_until_last_window = sum(self._waited_at_last_window.values()) / self._workers
        while_they_had_work = min(mean_until_last_window, waited_for_workers)
        all_worker_seconds = sum(self._worker_seconds.values()) or 1
        for cause, seconds in self._worker_seconds.items():
            waited[cause] += while_they_had_work * seconds / all_worker_seconds
        waited[SHARDS] += waited_for_workers - while_they_had_work
        return Usage(busy=self._busy_seconds, waited=waited)

    def _add_lanes(self, change: int) -> None:
        with self._lock:
            self._tick()
            self._lanes_at_work += change

    def _tick(self) -> None:
        """Book the time since the last tick: the working lanes' share as busy, and the rest as idle."""
        if self._last_tick is None:
            return
        now = time.perf_counter()
        seconds = now - self._last_tick
        busy_seconds = seconds * min(self._lanes_at_work / self._lanes_needed, 1)
        self._busy_seconds += busy_seconds
        self._idle_seconds[self._idle_cause] += seconds - busy_seconds
        self._last_tick = now
