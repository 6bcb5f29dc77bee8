"""A job whose input is a corpus, which `pack` and `tokenize` both run."""

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from msgspec import Struct

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.text import count, printable
from wdsproc.corpus.describing import describe_listing
from wdsproc.corpus.listing import CorpusListing
from wdsproc.folder.growth import ShardLayout, lay_out
from wdsproc.folder.packed_rows import make_rows_file
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.runs import CorpusRecord
from wdsproc.folder.seals import CorpusFacts, CorpusSeal, write_seal
from wdsproc.folder.sink import exceeds_default_reject_limit
from wdsproc.folder.summary import Summary
from wdsproc.runtime.corpus_plan import CorpusPlanner
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.runtime.driver import FolderJob, ReadingStage
from wdsproc.runtime.job_plan import JobPlan
from wdsproc.runtime.publishing import ShardOutcome
from wdsproc.runtime.rejects import CorpusRejectLimit
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.table_pairing import TableFile, find_corpus_table
from wdsproc.runtime.team import Team
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import translate_disk_errors
from wdsproc.storage.sources import Source


class _FirstLook(Struct, frozen=True):
    """What the leader tells all ranks before they lay the corpus out: its side table, if it has one."""

    table: TableFile | None


class _LayoutDigest(Struct, frozen=True):
    """A hash of the shards in which one rank has laid the corpus out."""

    sha256: str


