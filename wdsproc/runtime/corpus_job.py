"""A job whose input is a corpus, which `pack` and `tokenize` both run."""

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.text import count, printable
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.understood import what_was_understood
from wdsproc.folder.growth import ShardLayout, lay_out
from wdsproc.folder.packed_rows import rows_record
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.runs import CorpusRecord
from wdsproc.folder.seals import CorpusFacts, CorpusSeal, write_seal
from wdsproc.folder.sink import is_too_many
from wdsproc.folder.summary import Summary
from wdsproc.runtime.corpus_plan import CorpusPlanner
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.runtime.driver import FolderJob, ReadingStage
from wdsproc.runtime.job_plan import JobPlan
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.runtime.rejects import CorpusRejectLimit
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.table_pairing import one_table
from wdsproc.runtime.team import Team
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import disk_errors
from wdsproc.storage.sources import Source


class CorpusJob(FolderJob):
    """Each rank has listed the corpus itself, so no row has to travel between ranks.

    They all lay it out in the folder as that is before the leader writes, and compare their results.
    The `fingerprint` of its files was taken before the listing, so any later change shows in the next run.
    """

    def __init__(
        self,
        listing: CorpusListing,
        out: str | os.PathLike[str],
        settings: RunSettings,
        team: Team,
        table: Shards | None = None,
        fingerprint: str | None = None,
    ) -> None:
        super().__init__(out, settings, team)
        self.listing = listing
        self._fingerprint = fingerprint
        self.origin = listing.origin
        self.one_table = table is not None
        self._left_out_list = "a real run's list"
        with disk_errors(self.folder.url):
            table_url, table_version = team.share(lambda: self._look(table))
            self.layout = self._lay_out()
        self.sources = [
            replace(each, table=table_url, table_version=table_version) for each in self.layout.shards
        ]
        self._require_same_on_all_ranks()
        self._samples = sum(listing.samples[source.name] for source in self.sources)
        known_bad = sum(listing.known_bad[source.name] for source in self.sources)
        self.reject_limit = CorpusRejectLimit(settings.max_rejected, self._samples, known_bad)

    def reader(self, wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        return CorpusReader(self.listing, wanted=wanted) if wanted else CorpusReader(self.listing)

    def _look(self, table: Shards | None) -> list[str | None]:
        """The leader's first look, which also finishes what a killed job has left half done."""
        # Every source of one folder must be given the same columns to drop, whether it has them or not.
        if all(run.source == self.origin.known_as for run in self.folder_state.runs):
            self.listing.require_dropped_columns()
        return [None, None] if table is None else list(one_table(table, self.settings.transfer))

    def _lay_out(self) -> ShardLayout:
        if not self.team.leads:
            self.folder_state = self.folder.read_state()
        layout = lay_out(self.folder_state, self.listing, afresh=self.settings.redo == "all")
        if layout.retired:
            shards = count(len(layout.retired), "shard")
            gone = f"{shards} and their files are gone, such as {min(layout.retired)}.tar"
            if not layout.shards:
                raise WdsprocError(f"{self.origin.known_as} has nothing left to write: {gone}")
            self.origin.note(f"{gone}; their names are not used again")
        return layout

    def _require_same_on_all_ranks(self) -> None:
        """Times of change are left aside, so each node may have a copy of the corpus on its own disk."""
        shards = [(each.name, each.size, self.listing.samples[each.name]) for each in self.sources]
        digests = self.team.gather(hashlib.sha256(ascii(shards).encode()).hexdigest())

        def compare() -> None:
            if len(set(digests)) > 1:
                raise UsageError(
                    f"the ranks do not find the same files in {self.origin.given}: all nodes must see one "
                    "corpus, which does not change while the job starts"
                )

        self.team.share(compare)

    @cached_property
    def _planner(self) -> CorpusPlanner:
        ours = self.team.answers_for(self.sources)
        return CorpusPlanner(
            self.folder_state, self.sources, ours, {}, self.settings, self.origin, self.layout
        )

    def _say_what_was_understood(self) -> None:
        sys.stderr.writelines(printable(line) + "\n" for line in what_was_understood(self.listing))

    def _run_facts(self, recipe: Recipe) -> dict[str, Any]:
        origin = self.origin
        facts: dict[str, Any] = {
            "source": origin.known_as,
            "split": origin.split,
            "retired": sorted(self.layout.retired),
        }
        if recipe.streams:
            facts["corpus"] = CorpusRecord.of(origin)
        return facts

    def _record(self, plan: JobPlan, rehearsed: Mapping[str, ShardOutcome]) -> None:
        """Store what was left out, and the new versions of the rows whose shards stay as they are."""
        origin = self.origin
        if len(origin.left_out):
            self._left_out_list = self.folder.record_left_out(
                f"{origin.known_as} {origin.split}", origin.left_out
            )
        records: dict[str, bytes] = {}
        for name in plan.changes.comparison.same:
            records |= rows_record(
                name, self.folder_state.receipt_summaries[name].sha256 or "", rehearsed[name].rows
            )
        self.folder.store.update(records, self.folder_state.listing)

    def _completed(self, summary: Summary, run: str) -> Summary:
        facts = CorpusFacts(self.listing.kind, self._samples, self.origin.notes(self._left_out_list))
        covers_all = self.origin.files.is_all_there_is and self.listing.kind != "hub"
        return conclude_corpus(self, summary, run, facts, self._fingerprint if covers_all else None)


def conclude_corpus(
    job: FolderJob, summary: Summary, run: str, facts: CorpusFacts, fingerprint: str | None
) -> Summary:
    """Seal a finished corpus that has a `fingerprint`, and add its `facts` to the summary.

    Small shards pass with a few rejects each, so their sum is judged here.
    """
    summary = replace(summary, run=summary.run | {"kind": facts.kind, "notes": facts.notes})
    if job.settings.dry_run or not summary.complete:
        return summary
    if fingerprint and summary.shards["total"] == len(job.sources):
        write_seal(job.folder.store, CorpusSeal(fingerprint, run, facts))
    rejected = summary.samples["rejected"]
    samples = max(facts.samples, summary.samples["read"])
    if job.settings.max_rejected is not None or not is_too_many(rejected, samples):
        return summary
    note = f"too_many_rejects: {rejected:,} of {count(samples, 'sample')} were rejected (see --max-rejected)"
    return replace(summary, exit_code=1, notes=[*summary.notes, note])
