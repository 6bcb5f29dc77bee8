"""The output folder, which is the only truth about a job's progress: looking at it, and its own records."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from wdsproc.core.errors import UsageError
from wdsproc.folder import migration, records
from wdsproc.folder.readme import README, card_files, has_untouched_card
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.recipe import Recipe, differences
from wdsproc.folder.records import (
    dump_record,
    index_path,
    parse_record,
    receipt_path,
    rows_path,
    sizes_path,
    tar_path,
)
from wdsproc.folder.replacing import complete_replacements, find_replacements
from wdsproc.folder.runs import Comparison, Run, list_digest
from wdsproc.folder.state import FolderState, read_receipts
from wdsproc.storage.lists import natural_order
from wdsproc.storage.registry import is_local, location, open_store
from wdsproc.storage.scratch import StagedFile
from wdsproc.storage.sources import Source, Transfer
from wdsproc.storage.stores import Listing

T = TypeVar("T")
_MAX_LOOKS = 8


def open_folder(url: str | os.PathLike[str], transfer: Transfer) -> FolderState:
    """For whatever reads a folder."""
    folder_state = OutputFolder(url, transfer).read_state()
    if not folder_state.recipe.job:
        raise UsageError(f"{folder_state.url} is not a wdsproc output folder: it has no {records.RECIPE}")
    return folder_state


class OutputFolder:
    def __init__(self, url: str | os.PathLike[str], transfer: Transfer) -> None:
        self.store = open_store(url, transfer)
        self.url = self.store.url
        self._recipe: Recipe | None = None
        self._known: dict[str, tuple[str, ReceiptSummary]] | None = None  # with the stamp of each receipt
        self._records: dict[str, Any] = {}  # runs and comparisons, by path

    def read_state(self) -> FolderState:
        """Reads only the receipts that changed since the last look, ours or the one in `summary.json`."""
        listing = self.store.list()
        if not self._recipe and records.RECIPE in listing:
            self._take_recipe(self.store.read(records.RECIPE))
        known = self._stored_briefs(listing) if self._known is None else self._known
        stamps = {
            path[len(records.RECEIPTS) : -len(".json")]: entry.stamp
            for path, entry in listing.items()
            if path.startswith(records.RECEIPTS) and path.endswith(".json")
        }
        current = {name: known[name] for name in stamps if name in known and known[name][0] == stamps[name]}
        for name, receipt in read_receipts(self.store, stamps.keys() - current.keys(), listing):
            current[name] = (stamps[name], ReceiptSummary.of(receipt))
        self._known, paths = current, sorted(p for p in {*listing, *self._records} if p.endswith(".json"))
        latest = {list_digest(path): path for path in paths if path.startswith(records.RUNS)}
        comparisons = [path for path in paths if path.startswith(records.COMPARISONS)]
        replacements = find_replacements(self.store, listing)
        receipt_summaries = {name: brief for name, (_, brief) in current.items()}
        receipt_summaries |= {name: ReceiptSummary.of(each.receipt) for name, each in replacements.items()}
        return FolderState(
            store=self.store,
            listing=listing,
            recipe=self._recipe or Recipe(""),
            receipt_summaries=receipt_summaries,
            runs=sorted(self._read(latest.values(), Run, listing), key=lambda run: -run.started),
            comparisons=self._read(comparisons, Comparison, listing),
            replacements=replacements,
        )

    def read_state_for_writing(self) -> FolderState:
        """Look at the folder, after completing any replacement in the middle of which a job was stopped."""
        folder_state = self.read_state()
        if complete_replacements(self.store, folder_state.listing, folder_state.replacements):
            return self.read_state()
        return folder_state

    def check_recipe(self, recipe: Recipe, create: bool) -> None:
        if create and not self._recipe:
            self._take_recipe(self.store.create(records.RECIPE, dump_record(recipe.to_json())))
        if not self._recipe:
            return
        stored = migration.with_todays_names(self._recipe, recipe)
        found = differences(stored, recipe)
        if not found:
            return
        flags = migration.flags_to_resume(stored, recipe)
        same_settings = f"the same settings, with {' '.join(flags)}" if flags else "the same settings"
        raise UsageError(
            f"{self.url} was made with another recipe: {'; '.join(found[:4])}. "
            f"Use {same_settings}, or another folder"
        )

    def refuse_overwriting_inputs(self, sources: Sequence[Source]) -> None:
        top, outputs = _real(self.url).rstrip("/"), {tar_path(source.name) for source in sources}
        for source in sources:
            place = _real(location(source.url) or "-")
            if place.startswith(f"{top}/") and place[len(top) + 1 :] in outputs:
                raise UsageError(
                    f"the output would overwrite the input {source.shown}: choose another folder with -o"
                )

    def record_run(self, run: Run, unless_in: Listing | None = None) -> None:
        """Unless that listing has a record with the same shards."""
        ending = f"{list_digest(run.id)}.json"
        if not any(path.startswith(records.RUNS) and path.endswith(ending) for path in unless_in or ()):
            self._write(f"{records.RUNS}{run.id}.json", run)

    def record_comparison(self, run: Run, comparison: Comparison) -> None:
        if comparison.outdated or comparison.confirmed or comparison.pending or comparison.same:
            self._write(f"{records.COMPARISONS}{run.id}.json", comparison)

    def record_left_out(self, source: str, items: Iterable[Any]) -> str:
        """One list for each source, which takes the place of an earlier one. Returns its address."""
        path = f"{records.LEFT_OUT}{hashlib.sha256(ascii(source).encode()).hexdigest()[:8]}.jsonl"
        with closing(StagedFile(self.store.staging)) as staged:
            staged.file.writelines(dump_record(item, None) for item in items)
            self.store.put(staged, path)
        return self.store.locate(path)

    def withdraw(self, folder_state: FolderState, names: Collection[str]) -> None:
        """Remove these shards, and take them off the runs' lists. The caller has asked the guard."""
        paths = [of(name) for name in sorted(names) for of in (receipt_path, tar_path, index_path, rows_path)]
        emptied = set(map(sizes_path, names)) - set(map(sizes_path, folder_state.known.keys() - names))
        self.store.delete_many([path for path in [*paths, *sorted(emptied)] if path in folder_state.listing])
        for run in folder_state.runs:
            kept = [shard for shard in run.shards if shard.name not in names]
            if len(kept) < len(run.shards):
                run.shards = kept
                self.record_run(run)

    def start_over(self, folder_state: FolderState) -> None:
        """Take back the shards, runs and recipe of a folder that holds no sample, so any job may fill it."""
        self.withdraw(folder_state, folder_state.known.keys())
        own_records = (records.RUNS, records.COMPARISONS, records.BRIEFS, records.CARD)
        paths = [path for path in self.store.list() if path.startswith(own_records)]
        if has_untouched_card(folder_state):
            paths.append(README)
        self.store.delete_many(paths)
        self.store.delete(records.RECIPE)

    def retract(self, folder_state: FolderState, run: str) -> bool:
        """Delete the records of a refused run, and return True. If it has published a shard, return False.

        Its list then loses the shards that it has not come to, which the user may well call off.
        """
        own = {name: brief for name, brief in folder_state.receipt_summaries.items() if brief.run == run}
        if any(brief.status != "failed" for brief in own.values()):
            for record in folder_state.runs:
                if record.id == run:
                    record.shards = [
                        shard for shard in record.shards if shard.name in folder_state.receipt_summaries
                    ]
                    self.record_run(record)
            return False
        paths = [*map(receipt_path, own), f"{records.COMPARISONS}{run}.json", f"{records.RUNS}{run}.json"]
        for path in filter(folder_state.listing.__contains__, paths):
            self.store.delete(path)
            self._records.pop(path, None)
        return True

    def describe(self, names: Iterable[str] = ()) -> FolderState:
        """Bring `sizes.json`, the card and the summary up to date, and return the look they describe.

        It looks again after writing, so the last of several writers cannot leave an older view behind.
        While any of the shards in `names` has no receipt, a later writer will follow, so twice is enough.
        """
        folder_state, awaited = self.read_state(), set(names)
        for attempt in range(_MAX_LOOKS):
            sizes: dict[str, dict[str, int]] = defaultdict(dict)
            for name in sorted(
                folder_state.receipt_summaries, key=lambda name: natural_order(tar_path(name))
            ):
                counts = sizes[sizes_path(name)]
                if brief := folder_state.finished.get(name):
                    counts[tar_path(posixpath.basename(name))] = brief.counts.written
            files = {
                path: dump_record(each)
                for path, each in sizes.items()
                if each or path in folder_state.listing
            }
            files |= card_files(folder_state)
            files[records.BRIEFS] = dump_record(dict(sorted((self._known or {}).items())), None)
            if not self.store.update(files, folder_state.listing):
                break
            described, folder_state = folder_state, self.read_state()
            unchanged = (folder_state.receipt_summaries, folder_state.finished) == (
                described.receipt_summaries,
                described.finished,
            )
            if unchanged or (attempt and awaited - folder_state.receipt_summaries.keys()):
                break
        return folder_state

    def _take_recipe(self, data: bytes | None) -> None:
        if data is not None:
            stored = Recipe.parse(data, self.store.locate(records.RECIPE))
            self._recipe = migration.upgraded_recipe(stored)

    def _write(self, path: str, record: Any) -> None:
        self.store.write(path, dump_record(record))
        self._records[path] = record

    def _read(self, paths: Collection[str], kind: type[T], listing: Listing) -> list[T]:
        for path, data in self.store.read_many([p for p in paths if p not in self._records], listing):
            try:
                self._records[path] = parse_record(data, kind)
            except ValueError as error:
                raise UsageError(f"{self.store.locate(path)} is damaged ({error}): delete it") from error
        return [self._records[path] for path in paths if path in self._records]

    def _stored_briefs(self, listing: Listing) -> dict[str, tuple[str, ReceiptSummary]]:
        try:
            data = records.BRIEFS in listing and self.store.read(records.BRIEFS)
            return parse_record(data or b"{}", dict[str, tuple[str, ReceiptSummary]])
        except ValueError:
            return {}  # it only saves reading the receipts


def _real(place: str) -> str:
    return os.path.realpath(place) if is_local(place) else place
