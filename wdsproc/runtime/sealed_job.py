"""Sparing a rerun the listing of a corpus that has not changed.

A run that finishes a corpus leaves a seal in the folder, with a fingerprint of the corpus's files. While the
seal holds, a rerun goes through the steps of a job without reading a row, and finds nothing to do.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.corpus.fingerprint import fingerprint_of
from wdsproc.corpus.listing import open_corpus
from wdsproc.corpus.source import CorpusSource
from wdsproc.folder.guard import GuardPlan
from wdsproc.folder.opening import FolderChanges
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.runs import Comparison, Run
from wdsproc.folder.seals import CorpusSeal, read_seal
from wdsproc.folder.summary import Summary
from wdsproc.runtime.corpus_job import CorpusJob, conclude_corpus
from wdsproc.runtime.driver import FolderJob, ReadingStage
from wdsproc.runtime.job_plan import JobPlan, JobPlanner
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.team import Team
from wdsproc.storage.lists import Shards
from wdsproc.storage.scratch import translate_disk_errors
from wdsproc.storage.sources import Source


class SealedRun(Struct, frozen=True):
    """A seal that still holds, and the record of the run that made it."""

    seal: CorpusSeal
    run: Run


class _SealCheck(Struct, frozen=True):
    """What the leader has found by comparing the corpus's files with the folder's seal."""

    fingerprint: str | None  # None if this job can neither use a seal nor make one
    sealed_run: SealedRun | None = None


@contextmanager
def open_corpus_job(
    corpus: CorpusSource,
    out: str | os.PathLike[str],
    settings: RunSettings,
    team: Team,
    table: Shards | None = None,
    needs_rows: bool = False,
) -> Iterator[FolderJob]:
    """Yield the job for a corpus: a SealedJob if the folder's seal holds, and else a CorpusJob.

    The corpus is listed in any case if it has a side `table`, or if the caller `needs_rows`.
    """
    if settings.name is not None:
        raise UsageError("--name is for a single shard: the shards of a corpus are numbered")
    folder = OutputFolder(out, settings.transfer)

    def check_seal() -> _SealCheck:
        if table or needs_rows:
            return _SealCheck(fingerprint=None)
        fingerprint = fingerprint_of(corpus)
        if not fingerprint or settings.redo is not None:
            return _SealCheck(fingerprint)
        return _SealCheck(fingerprint, _find_sealed_run(folder, fingerprint))

    with translate_disk_errors(folder.url):
        seal_check = team.share(check_seal, _SealCheck)
        if seal_check.sealed_run:
            yield SealedJob(out, settings, team, seal_check.sealed_run)
            return
        with open_corpus(corpus) as listing:
            yield CorpusJob(listing, out, settings, team, table=table, fingerprint=seal_check.fingerprint)


def _find_sealed_run(folder: OutputFolder, fingerprint: str) -> SealedRun | None:
    """Return the folder's seal and last run, if neither the corpus nor the folder has changed since."""
    seal = read_seal(folder.store)
    if seal is None or seal.fingerprint != fingerprint:
        return None
    folder_state = folder.read_state()
    if not seal.holds_for(folder_state):
        return None
    return SealedRun(seal=seal, run=folder_state.runs[0])


class SealedJob(FolderJob):
    """A job that has nothing to write. Its sources are the shards of the run that made the seal."""

    def __init__(
        self, out: str | os.PathLike[str], settings: RunSettings, team: Team, sealed_run: SealedRun
    ) -> None:
        super().__init__(out, settings, team)
        self._seal = sealed_run.seal
        self._last_run = sealed_run.run
        self.sources = [
            Source(url=shard.url, size=shard.size, name=shard.name, split=shard.split)
            for shard in self._last_run.shards
        ]

    def make_reader(self, is_wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        raise AssertionError("it plans no shard")

    @cached_property
    def _planner(self) -> JobPlanner:
        return _IdlePlanner(
            folder_state=self.folder_state,
            sources=self.sources,
            covered=self.team.select_covered(self.sources),
            parent_folders={},
            settings=self.settings,
            open_table=self.open_table,
        )

    def _describe_input(self) -> None:
        """Say nothing, as the run that did the work has described the corpus."""

    def _make_run_fields(self, recipe: Recipe) -> dict[str, Any]:
        run = self._last_run
        return {"source": run.source, "split": run.split, "retired": run.retired, "corpus": run.corpus}

    def _complete_summary(self, summary: Summary, run_id: str) -> Summary:
        seal = self._seal
        return conclude_corpus(self, summary, run_id=run_id, facts=seal.facts, fingerprint=seal.fingerprint)


class _IdlePlanner(JobPlanner):
    """Plans nothing. A shard that has gone since the seal was checked shows in the summary as left to do."""

    def plan(self) -> JobPlan:
        changes = FolderChanges(comparison=Comparison(), removed=[])
        return JobPlan(todo=[], dry_run_todo=[], guard=GuardPlan(), changes=changes)
