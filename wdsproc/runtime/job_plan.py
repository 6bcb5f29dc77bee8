"""What a run over shards has to do in its folder, and which finished work that could disturb."""

import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import Struct, structs

from wdsproc.folder.changes import compare_sources, dropped_sources, may_have_changed, with_sources
from wdsproc.folder.guard import CONSENT, GuardPlan, plan_guard, removal_losses
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import Changes
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.runs import Comparison, SameResult
from wdsproc.folder.state import FolderState
from wdsproc.runtime.planning import find_corrupt, receipts_of
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.runtime.settings import RunSettings
from wdsproc.storage.registry import can_reread, has_folders
from wdsproc.storage.sources import Source


class JobPlan(Struct, frozen=True):
    """What the leader tells all ranks. `todo` and `to_rehearse` hold positions in the list of sources."""

    todo: list[int]
    to_rehearse: list[int]
    guard: GuardPlan
    changes: Changes
    run: str = ""


@dataclass(frozen=True)
class JobPlanner:
    """`ours` are the `sources` that this leader answers for: all, unless it is a task of a job array."""

    folder_state: FolderState
    sources: Sequence[Source]
    ours: Sequence[Source]
    homes: Mapping[str, ParentFolder]
    settings: RunSettings

    def plan(self) -> JobPlan:
        """Find what is left to do. Nothing is written."""
        redo = self.settings.redo
        changes = Changes(self._compare(), self._dropped())
        folder_state = self.state_after(changes)
        kept = {name for name, brief in folder_state.finished.items() if redo not in ("all", brief.status)}
        kept -= folder_state.pending
        todo = [number for number, source in enumerate(self.sources) if source.name not in kept]
        names = [source.name for source in self.ours if source.name not in kept]
        guard = self.guard(folder_state, names, changes.removed)
        rehearsed = set(guard.to_rehearse(names, redo, self.settings.dry_run))
        to_rehearse = [n for n in todo if self.sources[n].name in rehearsed and can_reread(self.sources[n])]
        return JobPlan(todo=todo, to_rehearse=to_rehearse, guard=guard, changes=changes)

    def after_rehearsal(self, plan: JobPlan, outcomes: Mapping[str, ShardOutcome]) -> JobPlan:
        """Take the shards off the plan whose sources have changed, but would give what is stored already."""
        found = plan.changes.comparison
        same = {}
        for source in self.ours:
            outcome = outcomes.get(source.name)
            if outcome and outcome.is_same and found.pending.get(source.name):
                brief = self.folder_state.receipt_summaries[source.name]
                if brief.status == "done" and outcome.left_out == brief.counts.read - brief.counts.written:
                    same[source.name] = SameResult.of(brief.run, source)
        found = structs.replace(found, same=same, pending=found.pending | dict.fromkeys(same))
        todo = [number for number in plan.todo if self.sources[number].name not in same]
        return structs.replace(plan, todo=todo, changes=Changes(found, plan.changes.removed))

    def state_after(self, changes: Changes) -> FolderState:
        """Return the folder as it looks once the run's comparison is known."""
        return replace(self.folder_state, comparisons=[*self.folder_state.comparisons, changes.comparison])

    def guard(
        self, folder_state: FolderState, todo: Collection[str], removed: Iterable[str] = ()
    ) -> GuardPlan:
        have_sources = partial(with_sources, folder_state, transfer=self.settings.transfer)
        return plan_guard(
            folder_state, todo, self._standing().union(removed), self.settings.redo, have_sources
        )

    def losses_by_removal(self, names: Iterable[str]) -> Iterable[Loss]:
        return removal_losses(self.folder_state.store, names, "`pack` has removed its source")

    def advice(self, losses: Sequence[Loss]) -> list[str]:
        """Return what a refusal of these losses should say, beyond the usual."""
        return []

    def _compare(self) -> Comparison:
        """Find the finished shards that must be made again."""
        compared = [] if self.settings.redo == "all" else self.ours
        found = compare_sources(self.folder_state, compared, receipts_of(self.homes), self.settings.transfer)
        if self.settings.redo == "corrupt":
            found.outdated.update(find_corrupt(self.folder_state, [source.name for source in self.ours]))
        not_compared = {source.name for source in self.sources} - {source.name for source in compared}
        for name in self.folder_state.pending - not_compared:  # its source is as it was again, or is gone
            found.pending.setdefault(name, None)
        return found

    def _dropped(self) -> list[str]:
        """Name the shards whose source `pack` has removed, unless this run leaves their whole split aside."""
        homes = {home.folder_state.url: home.folder_state for home in self.homes.values()}.values()
        packed = {posixpath.dirname(f"{home.url}/{name}") for home in homes for name in home.known}
        aside = packed - {posixpath.dirname(source.url) for source in self.sources}
        dropped = dropped_sources(self.folder_state, homes)
        return [name for name in dropped if posixpath.dirname(self.folder_state.planned[name]) not in aside]

    def _standing(self) -> set[str]:
        """Name the shards that this run's sources account for.

        A file that is listed but missing accounts for nothing. And a task of a job array does not learn that
        another task's shard was refused, so without consent it must not take samples from a changed source.
        """
        names = {each.name for each in self.sources if each.size is not None or not has_folders(each.url)}
        if self.settings.redo in CONSENT:
            return names
        ours = {source.name for source in self.ours}
        theirs = (source for source in self.sources if source.name not in ours)
        return names - {source.name for source in theirs if may_have_changed(self.folder_state, source)}
