"""One look at an output folder. Every command asks this which shards are finished, and what they hold."""

import contextlib
import posixpath
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from msgspec import defstruct

from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.corpus.splits import is_asked_for
from wdsproc.folder import migration
from wdsproc.folder.joins import RowClash, find_row_clash
from wdsproc.folder.members import StoredSample
from wdsproc.folder.receipts import FINISHED, Receipt, ReceiptSummary
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.records import (
    RUNS,
    dump_record,
    index_path,
    parse_record,
    receipt_path,
    tar_path,
    to_plain,
)
from wdsproc.folder.replacing import Replacement
from wdsproc.folder.runs import Comparison, PlannedShard, Run, SameResult
from wdsproc.folder.stored import REDO_ADVICE, FramesRow, IndexRow, StoredShard
from wdsproc.folder.streams import Axes, Stream
from wdsproc.storage.lists import natural_order
from wdsproc.storage.registry import absolute
from wdsproc.storage.stores import Listing, Store

T = TypeVar("T")
_READERS = 8


def read_receipts(store: Store, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, Receipt]]:
    """A receipt that does not parse is as good as none: its shard is done again."""
    paths = {receipt_path(name): name for name in names}
    for path, data in store.read_many(paths, listing):
        with contextlib.suppress(ValueError):
            yield paths[path], parse_record(data, Receipt)


