"""The last stage of a pipeline, which writes windows into tars and puts finished tars into the folder."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeVar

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
from wdsproc.runtime.workers import run_in_workers
from wdsproc.samples.events import (
    DroppedSample,
    Event,
    PackedRow,
    ShardAbort,
    ShardBegin,
    ShardEnd,
    get_problem,
)
from wdsproc.storage.scratch import delete_abandoned_files, get_temporary_folder
from wdsproc.storage.sources import Source

T = TypeVar("T")
_MIN_UPLOAD_LIMIT = 2
_MAX_UNWRITTEN_WINDOWS = 4
_MAX_SHARE_READ = 0.99  # An open shard never counts as a whole one in the progress.


class ShardOutcome(Struct, frozen=True):
    """What has come of one shard.

    Attributes:
        failure: Why the shard was not published.
        samples: How many samples the published shard has.
        kept_tokens: How many of those have kept all their tokens from the shard that it has replaced.
        losses: What the folder would lose by the shard, if the guard has refused it, or would.
        write_error: The cause, if the output folder could not be written to.
        is_same: After a dry run, whether the shard would be just as it is stored.
        left_out: After a dry run, how many samples were filtered or rejected.
        rows: After a dry run of a corpus's shard that is the same, its rows with their present versions.
    """

    failure: str | None = None
    audio_seconds: float = 0.0
    samples: int = 0
    kept_tokens: int = 0
    losses: list[Loss] = []
    write_error: str | None = None
    is_same: bool = False
    left_out: int = 0
    rows: list[PackedRow] = []


class _Upload(NamedTuple):
    """A shard that has ended, and waits for its thread to publish it."""

    sink: ShardSink
    outcome: Future[ShardOutcome]


class _WorkerResult(NamedTuple):
    """What a worker that publishes by itself tells its rank about one shard."""

    name: str
    outcome: ShardOutcome
    stop_reason: str | None


def ask_handler(handler: Handler | None, event: Event, source: Source) -> bool:
    """Give the user's handler the event's error, if there are both, and tell whether to go on."""
    problem = get_problem(event)
    if handler is None or problem is None or problem.severity != "error":
        return True
    return handler(problem.as_error(source.shown))


class _WriterThread:
    """A thread that does all the work on one sink, in order. After a step has failed, so do the rest."""

    def __init__(self, sink: ShardSink) -> None:
        self.sink = sink
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="wdsproc-write")
        self._last_step: Future[Any] | None = None

    def submit(self, step: Callable[[], T]) -> Future[T]:
        """Queue a step, and return its future. A step that fails closes the sink."""

        def run_step(previous_step: Future[Any] | None) -> T:
            try:
                if previous_step:
                    previous_step.result()  # This raises the exception of any earlier step.
                return step()
            except Exception:
                self.sink.close()
                raise

        future = self._executor.submit(run_step, self._last_step)
        self._last_step = future
        return future

    def release(self) -> None:
        """Let the thread end once it has done the queued steps."""
        self._executor.shutdown(wait=False)

    def abandon(self) -> None:
        """Drop the queued steps and the unfinished tar."""
        self._executor.shutdown(cancel_futures=True)
        self.sink.close()


class Publisher:
    """Writes, syncs and uploads each shard on a thread of its own, so the caller's is free to feed the codec.

    As many shards may wait for their upload as have been open at once, since a rank's workers tend to end
    theirs together. That limit bounds the use of the local disk. When more shards in a row fail to upload,
    or are refused, than the limit lets be under way, the publisher takes no more, and `stop_reason` says why.
    """

    needs_tokens = True

    def __init__(
        self,
        guard: Guard,
        author: WriterIdentity,
        settings: RunSettings,
        reject_limit: RejectLimit,
        progress: Progress,
    ) -> None:
        self.guard = guard
        self.store = guard.store
        self.author = author
        self.settings = settings
        self.reject_limit = reject_limit
        self.progress = progress
        # Tars grow in this folder. `--dry-run` may not put even a temporary file into the output folder.
        self.staging = get_temporary_folder() if settings.dry_run else guard.store.staging
        self.stop_reason: str | None = None
        self._writers: dict[str, _WriterThread] = {}  # by the name of each open shard
        self._share_read: dict[str, float] = {}  # by the name of each open shard, from 0 to 1
        self._retry_causes: dict[str, list[Problem]] = {}  # by shard name, why earlier attempts failed
        self._unwritten_windows: deque[Future[None]] = deque()
        self._uploads: deque[_Upload] = deque()
        self._upload_limit = _MIN_UPLOAD_LIMIT
        self._failures_in_a_row = 0

    def __call__(self, windows: Iterable[Window | None]) -> Iterator[tuple[str, ShardOutcome]]:
        """Write the windows, and yield each shard's name and outcome once the shard is in the folder.

        None stands for a pause in the input, in which finished shards are still collected.
        """
        try:
            for window in windows:
                if window:
                    self._write_window(window)
                self.progress.advance(open_share=self._measure_open_share())
                yield from self._collect(max_unwritten=_MAX_UNWRITTEN_WINDOWS, max_uploads=self._upload_limit)
                if self.stop_reason:
                    break
            yield from self._collect(max_unwritten=0, max_uploads=0)
        finally:
            for writer in self._writers.values():
                writer.abandon()

    def publish_in_workers(
        self, windows: Iterable[Window], workers: int
    ) -> Iterator[tuple[str, ShardOutcome]]:
        """Have each worker publish the windows that it reads, for a job with no codec between the two."""
        if not workers:
            yield from self(windows)
            return

        def publish_in_one_worker() -> Iterator[_WorkerResult]:
            # This changes only the worker's copy of the publisher. The rank shows the progress of all.
            self.progress = Progress(self.progress.team, shards=0, enabled=False)
            for name, outcome in self(windows):
                yield _WorkerResult(name, outcome, self.stop_reason)

        try:
            with closing(run_in_workers(publish_in_one_worker(), workers)) as results:
                for result in results:
                    if result is None:
                        continue
                    if not self.stop_reason:
                        self.stop_reason = result.stop_reason
                    self.progress.advance(shards=1)
                    if result.outcome.failure:
                        self.progress.say(f"{result.name}: failed: {result.outcome.failure}")
                    yield result.name, result.outcome
        finally:
            # Workers that were ended halfway have left their tars behind.
            delete_abandoned_files(self.staging)

    def _write_window(self, window: Window) -> None:
        """Queue a window for its shard's thread.

        Only a window's first event can begin an attempt at a shard, and only its last event can end one.
        """
        source = window.source
        events = window.events
        if self.settings.handler:
            self._stop_if_handler_refuses(window)
        problems = [event for event in events if isinstance(event, (DroppedSample, Problem))]
        if events and isinstance(events[0], ShardBegin):
            self._begin_attempt(window)
            problems = [*self._retry_causes.get(source.name, ()), *problems]
        writer = self._writers[source.name]
        assert window.draft is not None
        write = partial(writer.sink.add_window, problems, window.draft, window.tokens)
        self._unwritten_windows.append(writer.submit(write))
        self.progress.advance(seconds=window.draft.seconds)
        if window.offset is not None:
            share_read = window.offset / source.size if source.size else 0.0
            self._share_read[source.name] = min(share_read, _MAX_SHARE_READ)
        if events and isinstance(events[-1], (ShardEnd, ShardAbort)):
            self._end_attempt(source, events[-1])

    def _stop_if_handler_refuses(self, window: Window) -> None:
        """Give the handler each error in the window, and raise WdsprocError if it says to stop."""
        for event in window.events:
            if not ask_handler(self.settings.handler, event, window.source):
                # The shards that ended before this one are whole, so they are published first.
                wait([upload.outcome for upload in self._uploads])
                raise WdsprocError(
                    f"the handler stopped the job in {window.source.shown}: {get_problem(event)}"
                )

    def _begin_attempt(self, window: Window) -> None:
        """Open a new tar for the window's shard, with a thread to write it."""
        sink = ShardSink(
            store=self.store,
            source=window.source,
            author=self.author,
            started=window.started or time.time(),
            staging=self.staging,
        )
        self._writers[window.source.name] = _WriterThread(sink)
        self._upload_limit = max(self._upload_limit, len(self._writers))

    def _end_attempt(self, source: Source, event: ShardEnd | ShardAbort) -> None:
        """Queue the shard's publication or failure, or drop an attempt that is retried or another rank's."""
        writer = self._writers[source.name]
        if isinstance(event, ShardEnd) or (event.problem and event.final):
            outcome = writer.submit(partial(self._finish, writer.sink, event))
            self._uploads.append(_Upload(writer.sink, outcome))
        else:
            writer.submit(writer.sink.close).result()
            if event.problem:
                self._retry_causes.setdefault(source.name, []).append(event.problem)
                self.progress.say(f"{source.shown}: {event.problem.detail}; trying again")
        del self._writers[source.name]
        writer.release()
        self._share_read.pop(source.name, None)

    def _finish(self, sink: ShardSink, event: ShardEnd | ShardAbort) -> ShardOutcome:
        """Conclude a shard on its own thread. It fails if it was aborted, or has too many rejects."""
        try:
            if isinstance(event, ShardAbort):
                assert event.problem
                return self._conclude(sink, event.problem)
            failure = self.reject_limit.find_failure(sink)
            return self._conclude(sink, failure or event)
        finally:
            sink.close()

    def _conclude(self, sink: ShardSink, ending: ShardEnd | Problem) -> ShardOutcome:
        """Publish a shard that has come to its end, or store the receipt of one that a problem has failed."""
        try:
            if isinstance(ending, Problem):
                sink.fail(ending)
                return ShardOutcome(failure=str(ending))
            return self._publish(sink, ending)
        except TransferError as error:
            failure = f"transfer_failed: cannot write to {self.store.url}: {error}"
            return ShardOutcome(failure=failure, write_error=str(error))

    def _publish(self, sink: ShardSink, end: ShardEnd) -> ShardOutcome:
        """Put the shard into the folder. If the guard refuses the shard, record that as its failure."""
        try:
            sink.publish(end, self.guard)
        except ShardRefused as refusal:
            problem = Problem("would_lose", str(refusal))
            sink.fail(problem)
            return ShardOutcome(failure=str(problem), losses=refusal.losses)
        return ShardOutcome(audio_seconds=sink.seconds, samples=sink.written, kept_tokens=sink.kept)

    def _collect(self, max_unwritten: int, max_uploads: int) -> Iterator[tuple[str, ShardOutcome]]:
        """Yield the shards that are done, and wait until no more windows and uploads are queued than this."""
        unwritten = self._unwritten_windows
        while unwritten and (unwritten[0].done() or len(unwritten) > max_unwritten):
            unwritten.popleft().result()
        while self._uploads and (self._uploads[0].outcome.done() or len(self._uploads) > max_uploads):
            upload = self._uploads[0]
            outcome = upload.outcome.result()
            self._uploads.popleft()
            self.progress.advance(shards=1, open_share=self._measure_open_share())
            self._report(upload.sink, outcome)
            yield upload.sink.source.name, outcome

    def _measure_open_share(self) -> float:
        """Return how much of the unpublished shards is done, counted in shards."""
        return sum(self._share_read.values()) + len(self._uploads)

    def _report(self, sink: ShardSink, outcome: ShardOutcome) -> None:
        """Tell the user of a failed or damaged shard, and stop if too many in a row could not be written."""
        if outcome.failure:
            self.progress.say(f"{sink.source.shown}: failed: {outcome.failure}")
        elif sink.damage:
            self.progress.say(f"{sink.source.shown}: damaged: {sink.damage}")
        is_refused = outcome.losses and not self.guard.plan.consent
        if outcome.write_error is None and not is_refused:
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row += 1
        if self._failures_in_a_row > self._upload_limit and not self.stop_reason:
            cause = outcome.write_error or outcome.failure
            self.stop_reason = (
                f"rank {self.author.rank} stopped, as {self._failures_in_a_row} shards in a row could not be "
                f"written to {self.store.url}: {cause}; mend that and run the command again"
            )
            notice(self.stop_reason)
