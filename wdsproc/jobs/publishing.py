"""The last stage: events into tars, and finished tars into the folder."""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.problems import Problem
from wdsproc.jobs.progress import Progress
from wdsproc.jobs.settings import Handler, RunSettings
from wdsproc.jobs.windows import Window
from wdsproc.output.sink import ShardSink, Stamp
from wdsproc.shards.events import Abort, Begin, Dropped, End, Event, Sample
from wdsproc.shards.sources import Source
from wdsproc.shards.stores import Store

_UPLOADS = 2


class Outcome(NamedTuple):
    failure: str | None
    audio_seconds: float


def consult(handler: Handler | None, event: Event, source: Source) -> bool:
    """Whether to go on after this event, which the handler hears of if it is an error."""
    problem = event.problem if isinstance(event, (Dropped, Abort)) else event
    if handler is None or not isinstance(problem, Problem) or problem.severity != "error":
        return True
    return handler(problem.as_error(source.shown))


class Publisher:
    """Syncs and uploads on threads of its own. At most a few shards are on the local disk at a time.

    `existing` names the shards that have an output already.
    """

    def __init__(
        self, store: Store, stamp: Stamp, existing: set[str], settings: RunSettings, progress: Progress
    ) -> None:
        self.store, self.stamp, self.existing = store, stamp, existing
        self.settings, self.progress = settings, progress
        self.outcomes: dict[str, Outcome] = {}
        self._sinks: dict[str, ShardSink] = {}
        self._read: dict[str, float] = {}  # the share of each open shard
        self._retries: dict[str, list[Problem]] = {}
        self._pending: deque[tuple[ShardSink, Future[Outcome]]] = deque()

    def run(self, incoming: Iterable[Window | None]) -> dict[str, Outcome]:
        pool = ThreadPoolExecutor(_UPLOADS, "wdsproc-publish")
        try:
            for window in incoming:
                for event in window.events if window else ():
                    assert window
                    self._take(event, window, pool)
                if window and (sink := self._sinks.get(window.source.name)):
                    sink.staged.file.flush()  # so that the file shows how far the shard has come
                self.progress.advance(open_share=sum(self._read.values()) + len(self._pending))
                self._collect(_UPLOADS)
            self._collect(0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for sink in self._sinks.values():
                sink.close()
            for sink, future in self._pending:
                if future.cancelled():
                    sink.close()
        return self.outcomes

    def _take(self, event: Event, window: Window, pool: ThreadPoolExecutor) -> None:
        source, name = window.source, window.source.name
        if not consult(self.settings.handler, event, source):
            raise WdsprocError(f"the handler stopped the job in {source.shown}")
        if isinstance(event, Begin):
            self._sinks[name] = ShardSink(self.store, source, self.stamp, window.started or time.time())
            for problem in self._retries.get(name, ()):
                self._sinks[name].add(problem)
        elif isinstance(event, (End, Abort)):
            sink = self._sinks.pop(name)
            self._read.pop(name, None)
            if isinstance(event, End) or (event.problem and event.final):
                self._pending.append((sink, pool.submit(self._finish, sink, event)))
                return
            sink.close()
            if event.problem:
                self._retries.setdefault(name, []).append(event.problem)
                self.progress.say(f"{source.shown}: {event.problem.detail}; trying again")
        else:
            self._sinks[name].add(event)
            if isinstance(event, Sample):
                self._read[name] = min(event.offset / source.size, 0.99) if source.size else 0.0
                self.progress.advance(seconds=sum(clip.seconds for clip in event.clips.values()))

    def _finish(self, sink: ShardSink, event: End | Abort) -> Outcome:
        replacing = sink.source.name in self.existing
        failure = (
            event.problem if isinstance(event, Abort) else sink.too_many_rejects(self.settings.max_rejected)
        )
        try:
            if failure is None:
                assert isinstance(event, End)
                sink.publish(event.size, replacing)
                return Outcome(None, sink.seconds)
            sink.fail(failure, replacing)
            return Outcome(str(failure), 0.0)
        except TransferError as error:
            return Outcome(f"transfer_failed: cannot write to {self.store.url}: {error}", 0.0)
        finally:
            sink.close()

    def _collect(self, most_pending: int) -> None:
        while self._pending and (self._pending[0][1].done() or len(self._pending) > most_pending):
            sink, future = self._pending[0]
            self.outcomes[sink.source.name] = outcome = future.result()
            self._pending.popleft()
            self.progress.advance(shards=1, open_share=sum(self._read.values()) + len(self._pending))
            if outcome.failure or sink.damage:
                status = "failed" if outcome.failure else "damaged"
                self.progress.say(f"{sink.source.shown}: {status}: {outcome.failure or sink.damage}")
