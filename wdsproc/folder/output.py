"""Opening an output folder, taking snapshots of it, and writing the records that belong to no one shard.

The folder is the only truth about a job's progress. `OutputFolder` reads it into a `FolderState`, which
answers all questions about it. A shard's own files are written by `folder/sink.py`.
"""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from wdsproc.core.errors import UsageError
from wdsproc.folder import migration, records
from wdsproc.folder.readme import README, has_untouched_card, make_card_files
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.recipe import Recipe, list_differences
from wdsproc.folder.records import (
    dump_record,
    index_path,
    lookups_path,
    parse_record,
    receipt_path,
    rows_path,
    sizes_path,
    tar_path,
)
from wdsproc.folder.replacing import complete_replacements, find_replacements
from wdsproc.folder.runs import Comparison, Run, shard_list_digest
from wdsproc.folder.state import FolderState, read_receipts
from wdsproc.storage.lists import natural_sort_key
from wdsproc.storage.registry import find_location, is_local, open_store
from wdsproc.storage.scratch import StagedFile
from wdsproc.storage.sources import Source, Transfer
from wdsproc.storage.stores import Listing

T = TypeVar("T")
_MAX_UPDATE_ROUNDS = 8
_DIFFERENCES_SHOWN = 4

_ReceiptCache = dict[str, tuple[str, ReceiptSummary]]
"""For each shard, the stamp of its receipt's file and the receipt's summary. `summary.json` stores this."""


def open_folder(url: str | os.PathLike[str], transfer: Transfer) -> FolderState:
    """Return a snapshot for a command that only reads. Raise UsageError if no job has begun in the folder."""
    folder_state = OutputFolder(url, transfer).read_state()
    if not folder_state.recipe.job:
        raise UsageError(f"{folder_state.url} is not a wdsproc output folder: it has no {records.RECIPE}")
    return folder_state


