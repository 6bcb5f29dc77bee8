"""The last stage: events into tars, and finished tars into the folder."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any

from msgspec import Struct

from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.notices import notice
from wdsproc.core.problems import Problem
from wdsproc.folder.guard import Guard, ShardRefused
from wdsproc.folder.losses import Loss
from wdsproc.folder.sink import ShardSink, WriterIdentity
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.rejects import RejectLimit
from wdsproc.runtime.settings import Handler, RunSettings
from wdsproc.runtime.windows import Window
from wdsproc.runtime.workers import in_workers
from wdsproc.samples.events import (
    DroppedSample,
    Event,
    PackedRow,
    ShardAbort,
    ShardBegin,
    ShardEnd,
    problem_of,
)
from wdsproc.storage.scratch import sweep, temporary_home
from wdsproc.storage.sources import Source

_LEAST_UPLOADS = 2
_MAX_UNWRITTEN = 4  # windows


class ShardOutcome(Struct, frozen=True):
    """What has come of one shard. It has `losses` if the guard refused it, or would.

    If the output folder could not be written to, `write_error` is the cause.

    A rehearsal also tells whether it `is_same` as the stored shard, and how many samples it has `left_out`.
    If it is the same and comes from a corpus, it has the `rows` as they are now.
    """

    failure: str | None = None
    audio_seconds: float = 0.0
    losses: list[Loss] = []
    write_error: str | None = None
    is_same: bool = False
    left_out: int = 0
    rows: list[PackedRow] = []


def consult(handler: Handler | None, event: Event, source: Source) -> bool:
    """Whether to go on after this event, which the handler hears of if it is an error."""
    problem = problem_of(event)
    if handler is None or problem is None or problem.severity != "error":
        return True
    return handler(problem.as_error(source.shown))


class _WriterThread:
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
    theirs together. That bounds the local disk. When more shards in a row fail to upload, or are refused,
    than can be under way at once, it takes no more, and `gave_up` says why.
    """

    needs_tokens = True

    def __init__(
        self,
        guard: Guard,
        author: WriterIdentity,
        settings: RunSettings,
        limit: RejectLimit,
        progress: Progress,
    ) -> None:
        self.guard = guard
        self.limit = limit
        self.store = guard.store
        self.author = author
        self.settings = settings
        self.progress = progress
        self.staging = temporary_home() if settings.dry_run else guard.store.staging
        self._open: dict[str, _WriterThread] = {}
        self._read: dict[str, float] = {}  # the share of each open shard
        self._retries: dict[str, list[Problem]] = {}
        self._unwritten: deque[Future[None]] = deque()
        self._pending: deque[tuple[ShardSink, Future[ShardOutcome]]] = deque()
        self._uploads = _LEAST_UPLOADS
        self._failed_in_a_row = 0
        self.gave_up: str | None = None

    def __call__(self, incoming: Iterable[Window | None]) -> Iterator[tuple[str, ShardOutcome]]:
        """Each shard's name and outcome, once it is in the folder."""
        try:
            for window in incoming:
                if window:
                    self._take(window)
                self.progress.advance(open_share=sum(self._read.values()) + len(self._pending))
                yield from self._collect(_MAX_UNWRITTEN, self._uploads)
                if self.gave_up:
                    break
            yield from self._collect(0, 0)
        finally:
            for writer in self._open.values():
                writer.abandon()

    def in_workers(self, incoming: Iterable[Window], workers: int) -> Iterator[tuple[str, ShardOutcome]]:
        """Have each worker publish its own windows, for a job in which nothing stands between those two."""
        if not workers:
            yield from self(incoming)
            return
        progress = self.progress

        def published() -> Iterator[tuple[str, ShardOutcome, str | None]]:
            self.progress = Progress(progress.team, 0, enabled=False)  # the rank shows it for all workers
            for name, outcome in self(incoming):
                yield name, outcome, self.gave_up

        try:
            with closing(in_workers(published(), workers)) as results:
                for name, outcome, gave_up in filter(None, results):
                    self.gave_up = self.gave_up or gave_up
                    progress.advance(shards=1)
                    if outcome.failure:
                        progress.say(f"{name}: failed: {outcome.failure}")
                    yield name, outcome
        finally:
            sweep(self.staging)  # of the workers that were ended halfway

    def _take(self, window: Window) -> None:
        """Only a window's first event can begin an attempt, and only its last can end one."""
        source, name, events = window.source, window.source.name, window.events
        if self.settings.handler:
            self._ask_handler(window)
        problems = [event for event in events if isinstance(event, (DroppedSample, Problem))]
        if events and isinstance(events[0], ShardBegin):
            started = window.started or time.time()
            self._open[name] = _WriterThread(
                ShardSink(self.store, source, self.author, started, self.staging)
            )
            self._uploads = max(self._uploads, len(self._open))
            problems[:0] = self._retries.get(name, ())
        writer = self._open[name]
        assert window.draft is not None
        self._unwritten.append(
            writer.then(partial(writer.sink.add_all, problems, window.draft, window.tokens))
        )
        self.progress.advance(seconds=window.draft.seconds)
        if window.offset is not None:
            self._read[name] = min(window.offset / source.size, 0.99) if source.size else 0.0
        last = events[-1] if events else None
        if not isinstance(last, (ShardEnd, ShardAbort)):
            return
        if isinstance(last, ShardEnd) or (last.problem and last.final):
            self._pending.append((writer.sink, writer.then(partial(self._finish, writer.sink, last))))
        else:
            writer.then(writer.sink.close).result()
            if last.problem:
                self._retries.setdefault(name, []).append(last.problem)
                self.progress.say(f"{source.shown}: {last.problem.detail}; trying again")
        self._open.pop(name).thread.shutdown(wait=False)
        self._read.pop(name, None)

    def _ask_handler(self, window: Window) -> None:
        for event in window.events:
            if not consult(self.settings.handler, event, window.source):
                wait([future for _, future in self._pending])  # the shards before this one are whole
                raise WdsprocError(
                    f"the handler stopped the job in {window.source.shown}: {problem_of(event)}"
                )

    def _finish(self, sink: ShardSink, event: ShardEnd | ShardAbort) -> ShardOutcome:
        try:
            if isinstance(event, ShardAbort):
                assert event.problem
                return self._conclude(sink, event.problem)
            return self._conclude(sink, self.limit.failure(sink) or event)
        finally:
            sink.close()

    def _conclude(self, sink: ShardSink, ending: ShardEnd | Problem) -> ShardOutcome:
        try:
            if isinstance(ending, Problem):
                sink.fail(ending)
                return ShardOutcome(failure=str(ending))
            return self._publish(sink, ending)
        except TransferError as error:
            failure = f"transfer_failed: cannot write to {self.store.url}: {error}"
            return ShardOutcome(failure=failure, write_error=str(error))

    def _publish(self, sink: ShardSink, end: ShardEnd) -> ShardOutcome:
        """If the guard refuses the shard, that is its failure."""
        try:
            sink.publish(end, self.guard)
        except ShardRefused as refused:
            problem = Problem("would_lose", str(refused))
            sink.fail(problem)
            return ShardOutcome(failure=str(problem), losses=refused.losses)
        return ShardOutcome(audio_seconds=sink.seconds)

    def _collect(self, max_unwritten: int, max_pending: int) -> Iterator[tuple[str, ShardOutcome]]:
        while self._unwritten and (self._unwritten[0].done() or len(self._unwritten) > max_unwritten):
            self._unwritten.popleft().result()
        while self._pending and (self._pending[0][1].done() or len(self._pending) > max_pending):
            sink, future = self._pending[0]
            outcome = future.result()
            self._pending.popleft()
            self.progress.advance(shards=1, open_share=sum(self._read.values()) + len(self._pending))
            self._report(sink, outcome)
            yield sink.source.name, outcome

    def _report(self, sink: ShardSink, outcome: ShardOutcome) -> None:
        if outcome.failure or sink.damage:
            status = "failed" if outcome.failure else "damaged"
            self.progress.say(f"{sink.source.shown}: {status}: {outcome.failure or sink.damage}")
        is_refused = outcome.losses and not self.guard.plan.consent
        if outcome.write_error is None and not is_refused:
            self._failed_in_a_row = 0
            return
        self._failed_in_a_row += 1
        if self._failed_in_a_row > self._uploads and not self.gave_up:
            cause = outcome.write_error or outcome.failure
            self.gave_up = (
                f"rank {self.author.rank} stopped, as {self._failed_in_a_row} shards in a row could not be "
                f"written to {self.store.url}: {cause}; mend that and run the command again"
            )
            notice(self.gave_up)


class DryRun(Publisher):
    """Takes the publisher's place in a pipeline without a codec, and finds what each shard would lose."""

    needs_tokens = False

    def _conclude(self, sink: ShardSink, ending: ShardEnd | Problem) -> ShardOutcome:
        failure = ending if isinstance(ending, Problem) else None
        if failure and failure.code == "transfer_failed":  # which says nothing about the source's samples
            return ShardOutcome()
        verdict = self.guard.judge(sink.attempt(failure))
        is_same = verdict.is_same and not sink.damage
        rows = list(ending.rows) if is_same and isinstance(ending, ShardEnd) else []
        return ShardOutcome(
            losses=verdict.losses, is_same=is_same, left_out=sink.filtered + sink.rejected, rows=rows
        )

    def _report(self, sink: ShardSink, outcome: ShardOutcome) -> None:
        """Say nothing, and go on to the end: the job lists all losses together."""
