"""A rerun on a corpus that has not changed, which goes through the steps of a job and finds nothing to do."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec

from wdsproc.core.errors import UsageError
from wdsproc.corpus.fingerprint import fingerprint_of
from wdsproc.corpus.listing import open_corpus
from wdsproc.corpus.origin import CorpusSource
from wdsproc.folder.guard import GuardPlan
from wdsproc.folder.opening import Changes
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
from wdsproc.storage.scratch import disk_errors
from wdsproc.storage.sources import Source


@contextmanager
def open_corpus_job(
    origin: CorpusSource,
    out: str | os.PathLike[str],
    settings: RunSettings,
    team: Team,
    table: Shards | None = None,
    needs_rows: bool = False,
) -> Iterator[FolderJob]:
    """List the corpus, unless it is as the folder's last run has left it and no caller `needs_rows`."""
    if settings.name is not None:
        raise UsageError("--name is for a single shard: the shards of a corpus are numbered")
    folder = OutputFolder(out, settings.transfer)

    def look() -> list[Any]:
        fingerprint = None if table or needs_rows else fingerprint_of(origin)
        seal = read_seal(folder.store) if fingerprint and settings.redo is None else None
        if seal and seal.fingerprint == fingerprint:
            folder_state = folder.read_state()
            if seal.holds_for(folder_state):
                return [fingerprint, msgspec.to_builtins((seal, folder_state.runs[0]))]
        return [fingerprint, None]

    with disk_errors(folder.url):
        fingerprint, sealed = team.share(look)
        if sealed:
            yield SealedJob(out, settings, team, *msgspec.convert(sealed, tuple[CorpusSeal, Run]))
            return
        with open_corpus(origin) as listing:
            yield CorpusJob(listing, out, settings, team, table, fingerprint)


class SealedJob(FolderJob):
    """Its sources are those of the `last` run, which made the `seal`."""

    def __init__(
        self, out: str | os.PathLike[str], settings: RunSettings, team: Team, seal: CorpusSeal, last: Run
    ) -> None:
        super().__init__(out, settings, team)
        self._seal = seal
        self._last = last
        self.sources = [Source(each.url, each.size, each.name, split=each.split) for each in last.shards]

    def reader(self, wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        raise AssertionError("it plans no shard")

    @cached_property
    def _planner(self) -> JobPlanner:
        return _IdlePlanner(
            self.folder_state, self.sources, self.team.answers_for(self.sources), {}, self.settings
        )

    def _say_what_was_understood(self) -> None:
        """The run that did the work has said that."""

    def _run_facts(self, recipe: Recipe) -> dict[str, Any]:
        return {name: getattr(self._last, name) for name in ("source", "split", "retired", "corpus")}

    def _completed(self, summary: Summary, run: str) -> Summary:
        return conclude_corpus(self, summary, run, self._seal.facts, self._seal.fingerprint)


class _IdlePlanner(JobPlanner):
    """A shard that has gone since the look at the seal shows in the summary, as work that is left."""

    def plan(self) -> JobPlan:
        return JobPlan(todo=[], to_rehearse=[], guard=GuardPlan(), changes=Changes(Comparison(), []))