class OutputFolder:
    """A local or remote output folder, which need not exist yet.

    It remembers the records that it has read, so that another snapshot costs little more than a listing.
    """

    def __init__(self, url: str | os.PathLike[str], transfer: Transfer) -> None:
        self.store = open_store(url, transfer)
        self.url = self.store.url
        self._recipe: Recipe | None = None
        self._receipt_cache: _ReceiptCache | None = None
        self._record_cache: dict[str, Any] = {}  # This holds runs and comparisons, by path.

    def read_state(self) -> FolderState:
        """List the folder, and return a snapshot of it."""
        listing = self.store.list()
        if not self._recipe and records.RECIPE in listing:
            self._load_recipe(self.store.read(records.RECIPE))
        receipt_summaries = self._read_receipt_summaries(listing)
        record_paths = sorted(path for path in {*listing, *self._record_cache} if path.endswith(".json"))

        replacements = find_replacements(self.store, listing)
        for name, replacement in replacements.items():
            receipt_summaries[name] = ReceiptSummary.from_receipt(replacement.receipt)

        # The paths of runs sort by time, so the latest run with each list of shards is the one that stays.
        run_paths = {shard_list_digest(path): path for path in record_paths if path.startswith(records.RUNS)}
        runs = self._read_records(run_paths.values(), Run, listing)
        comparison_paths = [path for path in record_paths if path.startswith(records.COMPARISONS)]
        comparisons = self._read_records(comparison_paths, Comparison, listing)
        return FolderState(
            store=self.store,
            listing=listing,
            recipe=self._recipe or Recipe(job=""),
            receipt_summaries=receipt_summaries,
            runs=sorted(runs, key=lambda run: -run.started),
            comparisons=comparisons,
            replacements=replacements,
        )

    def read_state_for_writing(self) -> FolderState:
        """Return a snapshot, after completing any replacement in the middle of which a job was stopped."""
        folder_state = self.read_state()
        if complete_replacements(self.store, folder_state.listing, folder_state.replacements):
            return self.read_state()
        return folder_state

    def check_recipe(self, recipe: Recipe, create: bool) -> None:
        """Raise UsageError if the folder has another recipe. With `create`, store this one if it has none."""
        if create and not self._recipe:
            self._load_recipe(self.store.create(records.RECIPE, dump_record(recipe.to_json())))
        if not self._recipe:
            return
        stored = migration.upgrade_codec_names(self._recipe, recipe)
        mismatches = list_differences(stored, recipe)
        if not mismatches:
            return
        advice = "the same settings"
        flags = migration.list_flags_to_resume(stored, recipe)
        if flags:
            advice += f", with {' '.join(flags)}"
        raise UsageError(
            f"{self.url} was made with another recipe: {'; '.join(mismatches[:_DIFFERENCES_SHOWN])}. "
            f"Use {advice}, or another folder"
        )

    def refuse_overwriting_inputs(self, sources: Sequence[Source]) -> None:
        """Raise UsageError if one of these sources lies where one of their shards would be written."""
        prefix = _resolve_links(self.url).rstrip("/") + "/"
        output_paths = {tar_path(source.name) for source in sources}
        for source in sources:
            # A source without a location, such as a stream, gets a stand-in that is no tar's path.
            source_url = _resolve_links(find_location(source.url) or "-")
            if source_url.startswith(prefix) and source_url.removeprefix(prefix) in output_paths:
                raise UsageError(
                    f"the output would overwrite the input {source.shown}: choose another folder with -o"
                )

    def record_run(self, run: Run, unless_in: Listing | None = None) -> None:
        """Store the run's record, unless the listing `unless_in` has a record with the same shards."""
        ending = f"{shard_list_digest(run.id)}.json"
        is_listed = any(path.startswith(records.RUNS) and path.endswith(ending) for path in unless_in or ())
        if not is_listed:
            self._write_record(f"{records.RUNS}{run.id}.json", run)

    def record_comparison(self, run: Run, comparison: Comparison) -> None:
        """Store what the run has found of the finished shards, if it has found anything."""
        if comparison.outdated or comparison.confirmed or comparison.pending or comparison.same:
            self._write_record(f"{records.COMPARISONS}{run.id}.json", comparison)

    def record_left_out(self, source: str, items: Iterable[Any]) -> str:
        """Store the list of what was left out of a corpus, and return the list's address.

        Each source has one list, so this takes the place of an earlier run's.
        """
        source_digest = hashlib.sha256(ascii(source).encode()).hexdigest()[:8]
        path = f"{records.LEFT_OUT}{source_digest}.jsonl"
        with closing(StagedFile(self.store.staging)) as staged:
            staged.file.writelines(dump_record(item, indent=None) for item in items)
            self.store.put(staged, path)
        return self.store.locate(path)

    def remove_shards(self, folder_state: FolderState, names: Collection[str]) -> None:
        """Delete these shards, and take them off the runs' lists. The caller must have asked the guard."""
        paths = []
        for name in sorted(names):
            paths += [
                receipt_path(name),
                tar_path(name),
                index_path(name),
                rows_path(name),
                lookups_path(name),
            ]
        # A `sizes.json` goes with the last shard of its folder.
        sizes_in_use = {sizes_path(name) for name in folder_state.known.keys() - names}
        paths += sorted({sizes_path(name) for name in names} - sizes_in_use)
        self.store.delete_many([path for path in paths if path in folder_state.listing])

        for run in folder_state.runs:
            remaining = [shard for shard in run.shards if shard.name not in names]
            if len(remaining) < len(run.shards):
                run.shards = remaining
                self.record_run(run)

    def start_over(self, folder_state: FolderState) -> None:
        """Delete the shards, runs and recipe of a folder that holds no sample, so any job may fill it."""
        self.remove_shards(folder_state, folder_state.known.keys())
        prefixes = (records.RUNS, records.COMPARISONS, records.SUMMARY_CACHE, records.CARD)
        paths = [path for path in self.store.list() if path.startswith(prefixes)]
        if has_untouched_card(folder_state):
            paths.append(README)
        self.store.delete_many(paths)
        self.store.delete(records.RECIPE)

    def retract_run(self, folder_state: FolderState, run_id: str) -> bool:
        """Delete the records of a run that the guard has stopped, and return whether that was possible.

        A run that has published a shard keeps its record. Its list of shards then loses those that have no
        receipt, because the user may well call them off.
        """
        summaries = folder_state.receipt_summaries
        own_shards = [name for name, receipt in summaries.items() if receipt.run == run_id]
        has_published = any(summaries[name].status != "failed" for name in own_shards)
        if has_published:
            for run in folder_state.runs:
                if run.id == run_id:
                    run.shards = [shard for shard in run.shards if shard.name in summaries]
                    self.record_run(run)
            return False

        paths = [receipt_path(name) for name in own_shards]
        paths += [f"{records.COMPARISONS}{run_id}.json", f"{records.RUNS}{run_id}.json"]
        for path in paths:
            if path in folder_state.listing:
                self.store.delete(path)
                self._record_cache.pop(path, None)
        return True

    def update_overviews(self, names: Iterable[str] = ()) -> FolderState:
        """Bring each `sizes.json`, the card and `summary.json` up to date, and return the last snapshot.

        The folder is read again after each write, so that the last of several writers cannot leave an older
        view behind. While any shard in `names` has no receipt, a later writer will follow, so two rounds are
        enough.
        """
        folder_state = self.read_state()
        awaited = set(names)
        for round_number in range(_MAX_UPDATE_ROUNDS):
            files = _make_sizes_files(folder_state) | make_card_files(folder_state)
            sorted_cache = dict(sorted((self._receipt_cache or {}).items()))
            files[records.SUMMARY_CACHE] = dump_record(sorted_cache, indent=None)
            has_written = self.store.update(files, folder_state.listing)
            if not has_written:
                break

            previous = folder_state
            folder_state = self.read_state()
            same_receipts = folder_state.receipt_summaries == previous.receipt_summaries
            if same_receipts and folder_state.finished == previous.finished:
                break
            if round_number > 0 and awaited - folder_state.receipt_summaries.keys():
                break
        return folder_state

    def _load_recipe(self, data: bytes | None) -> None:
        if data is not None:
            stored = Recipe.parse(data, self.store.locate(records.RECIPE))
            self._recipe = migration.upgrade_recipe(stored)

    def _write_record(self, path: str, record: Run | Comparison) -> None:
        self.store.write(path, dump_record(record))
        self._record_cache[path] = record

    def _read_records(self, paths: Collection[str], record_type: type[T], listing: Listing) -> list[T]:
        """Return the records at those of the paths that still exist. Each file is read only once."""
        unread = [path for path in paths if path not in self._record_cache]
        for path, data in self.store.read_many(unread, listing):
            try:
                self._record_cache[path] = parse_record(data, record_type)
            except ValueError as error:
                raise UsageError(f"{self.store.locate(path)} is damaged ({error}): delete it") from error
        return [self._record_cache[path] for path in paths if path in self._record_cache]

    def _read_receipt_summaries(self, listing: Listing) -> dict[str, ReceiptSummary]:
        """Return each listed receipt's summary, by shard name.

        A receipt is read only if its file has changed since the last snapshot. For the first snapshot, that
        is the one which `summary.json` stores.
        """
        old_cache = self._receipt_cache
        if old_cache is None:
            old_cache = self._read_stored_cache(listing)

        stamps = {}
        for path, entry in listing.items():
            if path.startswith(records.RECEIPTS) and path.endswith(".json"):
                name = path.removeprefix(records.RECEIPTS).removesuffix(".json")
                stamps[name] = entry.stamp

        cache: _ReceiptCache = {}
        for name, stamp in stamps.items():
            if name in old_cache:
                cached_stamp, _ = old_cache[name]
                if cached_stamp == stamp:
                    cache[name] = old_cache[name]
        for name, receipt in read_receipts(self.store, stamps.keys() - cache.keys(), listing):
            cache[name] = (stamps[name], ReceiptSummary.from_receipt(receipt))
        self._receipt_cache = cache
        return {name: summary for name, (_, summary) in cache.items()}

    def _read_stored_cache(self, listing: Listing) -> _ReceiptCache:
        """Read `summary.json`. A missing or damaged one counts as empty, since it only saves time."""
        if records.SUMMARY_CACHE not in listing:
            return {}
        try:
            return parse_record(self.store.read(records.SUMMARY_CACHE) or b"{}", _ReceiptCache)
        except ValueError:
            return {}


def _make_sizes_files(folder_state: FolderState) -> dict[str, bytes]:
    """Return each `sizes.json` by its path. One that would list no tar is left out, unless it exists."""
    sizes_by_path: dict[str, dict[str, int]] = defaultdict(dict)
    for name in sorted(folder_state.receipt_summaries, key=lambda name: natural_sort_key(tar_path(name))):
        sizes = sizes_by_path[sizes_path(name)]
        receipt = folder_state.finished.get(name)
        if receipt:
            sizes[tar_path(posixpath.basename(name))] = receipt.counts.written

    files = {}
    for path, sizes in sizes_by_path.items():
        if sizes or path in folder_state.listing:
            files[path] = dump_record(sizes)
    return files


def _resolve_links(url: str) -> str:
    if is_local(url):
        return os.path.realpath(url)
    return url
