"""A snapshot of an output folder. Every command asks it which shards are finished, and what they hold.

`folder/output.py` takes the snapshot. It lists the folder and reads the recipe, the runs and the receipts.
Indexes and tars are read only when a method here is asked for them.

A shard's name can be in these sets, each of which is a property of `FolderState`:

    known         a run has listed the shard, or it has a receipt
      retired     the user has deleted its tar together with its source files
      planned     any other known shard: the folder is meant to have it
    finished      its receipt vouches for a tar, and the files are there
      pending     its source has changed, so it will be replaced
"""

import contextlib
import posixpath
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.corpus.splits import is_asked_for
from wdsproc.folder import migration
from wdsproc.folder.joins import RowClash, find_row_clash
from wdsproc.folder.overlays.corrections import ShardCorrections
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
from wdsproc.folder.runs import Comparison, PlannedShard, Run, SameResult, shard_list_digest
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import REDO_ADVICE, FramesRow, IndexRow, StoredShard
from wdsproc.folder.streams import Axes, Stream
from wdsproc.storage.lists import natural_sort_key
from wdsproc.storage.registry import make_absolute
from wdsproc.storage.stores import Listing, Store

T = TypeVar("T")
_READER_THREADS = 8
_SHARDS_PER_BATCH = 4 * _READER_THREADS  # This bounds the number of indexes in memory.


def read_receipts(store: Store, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, Receipt]]:
    """Yield each shard's name and receipt. One that does not parse is skipped, so its shard is made again."""
    names_by_path = {receipt_path(name): name for name in names}
    for path, data in store.read_many(names_by_path, listing):
        with contextlib.suppress(ValueError):
            yield names_by_path[path], parse_record(data, Receipt)


class ConfirmedStamp(NamedTuple):
    """A new `stamp` under which the source of the shard `name` still has the content that `run` read."""

    name: str
    run: str
    stamp: str | None


