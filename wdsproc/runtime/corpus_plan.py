"""Finding what a run over a corpus has to do in its folder, once its rows are laid out in shards."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from wdsproc.corpus.source import CorpusSource
from wdsproc.folder.growth import ShardLayout
from wdsproc.folder.guard import GuardPlan, find_losses_of_removal, plan_guard
from wdsproc.folder.losses import SAMPLES, SOUND, Loss
from wdsproc.folder.runs import Comparison
from wdsproc.folder.state import FolderState
from wdsproc.runtime.job_plan import JobPlan, JobPlanner
from wdsproc.runtime.planning import find_corrupt
from wdsproc.runtime.publishing import ShardOutcome


@dataclass(frozen=True)
class CorpusPlanner(JobPlanner):
    """Plans a run over a corpus.

    The `shard_layout` has compared the corpus's rows with the rows in the folder already, so this planner
    reads no source to find what has changed.
    """

    corpus: CorpusSource
    shard_layout: ShardLayout

    def drop_unchanged(self, plan: JobPlan, dry_outcomes: Mapping[str, ShardOutcome]) -> JobPlan:
        """Take the unchanged shards off the plan, except those with rejects, whose causes may differ now."""
        outcomes = {}
        for name, outcome in dry_outcomes.items():
            receipt = self.folder_state.finished.get(name)
            may_stay = receipt is not None and not receipt.counts.rejected and self.settings.redo != "all"
            outcomes[name] = structs.replace(outcome, is_same=outcome.is_same and may_stay)
        return super().drop_unchanged(plan, outcomes)

    def plan_guard(
        self, folder_state: FolderState, todo: Collection[str], removed: Iterable[str] = ()
    ) -> GuardPlan:
        accounted_for = {source.name for source in self.sources} | self.shard_layout.removed
        return plan_guard(
            folder_state,
            todo,
            accounted_for,
            redo=self.settings.redo,
            with_sources=self._select_from_other_corpora,
        )

    def find_removal_losses(self, names: Iterable[str]) -> Iterable[Loss]:
        with_tars = sorted(self.folder_state.with_tars.intersection(names))
        return find_losses_of_removal(
            self.folder_state.store, with_tars, f"not in {self.corpus.recorded_name}"
        )

    def advise(self, losses: Sequence[Loss]) -> list[str]:
        """Say how to keep the samples that the corpus lacks, and still add what it has."""
        losing_shards = {loss.shard for loss in losses if loss.kind in (SAMPLES, SOUND)}
        if not losing_shards:
            return []
        earlier_corpus: str | None = self.corpus.recorded_name
        for run in self.folder_state.runs:
            if any(shard.name in losing_shards for shard in run.shards):
                earlier_corpus = run.source
                break
        if earlier_corpus != self.corpus.recorded_name:
            return [f"They came from {earlier_corpus}. To have both, give this source a --split of its own."]
        return ["To keep them and add new files, give a folder of just the new ones a --split of its own."]

    def _compare_finished(self) -> Comparison:
        """Find the finished shards that must be made again.

        A changed shard becomes pending: it can be read until it is replaced, but counts as work that is left.
        """
        comparison = Comparison()
        if self.settings.redo == "corrupt":
            names = [source.name for source in self.covered]
            comparison.outdated.update(find_corrupt(self.folder_state, names))
        # None takes back what an earlier run has said of a shard. The loop then decides anew.
        not_covered = {source.name for source in self.sources} - {source.name for source in self.covered}
        comparison.pending.update(dict.fromkeys(self.folder_state.pending - not_covered))
        finished = [source for source in self.covered if source.name in self.folder_state.finished]
        changed = self.shard_layout.changed
        if self.settings.redo == "all":
            changed = {source.name for source in finished}
        with_same_rows = self._select_with_same_rows(
            source for source in finished if source.name not in changed
        )
        self._note_same_results(comparison, with_same_rows)
        for source in finished:
            has_other_table_rows = self._has_new_table(source) and source.name not in with_same_rows
            if source.name in changed or has_other_table_rows:
                comparison.pending[source.name] = self.folder_state.finished[source.name].run
        return comparison

    def _find_shards_to_remove(self) -> list[str]:
        return sorted(self.shard_layout.removed)

    def _select_from_other_corpora(self, names: list[str]) -> set[str]:
        """Select the shards that came from another corpus, or another `--split`, which is still there."""
        this_input = (self.corpus.recorded_name, self.corpus.split)
        from_others: set[str] = set()
        for run in self.folder_state.runs:
            corpus = run.source or ""
            # What is not an absolute path is a name on the Hub, which is taken to be there.
            is_there = os.path.exists(corpus) or not os.path.isabs(corpus)
            if (corpus, run.split) != this_input and is_there:
                from_others.update(shard.name for shard in run.shards)
        return from_others.intersection(names)
