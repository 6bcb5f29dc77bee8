"""Finding what a run over shards has to do in its folder, and which finished work that could disturb."""

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct, structs

from wdsproc.folder.guard import CONSENTING_REDO_VALUES, GuardPlan, find_losses_of_removal, plan_guard
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import FolderChanges
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.runs import Comparison, SameResult
from wdsproc.folder.source_changes import (
    compare_sources,
    find_dropped_shards,
    may_have_changed,
    select_shards_with_sources,
)
from wdsproc.folder.state import FolderState
from wdsproc.runtime.planning import find_corrupt, find_source_receipts
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.table_lookups import OpenTable, select_with_same_rows
from wdsproc.storage.registry import can_reread, has_folders
from wdsproc.storage.sources import Source


class JobPlan(Struct, frozen=True):
    """What the leader tells all ranks to do.

    Attributes:
        todo: The sources whose shards are to be written, as positions in the job's list of sources.
        dry_run_todo: The sources in `todo` that could disturb finished work, and so get a dry run first.
        guard: What the guard of each rank must know of the folder.
        changes: What the leader has found of the shards that are in the folder.
        run_id: The id of the run. It is empty until the run is recorded, and stays so with `--dry-run`.
    """

    todo: list[int]
    dry_run_todo: list[int]
    guard: GuardPlan
    changes: FolderChanges
    run_id: str = ""