@dataclass(frozen=True)
class FolderState:
    """What an output folder held at one moment. Shards go by name.

    Attributes:
        store: Reads the folder's files.
        listing: The size and stamp of each file, by path.
        recipe: The folder's recipe. Its `job` is empty if no job has begun.
        receipt_summaries: The summary of every readable receipt, including those of failed shards.
        runs: The latest run with each list of shards, latest first.
        comparisons: What reruns have found of finished shards, earliest first.
        replacements: The shards whose index and receipt are still in the journal, because a job was stopped
            while it replaced them.
        tables: The tables that `folder/overlays/laying.py` has laid over the folder, as messages name them.
        corrections: What those tables say about each shard that any of their rows applies to.
    """

    store: Store
    listing: Listing
    recipe: Recipe
    receipt_summaries: dict[str, ReceiptSummary]
    runs: list[Run]
    comparisons: list[Comparison]
    replacements: dict[str, Replacement]
    tables: tuple[str, ...] = ()
    corrections: dict[str, ShardCorrections] = dataclass_field(default_factory=dict)

    @property
    def url(self) -> str:
        return self.store.url

    # Where each shard stands

    @cached_property
    def finished(self) -> dict[str, ReceiptSummary]:
        """Return, in natural order, the shards whose files are all there and not known to be outdated.

        A shard is outdated if a rerun has found it corrupt, or if release 0.1.0 saw its source change.
        """
        outdated = {entry for comparison in self.comparisons for entry in comparison.outdated.items()}
        outdated.update(migration.find_outdated_by_size(self.receipt_summaries, self._latest_plans))
        finished = {}
        for name in sorted(self.receipt_summaries, key=natural_sort_key):
            receipt = self.receipt_summaries[name]
            is_outdated = (name, receipt.run) in outdated
            if receipt.status in FINISHED and not is_outdated and not self.find_damage(name):
                finished[name] = receipt
        return finished

    @cached_property
    def pending(self) -> set[str]:
        """Return the finished shards that a run has set out to replace, as their sources have changed."""
        run_ids: dict[str, str | None] = {}
        for comparison in self.comparisons:
            run_ids.update(comparison.pending)  # A later comparison overrides an earlier one.
        pending = set()
        for name, run_id in run_ids.items():
            if name in self.finished and self.receipt_summaries[name].run == run_id:
                pending.add(name)
        return pending

    @cached_property
    def confirmed_stamps(self) -> set[ConfirmedStamp]:
        """Return the new stamps under which reruns have read sources and found them unchanged."""
        stamps = set()
        for comparison in self.comparisons:
            for name, (run_id, stamp) in comparison.confirmed.items():
                stamps.add(ConfirmedStamp(name, run_id, stamp))
        return stamps

    @cached_property
    def same_results(self) -> set[tuple[str, SameResult]]:
        """Return the changed sources that are known to give the stored shard, each with its shard's name."""
        return {entry for comparison in self.comparisons for entry in comparison.same.items()}

    @cached_property
    def with_tars(self) -> set[str]:
        """Return the shards that have a tar, whether or not it is whole and has a receipt."""
        names = (path.removesuffix(".tar") for path in self.listing if path.endswith(".tar"))
        return {name for name in names if name in self.known or index_path(name) in self.listing}

    @cached_property
    def planned(self) -> dict[str, str]:
        """Return the address of the source of each shard that the folder is meant to have."""
        return {name: url for name, url in self.known.items() if name not in self.retired}

    @cached_property
    def retired(self) -> set[str]:
        """Return the shards that the user has deleted with their files, unless a later run lists them."""
        names: set[str] = set()
        for run in reversed(self.runs):
            names.difference_update(shard.name for shard in run.shards)
            names.update(run.retired)
        return {name for name in names if tar_path(name) not in self.listing}

    @cached_property
    def known(self) -> dict[str, str]:
        """Return the address of the source of each shard that is planned or retired.

        A shard that has a receipt, but that no run lists, has its own name in place of an address.
        """
        urls = {}
        for name, (run, shard) in self._latest_plans.items():
            # An earlier run's mistyped or refused source must not keep the folder incomplete for ever.
            receipt = self.receipt_summaries.get(name)
            was_mistake = False
            if receipt is not None and receipt.status == "failed":
                was_mistake = shard.size is None or receipt.was_refused
            if run is self.runs[0] or not was_mistake:
                urls[name] = shard.url
        for name in self.receipt_summaries:
            if name not in self._latest_plans:
                urls[name] = name
        return urls

    @cached_property
    def first_run(self) -> str:
        """Return the file name of the earliest run's record. It begins with the id, so it sorts by time."""
        return min((path.removeprefix(RUNS) for path in self.listing if path.startswith(RUNS)), default="")

    def read_run(self, run_id: str) -> Run | None:
        """Return a run's record, or else that of the latest run with the same shards, if there is one.

        The tasks of a job array store only one record between them.
        """
        data = self.store.read(f"{RUNS}{run_id}.json")
        with contextlib.suppress(ValueError):
            if data is not None:
                return parse_record(data, Run)
        digest = shard_list_digest(run_id)
        return next((run for run in self.runs if shard_list_digest(run.id) == digest), None)

    def find_damage(self, name: str, missing_too: bool = True) -> str | None:
        """Say what the listing shows to be wrong with the tar or index that a shard's receipt vouches for.

        A wrong size always counts, and a missing file counts with `missing_too`. No file is read.
        """
        receipt = self.receipt_summaries.get(name)
        if receipt is None or receipt.status not in FINISHED:
            return None
        expected_sizes = {tar_path(name): receipt.size, self._index_path(name): receipt.index_size}
        for path, expected_size in expected_sizes.items():
            entry = self.listing.get(path)
            if entry is None and missing_too:
                damage = "is missing"
            elif entry is not None and expected_size not in (None, entry.size):
                damage = f"has {entry.size} bytes, but its receipt says {expected_size}"
            else:
                continue
            return f"{self.store.locate(path)} {damage}: run the job that wrote it again"
        return None

    def require_intact(self, names: Iterable[str], missing_too: bool = True) -> None:
        """Raise DataError for the first of these shards in which `find_damage` finds anything."""
        for name in names:
            damage = self.find_damage(name, missing_too)
            if damage:
                raise DataError("hash_mismatch", damage)

    # Splits

    def split_of(self, name: str) -> str:
        """Return the split that the latest run with this shard has stored."""
        run, shard = self._latest_plans.get(name, (None, None))
        if shard and shard.split:
            return shard.split
        return migration.infer_split(name, run, self._split_folders)

    def choose_shards(self, split: str | None) -> tuple[list[str], list[str]]:
        """Return the shards of a split that are finished and have samples, and those that are unfinished.

        None asks for all splits. Raise DataError if a file does not fit its receipt. Raise UsageError if
        there is nothing to read, or if a row of `--metadata` has gone to two sounds.
        """
        in_split = {name for name in self.planned if is_asked_for(split, self.split_of(name), name)}
        with_samples = [name for name, receipt in self.finished.items() if receipt.counts.written]
        chosen = [name for name in with_samples if name in in_split]
        unfinished = [name for name in self.planned if name in in_split and name not in self.finished]
        self.require_intact(unfinished, missing_too=not chosen)
        if not chosen:
            other_splits = ", ".join(sorted({self.split_of(name) for name in with_samples}))
            cause = "no finished samples"
            if other_splits and not unfinished:
                cause = f"no split {split!r}, only {other_splits}"
            raise UsageError(f"{self.url} has {cause}: see `wdsproc status`")
        if self._row_clash:
            raise UsageError(f"{self.url} is not complete: {self._row_clash.cause}")
        return chosen, unfinished

    # Streams

    @cached_property
    def axes(self) -> Axes:
        """Return what the recipe and the runs say about the axes of the stored arrays."""
        return Axes(self.recipe.streams, {field for run in self.runs for field in run.transposed})

    def find_streams(self, names: Sequence[str]) -> list[Stream]:
        """Return the streams that these shards hold. Raise UsageError if they hold none."""
        # Among shards whose fields and types are the same, only the first one's index needs to be read.
        examples = {tuple(self.receipt_summaries[name].fields.items()): name for name in reversed(names)}
        types = {}
        for typed_fields in examples:
            for field, type_name in typed_fields:
                # An array's type is `json` in a shard where its axes vary, so another shard must tell.
                if type_name != "json":
                    types[field] = type_name

        stream_fields: dict[str, int] = {}  # Only the keys matter, in the order in which they first occur.
        for _, rows in self.read_indexes(sorted(examples.values(), key=natural_sort_key), FramesRow):
            for row in rows:
                stream_fields |= row.frames
        if not stream_fields:
            raise UsageError(f"{self.url} holds no tokens: make them with `wdsproc tokenize`")

        transposed = set(self.axes.transposed).symmetric_difference(self.find_misjudged_fields(names))
        axes = Axes(self.recipe.streams, transposed)
        streams = []
        for field in stream_fields:
            is_float = types.get(field, "").startswith("float")
            streams.append(axes.describe_stream(field, is_codes=not is_float))
        return streams

    def find_misjudged_fields(self, names: Sequence[str]) -> set[str]:
        """Return the fields of packed arrays for which the index has counted another axis than time.

        `pack` cannot always tell which axis is time, as when it sees a single clip. The sign of a wrong
        guess is that the index's count of frames never varies, while the arrays' shapes do. Only the first
        of these shards in each folder is looked at.
        """
        if self.recipe.streams:  # A recipe states the axes, so nothing was guessed.
            return set()
        first_in_folder = {posixpath.dirname(name): name for name in reversed(names)}
        right: set[str] = set()
        wrong: set[str] = set()
        for name, rows in self.read_indexes(first_in_folder.values(), FramesRow):
            constant = set()
            for field in rows[0].frames:
                frame_counts = {row.frames.get(field) for row in rows}
                if len(frame_counts) == 1:
                    constant.add(field)
                else:
                    right.add(field)
            if constant:
                wrong |= _find_varying_shapes(self.read_samples(name), constant)
        disputed = right & wrong
        if disputed:
            raise UsageError(
                f"{self.url}: its splits have time on different axes of {min(disputed)}: choose one"
            )
        return wrong

    # Reading tars, indexes and receipts

    def shard(self, name: str) -> StoredShard:
        """Return the addresses of a finished shard's tar and index, with what its receipt says of them."""
        receipt = self.receipt_summaries[name]
        return StoredShard(
            url=f"{self._absolute_url}/{tar_path(name)}",
            size=receipt.size or 0,
            sha256=receipt.sha256 or "",
            count=receipt.counts.written,
            index_url=f"{self._absolute_url}/{self._index_path(name)}",
            index_xxh3=receipt.index_xxh3,
            corrections=self.corrections.get(name),
        )

    def read_samples(self, name: str) -> Iterator[StoredSample]:
        """Yield a shard's samples, after checking the whole tar against its receipt."""
        return self.shard(name).read_samples(self.store.backend.transfer)

    def read_samples_by_key(self, name: str, keys: Collection[str]) -> dict[str, StoredSample]:
        """Return the samples with these keys of the shard's index. Raise DataError if the tar lacks one."""
        samples = {sample.key: sample for sample in self.read_samples(name) if sample.key in keys}
        for key in keys:
            if key not in samples:
                detail = f"{self.shard(name).url} lacks {key}, which its index names: {REDO_ADVICE}"
                raise DataError("count_mismatch", detail)
        return samples

    def read_indexes(self, names: Iterable[str], kind: type[T]) -> Iterator[tuple[str, list[T]]]:
        """Yield each shard's name and the rows of its index, in the order of `names`.

        `kind` is `IndexRow`, or a record with only some of its fields. Raise DataError for an index that
        does not fit its receipt.
        """
        for name, index in self.read_index_files(names):
            shard = self.shard(name)
            if migration.index_lacks_frames(self.recipe, self.receipt_summaries[name]):
                rows = shard.parse_index(index, IndexRow)
                for row, sample in zip(rows, self.read_samples(name), strict=True):
                    row.frames = self.axes.count_frames(sample.members)
                index = b"".join(dump_record(row, indent=None) for row in rows)
            yield name, shard.parse_index(index, kind)

    def read_whole_receipts(self, names: Iterable[str]) -> Iterator[tuple[str, Receipt]]:
        """Yield each shard's name and its whole receipt, if it has a readable one."""
        for name, receipt in read_receipts(self.store, names, self.listing):
            if name in self.replacements:
                yield name, self.replacements[name].receipt
            else:
                yield name, receipt

    def list_rejected(self, names: Iterable[str]) -> list[dict[str, Any]]:
        """List the samples that these shards have rejected, each as its recorded problem and its `shard`.

        A repeated key is not listed if one copy was written, since nothing was lost.
        """
        with_rejects = [name for name in names if self.receipt_summaries[name].rejects]
        with_index = [name for name in with_rejects if name in self.finished]
        written_keys = {
            name: {row.key for row in rows} for name, rows in self.read_indexes(with_index, IndexRow)
        }
        rejected = []
        for name, receipt in self.read_whole_receipts(with_rejects):
            for problem in receipt.problems:
                if problem.outcome == "rejected" and problem.key not in written_keys.get(name, ()):
                    rejected.append({"shard": name, **to_plain(problem)})
        return rejected

    def find_faults(self, names: Iterable[str]) -> dict[str, DataError | TransferError]:
        """Read every byte of these shards and their indexes, and return the error of each faulty shard."""
        errors_by_name: dict[str, DataError | TransferError] = {}
        index_files = self.read_index_files(names)
        with ThreadPoolExecutor(_READER_THREADS) as pool:
            while batch := dict(islice(index_files, _SHARDS_PER_BATCH)):
                errors = pool.map(self._find_fault, batch.keys(), batch.values())
                for name, error in zip(batch, errors, strict=True):
                    if error:
                        errors_by_name[name] = error
        return errors_by_name

    def _find_fault(self, name: str, index: bytes | None) -> DataError | TransferError | None:
        """Return an error unless the shard's tar, index and receipt all agree."""
        shard = self.shard(name)
        counts = self.receipt_summaries[name].counts
        try:
            places = [(sample.key, sample.offset) for sample in self.read_samples(name)]
            counts_add_up = counts.read == counts.written + counts.filtered + counts.rejected
            if len(places) != counts.written or not counts_add_up:
                detail = f"{shard.url} holds {len(places)} samples, which does not fit its receipt's {counts}"
                return DataError("count_mismatch", detail)
            if places != [(row.key, row.offset) for row in shard.parse_index(index, IndexRow)]:
                return DataError("hash_mismatch", f"{shard.index_url} does not describe {shard.url}")
        except (DataError, TransferError) as error:
            return error
        return None

    def _index_path(self, name: str) -> str:
        if name in self.replacements:
            return self.replacements[name].index_path
        return index_path(name)

    def read_index_files(self, names: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        """Yield each shard's name and the bytes of its index, in order. A missing index gives None."""
        awaited = OrderedDict((self._index_path(name), name) for name in names)
        for path, data in self.store.read_many(list(awaited), self.listing):
            # The store keeps the order and skips missing files, so any path before this one is missing.
            awaited_path, name = awaited.popitem(last=False)
            while awaited_path != path:
                yield name, None
                awaited_path, name = awaited.popitem(last=False)
            yield name, data
        for name in awaited.values():
            yield name, None

    @cached_property
    def _row_clash(self) -> RowClash | None:
        """Look for a clash once every shard is there. Until then, readers know the folder as unfinished."""
        if self.planned.keys() <= self.finished.keys():
            return find_row_clash(self)
        return None

    @cached_property
    def _split_folders(self) -> set[str]:
        return migration.find_split_folders(self.recipe, self.runs, self.planned)

    @cached_property
    def _absolute_url(self) -> str:
        return make_absolute(self.url).rstrip("/")

    @cached_property
    def _latest_plans(self) -> dict[str, tuple[Run, PlannedShard]]:
        """Return, for each shard, the latest run that lists it and that run's entry for it."""
        latest: dict[str, tuple[Run, PlannedShard]] = {}
        for run in self.runs:
            for shard in run.shards:
                latest.setdefault(shard.name, (run, shard))
        return latest


def _find_varying_shapes(samples: Iterable[StoredSample], fields: Collection[str]) -> set[str]:
    """Return the fields whose arrays do not have one shape in all these samples."""
    distinct_shapes = {(field, sample.array(field).shape) for sample in samples for field in fields}
    shapes_per_field = Counter(field for field, _ in distinct_shapes)
    return {field for field, shape_count in shapes_per_field.items() if shape_count > 1}
