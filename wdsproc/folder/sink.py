"""Writing one output shard: its tar and index as they grow, and then its receipt."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import CAUTION, Problem
from wdsproc.folder.contents import SampleDescription, describe_tar, parse_unchecked_index
from wdsproc.folder.drafts import Draft, list_member_warnings, make_draft
from wdsproc.folder.field_types import merge_types
from wdsproc.folder.guard import Attempt, Guard
from wdsproc.folder.lookups import make_lookups_file
from wdsproc.folder.packed_rows import make_rows_file
from wdsproc.folder.receipts import (
    Counts,
    Provenance,
    Receipt,
    RecordedProblem,
    Timing,
    parse_finished_receipt,
)
from wdsproc.folder.recipe import FORMAT_VERSION
from wdsproc.folder.records import dump_record, index_path, receipt_path, tar_path
from wdsproc.folder.replacing import keep_journal_entry
from wdsproc.folder.stored_shards import IndexRow, hash_index
from wdsproc.samples.arrays import PackedTokens
from wdsproc.samples.events import WARNED, DroppedSample, Sample, ShardEnd
from wdsproc.storage.registry import is_local
from wdsproc.storage.scratch import StagedFile
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store
from wdsproc.tar.writer import ShardWriter

DEFAULT_REJECTED_SHARE = 0.05
DEFAULT_REJECTED_SAMPLES = 3
_FIELDS_SHOWN = 20
_MAX_STORE_ATTEMPTS = 5


def exceeds_default_reject_limit(rejected: int, samples: int) -> bool:
    """Tell whether the rejects pass the default limit: over 5% and over 3 of the samples, or all of them."""
    if rejected > 0 and rejected == samples:
        return True
    return rejected > max(DEFAULT_REJECTED_SHARE * samples, DEFAULT_REJECTED_SAMPLES)


def _count_left_out(problems: Iterable[RecordedProblem]) -> Counter[tuple[str | None, str]]:
    """Count the samples that these problems have cost, by key and problem code."""
    return Counter((problem.key, problem.code) for problem in problems if problem.outcome)


@dataclass(frozen=True)
class WriterIdentity:
    """The id of the run, and the rank, that a receipt names as its shard's writer."""

    run: str
    rank: int