@dataclass(frozen=True)
class JobPlanner:
    """Compares a job's sources with its folder, on the leader. A planner writes nothing.

    Attributes:
        covered: The sources that this leader plans for: all, unless it is one task of a job array.
        parent_folders: By a source's name, the output folder of an earlier job in which the source lies.
        open_table: Gives the file of the side table that all sources share, if there is one.
    """

    folder_state: FolderState
    sources: Sequence[Source]
    covered: Sequence[Source]
    parent_folders: Mapping[str, ParentFolder]
    settings: RunSettings
    open_table: OpenTable

    def plan(self) -> JobPlan:
        """Find the shards that are left to write, and which of them need a dry run."""
        redo = self.settings.redo
        changes = FolderChanges(comparison=self._compare_finished(), removed=self._find_shards_to_remove())
        folder_state = self.state_after(changes)
        # `--redo damaged` is named after the status of the shards that it makes again.
        kept = {
            name for name, receipt in folder_state.finished.items() if redo not in ("all", receipt.status)
        }
        kept -= folder_state.pending
        todo = [number for number, source in enumerate(self.sources) if source.name not in kept]
        covered_todo = [source.name for source in self.covered if source.name not in kept]
        guard = self.plan_guard(folder_state, covered_todo, changes.removed)
        dry_run_names = set(guard.choose_for_dry_run(covered_todo, redo, self.settings.dry_run))
        dry_run_todo = []
        for number in todo:
            source = self.sources[number]
            if source.name in dry_run_names and can_reread(source):
                dry_run_todo.append(number)
        return JobPlan(todo=todo, dry_run_todo=dry_run_todo, guard=guard, changes=changes)

    def drop_unchanged(self, plan: JobPlan, dry_outcomes: Mapping[str, ShardOutcome]) -> JobPlan:
        """Take the shards off the plan whose sources have changed, but would give what is stored already."""
        comparison = plan.changes.comparison
        unchanged = {}
        for source in self.covered:
            outcome = dry_outcomes.get(source.name)
            if outcome and outcome.is_same and comparison.pending.get(source.name):
                receipt = self.folder_state.receipt_summaries[source.name]
                left_out_before = receipt.counts.read - receipt.counts.written
                if receipt.status == "done" and outcome.left_out == left_out_before:
                    unchanged[source.name] = SameResult.from_source(receipt.run, source)
        # In `pending`, None says that a shard is not to be replaced after all.
        pending = comparison.pending | dict.fromkeys(unchanged)
        comparison = structs.replace(comparison, same=comparison.same | unchanged, pending=pending)
        todo = [number for number in plan.todo if self.sources[number].name not in unchanged]
        return structs.replace(plan, todo=todo, changes=FolderChanges(comparison, plan.changes.removed))

    def state_after(self, changes: FolderChanges) -> FolderState:
        """Return the folder's state as it will be once the run's comparison is recorded."""
        return replace(self.folder_state, comparisons=[*self.folder_state.comparisons, changes.comparison])

    def plan_guard(
        self, folder_state: FolderState, todo: Collection[str], removed: Iterable[str] = ()
    ) -> GuardPlan:
        """Collect what the guard must know of the folder, for a run that writes the shards in `todo`."""
        select_with_sources = partial(
            select_shards_with_sources, folder_state, transfer=self.settings.transfer
        )
        accounted_for = self._find_accounted_for().union(removed)
        return plan_guard(
            folder_state,
            todo,
            accounted_for,
            redo=self.settings.redo,
            with_sources=select_with_sources,
        )

    def find_removal_losses(self, names: Iterable[str]) -> Iterable[Loss]:
        """Return what the folder would lose if these shards were removed."""
        return find_losses_of_removal(self.folder_state.store, names, "`pack` has removed its source")

    def advise(self, losses: Sequence[Loss]) -> list[str]:
        """Return what a refusal of these losses should say, beyond the usual."""
        return []

    def _compare_finished(self) -> Comparison:
        """Find the finished shards that must be made again, as they are corrupt or their sources changed."""
        compared = [] if self.settings.redo == "all" else self.covered
        comparison = self._compare_sources(compared)
        if self.settings.redo == "corrupt":
            names = [source.name for source in self.covered]
            comparison.outdated.update(find_corrupt(self.folder_state, names))
        # A shard that an earlier run set out to replace can stay if this comparison has not named it:
        # its source is as it was again, or is gone.
        not_compared = {source.name for source in self.sources} - {source.name for source in compared}
        for name in self.folder_state.pending - not_compared:
            comparison.pending.setdefault(name, None)
        return comparison

    def _compare_sources(self, sources: Sequence[Source]) -> Comparison:
        """Compare the sources with what was read. A new table counts only where it has other rows."""
        folder_state = self.folder_state
        with_same_rows = self._select_with_same_rows(sources)
        as_joined = []
        for source in sources:
            if source.name in with_same_rows:
                source = replace(
                    source, table_version=folder_state.finished[source.name].source_table_version
                )
            as_joined.append(source)
        source_receipts = find_source_receipts(self.parent_folders)
        comparison = compare_sources(folder_state, as_joined, source_receipts, self.settings.transfer)

        surely_same = set()
        for source in as_joined:
            if source.name not in with_same_rows or source.name in comparison.pending:
                continue
            if source.name in comparison.confirmed or not may_have_changed(folder_state, source):
                surely_same.add(source.name)
        self._note_same_results(comparison, surely_same)
        return comparison

    def _has_new_table(self, source: Source) -> bool:
        """Tell whether a finished shard has another version of its side table, whose effect is not known."""
        receipt = self.folder_state.finished.get(source.name)
        if receipt is None or source.table_version == receipt.source_table_version:
            return False
        # An earlier run may have shown that this version of the table gives the very same shard.
        same_result = SameResult.from_source(receipt.run, source)
        return (source.name, same_result) not in self.folder_state.same_results

    def _select_with_same_rows(self, sources: Iterable[Source]) -> set[str]:
        """Name the finished shards whose shared table has changed, but only in the rows of other shards."""
        with_new_table = [source for source in sources if self._has_new_table(source)]
        return select_with_same_rows(self.folder_state, with_new_table, self.open_table)

    def _note_same_results(self, comparison: Comparison, names: Collection[str]) -> None:
        """Record that these shards stay as they are, so that the next run need not open their table."""
        for source in self.covered:
            if source.name in names:
                run = self.folder_state.finished[source.name].run
                comparison.same[source.name] = SameResult.from_source(run, source)

    def _find_shards_to_remove(self) -> list[str]:
        """Name the shards whose source `pack` has removed, unless this run leaves their whole split aside."""
        parents = {parent.folder_state.url: parent.folder_state for parent in self.parent_folders.values()}
        split_folders: set[str] = set()
        for parent in parents.values():
            split_folders.update(posixpath.dirname(f"{parent.url}/{name}") for name in parent.known)
        left_aside = split_folders - {posixpath.dirname(source.url) for source in self.sources}
        names = []
        for name in find_dropped_shards(self.folder_state, parents.values()):
            source_url = self.folder_state.planned[name]
            if posixpath.dirname(source_url) not in left_aside:
                names.append(name)
        return names

    def _find_accounted_for(self) -> set[str]:
        """Name the shards that this run's sources account for.

        A file that is listed but missing accounts for nothing. And a task of a job array does not learn that
        another task's shard was refused, so without consent it must not take samples from a changed source.
        """
        names = set()
        for source in self.sources:
            is_missing = source.size is None and has_folders(source.url)
            if not is_missing:
                names.add(source.name)
        if self.settings.redo in CONSENTING_REDO_VALUES:
            return names
        covered_names = {source.name for source in self.covered}
        for source in self.sources:
            if source.name not in covered_names and may_have_changed(self.folder_state, source):
                names.discard(source.name)
        return names
