"""How busy a rank's device was, and what it waited for.

The rank keeps a clock of the device's idle time, and books each part of it to what it was doing then.
While it waited for its workers, each of them was reading, decoding, or without a shard.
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
CAUSES = ("decoding", "reading", "shards", "writing", "rank")
WORKERS = "workers"  # which is shared out among the first three causes


class Usage(Struct):
    """Seconds of one rank's device: those in which it had work, and by cause those in which it had none."""

    busy: float = 0.0
    waited: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        return self.busy + sum(self.waited.values())


def shares_of_time(ranks: Sequence[Usage]) -> dict[str, Any] | None:
    """Sum up all ranks. One that ended before the last had run out of shards."""
    longest = max((rank.seconds for rank in ranks), default=0.0)
    if not longest:
        return None
    total = longest * len(ranks)
    waited = {cause: sum(rank.waited.get(cause, 0.0) for rank in ranks) for cause in CAUSES}
    waited["shards"] += sum(longest - rank.seconds for rank in ranks)
    return {
        "busy": sum(rank.busy for rank in ranks) / total,
        "waited_for": {cause: seconds / total for cause, seconds in waited.items()},
    }


class WorkerClock:
    """Two stages of a loader worker, which note in each window what its time went on."""

    def __init__(self) -> None:
        self._reading = 0.0

    def time_reading(self, events: Iterable[T]) -> Iterator[T]:
        """Count the time that the stages before this one take."""
        began = time.perf_counter()
        for event in events:
            self._reading += time.perf_counter() - began
            yield event
            began = time.perf_counter()

    def stamp(self, windows: Iterable[Window]) -> Iterator[Window]:
        """Give each window its `effort`. Reading that kept the processor at work counts as decoding."""
        began = time.perf_counter()
        computed = time.thread_time()
        for window in windows:
            seconds = time.perf_counter() - began
            off_the_processor = max(seconds - (time.thread_time() - computed), 0.0)
            reading = min(self._reading, off_the_processor)
            window.effort = WorkerTimes(worker=os.getpid(), reading=reading, decoding=seconds - reading)
            self._reading = 0.0
            yield window
            began = time.perf_counter()
            computed = time.thread_time()


class DeviceMeter:
    """`workers` is how many the rank would start if there were enough shards."""

    def __init__(self, workers: int = 0) -> None:
        self._workers = max(workers, 1)
        self._lock = threading.Lock()
        self._lanes_needed = 1
        self._lanes_at_work = 0
        self._last_tick: float | None = None
        self._cause = WORKERS
        self._busy = 0.0
        self._idle: dict[str, float] = defaultdict(float)
        self._efforts = {"reading": 0.0, "decoding": 0.0}
        self._idle_at_last_window: dict[int, float] = {}  # by worker

    def start(self, lanes_needed: int) -> None:
        """Start the clock. The device is fully busy while that many lanes work."""
        self._lanes_needed = lanes_needed
        self._last_tick = time.perf_counter()

    def rank_turns_to(self, cause: str) -> None:
        """Book idle time to this cause from now on."""
        with self._lock:
            self._tick()
            self._cause = cause

    def received(self, effort: WorkerTimes) -> None:
        """Note that a worker has sent a window, and so had work until now."""
        self._efforts["reading"] += effort.reading
        self._efforts["decoding"] += effort.decoding
        self._idle_at_last_window[effort.worker] = self._idle[WORKERS]

    @contextmanager
    def lane_at_work(self) -> Iterator[None]:
        self._add_lanes(1)
        try:
            yield
        finally:
            self._add_lanes(-1)

    def stop(self) -> Usage:
        """Stop the clock, and share out the time in which the rank waited for its workers."""
        self.rank_turns_to(WORKERS)
        self._last_tick = None
        waited = {cause: self._idle[cause] for cause in CAUSES}
        with_work = min(sum(self._idle_at_last_window.values()) / self._workers, self._idle[WORKERS])
        for cause, seconds in self._efforts.items():
            waited[cause] += with_work * seconds / (sum(self._efforts.values()) or 1)
        waited["shards"] += self._idle[WORKERS] - with_work
        return Usage(busy=self._busy, waited=waited)

    def _add_lanes(self, change: int) -> None:
        with self._lock:
            self._tick()
            self._lanes_at_work += change

    def _tick(self) -> None:
        if self._last_tick is None:
            return
        now = time.perf_counter()
        seconds = now - self._last_tick
        busy = seconds * min(self._lanes_at_work / self._lanes_needed, 1)
        self._busy += busy
        self._idle[self._cause] += seconds - busy
        self._last_tick = now
