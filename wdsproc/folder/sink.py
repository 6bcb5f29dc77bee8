"""One attempt at one output shard: its tar and index as they grow, and then its receipt."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import CAUTION, Problem
from wdsproc.folder.card import merge_types
from wdsproc.folder.drafts import array_type, draft_of
from wdsproc.folder.receipts import FINISHED, Counts, Noted, Provenance, Receipt, Timing
from wdsproc.folder.recipe import FORMAT_VERSION
from wdsproc.folder.records import dump_record, index_path, parse_record, receipt_path, tar_path
from wdsproc.folder.stored import index_hash
from wdsproc.storage.scratch import Staged
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Store
from wdsproc.tar.events import WARNED, Dropped, End, Sample
from wdsproc.tar.writer import ShardWriter, array_pieces

DEFAULT_REJECTED_SHARE = 0.05
DEFAULT_REJECTED_SAMPLES = 3


@dataclass(frozen=True)
class Author:
    """Who is writing."""

    run: str
    rank: int


class ShardSink:
    def __init__(self, store: Store, source: Source, author: Author, started: float) -> None:
        self.store, self.source, self.author, self.started = store, source, author, started
        self.staged = Staged(store.staging)
        self.writer = ShardWriter(self.staged.file)
        self.index: list[str] = []
        self.problems: list[Noted] = []
        self.damage: Problem | None = None
        self.filtered = self.rejected = 0
        self.bad: Counter[str] = Counter()  # rejects that are not due to damage, by code
        self.first_bad: dict[str, Problem] = {}
        self.fields_seen: dict[str, None] = {}
        self.types: dict[str, str] = {}
        self.remarks: Counter[str] = Counter()
        self.seconds = 0.0

    def add(self, event: Sample | Dropped | Problem) -> None:
        if isinstance(event, Sample):
            self._write(event)
            return
        problem, outcome = event, None
        if isinstance(problem, Dropped):
            outcome = "filtered" if problem.filtered else "rejected"
            self.fields_seen.update(dict.fromkeys(problem.fields))
            problem = problem.problem
        self.problems.append(Noted.of(problem, outcome))
        self.filtered += outcome == "filtered"
        self.rejected += outcome == "rejected"
        if problem.is_damage:
            self.damage = self.damage or problem
        elif outcome == "rejected":
            self.bad[problem.code] += 1
            self.first_bad.setdefault(problem.code, problem)

    def add_all(self, events: Iterable[Sample | Dropped | Problem]) -> None:
        for event in events:
            self.add(event)
        self.staged.file.flush()  # so that the file shows how far the shard has come

    def too_many_rejects(self, share: float | None, more: int = 0) -> Problem | None:
        """Samples lost to damage do not count: the shard is called damaged for those. `more` were good."""
        bad = self.bad.total()
        judged = len(self.index) + self.filtered + bad + more
        if share is None:
            over = bad > max(DEFAULT_REJECTED_SHARE * judged, DEFAULT_REJECTED_SAMPLES) or 0 < bad == judged
        else:
            over = bad > share * judged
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

    def publish(self, end: End, replacing: bool) -> None:
        """The tar and index, then the receipt."""
        store, name, index = self.store, self.source.name, "".join(self.index).encode()
        sha256 = self.writer.finish()
        receipt = self._receipt("damaged" if self.damage else "done", self.damage, end, sha256)
        receipt.index_size, receipt.index_xxh3 = len(index), index_hash(index)
        if replacing:  # or a crash would leave the old receipt vouching for the new tar
            store.delete(receipt_path(name))
        # Another job may be publishing the same shard. Whoever writes the last receipt then finds
        # the tar to be their own, or writes both again. The first need not look: any other comes later.
        for _ in range(5):
            store.publish(self.staged, tar_path(name), sha256, {index_path(name): index})
            receipt.timing.finished = time.time()
            if store.write_first(receipt_path(name), data := dump_record(receipt)):
                return
            store.write(receipt_path(name), data)
            if store.holds(self.staged, tar_path(name), sha256):
                return
        store.delete(receipt_path(name))
        raise TransferError(f"something keeps replacing {store.locate(tar_path(name))}")

    def fail(self, problem: Problem, replacing: bool) -> None:
        """Record why there is no tar. One made from an earlier version of the source goes."""
        self.problems.append(Noted.of(problem))
        receipt = self._receipt("failed", problem, End(self.source.size), None)
        store, name, data = self.store, self.source.name, dump_record(receipt)
        if problem.code == "transfer_failed":
            # A source that is merely out of reach says nothing against what an earlier run, or another
            # job, has made of it.
            there = store.create(receipt_path(name), data)
            if there == data or _is_finished(there):
                return
        elif replacing:
            store.delete(tar_path(name))
            store.delete(index_path(name))
        store.write(receipt_path(name), data)

    def close(self) -> None:
        self.staged.close()

    def _write(self, sample: Sample) -> None:
        key, draft = sample.key, sample.draft or draft_of(sample)
        pieces, types = draft.before.copy(), draft.types_before.copy()
        for field, array in sample.arrays.items() if sample.draft else ():
            pieces += array_pieces(f"{key}.{field}", array)
            types[field] = array_type(array.dtype, array.ndim)
        types |= draft.types_after
        if types != self.types:
            merge_types(self.types, types)
        offset, size = self.writer.add_pieces(pieces + draft.after)
        # An `IndexRow` as `json.dumps` would give it, in a fraction of the time.
        frames = ", ".join([f"{json.dumps(field)}: {count}" for field, count in sample.frames.items()])
        place = f'"key": {json.dumps(key)}, "offset": {offset}, "size": {size}'
        self.index.append(f'{{{place}, "frames": {{{frames}}}, "source": {draft.source}}}\n')
        self.seconds += draft.seconds
        for remark in sample.remarks:
            self.remarks[remark] += 1
        for warning in draft.warnings:
            self.add(warning)

    def _receipt(self, status: str, cause: Problem | None, end: End, sha256: str | None) -> Receipt:
        written, source = len(self.index), self.source
        vouched = None if self.damage else source.sha256
        return Receipt(
            format_version=FORMAT_VERSION,
            name=source.name,
            source=Provenance(source.shown, end.size, end.stamp, end.xxh3, vouched, source.table_version),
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


def _is_finished(receipt: bytes | None) -> bool:
    with contextlib.suppress(ValueError):
        return parse_record(receipt or b"", Receipt).status in FINISHED
    return False
