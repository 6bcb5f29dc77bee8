"""What a run over a corpus has to do in its folder. Its shards are those of the corpus's layout."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from wdsproc.corpus.origin import CorpusSource
from wdsproc.folder.growth import ShardLayout
from wdsproc.folder.guard import GuardPlan, plan_guard, removal_losses
from wdsproc.folder.losses import SAMPLES, SOUND, Loss
from wdsproc.folder.runs import Comparison, SameResult
from wdsproc.folder.state import FolderState
from wdsproc.runtime.job_plan import JobPlan, JobPlanner
from wdsproc.runtime.planning import find_corrupt
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.storage.sources import Source


@dataclass(frozen=True)
class CorpusPlanner(JobPlanner):
    """The `layout` has compared the rows with those in the folder already, so no source is read for that."""

    origin: CorpusSource
    layout: ShardLayout

    def after_rehearsal(self, plan: JobPlan, outcomes: Mapping[str, ShardOutcome]) -> JobPlan:
        """A shard with rejects is written again all the same, as their causes may be others now."""
        settled = {}
        for name, outcome in outcomes.items():
            brief = self.folder_state.finished.get(name)
            may_stay = brief is not None and not brief.counts.rejected and self.settings.redo != "all"
            settled[name] = structs.replace(outcome, is_same=outcome.is_same and may_stay)
        return super().after_rehearsal(plan, settled)

    def guard(
        self, folder_state: FolderState, todo: Collection[str], removed: Iterable[str] = ()
    ) -> GuardPlan:
        standing = {source.name for source in self.sources} | self.layout.removed
        return plan_guard(folder_state, todo, standing, self.settings.redo, self._from_other_corpora)

    def losses_by_removal(self, names: Iterable[str]) -> Iterable[Loss]:
        with_tars = sorted(self.folder_state.with_tars.intersection(names))
        return removal_losses(self.folder_state.store, with_tars, f"not in {self.origin.known_as}")

    def advice(self, losses: Sequence[Loss]) -> list[str]:
        """Say how to keep the samples that the corpus lacks, and still add what it has."""
        shards = {loss.shard for loss in losses if loss.kind in (SAMPLES, SOUND)}
        if not shards:
            return []
        sources = (
            run.source for run in self.folder_state.runs if any(each.name in shards for each in run.shards)
        )
        other = next(sources, self.origin.known_as)
        if other != self.origin.known_as:
            return [f"They came from {other}. To have both, give this source a --split of its own."]
        return ["To keep them and add new files, give a folder of just the new ones a --split of its own."]

    def _compare(self) -> Comparison:
        """A changed shard can be read until it is replaced, but counts as work that is left."""
        found = Comparison()
        if self.settings.redo == "corrupt":
            found.outdated.update(find_corrupt(self.folder_state, [source.name for source in self.ours]))
        others = {source.name for source in self.sources} - {source.name for source in self.ours}
        found.pending.update(dict.fromkeys(self.folder_state.pending - others))
        for source in self.ours:
            if source.name in self.folder_state.finished and self._must_be_replaced(source):
                found.pending[source.name] = self.folder_state.finished[source.name].run
        return found

    def _must_be_replaced(self, source: Source) -> bool:
        if self.settings.redo == "all" or source.name in self.layout.changed:
            return True
        brief = self.folder_state.finished[source.name]
        has_other_table = source.table_version != brief.source_table_version
        return (
            has_other_table
            and (source.name, SameResult.of(brief.run, source)) not in self.folder_state.same_results
        )

    def _dropped(self) -> list[str]:
        return sorted(self.layout.removed)

    def _from_other_corpora(self, names: list[str]) -> set[str]:
        """Select the shards that came from another source, or another `--split`, which is still there."""
        this = (self.origin.known_as, self.origin.split)
        found: set[str] = set()
        for run in self.folder_state.runs:
            source = run.source or ""
            is_there = os.path.exists(source) or not os.path.isabs(source)  # any other is a name on the Hub
            if (source, run.split) != this and is_there:
                found.update(shard.name for shard in run.shards)
        return found.intersection(names)
