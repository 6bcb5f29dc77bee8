"""One attempt at one output shard: its tar and index as they grow, and then its receipt."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import CAUTION, Problem
from wdsproc.folder.card import merge_types
from wdsproc.folder.contents import HeldSample, describe_tar, index_rows
from wdsproc.folder.drafts import Draft, draft_of, warnings_of
from wdsproc.folder.guard import Attempt, Guard
from wdsproc.folder.packed_rows import rows_record
from wdsproc.folder.receipts import Counts, Provenance, Receipt, RecordedProblem, Timing, finished_receipt
from wdsproc.folder.recipe import FORMAT_VERSION
from wdsproc.folder.records import dump_record, index_path, receipt_path, tar_path
from wdsproc.folder.replacing import journal
from wdsproc.folder.stored import IndexRow, index_hash
from wdsproc.samples.arrays import PackedTokens
from wdsproc.samples.events import WARNED, DroppedSample, Sample, ShardEnd
from wdsproc.storage.registry import is_local
from wdsproc.storage.scratch import StagedFile
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store
from wdsproc.tar.writer import ShardWriter

DEFAULT_REJECTED_SHARE = 0.05
DEFAULT_REJECTED_SAMPLES = 3


def is_too_many(rejected: int, samples: int) -> bool:
    """Apply the default limit: over 5% and over 3 of the samples, or all of them."""
    return (
        rejected > max(DEFAULT_REJECTED_SHARE * samples, DEFAULT_REJECTED_SAMPLES) or 0 < rejected == samples
    )


@dataclass(frozen=True)
class WriterIdentity:
    """Who is writing."""

    run: str
    rank: int


class ShardSink:
    """Its tar grows in the store's staging folder, or in `staging` if that is given."""

    def __init__(
        self,
        store: Store,
        source: Source,
        author: WriterIdentity,
        started: float,
        staging: Path | None = None,
    ) -> None:
        self.store, self.source, self.author, self.started = store, source, author, started
        self.source_name = source.corpus or source.shown  # as the guard's messages call it
        self.staged = StagedFile(staging or store.staging)
        self.writer = ShardWriter(self.staged.file)
        self.index: list[str] = []  # the lines of each draft
        self.written = 0
        self.problems: list[RecordedProblem] = []
        self.damage: Problem | None = None
        self.filtered = self.rejected = 0
        self.bad: Counter[str] = Counter()  # rejects that are not due to damage, by code
        self.first_bad: dict[str, Problem] = {}
        self.fields_seen: dict[str, None] = {}
        self.types: dict[str, str] = {}
        self.remarks: Counter[str] = Counter()
        self.seconds = 0.0
        self.more_pieces = 0  # those beyond the first of each recording that is stored whole

    def add(self, event: Sample | DroppedSample | Problem) -> None:
        if isinstance(event, Sample):
            self.add_all(warnings_of(event), draft_of([event]))
            return
        problem, outcome = event, None
        if isinstance(problem, DroppedSample):
            outcome = "filtered" if problem.filtered else "rejected"
            self.fields_seen.update(dict.fromkeys(problem.fields))
            problem = problem.problem
        self.problems.append(RecordedProblem.of(problem, outcome))
        self.filtered += outcome == "filtered"
        self.rejected += outcome == "rejected"
        if problem.is_damage:
            self.damage = self.damage or problem
        elif outcome == "rejected":
            self.bad[problem.code] += 1
            self.first_bad.setdefault(problem.code, problem)

    def add_all(
        self, problems: Iterable[DroppedSample | Problem], draft: Draft, tokens: Sequence[PackedTokens] = ()
    ) -> None:
        """Note the problems of a window, and write its samples."""
        for problem in problems:
            self.add(problem)
        if not draft:
            return
        draft.fill(tokens)
        offset, _ = self.writer.add_pieces(draft.pieces)
        self.index.append(draft.index_lines(tokens, offset))
        for field, kind in draft.typed_fields(tokens):
            merge_types(self.types, {field: kind})
        self.written += len(draft)
        self.seconds += draft.seconds
        self.more_pieces += draft.more_pieces
        self.remarks.update(draft.remarks)
        self.staged.file.flush()  # so that the file shows how far the shard has come

    def too_many_rejects(self, share: float | None) -> Problem | None:
        """Samples lost to damage do not count: the shard is called damaged for those."""
        bad = self.bad.total()
        judged = self.written + self.filtered + bad + self.more_pieces
        over = is_too_many(bad, judged) if share is None else bad > share * judged
        if not over:
            return None
        if self.bad["missing_audio"] == judged:
            found = ", ".join(list(self.fields_seen)[:20])
            detail = (
                f"no sample has the wanted audio field; the fields found are {found} (see --audio-fields)"
            )
        else:
            example = self.first_bad[self.bad.most_common(1)[0][0]]
            detail = f"{bad} of {judged} samples were rejected (see --max-rejected), such as {example}"
        return Problem("too_many_rejects", detail)

    def attempt(self, failure: Problem | None = None) -> Attempt:
        """Describe the shard for the guard. A `failure` explains why samples are missing from it."""

        def rows() -> list[IndexRow]:
            return index_rows("".join(self.index).encode())

        def samples() -> list[HeldSample]:
            held = describe_tar(self.staged.file, rows())
            self.staged.file.seek(self.writer.size)
            return held

        def why_gone(key: str) -> str:
            cause = self._why_left_out(key, failure)
            if failure and failure.code == "too_many_rejects":
                cause += " (to write the shard all the same, raise --max-rejected too)"
            return cause

        return Attempt(
            name=self.source.name,
            source=self.source_name,
            source_sha256=None if self.damage or failure else self.source.sha256,
            fails=failure is not None,
            rows=rows,
            samples=samples,
            why_gone=why_gone,
        )

    def publish(self, end: ShardEnd, guard: Guard) -> None:
        """Store the tar, its index and the record of any rows, and last the receipt.

        Raises Refused if that would lose finished work.
        """
        name = self.source.name
        if not guard.replaces(name):
            if is_local(self.store.url):
                self.staged.sync()  # now, so that the lock is soon free again
            with self.store.lock():
                if not guard.replaces(name):  # unless another job has published it meanwhile
                    guard.admit(self.attempt())
                    self._store(end, replaces=False)
                    return
        guard.admit(self.attempt())
        self._store(end, replaces=True)

    def fail(self, problem: Problem) -> None:
        """Record why there is no tar, unless an earlier run or another job has finished the shard."""
        self.problems.append(RecordedProblem.of(problem))
        data = dump_record(self._receipt("failed", problem, ShardEnd(self.source.size), None))
        path = receipt_path(self.source.name)
        there = self.store.create(path, data)
        if there != data and not finished_receipt(there):
            self.store.write(path, data)

    def close(self) -> None:
        self.staged.close()

    def _why_left_out(self, key: str, failure: Problem | None) -> str:
        if self.damage:
            return f"{self.source_name} is damaged: {self.damage}"
        for noted in self.problems:
            if noted.outcome and noted.key == key:
                return f"in {self.source_name}, {key} is now {noted.outcome}: {noted.code}: {noted.detail}"
        return f"{self.source_name} fails: {failure}" if failure else f"not in {self.source_name} any more"

    def _store(self, end: ShardEnd, replaces: bool) -> None:
        store = self.store
        name = self.source.name
        index = "".join(self.index).encode()
        sha256 = self.writer.finish()
        receipt = self._receipt("damaged" if self.damage else "done", self.damage, end, sha256)
        receipt.index_size = len(index)
        receipt.index_xxh3 = index_hash(index)
        files = {index_path(name): index}
        if end.rows:
            files |= rows_record(name, sha256, end.rows)
        with journal(store, receipt, index) if replaces else nullcontext():
            # Another job may be publishing the same shard. Whoever writes the last receipt then finds
            # the tar to be their own, or writes both again. The first need not look: any other comes later.
            for _ in range(5):
                if replaces:  # the old index is needed for as long as the old tar is there
                    store.publish(self.staged, tar_path(name), sha256, {})
                    store.update(files, {})
                else:
                    store.publish(self.staged, tar_path(name), sha256, files)
                receipt.timing.finished = time.time()
                data = dump_record(receipt)
                if not replaces and store.write_first(receipt_path(name), data):
                    return
                store.write(receipt_path(name), data)
                if store.holds(self.staged, tar_path(name), sha256):
                    return
        store.delete(receipt_path(name))
        raise TransferError(f"something keeps replacing {store.locate(tar_path(name))}")

    def _receipt(self, status: str, cause: Problem | None, end: ShardEnd, sha256: str | None) -> Receipt:
        written, source = self.written, self.source
        provenance = Provenance(
            source.shown, end.size, end.stamp, end.xxh3, table_version=source.table_version
        )
        if self.damage:
            provenance.expected_sha256 = source.sha256
        else:
            provenance.sha256 = source.sha256
        return Receipt(
            format_version=FORMAT_VERSION,
            name=source.name,
            source=provenance,
            status=status,
            cause=str(cause) if cause else None,
            counts=Counts(written + self.filtered + self.rejected, written, self.filtered, self.rejected),
            audio_seconds=self.seconds,
            fields=self.types,
            size=self.writer.size if sha256 else None,
            sha256=sha256,
            run=self.author.run,
            rank=self.author.rank,
            timing=Timing(self.started, time.time()),
            problems=self.problems,
            text=dict(sorted(self.remarks.items())),
            tallies=end.tallies
            | Counter(WARNED + each.code for each in self.problems if each.code in CAUTION),
        )
