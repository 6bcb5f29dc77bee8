"""What every job that fills an output folder does around its pipeline: plan, work, look again, sum up."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.notices import notice
from wdsproc.core.text import count
from wdsproc.folder.changes import compare_sources, dropped_sources
from wdsproc.folder.homes import Home
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.records import tar_path
from wdsproc.folder.sink import Author
from wdsproc.folder.summary import Summary, summarize
from wdsproc.folder.survey import Survey
from wdsproc.runtime import planning
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Outcome, Publisher
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import Share
from wdsproc.runtime.team import Team
from wdsproc.storage.lists import Shards
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.scratch import disk_errors, sweep
from wdsproc.storage.sources import Source

MakePipeline = Callable[[Share, Publisher], Iterable[tuple[str, Outcome]]]
Announce = Callable[[Summary], None]
Notes = Callable[[Survey], list[str]]
_ROUNDS = 3
_FIRST_DESCRIBE_SECONDS, _DESCRIBE_SECONDS = 60, 600


class FolderJob:
    """Making one finds the inputs, so that a wrong call fails before any model is loaded.

    Only the leader looks at `survey` and `homes`. `stored` is the recipe that the folder has already.
    """

    def __init__(
        self,
        shards: Shards,
        out: str | os.PathLike[str],
        settings: RunSettings,
        team: Team,
        any_home: bool = False,
        tables: Shards | None = None,
    ) -> None:
        self.settings, self.team, self.any_home = settings, team, any_home
        self.folder = OutputFolder(out, settings.transfer)
        self.outcomes: dict[str, Outcome] = {}
        self.sources: list[Source] = []
        self.gave_up: dict[int, str] = {}  # by rank, why it takes no more shards

        def look() -> list[Any]:
            with disk_errors(self.folder.url), no_collection():
                self.sources, root = planning.find_inputs(shards, self.survey, settings)
                self.folder.refuse_overwriting(self.sources, self.survey)
                hashes = {name: brief.sha256 for name, brief in planning.receipts_of(self.homes).items()}
                paired, one = planning.pair_tables(self.sources, tables, settings.transfer)
            rows = [
                (s.url, s.size, s.name, s.stamp, hashes.get(s.name), *paired.get(s.url, ()))
                for s in self.sources
            ]
            return [rows, root, self.survey.recipe.to_json(), one]

        rows, self.root, stored, self.one_table = team.share(look)
        self.sources = [Source(*row) for row in rows]
        self.stored = Recipe.from_json(stored)

    @cached_property
    def survey(self) -> Survey:
        return self.folder.survey()

    @cached_property
    def homes(self) -> dict[str, Home]:
        return planning.find_homes(self.sources, self.settings.transfer, always=self.any_home)

    def run(
        self,
        recipe: Recipe,
        pipeline: MakePipeline,
        announce: Announce | None,
        notes: Notes | None = None,
        **facts: Any,
    ) -> Summary:
        """The leader calls `announce` before any rank may leave, as the first to fail ends the others."""
        team, began, store = self.team, time.monotonic(), self.folder.store
        with disk_errors(store.url if is_local(store.url) else f"{store.staging} (set TMPDIR to move it)"):
            run, todo, existing = team.share(lambda: self._begin(recipe, facts))
            share = Share(team, self.sources, todo)
            planned = share.expected()
            with contextlib.closing(
                Progress(team, len(planned) if run else 0, self.settings.progress)
            ) as bar:
                for round_number in range(1, _ROUNDS + 1 if run else 0):
                    with self._describing():
                        sweep(store.staging)
                        publisher = Publisher(
                            store, Author(run, team.rank.index), existing, self.settings, bar
                        )
                        works = share.expected() and team.rank.index not in self.gave_up
                        self._gather(dict(pipeline(share, publisher)) if works else {}, publisher.gave_up)
                    missed = partial(self._missed, run, share, last=round_number == _ROUNDS)
                    share = Share(team, self.sources, team.share(missed))
                    if not share.todo:
                        break
            if run:
                sweep(store.staging)
            return Summary(**team.share(lambda: self._conclude(planned, began, announce, notes)))

    def _begin(self, recipe: Recipe, facts: dict[str, Any]) -> list[Any]:
        """The run's id, the positions of the sources to do, and the names of those that have an output."""
        folder, rank, redo, survey = self.folder, self.team.rank, self.settings.redo, self.survey
        folder.check_recipe(recipe, create=not self.settings.dry_run)
        planning.warn_of_lost_split(self.sources, self.root, self.homes)
        dropped = dropped_sources(survey, (home.survey for home in self.homes.values()))
        if dropped and not self.settings.dry_run:
            notice(
                f"removing {count(len(dropped), 'shard')}, such as {dropped[0]}, whose source `pack` removed"
            )
            folder.withdraw(survey, (), dropped)
            survey = folder.survey()
        ours = [] if redo == "all" else self.team.answers_for(self.sources)
        found = compare_sources(survey, ours, planning.receipts_of(self.homes), self.settings.transfer)
        if redo == "corrupt":
            found.outdated.update(planning.find_corrupt(survey, [source.name for source in ours]).outdated)
        self.survey = survey = replace(survey, comparisons=[*survey.comparisons, found])
        kept = {name for name, brief in survey.finished.items() if redo not in ("all", brief.status)}
        todo = [number for number, source in enumerate(self.sources) if source.name not in kept]
        if self.settings.dry_run:
            return [None, todo, []]
        splits = planning.inherited_splits(self.homes) or None
        run = planning.new_run(recipe.job, self.root, rank, self.sources, splits=splits, **facts)
        # The tasks of a job array need not each store the same long list.
        folder.record_run(run, unless_in=survey.listing if rank.index else None)
        folder.record_comparison(run, found)
        names = (self.sources[number].name for number in todo)
        return [run.id, todo, [name for name in names if tar_path(name) in survey.listing]]

    def _gather(self, mine: dict[str, Outcome], gave_up: str | None) -> None:
        """A rank that gave up stays to the end, as torchrun would end the others, who may do its share."""
        for rank, why, outcomes in self.team.gather((self.team.rank.index, gave_up, mine)):
            self.outcomes.update({name: Outcome(*each) for name, each in outcomes.items()})
            if why:
                self.gave_up[rank] = why

    def _missed(self, run: str, share: Share, last: bool) -> list[int]:
        """The last look at the folder: what a dead rank had claimed, or what has gone since."""
        try:
            survey = self.survey = self.folder.describe(source.name for source in self.sources)
        except TransferError as error:
            causes = [*self.gave_up.values(), f"cannot bring {self.folder.url} up to date: {error}"]
            raise TransferError(causes[0], error.permanent) from error
        missed = []
        for source in [] if last else share.expected():
            outcome, brief = self.outcomes.get(source.name), survey.finished.get(source.name)
            done = brief and (outcome or brief.run == run or self.settings.redo in (None, "corrupt"))
            if not done and not (outcome and outcome.failure) and can_reread(source):
                missed.append(share.numbers[source.url])
        if not self.team.together:  # the others' shares are theirs to finish, or a rerun's
            return [n for n in missed if n % self.team.rank.world_size == self.team.rank.index]
        return missed

    def _conclude(
        self, planned: list[Source], began: float, announce: Announce | None, notes: Notes | None
    ) -> dict[str, Any]:
        outcomes, sources = self.outcomes, self.team.answers_for(self.sources)
        failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
        run = {
            "shards": len(outcomes) - len(failures),
            "audio_seconds": sum(outcome.audio_seconds for outcome in outcomes.values()),
            "rank": self.team.rank.index if len(sources) < len(self.sources) else None,
        }
        summary = run_summary(self.survey, sources, planned, failures, self.settings, began, run)
        if notes and run["shards"]:
            summary = replace(summary, notes=summary.notes + notes(self.survey))
        summary = replace(summary, notes=[*self.gave_up.values(), *summary.notes])
        if announce:
            announce(summary)
        return summary.to_json()

    @contextlib.contextmanager
    def _describing(self) -> Iterator[None]:
        """Rank 0 keeps the folder's summary fresh, so that a resume or `status` reads few receipts."""
        stop = threading.Event()

        def keep_fresh() -> None:
            pause = _FIRST_DESCRIBE_SECONDS  # a job that is pre-empted often must get to it too
            while not stop.wait(pause):
                pause = _DESCRIBE_SECONDS
                with contextlib.suppress(WdsprocError, OSError):
                    self.folder.describe(source.name for source in self.sources)

        thread = threading.Thread(target=keep_fresh, daemon=True)
        if self.team.rank.index == 0:
            thread.start()
        try:
            yield
        finally:
            stop.set()
        if thread.is_alive():
            thread.join()


def run_summary(
    survey: Survey,
    sources: Sequence[Source],
    todo: Sequence[Source],
    failures: Mapping[str, str],
    settings: RunSettings,
    began: float,
    run: dict[str, Any],
) -> Summary:
    summary = summarize(survey, {s.name: s.shown for s in sources}, settings.accept_damaged, failures)
    run = run | {"skipped": len(sources) - len(todo), "seconds": time.monotonic() - began}
    if not settings.dry_run:
        return replace(summary, run=run)
    would = [{"url": source.shown, "output": tar_path(source.name)} for source in todo]
    return replace(summary, exit_code=0, run=run | {"shards": 0, "dry_run": True, "would_write": would})
