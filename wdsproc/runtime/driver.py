"""What every job that fills an output folder does around its pipeline: plan, work, look again, sum up."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.text import count
from wdsproc.folder.changes import compare_sources, dropped_sources, may_have_changed, with_sources
from wdsproc.folder.guard import CONSENT, Guard, GuardPlan, plan_guard, removal_losses
from wdsproc.folder.homes import Home
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import Changes, open_run, refuse_midway, require_consent
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.records import tar_path
from wdsproc.folder.runs import Comparison
from wdsproc.folder.sink import Author
from wdsproc.folder.summary import Summary, summarize
from wdsproc.folder.survey import Survey
from wdsproc.runtime import planning
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Outcome, Publisher, Rehearsal
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import Share
from wdsproc.runtime.team import Team
from wdsproc.storage.lists import Shards
from wdsproc.storage.registry import can_reread, has_folders, is_local
from wdsproc.storage.scratch import disk_errors, sweep
from wdsproc.storage.sources import Source

T = TypeVar("T")
MakePipeline = Callable[[Share, Publisher], Iterable[tuple[str, Outcome]]]
Announce = Callable[[Summary], None]
Notes = Callable[[Survey], list[str]]
_ROUNDS = 3
_FIRST_DESCRIBE_SECONDS, _DESCRIBE_SECONDS = 60, 600


class JobPlan(msgspec.Struct, frozen=True):
    """What the leader tells all ranks. `todo` and `to_rehearse` hold positions in the list of sources."""

    todo: list[int]
    to_rehearse: list[int]
    guard: GuardPlan
    changes: Changes
    run: str = ""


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
        self.losses: list[Loss] = []  # that were found before the run began

        def look() -> list[Any]:
            with disk_errors(self.folder.url), no_collection():
                self.sources, root = planning.find_inputs(shards, self.survey, settings)
                self.folder.refuse_overwriting_inputs(self.sources)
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
        return self.folder.survey() if self.settings.dry_run else self.folder.survey_to_write()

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
        disk = store.url if is_local(store.url) else f"{store.staging} (set TMPDIR to move it)"
        with disk_errors(disk), contextlib.ExitStack() as held:
            plan = self._from_leader(JobPlan, partial(self._plan, recipe))
            if plan.to_rehearse:
                self._rehearse(plan, pipeline)
            plan = self._from_leader(JobPlan, partial(self._begin, plan, recipe, facts, held))
            planned = Share(team, self.sources, plan.todo).expected()
            if plan.run:
                self._work(plan, pipeline)
            return Summary(**team.share(lambda: self._conclude(plan, planned, began, announce, notes)))

    def _from_leader(self, kind: type[T], make: Callable[[], T]) -> T:
        return msgspec.convert(self.team.share(lambda: msgspec.to_builtins(make())), kind)

    def _plan(self, recipe: Recipe) -> JobPlan:
        """Find what is left to do, and what that could disturb. Nothing is written yet."""
        redo = self.settings.redo
        self.folder.check_recipe(recipe, create=False)
        planning.warn_of_lost_split(self.sources, self.root, self.homes)
        comparison = self._compare()
        survey = replace(self.survey, comparisons=[*self.survey.comparisons, comparison])
        self.survey = survey
        kept = {name for name, brief in survey.finished.items() if redo not in ("all", brief.status)}
        kept -= survey.pending
        todo = [number for number, source in enumerate(self.sources) if source.name not in kept]
        changes = Changes(comparison, dropped_sources(survey, (home.survey for home in self.homes.values())))
        names = [source.name for source in Share(self.team, self.sources, todo).expected()]
        guard = self._plan_guard(survey, names, changes.removed)
        rehearsed = set(guard.to_rehearse(names, redo, self.settings.dry_run))
        to_rehearse = [n for n in todo if self.sources[n].name in rehearsed and can_reread(self.sources[n])]
        return JobPlan(todo=todo, to_rehearse=to_rehearse, guard=guard, changes=changes)

    def _compare(self) -> Comparison:
        """Find the finished shards that must be made again, out of those that this rank answers for."""
        survey = self.survey
        ours = self.team.answers_for(self.sources)
        compared = [] if self.settings.redo == "all" else ours
        found = compare_sources(survey, compared, planning.receipts_of(self.homes), self.settings.transfer)
        if self.settings.redo == "corrupt":
            found.outdated.update(planning.find_corrupt(survey, [source.name for source in ours]))
        not_compared = {source.name for source in self.sources} - {source.name for source in compared}
        for name in survey.pending - not_compared:  # its source is as it was again, or is gone
            found.pending.setdefault(name, None)
        return found

    def _plan_guard(self, survey: Survey, todo: list[str], removed: Iterable[str]) -> GuardPlan:
        have_sources = partial(with_sources, survey, transfer=self.settings.transfer)
        return plan_guard(survey, todo, self._standing().union(removed), self.settings.redo, have_sources)

    def _standing(self) -> set[str]:
        """Name the shards that this run's sources account for.

        A file that is listed but missing accounts for nothing. And a task of a job array does not learn that
        another task's shard was refused, so without consent it must not take samples from a changed source.
        """
        names = {each.name for each in self.sources if each.size is not None or not has_folders(each.url)}
        if self.settings.redo in CONSENT:
            return names
        ours = {source.name for source in self.team.answers_for(self.sources)}
        theirs = (source for source in self.sources if source.name not in ours)
        return names - {source.name for source in theirs if may_have_changed(self.survey, source)}

    def _rehearse(self, plan: JobPlan, pipeline: MakePipeline) -> None:
        """All ranks read the sources that could disturb finished work, and the leader gathers the losses."""
        share = Share(self.team, self.sources, plan.to_rehearse)
        guard = Guard(self.folder.store, plan.guard)
        settings = replace(self.settings, handler=None)
        with contextlib.closing(Progress(self.team, len(share.expected()), settings.progress)) as bar:
            if self.team.leads and share.expected():
                bar.say(f"reading {count(bar.total, 'source')} first, to see that nothing would be lost")
            rehearsal = Rehearsal(guard, Author("", self.team.rank.index), settings, bar)
            mine = dict(pipeline(share, rehearsal))
            outcomes = self._gather(mine, None)
        self.team.tally = []
        self.losses = [
            loss for source in self.sources for loss in outcomes.get(source.name, Outcome()).losses
        ]

    def _begin(
        self, plan: JobPlan, recipe: Recipe, facts: dict[str, Any], held: contextlib.ExitStack
    ) -> JobPlan:
        """Stop if the run would lose anything without consent. Otherwise record it, and return its plan."""
        folder, rank = self.folder, self.team.rank
        self.losses += removal_losses(folder.store, plan.changes.removed, "`pack` has removed its source")
        require_consent(folder.url, self.losses, self.settings.redo)
        if self.settings.dry_run:
            return plan
        folder.check_recipe(recipe, create=True)
        splits = planning.inherited_splits(self.homes) or None
        run = planning.new_run(recipe.job, self.root, rank, self.sources, splits=splits, **facts)
        todo = Share(self.team, self.sources, plan.todo).expected()
        opened = open_run(folder, self.survey, run, rank, todo, plan.changes, self.losses)
        survey = held.enter_context(opened)
        guard = plan.guard
        if survey is not self.survey:
            guard = self._plan_guard(survey, [source.name for source in todo], removed=())
        return msgspec.structs.replace(plan, guard=guard, run=run.id)

    def _work(self, plan: JobPlan, pipeline: MakePipeline) -> None:
        """Write the shards, in a few rounds if a rank dies."""
        team, store = self.team, self.folder.store
        guard = Guard(store, plan.guard)
        share = Share(team, self.sources, plan.todo)
        with contextlib.closing(Progress(team, len(share.expected()), self.settings.progress)) as bar:
            for round_number in range(1, _ROUNDS + 1):
                with self._describing():
                    sweep(store.staging)
                    publisher = Publisher(guard, Author(plan.run, team.rank.index), self.settings, bar)
                    works = share.expected() and team.rank.index not in self.gave_up
                    mine = dict(pipeline(share, publisher)) if works else {}
                    self.outcomes |= self._gather(mine, publisher.gave_up)
                missed = partial(self._missed, plan.run, share, last=round_number == _ROUNDS)
                share = Share(team, self.sources, team.share(missed))
                if not share.todo:
                    break
        sweep(store.staging)

    def _gather(self, mine: dict[str, Outcome], gave_up: str | None) -> dict[str, Outcome]:
        """Return the outcomes of all ranks to the leader.

        A rank that gave up stays to the end, as torchrun would end the others, who may do its share.
        """
        gathered: dict[str, Outcome] = {}
        for rank, why, outcomes in self.team.gather(
            (self.team.rank.index, gave_up, msgspec.to_builtins(mine))
        ):
            gathered |= msgspec.convert(outcomes, dict[str, Outcome])
            if why:
                self.gave_up[rank] = why
        return gathered

    def _refused(self) -> list[Loss]:
        """List the losses for which the guard has refused shards while the run was under way."""
        return [loss for name in sorted(self.outcomes) for loss in self.outcomes[name].losses]

    def _missed(self, run: str, share: Share, last: bool) -> list[int]:
        """The last look at the folder: what a dead rank had claimed, or what has gone since."""
        try:
            survey = self.survey = self.folder.describe(source.name for source in self.sources)
        except TransferError as error:
            causes = [*self.gave_up.values(), f"cannot bring {self.folder.url} up to date: {error}"]
            raise TransferError(causes[0], error.permanent) from error
        missed = []
        for source in [] if last or self._refused() else share.expected():
            outcome, brief = self.outcomes.get(source.name), survey.finished.get(source.name)
            any_run_will_do = (
                self.settings.redo not in ("damaged", "all") and source.name not in survey.pending
            )
            done = brief and (outcome or brief.run == run or any_run_will_do)
            if not done and not (outcome and outcome.failure) and can_reread(source):
                missed.append(share.numbers[source.url])
        if not self.team.together:  # the others' shares are theirs to finish, or a rerun's
            return [n for n in missed if n % self.team.rank.world_size == self.team.rank.index]
        return missed

    def _conclude(
        self,
        plan: JobPlan,
        planned: list[Source],
        began: float,
        announce: Announce | None,
        notes: Notes | None,
    ) -> dict[str, Any]:
        if self._refused():
            raise refuse_midway(self.folder, self.survey, plan.run, self._refused())
        outcomes, sources = self.outcomes, self.team.answers_for(self.sources)
        failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
        run = {
            "shards": len(outcomes) - len(failures),
            "audio_seconds": sum(outcome.audio_seconds for outcome in outcomes.values()),
            "rank": self.team.rank.index if len(sources) < len(self.sources) else None,
        }
        summary = run_summary(self.survey, sources, planned, failures, self.losses, self.settings, began, run)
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
    losses: Sequence[Loss],
    settings: RunSettings,
    began: float,
    run: dict[str, Any],
) -> Summary:
    summary = summarize(survey, {s.name: s.shown for s in sources}, settings.accept_damaged, failures)
    run = run | {"skipped": len(sources) - len(todo), "seconds": time.monotonic() - began}
    if not settings.dry_run:
        return replace(summary, run=run)
    would = [{"url": source.shown, "output": tar_path(source.name)} for source in todo]
    dry_run = {"shards": 0, "dry_run": True, "would_write": would, "would_lose": msgspec.to_builtins(losses)}
    return replace(summary, exit_code=0, run=run | dry_run)
