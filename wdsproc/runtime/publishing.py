"""The last stage: events into tars, and finished tars into the folder."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.notices import notice
from wdsproc.core.problems import Problem
from wdsproc.folder.sink import Author, ShardSink
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.settings import Handler, RunSettings
from wdsproc.runtime.windows import Window
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store
from wdsproc.tar.events import Abort, Begin, Dropped, End, Event, Sample, problem_of

_LEAST_UPLOADS = 2
_MOST_UNWRITTEN = 4  # windows


class Outcome(NamedTuple):
    failure: str | None
    audio_seconds: float


def consult(handler: Handler | None, event: Event, source: Source) -> bool:
    """Whether to go on after this event, which the handler hears of if it is an error."""
    problem = problem_of(event)
    if handler is None or problem is None or problem.severity != "error":
        return True
    return handler(problem.as_error(source.shown))


class _Scribe:
    """A thread that does all the work on one sink, in order. After a step has failed, so do the rest."""

    def __init__(self, sink: ShardSink) -> None:
        self.sink = sink
        self.thread = ThreadPoolExecutor(1, "wdsproc-write")
        self._last: Future[Any] | None = None

    def then(self, step: Callable[[], Any]) -> Future[Any]:
        def unless_failed(earlier: Future[Any] | None) -> Any:
            try:
                if earlier:
                    earlier.result()
                return step()
            except Exception:
                self.sink.close()
                raise

        self._last = self.thread.submit(unless_failed, self._last)
        return self._last

    def abandon(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        self.sink.close()


class Publisher:
    """Writes, syncs and uploads each shard on a thread of its own, so the caller's is free to feed the codec.

    As many shards may wait for their upload as have been open at once, since a rank's workers tend to end
    theirs together. That bounds the local disk. `existing` names the shards that have an output already.
    When more uploads fail in a row than can be under way at once, it takes no more, and `gave_up` says why.
    """

    def __init__(
        self, store: Store, author: Author, existing: Iterable[str], settings: RunSettings, progress: Progress
    ) -> None:
        self.store, self.author, self.existing = store, author, set(existing)
        self.settings, self.progress = settings, progress
        self._open: dict[str, _Scribe] = {}
        self._read: dict[str, float] = {}  # the share of each open shard
        self._retries: dict[str, list[Problem]] = {}
        self._unwritten: deque[Future[None]] = deque()
        self._pending: deque[tuple[ShardSink, Future[Outcome]]] = deque()
        self._uploads = _LEAST_UPLOADS
        self._cannot_write, self._failed_in_a_row = f"transfer_failed: cannot write to {store.url}: ", 0
        self.gave_up: str | None = None

    def __call__(self, incoming: Iterable[Window | None]) -> Iterator[tuple[str, Outcome]]:
        """Each shard's name and outcome, once it is in the folder."""
        try:
            for window in incoming:
                if window:
                    self._take(window)
                self.progress.advance(open_share=sum(self._read.values()) + len(self._pending))
                yield from self._collect(_MOST_UNWRITTEN, self._uploads)
                if self.gave_up:
                    break
            yield from self._collect(0, 0)
        finally:
            for scribe in self._open.values():
                scribe.abandon()

    def _take(self, window: Window) -> None:
        """Only a window's first event can begin an attempt, and only its last can end one."""
        source, name, events = window.source, window.source.name, window.events
        if (handler := self.settings.handler) and not all(consult(handler, each, source) for each in events):
            raise WdsprocError(f"the handler stopped the job in {source.shown}")
        content = [event for event in events if isinstance(event, (Sample, Dropped, Problem))]
        if isinstance(events[0], Begin):
            self._open[name] = _Scribe(
                ShardSink(self.store, source, self.author, window.started or time.time())
            )
            self._uploads = max(self._uploads, len(self._open))
            content[:0] = self._retries.get(name, ())
        scribe, last = self._open[name], events[-1]
        self._unwritten.append(scribe.then(partial(scribe.sink.add_all, content)))
        if samples := [event for event in content if isinstance(event, Sample)]:
            self._read[name] = min(samples[-1].offset / source.size, 0.99) if source.size else 0.0
            self.progress.advance(seconds=sum(c.seconds for each in samples for c in each.clips.values()))
        if not isinstance(last, (End, Abort)):
            return
        if isinstance(last, End) or (last.problem and last.final):
            self._pending.append((scribe.sink, scribe.then(partial(self._finish, scribe.sink, last))))
        else:
            scribe.then(scribe.sink.close).result()
            if last.problem:
                self._retries.setdefault(name, []).append(last.problem)
                self.progress.say(f"{source.shown}: {last.problem.detail}; trying again")
        self._open.pop(name).thread.shutdown(wait=False)
        self._read.pop(name, None)

    def _finish(self, sink: ShardSink, event: End | Abort) -> Outcome:
        replacing = sink.source.name in self.existing
        failure = (
            event.problem if isinstance(event, Abort) else sink.too_many_rejects(self.settings.max_rejected)
        )
        try:
            if failure is None:
                assert isinstance(event, End)
                sink.publish(event, replacing)
                return Outcome(None, sink.seconds)
            sink.fail(failure, replacing)
            return Outcome(str(failure), 0.0)
        except TransferError as error:
            return Outcome(f"{self._cannot_write}{error}", 0.0)
        finally:
            sink.close()

    def _collect(self, most_unwritten: int, most_pending: int) -> Iterator[tuple[str, Outcome]]:
        while self._unwritten and (self._unwritten[0].done() or len(self._unwritten) > most_unwritten):
            self._unwritten.popleft().result()
        while self._pending and (self._pending[0][1].done() or len(self._pending) > most_pending):
            sink, future = self._pending[0]
            outcome = future.result()
            self._pending.popleft()
            self.progress.advance(shards=1, open_share=sum(self._read.values()) + len(self._pending))
            if outcome.failure or sink.damage:
                status = "failed" if outcome.failure else "damaged"
                self.progress.say(f"{sink.source.shown}: {status}: {outcome.failure or sink.damage}")
            self._count(outcome)
            yield sink.source.name, outcome

    def _count(self, outcome: Outcome) -> None:
        _, failed, cause = (outcome.failure or "").partition(self._cannot_write)
        self._failed_in_a_row = self._failed_in_a_row + 1 if failed else 0
        if self._failed_in_a_row > self._uploads and not self.gave_up:
            self.gave_up = (
                f"rank {self.author.rank} stopped, as {self._failed_in_a_row} shards in a row could not be "
                f"written to {self.store.url}: {cause}; mend that and run the command again"
            )
            notice(self.gave_up)