@dataclass(frozen=True)
class FolderState:
    """Shards go by name. `runs` has the latest run of each list of shards, latest first.

    Where no job has begun, the recipe's `job` is empty. `replacements` has the shards whose records are still
    in the journal, because a job was stopped while it replaced them.
    """

    store: Store
    listing: Listing
    recipe: Recipe
    receipt_summaries: dict[str, ReceiptSummary]
    runs: list[Run]
    comparisons: list[Comparison]
    replacements: dict[str, Replacement]

    @property
    def url(self) -> str:
        return self.store.url

    @cached_property
    def finished(self) -> dict[str, ReceiptSummary]:
        """The shards whose files are all there, and are not known to be corrupt or outdated. In order."""
        outdated = {pair for each in self.comparisons for pair in each.outdated.items()}
        outdated.update(migration.outdated_by_size(self.receipt_summaries, self._latest))
        receipt_summaries = (
            (name, self.receipt_summaries[name]) for name in sorted(self.receipt_summaries, key=natural_order)
        )
        return {
            name: brief
            for name, brief in receipt_summaries
            if brief.status in FINISHED and (name, brief.run) not in outdated and not self.find_damage(name)
        }

    @cached_property
    def pending(self) -> set[str]:
        """The finished shards that a run has set out to replace, because their sources have changed."""
        runs = {name: run for each in self.comparisons for name, run in each.pending.items()}
        return {
            name
            for name, run in runs.items()
            if name in self.finished and self.receipt_summaries[name].run == run
        }

    @cached_property
    def confirmed(self) -> set[tuple[str, str, str | None]]:
        """The name, run and stamp of each shard whose source was found to be the same under a new stamp."""
        return {(name, *found) for each in self.comparisons for name, found in each.confirmed.items()}

    @cached_property
    def same_results(self) -> set[tuple[str, SameResult]]:
        return {pair for each in self.comparisons for pair in each.same.items()}

    @cached_property
    def with_tars(self) -> set[str]:
        """The shards that have a tar, whether or not it is whole and has a receipt."""
        names = (path.removesuffix(".tar") for path in self.listing if path.endswith(".tar"))
        return {name for name in names if name in self.known or index_path(name) in self.listing}

    @cached_property
    def planned(self) -> dict[str, str]:
        """The address of each shard that the folder is meant to have."""
        return {name: url for name, url in self.known.items() if name not in self.retired}

    @cached_property
    def retired(self) -> set[str]:
        """The shards that the user has deleted together with their files, unless a later run lists them."""
        names: set[str] = set()
        for run in reversed(self.runs):
            names.difference_update(shard.name for shard in run.shards)
            names.update(run.retired)
        return {name for name in names if tar_path(name) not in self.listing}

    @cached_property
    def known(self) -> dict[str, str]:
        """The address of each shard that is planned or retired."""
        urls = {}
        for name, (run, shard) in self._latest.items():
            # An earlier run's mistyped or refused source must not keep the folder incomplete for ever.
            brief = self.receipt_summaries.get(name)
            failed = brief is not None and brief.status == "failed"
            refused = brief is not None and (brief.cause or "").startswith("would_lose")
            mistaken = failed and (shard.size is None or refused)
            if run is self.runs[0] or not mistaken:
                urls[name] = shard.url
        return urls | {name: name for name in self.receipt_summaries if name not in self._latest}

    @cached_property
    def first_run(self) -> str:
        """Its id. Ids sort by time."""
        return min((path[len(RUNS) :] for path in self.listing if path.startswith(RUNS)), default="")

    def find_damage(self, name: str, missing_too: bool = True) -> str | None:
        """What the listing shows to be wrong with the files that a receipt vouches for."""
        brief = self.receipt_summaries.get(name)
        if brief and brief.status in FINISHED:
            for path, size in ((tar_path(name), brief.size), (self._index_path(name), brief.index_size)):
                entry = self.listing.get(path)
                if (size not in (None, entry.size)) if entry else missing_too:
                    state = f"has {entry.size} bytes, but its receipt says {size}" if entry else "is missing"
                    return f"{self.store.locate(path)} {state}: run the job that wrote it again"
        return None

    def require_intact(self, names: Iterable[str], missing_too: bool = True) -> None:
        if harm := next(filter(None, (self.find_damage(name, missing_too) for name in names)), None):
            raise DataError("hash_mismatch", harm)

    def split_of(self, name: str) -> str:
        """Return the split that the latest run with this shard has stored."""
        run, shard = self._latest.get(name, (None, None))
        if shard and shard.split:
            return shard.split
        return migration.unstored_split(name, run, self._split_folders)

    def choose(self, split: str | None) -> tuple[list[str], list[str]]:
        """Of the shards that asking for `split` gives: those finished with samples, and those unfinished."""
        asked = {name for name in self.planned if is_asked_for(split, self.split_of(name), name)}
        filled = [name for name, brief in self.finished.items() if brief.counts.written]
        missing = [name for name in self.planned if name not in self.finished]
        chosen, missing = ([name for name in names if name in asked] for names in (filled, missing))
        self.require_intact(missing, missing_too=not chosen)
        if not chosen:
            others = ", ".join(sorted(set(map(self.split_of, filled))))
            cause = f"no split {split!r}, only {others}" if others and not missing else "no finished samples"
            raise UsageError(f"{self.url} has {cause}: see `wdsproc status`")
        if self._row_clash:
            raise UsageError(f"{self.url} is not complete: {self._row_clash.cause}")
        return chosen, missing

    @cached_property
    def axes(self) -> Axes:
        return Axes(self.recipe.streams, {field for run in self.runs for field in run.transposed})

    def streams(self, names: Sequence[str]) -> list[Stream]:
        """Those in these shards. Of the shards that have the same fields, one index tells."""
        kinds = {tuple(self.receipt_summaries[name].fields.items()): name for name in reversed(names)}
        # The type of a field whose axes vary between samples says nothing, so take another shard's.
        types = {field: kind for pairs in kinds for field, kind in pairs if kind != "json"}
        indexes = self.indexes(sorted(kinds.values(), key=natural_order), FramesRow)
        found = dict.fromkeys(field for _, rows in indexes for row in rows for field in row.frames)
        if not found:
            raise UsageError(f"{self.url} holds no tokens: make them with `wdsproc tokenize`")
        axes = Axes(self.recipe.streams, set(self.axes.transposed) ^ self.misjudged(names))
        return [axes.stream(field, not types.get(field, "").startswith("float")) for field in found]

    def misjudged(self, names: Sequence[str]) -> set[str]:
        """Packed arrays whose index has not counted time: its figure never varies, while their shapes do.

        `pack` cannot always tell, as from one clip. Each folder's first shard is asked.
        """
        firsts = {posixpath.dirname(name): name for name in reversed(names) if not self.recipe.streams}
        right, wrong = set[str](), set[str]()
        for name, rows in self.indexes(firsts.values(), FramesRow):
            fixed = {field for field in rows[0].frames if len({row.frames.get(field) for row in rows}) == 1}
            right |= rows[0].frames.keys() - fixed
            samples = self.samples(name) if fixed else ()
            shapes = {(field, sample.array(field).shape) for sample in samples for field in fixed}
            wrong |= {field for field, seen in Counter(field for field, _ in shapes).items() if seen > 1}
        if both := right & wrong:
            raise UsageError(f"{self.url}: its splits have time on different axes of {min(both)}: choose one")
        return wrong

    def shard(self, name: str) -> StoredShard:
        brief, tar, index = (
            self.receipt_summaries[name],
            f"{self._top}/{tar_path(name)}",
            f"{self._top}/{self._index_path(name)}",
        )
        return StoredShard(
            tar, brief.size or 0, brief.sha256 or "", brief.counts.written, index, brief.index_xxh3
        )

    def samples(self, name: str) -> Iterator[StoredSample]:
        return self.shard(name).samples(self.store.backend.transfer)

    def samples_by_key(self, name: str, keys: Collection[str]) -> dict[str, StoredSample]:
        found = {sample.key: sample for sample in self.samples(name) if sample.key in keys}
        if missing := [key for key in keys if key not in found]:
            detail = f"{self.shard(name).url} lacks {missing[0]}, which its index names: {REDO_ADVICE}"
            raise DataError("count_mismatch", detail)
        return found

    def indexes(self, names: Iterable[str], kind: type[T]) -> Iterator[tuple[str, list[T]]]:
        """In order. Raises DataError for one that is not as its receipt says."""
        for name, data in self._index_files(names):
            shard = self.shard(name)
            if migration.index_lacks_frames(self.recipe, self.receipt_summaries[name]):
                rows = shard.rows(data, IndexRow)
                for row, sample in zip(rows, self.samples(name), strict=True):
                    row.frames = self.axes.frames(sample.members)
                data = b"".join(dump_record(row, None) for row in rows)
            yield name, shard.rows(data, kind)

    def lengths(self, names: Iterable[str], fields: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """For each sample, the frames of the longest of `fields`. A row of just those is quickest to read."""
        keys = {f"field{number}": field for number, field in enumerate(fields)}
        frames = defstruct("Frames", [(key, int, 0) for key in keys], rename=keys, gc=False)
        for name, rows in self.indexes(names, defstruct("LengthRow", [("frames", frames)], gc=False)):
            columns = [np.fromiter(map(attrgetter(f"frames.{key}"), rows), np.int32) for key in keys]
            yield name, np.max(columns, 0)

    def receipts(self, names: Iterable[str]) -> Iterator[tuple[str, Receipt]]:
        for name, receipt in read_receipts(self.store, names, self.listing):
            yield name, self.replacements[name].receipt if name in self.replacements else receipt

    def rejected(self, names: Iterable[str]) -> list[dict[str, Any]]:
        """Those shards' rejected samples. A repeat of which a copy was kept is no loss."""
        names = [name for name in names if self.receipt_summaries[name].rejects]
        indexes = self.indexes(filter(self.finished.__contains__, names), IndexRow)
        kept = {name: {row.key for row in rows} for name, rows in indexes}
        return [
            {"shard": name, **to_plain(problem)}
            for name, receipt in self.receipts(names)
            for problem in receipt.problems
            if problem.outcome == "rejected" and problem.key not in kept.get(name, ())
        ]

    def faults(self, names: Iterable[str]) -> dict[str, DataError | TransferError]:
        """Read every byte of these shards and their indexes."""

        def fault(name: str, index: bytes | None) -> DataError | TransferError | None:
            shard, counts = self.shard(name), self.receipt_summaries[name].counts
            try:
                places = [(sample.key, sample.offset) for sample in self.samples(name)]
                if not len(places) == counts.written == counts.read - counts.filtered - counts.rejected:
                    detail = (
                        f"{shard.url} holds {len(places)} samples, which does not fit its receipt's {counts}"
                    )
                    return DataError("count_mismatch", detail)
                if places != [(row.key, row.offset) for row in shard.rows(index, IndexRow)]:
                    return DataError("hash_mismatch", f"{shard.index_url} does not describe {shard.url}")
            except (DataError, TransferError) as error:
                return error
            return None

        found: dict[str, DataError | TransferError] = {}
        files = self._index_files(names)
        with ThreadPoolExecutor(_READERS) as pool:
            while batch := dict(islice(files, 4 * _READERS)):
                errors = zip(batch, pool.map(fault, batch, batch.values()), strict=True)
                found |= {name: error for name, error in errors if error}
        return found

    def _index_path(self, name: str) -> str:
        return self.replacements[name].index_path if name in self.replacements else index_path(name)

    def _index_files(self, names: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        paths = OrderedDict((self._index_path(name), name) for name in names)
        for path, data in self.store.read_many(list(paths), self.listing):
            while (first := next(iter(paths))) != path:
                yield paths.pop(first), None
            yield paths.pop(path), data
        yield from ((name, None) for name in paths.values())

    @cached_property
    def _row_clash(self) -> RowClash | None:
        """Look for a clash once every shard is there. Until then, readers know the folder as unfinished."""
        return find_row_clash(self) if self.planned.keys() <= self.finished.keys() else None

    @cached_property
    def _split_folders(self) -> set[str]:
        return migration.folders_that_are_splits(self.recipe, self.runs, self.planned)

    @cached_property
    def _top(self) -> str:
        return absolute(self.url).rstrip("/")

    @cached_property
    def _latest(self) -> dict[str, tuple[Run, PlannedShard]]:
        latest: dict[str, tuple[Run, PlannedShard]] = {}
        for run in self.runs:
            for shard in run.shards:
                latest.setdefault(shard.name, (run, shard))
        return latest
