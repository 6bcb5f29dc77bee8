"""What every job that fills an output folder does around its pipeline: plan, work, look again, sum up."""

import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.text import count
from wdsproc.folder.guard import CONSENT, Guard, require_consent
from wdsproc.folder.joins import confirm_joins, joined_shards
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import give_up, open_run, refuse_midway
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.records import tar_path
from wdsproc.folder.sink import WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.summary import Summary, summarize
from wdsproc.runtime import planning
from wdsproc.runtime.job_plan import JobPlan, JobPlanner
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import DryRun, Publisher, ShardOutcome
from wdsproc.runtime.rejects import RejectLimit
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import Team
from wdsproc.runtime.usage import DeviceMeter, Usage, shares_of_time
from wdsproc.samples.events import Event
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.scratch import disk_errors, sweep
from wdsproc.storage.sources import Source

T = TypeVar("T")
MakePipeline = Callable[[RankShare, Publisher], Iterable[tuple[str, ShardOutcome]]]
ReadingStage = Callable[[Iterable[Source]], Iterator[Event]]
Announce = Callable[[Summary], None]
Notes = Callable[[FolderState], list[str]]
Preview = Callable[[Sequence[Source]], None]
_ROUNDS = 3
_FIRST_DESCRIBE_SECONDS, _DESCRIBE_SECONDS = 60, 600