class ShardSink:
    """One attempt at writing one output shard. Nothing appears in the folder before `publish` or `fail`.

    The caller adds samples and problems in order, calls one of those two methods, and then `close`. Until
    then the tar grows in a temporary file, in `staging` or else in the store's own staging folder.

    Attributes:
        started: When the work on the shard began, in seconds since the epoch.
        written, filtered, rejected: The numbers of samples so far.
        kept: How many of the written samples have kept all their tokens from an earlier run.
        seconds: The length of the sound that the written samples stand for.
        damage: The first problem that shows the source to be damaged.
        rejects_by_code: The number of rejected samples by problem code, without those that were lost to
            damage.
        remarks: Counts of the remarks about text, which become the receipt's `text`.
    """

    def __init__(
        self,
        store: Store,
        source: Source,
        author: WriterIdentity,
        started: float,
        staging: Path | None = None,
    ) -> None:
        self.store = store
        self.source = source
        self.author = author
        self.started = started
        self.written = 0
        self.filtered = 0
        self.rejected = 0
        self.kept = 0
        self.seconds = 0.0
        self.damage: Problem | None = None
        self.rejects_by_code: Counter[str] = Counter()
        self.remarks: Counter[str] = Counter()

        self._source_name = source.corpus or source.shown  # The guard's messages call the source this.
        self._staged = StagedFile(staging or store.staging)
        self._writer = ShardWriter(self._staged.file)
        self._index_parts: list[str] = []  # Each part has the lines of one draft.
        self._field_types: dict[str, str] = {}
        self._problems: list[RecordedProblem] = []
        self._first_reject_by_code: dict[str, Problem] = {}
        self._fields_of_dropped: dict[str, None] = {}  # A dict serves as a set that keeps its order.
        self._extra_pieces = 0  # See `Draft.extra_pieces`.

    def add(self, event: Sample | DroppedSample | Problem) -> None:
        """Write a sample that needs no codec, or note a dropped sample or a problem for the receipt."""
        if isinstance(event, Sample):
            self.add_window(list_member_warnings(event), make_draft([event]))
            return

        outcome = None
        if isinstance(event, DroppedSample):
            problem = event.problem
            self._fields_of_dropped.update(dict.fromkeys(event.fields))
            if event.filtered:
                outcome = "filtered"
                self.filtered += 1
            else:
                outcome = "rejected"
                self.rejected += 1
        else:
            problem = event
        self._problems.append(RecordedProblem.from_problem(problem, outcome))

        if problem.is_damage:
            self.damage = self.damage or problem
        elif outcome == "rejected":
            self.rejects_by_code[problem.code] += 1
            self._first_reject_by_code.setdefault(problem.code, problem)

    def add_window(
        self, problems: Iterable[DroppedSample | Problem], draft: Draft, tokens: Sequence[PackedTokens] = ()
    ) -> None:
        """Note the problems of a window, and write its samples. `tokens` has an entry for each codec."""
        for problem in problems:
            self.add(problem)
        if not draft:
            return
        draft.fill(tokens)
        offset, _ = self._writer.add_chunks(draft.chunks)
        self._index_parts.append(draft.format_index_lines(tokens, offset))
        for field, type_name in draft.list_field_types(tokens):
            merge_types(self._field_types, {field: type_name})
        self.written += len(draft)
        self.kept += draft.kept_samples
        self.seconds += draft.seconds
        self._extra_pieces += draft.extra_pieces
        self.remarks.update(draft.remarks)
        self._staged.file.flush()  # The file's size then shows how far the shard has come.

    def check_reject_limit(self, share: float | None) -> Problem | None:
        """Return the problem that fails the shard, if more than `share` of its samples were rejected.

        None stands for the default limit. Samples that were lost to damage do not count, because the shard
        is called damaged for those.
        """
        reject_count = self.rejects_by_code.total()
        sample_count = self.written + self.filtered + reject_count + self._extra_pieces
        if share is None:
            is_over_limit = exceeds_default_reject_limit(reject_count, sample_count)
        else:
            is_over_limit = reject_count > share * sample_count
        if not is_over_limit:
            return None

        if self.rejects_by_code["missing_audio"] == sample_count:
            fields = ", ".join(list(self._fields_of_dropped)[:_FIELDS_SHOWN])
            detail = (
                f"no sample has the wanted audio field; the fields found are {fields} (see --audio-fields)"
            )
        else:
            commonest_code, _ = self.rejects_by_code.most_common(1)[0]
            example = self._first_reject_by_code[commonest_code]
            detail = (
                f"{reject_count} of {sample_count} samples were rejected (see --max-rejected), "
                f"such as {example}"
            )
        return Problem("too_many_rejects", detail)

    def describe_attempt(self, failure: Problem | None = None) -> Attempt:
        """Describe the shard for the guard. A `failure` explains why samples are missing from the shard."""
        source_is_intact = not self.damage and not failure
        return Attempt(
            name=self.source.name,
            source=self._source_name,
            source_sha256=self.source.sha256 if source_is_intact else None,
            fails=failure is not None,
            parse_index=self._parse_index,
            describe_samples=self._describe_samples,
            explain_absence=lambda key: self._explain_absence(key, failure),
        )

    def leaves_out_as_stored(self) -> bool:
        """Tell whether the shard's stored receipt names just the samples that this attempt has left out."""
        receipt = parse_finished_receipt(self.store.read(receipt_path(self.source.name)))
        return receipt is not None and _count_left_out(receipt.problems) == _count_left_out(self._problems)

    def publish(self, end: ShardEnd, guard: Guard) -> None:
        """Store the tar, its index and the records of any rows and lookups, and last the receipt.

        Raise ShardRefused if that would lose or repeat finished work.
        """
        name = self.source.name
        if not guard.would_replace(name):
            if is_local(self.store.url):
                self._staged.sync()  # Syncing before the lock is taken keeps other jobs' waits short.
            with self.store.lock():
                # Another job may have published the shard while this one waited for the lock.
                if not guard.would_replace(name):
                    guard.admit(self.describe_attempt())
                    self._store_shard(end, is_replacement=False)
                    return
        guard.admit(self.describe_attempt())
        self._store_shard(end, is_replacement=True)

    def fail(self, problem: Problem) -> None:
        """Record why there is no tar, unless an earlier run or another job has finished the shard."""
        self._problems.append(RecordedProblem.from_problem(problem))
        receipt = self._make_receipt("failed", cause=problem, end=ShardEnd(self.source.size), sha256=None)
        data = dump_record(receipt)
        path = receipt_path(self.source.name)
        stored = self.store.create(path, data)  # This leaves an existing receipt as it is.
        if stored != data and not parse_finished_receipt(stored):
            self.store.write(path, data)

    def close(self) -> None:
        self._staged.close()

    def _join_index(self) -> bytes:
        return "".join(self._index_parts).encode()

    def _parse_index(self) -> list[IndexRow]:
        return parse_unchecked_index(self._join_index())

    def _describe_samples(self) -> list[SampleDescription]:
        """Read the unfinished tar back, and leave the file ready for the writer to go on."""
        samples = describe_tar(self._staged.file, self._parse_index())
        self._staged.file.seek(self._writer.size)
        return samples

    def _explain_absence(self, key: str, failure: Problem | None) -> str:
        """Say why the sample with this key was not written, with any advice on how to write the shard."""
        explanation = self._find_cause_of_absence(key, failure)
        if failure and failure.code == "too_many_rejects":
            explanation += " (to write the shard all the same, raise --max-rejected too)"
        return explanation

    def _find_cause_of_absence(self, key: str, failure: Problem | None) -> str:
        """Name the most specific cause that is known: damage, the sample's own problem, or the failure."""
        source_name = self._source_name
        if self.damage:
            return f"{source_name} is damaged: {self.damage}"
        for problem in self._problems:
            if problem.outcome and problem.key == key:
                return f"in {source_name}, {key} is now {problem.outcome}: {problem.code}: {problem.detail}"
        if failure:
            return f"{source_name} fails: {failure}"
        return f"not in {source_name} any more"

    def _store_shard(self, end: ShardEnd, is_replacement: bool) -> None:
        """Finish the tar, and store it with its records. A replacement goes through the journal."""
        name = self.source.name
        index = self._join_index()
        sha256 = self._writer.finish()
        status = "damaged" if self.damage else "done"
        receipt = self._make_receipt(status, cause=self.damage, end=end, sha256=sha256)
        receipt.index_size = len(index)
        receipt.index_xxh3 = hash_index(index)
        side_files = {index_path(name): index}
        if end.rows:
            side_files |= make_rows_file(name, sha256, end.rows)
        if end.lookups:
            side_files |= make_lookups_file(name, self.author.run, end.lookups)

        journal_entry: AbstractContextManager[None] = nullcontext()
        if is_replacement:
            journal_entry = keep_journal_entry(self.store, receipt, index)
        with journal_entry:
            for _ in range(_MAX_STORE_ATTEMPTS):
                if self._try_storing(sha256, side_files, receipt, is_replacement):
                    return
        self.store.delete(receipt_path(name))
        raise TransferError(f"something keeps replacing {self.store.locate(tar_path(name))}")

    def _try_storing(
        self, sha256: str, side_files: dict[str, bytes], receipt: Receipt, is_replacement: bool
    ) -> bool:
        """Store the tar, the side files and the receipt once, and return whether the tar is still this one.

        Another job may be publishing the same shard. Whichever job writes the last receipt then finds the
        tar to be its own, or stores everything again.
        """
        store = self.store
        name = self.source.name
        if is_replacement:
            # The old index is needed for as long as the old tar is there, so the tar goes first.
            store.publish(self._staged, tar_path(name), sha256, {})
            store.update(side_files, {})
        else:
            store.publish(self._staged, tar_path(name), sha256, side_files)

        receipt.timing.finished = time.time()
        data = dump_record(receipt)
        # The job that writes the first receipt need not look at the tar, since any other job comes later.
        if not is_replacement and store.write_first(receipt_path(name), data):
            return True
        store.write(receipt_path(name), data)
        return store.holds(self._staged, tar_path(name), sha256)

    def _make_receipt(self, status: str, cause: Problem | None, end: ShardEnd, sha256: str | None) -> Receipt:
        """Return the receipt, as yet without the index's size and hash. `sha256` is the tar's, if any."""
        provenance = Provenance(
            url=self.source.shown,
            size=end.size,
            stamp=end.stamp,
            xxh3=end.xxh3,
            table_version=self.source.table_version,
        )
        if self.damage:
            provenance.expected_sha256 = self.source.sha256
        else:
            provenance.sha256 = self.source.sha256
        counts = Counts(
            read=self.written + self.filtered + self.rejected,
            written=self.written,
            filtered=self.filtered,
            rejected=self.rejected,
        )
        warnings = Counter(WARNED + problem.code for problem in self._problems if problem.code in CAUTION)
        return Receipt(
            format_version=FORMAT_VERSION,
            name=self.source.name,
            source=provenance,
            status=status,
            cause=str(cause) if cause else None,
            counts=counts,
            audio_seconds=self.seconds,
            fields=self._field_types,
            size=self._writer.size if sha256 else None,
            sha256=sha256,
            run=self.author.run,
            rank=self.author.rank,
            timing=Timing(started=self.started, finished=time.time()),
            problems=self._problems,
            text=dict(sorted(self.remarks.items())),
            tallies=end.tallies | warnings,
        )