class CorpusJob(FolderJob):
    """A job over a corpus that each rank has listed itself, so that no row has to travel between ranks.

    Each rank lays the rows out in shards, by the folder as it is before the leader writes to it. The ranks
    then compare their results.

    `fingerprint` describes the corpus's files, for the seal that spares a rerun the listing. It was taken
    before the listing, so any later change shows in the next run.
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
        self.corpus = listing.corpus
        self.has_shared_table = table is not None
        self._fingerprint = fingerprint
        # The notes send the user here for the files and rows that were left out. `--dry-run` stores no list.
        self._left_out_list = "a real run's list"
        with translate_disk_errors(self.folder.url):
            first_look = team.share(partial(self._take_first_look, table), _FirstLook)
            self.shard_layout = self._lay_out()
        table_url = first_look.table.url if first_look.table else None
        table_version = first_look.table.version if first_look.table else None
        self.sources = [
            replace(shard, table=table_url, table_version=table_version) for shard in self.shard_layout.shards
        ]
        self._require_same_on_all_ranks()
        self._sample_count = sum(listing.sample_counts[source.name] for source in self.sources)
        known_bad = sum(listing.bad_row_counts[source.name] for source in self.sources)
        self.reject_limit = CorpusRejectLimit(
            max_share=settings.max_rejected, samples=self._sample_count, known_bad=known_bad
        )

    def make_reader(self, is_wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        if is_wanted is None:
            return CorpusReader(self.listing)
        return CorpusReader(self.listing, wanted=is_wanted)

    def _take_first_look(self, table: Shards | None) -> _FirstLook:
        """Read the folder, which also finishes what a killed job has left half done, and find the table."""
        # All corpora of one folder must be given the same columns to drop, whether they have them or not.
        # So a column that this corpus lacks is a mistake only if the folder has no other corpus.
        if all(run.source == self.corpus.recorded_name for run in self.folder_state.runs):
            self.listing.require_dropped_columns()
        if table is None:
            return _FirstLook(table=None)
        return _FirstLook(table=find_corpus_table(table, self.settings.transfer))

    def _lay_out(self) -> ShardLayout:
        """Give each row its shard, and note the shards that the user has deleted along with their files."""
        if not self.team.is_leader:
            self.folder_state = self.folder.read_state()
        layout = lay_out(self.folder_state, self.listing, afresh=self.settings.redo == "all")
        if layout.retired:
            shards = count(len(layout.retired), "shard")
            retired = f"{shards} and their files are gone, such as {min(layout.retired)}.tar"
            if not layout.shards:
                raise WdsprocError(f"{self.corpus.recorded_name} has nothing left to write: {retired}")
            self.corpus.add_note(f"{retired}; their names are not used again")
        return layout

    def _require_same_on_all_ranks(self) -> None:
        """Raise UsageError unless all ranks have come to the same shards.

        The files' times of change are left aside, so each node may have a copy of the corpus on its own disk.
        """
        shards = [
            (source.name, source.size, self.listing.sample_counts[source.name]) for source in self.sources
        ]
        own_digest = _LayoutDigest(hashlib.sha256(ascii(shards).encode()).hexdigest())
        digests = self.team.gather(own_digest, _LayoutDigest)

        def compare_digests() -> None:
            if len(set(digests)) > 1:
                raise UsageError(
                    f"the ranks do not find the same files in {self.corpus.given_path}: all nodes must see "
                    "one corpus, which does not change while the job starts"
                )

        self.team.check_on_leader(compare_digests)

    @cached_property
    def _planner(self) -> CorpusPlanner:
        return CorpusPlanner(
            folder_state=self.folder_state,
            sources=self.sources,
            covered=self.team.select_covered(self.sources),
            parent_folders={},
            settings=self.settings,
            open_table=self.open_table,
            corpus=self.corpus,
            shard_layout=self.shard_layout,
        )

    def _describe_input(self) -> None:
        sys.stderr.writelines(printable(line) + "\n" for line in describe_listing(self.listing))

    def _make_run_fields(self, recipe: Recipe) -> dict[str, Any]:
        """Name the corpus. A folder of tokens also records how to find its recordings again."""
        fields: dict[str, Any] = {
            "source": self.corpus.recorded_name,
            "split": self.corpus.split,
            "retired": sorted(self.shard_layout.retired),
        }
        if recipe.streams:
            fields["corpus"] = CorpusRecord.from_source(self.corpus)
        return fields

    def _store_more_records(self, plan: JobPlan, dry_outcomes: Mapping[str, ShardOutcome]) -> None:
        """Store what was left out, and the new versions of the rows whose shards stay as they are."""
        corpus = self.corpus
        if len(corpus.left_out):
            label = f"{corpus.recorded_name} {corpus.split}"
            self._left_out_list = self.folder.record_left_out(label, corpus.left_out)
        records: dict[str, bytes] = {}
        for name in plan.changes.comparison.same.keys() & dry_outcomes.keys():
            sha256 = self.folder_state.receipt_summaries[name].sha256 or ""
            records |= make_rows_file(name, sha256, dry_outcomes[name].rows)
        self.folder.store.update(records, self.folder_state.listing)

    def _complete_summary(self, summary: Summary, run_id: str) -> Summary:
        """Add the corpus's facts, and seal it if the fingerprint covers all that the corpus was read from."""
        facts = CorpusFacts(
            kind=self.listing.kind,
            samples=self._sample_count,
            notes=self.corpus.list_notes(self._left_out_list),
        )
        can_seal = self.corpus.files.has_every_used_file and self.listing.kind != "hub"
        fingerprint = self._fingerprint if can_seal else None
        return conclude_corpus(self, summary, run_id=run_id, facts=facts, fingerprint=fingerprint)


def conclude_corpus(
    job: FolderJob, summary: Summary, run_id: str, facts: CorpusFacts, fingerprint: str | None
) -> Summary:
    """Return the summary with the corpus's `facts`, and seal a finished corpus that has a `fingerprint`.

    Small shards pass with a few rejects each, so the sum of all their rejects is judged here.
    """
    summary = replace(summary, run=summary.run | {"kind": facts.kind, "notes": facts.notes})
    if job.settings.dry_run or not summary.complete:
        return summary
    covers_all_shards = summary.shards["total"] == len(job.sources)
    if fingerprint and covers_all_shards:
        write_seal(job.folder.store, CorpusSeal(fingerprint=fingerprint, run=run_id, facts=facts))
    rejected = summary.samples["rejected"]
    samples = max(facts.samples, summary.samples["read"])
    if job.settings.max_rejected is not None or not exceeds_default_reject_limit(rejected, samples):
        return summary
    note = f"too_many_rejects: {rejected:,} of {count(samples, 'sample')} were rejected (see --max-rejected)"
    return replace(summary, exit_code=1, notes=[*summary.notes, note])