class FolderJob(ABC):
    """A subclass finds the `sources`, in shards or in a corpus, and says how they are read and planned.

    `root` is what the names of the sources start from.
    `one_table` tells whether one `--metadata` table serves all sources.
    """

    def __init__(self, out: str | os.PathLike[str], settings: RunSettings, team: Team) -> None:
        self.settings = settings
        self.team = team
        self.folder = OutputFolder(out, settings.transfer)
        self.sources: list[Source] = []
        self.root: str | None = None
        self.one_table = False
        self.reject_limit = RejectLimit(settings.max_rejected)
        self.outcomes: dict[str, ShardOutcome] = {}
        self.gave_up: dict[int, str] = {}  # by rank, why it takes no more shards
        self.losses: list[Loss] = []  # that were found before the run began
        self.meter = DeviceMeter()  # which only a job with a codec starts
        self.usages: dict[int, Usage] = {}  # by rank

    @cached_property
    def folder_state(self) -> FolderState:
        """The leader's view of the folder."""
        return self.folder.read_state() if self.settings.dry_run else self.folder.read_state_for_writing()

    @abstractmethod
    def reader(self, wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        """Return the stage that turns sources into events. Without `wanted` it is only for a quick look."""

    @cached_property
    @abstractmethod
    def _planner(self) -> JobPlanner: ...

    @abstractmethod
    def _say_what_was_understood(self) -> None: ...

    def _run_facts(self, recipe: Recipe) -> dict[str, Any]:
        """Return what the record of a run says of this kind of input."""
        return {}

    def _record(self, plan: JobPlan, rehearsed: Mapping[str, ShardOutcome]) -> None:  # noqa: B027
        """Store any further records, once the run has begun."""

    def _completed(self, summary: Summary, run: str) -> Summary:
        return summary

    def run(
        self,
        recipe: Recipe,
        pipeline: MakePipeline,
        announce: Announce | None,
        notes: Notes | None = None,
        preview: Preview | None = None,
        **facts: Any,
    ) -> Summary:
        """The leader calls `announce` before any rank may leave, as the first to fail ends the others."""
        team, began, store = self.team, time.monotonic(), self.folder.store
        disk = store.url if is_local(store.url) else f"{store.staging} (set TMPDIR to move it)"
        with disk_errors(disk), contextlib.ExitStack() as held:
            plan = self._from_leader(JobPlan, partial(self._plan, recipe, preview))
            rehearsed = self._rehearse(plan, pipeline) if plan.to_rehearse else {}
            plan = self._from_leader(JobPlan, partial(self._begin, plan, rehearsed, recipe, facts, held))
            planned = RankShare(team, self.sources, plan.todo).expected()
            if plan.run:
                self._work(plan, pipeline)
            return Summary(**team.share(lambda: self._conclude(plan, planned, began, announce, notes)))

    def _from_leader(self, kind: type[T], make: Callable[[], T]) -> T:
        return msgspec.convert(self.team.share(lambda: msgspec.to_builtins(make())), kind)

    def _plan(self, recipe: Recipe, preview: Preview | None) -> JobPlan:
        self.folder.check_recipe(recipe, create=False)
        plan = self._planner.plan()
        if plan.todo and self.settings.progress:
            self._say_what_was_understood()
        if preview:  # which may refuse the sources that no run has joined to their table as they are now
            todo = {self.sources[number].name for number in plan.todo}
            settled = joined_shards(self.folder_state).keys() - todo
            preview([source for source in self._planner.ours if source.name not in settled])
        return plan

    def _rehearse(self, plan: JobPlan, pipeline: MakePipeline) -> dict[str, ShardOutcome]:
        """All ranks read the sources that could disturb finished work, and the leader gets the outcomes."""
        share = RankShare(self.team, self.sources, plan.to_rehearse)
        guard = Guard(self.folder.store, plan.guard)
        settings = replace(self.settings, handler=None)
        with contextlib.closing(Progress(self.team, len(share.expected()), settings.progress)) as bar:
            if self.team.leads and share.expected():
                bar.say(f"reading {count(bar.total, 'source')} first, to see that nothing would be lost")
            rehearsal = DryRun(
                guard, WriterIdentity("", self.team.rank.index), settings, self.reject_limit, bar
            )
            outcomes = self._gather(dict(pipeline(share, rehearsal)), None)
        self.team.tally = []
        return outcomes

    def _begin(
        self,
        plan: JobPlan,
        rehearsed: Mapping[str, ShardOutcome],
        recipe: Recipe,
        facts: dict[str, Any],
        held: contextlib.ExitStack,
    ) -> JobPlan:
        """Stop if the run would lose anything without consent. Otherwise record it, and return its plan."""
        folder, rank = self.folder, self.team.rank
        self.losses = [
            loss for each in self.sources for loss in rehearsed.get(each.name, ShardOutcome()).losses
        ]
        if self.settings.redo not in CONSENT or self.settings.dry_run:
            self.losses += self._planner.losses_by_removal(plan.changes.removed)
        require_consent(folder.url, self.losses, self.settings.redo, self._planner.advice(self.losses))
        plan = self._planner.after_rehearsal(plan, rehearsed)
        self.folder_state = self._planner.state_after(plan.changes)
        if self.settings.dry_run:
            return plan
        folder.check_recipe(recipe, create=True)
        run = planning.new_run(recipe.job, self.root, rank, self.sources, **self._run_facts(recipe), **facts)
        todo = RankShare(self.team, self.sources, plan.todo).expected()
        folder_state = held.enter_context(
            open_run(folder, self.folder_state, run, rank, todo, plan.changes, self.losses)
        )
        self._record(plan, rehearsed)
        guard = plan.guard
        if folder_state is not self.folder_state:
            guard = self._planner.guard(folder_state, [source.name for source in todo])
        return msgspec.structs.replace(plan, guard=guard, run=run.id)

    def _work(self, plan: JobPlan, pipeline: MakePipeline) -> None:
        """Write the shards, in a few rounds if a rank dies."""
        team, store = self.team, self.folder.store
        share = RankShare(team, self.sources, plan.todo)
        with contextlib.closing(Progress(team, len(share.expected()), self.settings.progress)) as bar:
            for round_number in range(1, _ROUNDS + 1):
                with self._describing():
                    sweep(store.staging)
                    guard = Guard(store, plan.guard)
                    author = WriterIdentity(plan.run, team.rank.index)
                    publisher = Publisher(guard, author, self.settings, self.reject_limit, bar)
                    works = share.expected() and team.rank.index not in self.gave_up
                    mine = dict(pipeline(share, publisher)) if works else {}
                    self.outcomes |= self._gather(mine, publisher.gave_up)
                missed = partial(self._missed, plan.run, share, last=round_number == _ROUNDS)
                share = RankShare(team, self.sources, team.share(missed))
                if not share.todo:
                    break
        sweep(store.staging)

    def _gather(self, mine: dict[str, ShardOutcome], gave_up: str | None) -> dict[str, ShardOutcome]:
        """Return the outcomes of all ranks to the leader.

        A rank that gave up stays to the end, as torchrun would end the others, who may do its share.
        """
        gathered: dict[str, ShardOutcome] = {}
        report = msgspec.to_builtins((self.team.rank.index, gave_up, mine, self.meter.stop()))
        for rank, why, outcomes, usage in self.team.gather(report):
            gathered |= msgspec.convert(outcomes, dict[str, ShardOutcome])
            self.usages[rank] = msgspec.convert(usage, Usage)
            if why:
                self.gave_up[rank] = why
        return gathered

    def _refused(self) -> list[Loss]:
        """List the losses for which the guard has refused shards while the run was under way."""
        return [loss for name in sorted(self.outcomes) for loss in self.outcomes[name].losses]

    def _make_way(self, run: str, share: RankShare) -> FolderState:
        """Take out the repeats that only a shard's tokens have shown, so that the next round can write it."""
        refused = [each for each in share.expected() if self.outcomes.get(each.name, ShardOutcome()).losses]
        losses = [
            loss for each in refused if can_reread(each) for loss in self.outcomes.pop(each.name).losses
        ]
        return give_up(self.folder, self.folder_state, (), losses, WriterIdentity(run, self.team.rank.index))

    def _missed(self, run: str, share: RankShare, last: bool) -> list[int]:
        """The last look at the folder: what a dead rank had claimed, or what has gone since."""
        try:
            folder_state = self.folder_state = self.folder.describe(source.name for source in self.sources)
        except TransferError as error:
            causes = [*self.gave_up.values(), f"cannot bring {self.folder.url} up to date: {error}"]
            raise TransferError(causes[0], error.permanent) from error
        if self.settings.redo in CONSENT and not last:
            folder_state = self.folder_state = self._make_way(run, share)
        missed = []
        for source in [] if last or self._refused() else share.expected():
            outcome, brief = self.outcomes.get(source.name), folder_state.finished.get(source.name)
            any_run_will_do = (
                self.settings.redo not in ("damaged", "all") and source.name not in folder_state.pending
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
            raise refuse_midway(self.folder, self.folder_state, plan.run, self._refused(), self.settings.redo)
        if plan.run:
            confirm_joins(self.folder_state, [source.name for source in self.sources])
        outcomes, sources = self.outcomes, self.team.answers_for(self.sources)
        failures = {name: outcome.failure for name, outcome in outcomes.items() if outcome.failure}
        run: dict[str, Any] = {
            "shards": len(outcomes) - len(failures),
            "audio_seconds": sum(outcome.audio_seconds for outcome in outcomes.values()),
            "rank": self.team.rank.index if len(sources) < len(self.sources) else None,
        }
        device = shares_of_time(list(self.usages.values()))
        if device:
            run["device"] = device
        summary = _run_summary(
            self.folder_state, sources, planned, failures, self.losses, self.settings, began, run
        )
        if notes and run["shards"]:
            summary = replace(summary, notes=summary.notes + notes(self.folder_state))
        summary = self._completed(replace(summary, notes=[*self.gave_up.values(), *summary.notes]), plan.run)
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


def _run_summary(
    folder_state: FolderState,
    sources: Sequence[Source],
    todo: Sequence[Source],
    failures: Mapping[str, str],
    losses: Sequence[Loss],
    settings: RunSettings,
    began: float,
    run: dict[str, Any],
) -> Summary:
    summary = summarize(folder_state, {s.name: s.shown for s in sources}, settings.accept_damaged, failures)
    run = run | {"skipped": len(sources) - len(todo), "seconds": time.monotonic() - began}
    if not settings.dry_run:
        return replace(summary, run=run)
    would = [{"url": source.shown, "output": tar_path(source.name)} for source in todo]
    dry_run = {"shards": 0, "dry_run": True, "would_write": would, "would_lose": msgspec.to_builtins(losses)}
    return replace(summary, exit_code=0, run=run | dry_run)
