"""What every job that fills an output folder does around its pipeline. `FolderJob.run` is the whole of it.

    plan > dry run > consent > lease > work > look again > summary

A dry run is the job's own pipeline without the codec, and publishes nothing. Every run first takes the shards
that could disturb finished work through a dry run, to learn what the folder would lose before anything in it
changes. Often there is no such shard. The flag `--dry-run` ends a run after that step and the consent, so the
summary only tells what would be written and lost.
"""

import contextlib
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from msgspec import Struct, structs

from wdsproc.core.errors import TransferError, WdsprocError
from wdsproc.core.text import count
from wdsproc.folder.guard import CONSENTING_REDO_VALUES, Guard, require_consent
from wdsproc.folder.joins import confirm_joins, find_side_tables
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import open_run, refuse_midway, remove_consented_work
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.sink import WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.summary import Summary
from wdsproc.runtime import planning
from wdsproc.runtime.dry_run import DryRun
from wdsproc.runtime.job_plan import JobPlan, JobPlanner
from wdsproc.runtime.messages import Tally
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Publisher, ShardOutcome
from wdsproc.runtime.rejects import RejectLimit
from wdsproc.runtime.run_summary import mark_as_dry_run, summarize_run
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import RankShare, ShardsLeft
from wdsproc.runtime.table_lookups import OpenTable
from wdsproc.runtime.team import Team
from wdsproc.runtime.usage import DeviceMeter, Usage
from wdsproc.samples.events import Event
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.scratch import delete_abandoned_files, translate_disk_errors
from wdsproc.storage.sources import Source

MakePipeline = Callable[[RankShare, Publisher], Iterable[tuple[str, ShardOutcome]]]
"""Builds a job's pipeline, which reads the share, ends in the publisher, and yields outcomes by name."""
ReadingStage = Callable[[Iterable[Source]], Iterator[Event]]
Announce = Callable[[Summary], None]
MakeNotes = Callable[[FolderState], list[str]]
Preview = Callable[[Sequence[Source]], None]

_ROUNDS = 3
_FIRST_DESCRIBE_SECONDS = 60  # A job that is pre-empted often must get to describe its folder too.
_DESCRIBE_SECONDS = 600


class _RankReport(Struct, frozen=True):
    """What a rank tells the leader once its pipeline has ended."""

    rank: int
    outcomes: dict[str, ShardOutcome]  # by shard name
    usage: Usage
    stop_reason: str | None  # why the rank takes no more shards, if it has stopped early


class FolderJob(ABC):
    """A job that turns sources into the shards of an output folder: `pack`, `tokenize` or `repair`.

    A subclass finds the sources, in shards or in a corpus, and says how they are read and planned.
    Every rank makes the same job and calls `run`.

    Attributes:
        sources: One source for each output shard, in the same order on every rank.
        root: The address from which the names of the sources start.
        has_shared_table: Whether one side table (`--metadata`) serves all sources.
        open_table: Gives the file of that table. A job that has one sets this before it runs.
        meter: The clock of the device, which only a job with a codec starts.
    """

    def __init__(self, out: str | os.PathLike[str], settings: RunSettings, team: Team) -> None:
        self.settings = settings
        self.team = team
        self.folder = OutputFolder(out, settings.transfer)
        self.sources: list[Source] = []
        self.root: str | None = None
        self.has_shared_table = False
        self.open_table: OpenTable = lambda: None
        self.reject_limit = RejectLimit(settings.max_rejected)
        self.meter = DeviceMeter()
        self._foreseen_losses: list[Loss] = []  # These were found before anything was written.
        self._outcomes: dict[str, ShardOutcome] = {}  # by shard name
        self._stop_reasons: dict[int, str] = {}  # by rank
        self._usages: dict[int, Usage] = {}  # by rank

    def run(
        self,
        recipe: Recipe,
        make_pipeline: MakePipeline,
        announce: Announce | None,
        make_notes: MakeNotes | None = None,
        preview: Preview | None = None,
        **run_fields: Any,
    ) -> Summary:
        """Write the shards that the folder lacks, and return the summary.

        Only the leader calls the three hooks. `preview` gets the sources whose side table no run has joined
        yet, and may refuse them. `make_notes` adds to the summary of a run that has written shards.
        `announce` gets the summary before any rank may leave, as the first rank to fail ends the others.
        `run_fields` go into the run's record, which is a `Run`.
        """
        team = self.team
        began = time.monotonic()
        with translate_disk_errors(self._name_local_disk()), contextlib.ExitStack() as leases:
            # 1. Plan: the leader finds the shards that are left to write.
            first_plan = team.share(partial(self._plan, recipe, preview), JobPlan)

            # 2. Dry run: all ranks read the sources that could disturb finished work.
            dry_outcomes = self._dry_run(first_plan, make_pipeline)

            def begin_on_leader() -> JobPlan:
                # 3. Consent: stop if finished work would be lost, unless `--redo` allows that.
                agreed_plan = self._require_consent(first_plan, dry_outcomes)
                if self.settings.dry_run:
                    return agreed_plan
                # 4. Lease: keep other jobs off these shards, and record the run in the folder.
                return self._lease_and_record(
                    agreed_plan, dry_outcomes, recipe=recipe, run_fields=run_fields, leases=leases
                )

            plan = team.share(begin_on_leader, JobPlan)
            share = RankShare(team, self.sources, plan.todo)
            planned = share.list_expected()

            if plan.run_id:  # With `--dry-run`, no run has begun.
                with contextlib.closing(Progress(team, len(planned), self.settings.progress)) as progress:
                    for round_number in range(1, _ROUNDS + 1):
                        # 5. Work: all ranks write shards.
                        self._work(plan, share, make_pipeline, progress)

                        # 6. Look again: what a dead rank had claimed is left for another round.
                        share = self._look_again(plan, share, is_last_round=round_number == _ROUNDS)
                        if not share.todo:
                            break
                delete_abandoned_files(self.folder.store.staging)

            # 7. Summary: the leader sums up for all ranks.
            sum_up = partial(self._sum_up, plan, planned, began, announce=announce, make_notes=make_notes)
            return team.share(sum_up, Summary)

    @cached_property
    def folder_state(self) -> FolderState:
        """Read the folder. This is the leader's view of it, which later steps replace with newer ones."""
        if self.settings.dry_run:
            return self.folder.read_state()
        return self.folder.read_state_for_writing()

    # What a subclass provides

    @abstractmethod
    def make_reader(self, is_wanted: Callable[[Source], bool] | None = None) -> ReadingStage:
        """Return the stage that turns sources into events.

        The stage asks `is_wanted` now and then whether to go on with a source. Without `is_wanted`, the
        stage serves only for a quick look at some samples, not for writing shards.
        """

    @cached_property
    @abstractmethod
    def _planner(self) -> JobPlanner:
        """Make the planner for this kind of input."""

    @abstractmethod
    def _describe_input(self) -> None:
        """Tell the user on standard error how the input was understood."""

    def _make_run_fields(self, recipe: Recipe) -> dict[str, Any]:
        """Return the fields of the run's record that describe this kind of input."""
        return {}

    def _store_more_records(self, plan: JobPlan, dry_outcomes: Mapping[str, ShardOutcome]) -> None:  # noqa: B027
        """Store any further records, once the run has begun."""

    def _complete_summary(self, summary: Summary, run_id: str) -> Summary:
        """Return the summary with whatever this kind of input adds to it."""
        return summary

    # The steps of `run`, in order

    def _name_local_disk(self) -> str:
        """Name the place that the user must look at if the local disk fails or is full."""
        store = self.folder.store
        if is_local(store.url):
            return store.url
        return f"{store.staging} (set TMPDIR to move it)"

    def _plan(self, recipe: Recipe, preview: Preview | None) -> JobPlan:
        """Refuse a folder that has another recipe, and find what is left to do."""
        self.folder.check_recipe(recipe, create=False)
        plan = self._planner.plan()
        if plan.todo and self.settings.progress:
            self._describe_input()
        if preview:
            todo_names = {self.sources[number].name for number in plan.todo}
            joined_already = find_side_tables(self.folder_state).keys() - todo_names
            preview([source for source in self._planner.covered if source.name not in joined_already])
        return plan

    def _dry_run(self, plan: JobPlan, make_pipeline: MakePipeline) -> dict[str, ShardOutcome]:
        """Run the pipeline without codec or publishing, and return all ranks' outcomes on the leader."""
        if not plan.dry_run_todo:
            return {}
        share = RankShare(self.team, self.sources, plan.dry_run_todo)
        guard = Guard(self.folder.store, plan.guard)
        settings = replace(self.settings, handler=None)  # The handler hears of each error in the real run.
        shard_count = len(share.list_expected())
        with contextlib.closing(Progress(self.team, shard_count, settings.progress)) as progress:
            if self.team.is_leader and shard_count:
                sources = count(shard_count, "source")
                progress.say(f"reading {sources} first, to see that nothing would be lost")
            dry_run = DryRun(
                guard=guard,
                author=WriterIdentity("", self.team.rank.index),
                settings=settings,
                reject_limit=self.reject_limit,
                progress=progress,
            )
            own_outcomes = dict(make_pipeline(share, dry_run))
            outcomes = self._gather_outcomes(own_outcomes, stop_reason=None)
        self.team.tally = Tally()
        return outcomes

    def _require_consent(self, plan: JobPlan, dry_outcomes: Mapping[str, ShardOutcome]) -> JobPlan:
        """Stop if the run would lose anything without consent. Otherwise return the plan to go by."""
        losses: list[Loss] = []
        for source in self.sources:
            if source.name in dry_outcomes:
                losses += dry_outcomes[source.name].losses
        # With consent, only the summary of `--dry-run` needs to know what the removed shards hold.
        if self.settings.redo not in CONSENTING_REDO_VALUES or self.settings.dry_run:
            losses += self._planner.find_removal_losses(plan.changes.removed)
        self._foreseen_losses = losses
        require_consent(self.folder.url, losses, self.settings.redo, self._planner.advise(losses))
        plan = self._planner.drop_unchanged(plan, dry_outcomes)
        self.folder_state = self._planner.state_after(plan.changes)
        return plan

    def _lease_and_record(
        self,
        plan: JobPlan,
        dry_outcomes: Mapping[str, ShardOutcome],
        recipe: Recipe,
        run_fields: dict[str, Any],
        leases: contextlib.ExitStack,
    ) -> JobPlan:
        """Lease the planned shards until `leases` closes, record the run, and return the plan with its id."""
        rank = self.team.rank
        self.folder.check_recipe(recipe, create=True)
        run = planning.make_run_record(
            recipe.job, self.root, rank, self.sources, **self._make_run_fields(recipe), **run_fields
        )
        todo = RankShare(self.team, self.sources, plan.todo).list_expected()
        opened_run = open_run(
            folder=self.folder,
            folder_state=self.folder_state,
            run=run,
            rank=rank,
            todo=todo,
            changes=plan.changes,
            losses=self._foreseen_losses,
        )
        latest_state = leases.enter_context(opened_run)
        self._store_more_records(plan, dry_outcomes)
        guard_plan = plan.guard
        if latest_state is not self.folder_state:  # This job or another has changed the folder since.
            guard_plan = self._planner.plan_guard(latest_state, [source.name for source in todo])
        return structs.replace(plan, guard=guard_plan, run_id=run.id)

    def _work(self, plan: JobPlan, share: RankShare, make_pipeline: MakePipeline, progress: Progress) -> None:
        """Write this rank's part of the share, and bring the outcomes of all ranks to the leader."""
        store = self.folder.store
        rank_index = self.team.rank.index
        with self._keep_folder_described():
            delete_abandoned_files(store.staging)
            publisher = Publisher(
                guard=Guard(store, plan.guard),
                author=WriterIdentity(plan.run_id, rank_index),
                settings=self.settings,
                reject_limit=self.reject_limit,
                progress=progress,
            )
            # A rank that has stopped takes no more shards, but stays to the end. If it left, torchrun would
            # end the other ranks, which may do its share.
            own_outcomes = {}
            if share.list_expected() and rank_index not in self._stop_reasons:
                own_outcomes = dict(make_pipeline(share, publisher))
            self._outcomes |= self._gather_outcomes(own_outcomes, publisher.stop_reason)

    def _gather_outcomes(
        self, own_outcomes: dict[str, ShardOutcome], stop_reason: str | None
    ) -> dict[str, ShardOutcome]:
        """Return the outcomes of all ranks on the leader, and note each rank's usage and reason to stop."""
        own_report = _RankReport(
            rank=self.team.rank.index, outcomes=own_outcomes, usage=self.meter.stop(), stop_reason=stop_reason
        )
        outcomes: dict[str, ShardOutcome] = {}
        for report in self.team.gather(own_report, _RankReport):
            outcomes |= report.outcomes
            self._usages[report.rank] = report.usage
            if report.stop_reason:
                self._stop_reasons[report.rank] = report.stop_reason
        return outcomes

    @contextlib.contextmanager
    def _keep_folder_described(self) -> Iterator[None]:
        """Have rank 0 refresh the folder's summary file, so that a resume or `status` reads few receipts."""
        stop = threading.Event()

        def describe_now_and_then() -> None:
            pause = _FIRST_DESCRIBE_SECONDS
            while not stop.wait(pause):
                pause = _DESCRIBE_SECONDS
                with contextlib.suppress(WdsprocError, OSError):
                    self.folder.update_overviews(source.name for source in self.sources)

        thread = threading.Thread(target=describe_now_and_then, daemon=True)
        if self.team.rank.index == 0:
            thread.start()
        try:
            yield
        finally:
            stop.set()
        if thread.is_alive():
            thread.join()

    def _look_again(self, plan: JobPlan, share: RankShare, is_last_round: bool) -> RankShare:
        """Have the leader read the folder anew, and return the share for the next round.

        That has what a dead rank had claimed, and what has gone from the folder since it was written.
        """

        def look_on_leader() -> ShardsLeft:
            self._refresh_folder_state()
            if is_last_round:
                return ShardsLeft([])
            if self.settings.redo in CONSENTING_REDO_VALUES:
                self._remove_late_repeats(plan.run_id, share)
            if self._list_refused_losses():
                return ShardsLeft([])
            return ShardsLeft(self._find_missed(plan.run_id, share))

        shards_left = self.team.share(look_on_leader, ShardsLeft)
        return RankShare(self.team, self.sources, shards_left.numbers)

    def _refresh_folder_state(self) -> None:
        """Bring the folder's summary files up to date, and `folder_state` with them."""
        try:
            self.folder_state = self.folder.update_overviews(source.name for source in self.sources)
        except TransferError as error:
            # If a rank has stopped because it could not write, its reason says more than this error.
            causes = [*self._stop_reasons.values(), f"cannot bring {self.folder.url} up to date: {error}"]
            raise TransferError(causes[0], error.permanent) from error

    def _remove_late_repeats(self, run_id: str, share: RankShare) -> None:
        """Take out of earlier shards the repeats that only a refused shard's tokens have shown.

        The refused shard's outcome is forgotten, so that the next round writes it.
        """
        losses: list[Loss] = []
        for source in share.list_expected():
            outcome = self._outcomes.get(source.name)
            if outcome and outcome.losses and can_reread(source):
                losses += outcome.losses
                del self._outcomes[source.name]
        author = WriterIdentity(run_id, self.team.rank.index)
        self.folder_state = remove_consented_work(
            self.folder, self.folder_state, removed=(), losses=losses, author=author
        )

    def _list_refused_losses(self) -> list[Loss]:
        """List the losses for which the guard has refused shards while the run was under way."""
        return [loss for name in sorted(self._outcomes) for loss in self._outcomes[name].losses]

    def _find_missed(self, run_id: str, share: RankShare) -> list[int]:
        """Return the numbers of the sources that are neither done nor failed, and can be read again."""
        missed = []
        for source in share.list_expected():
            outcome = self._outcomes.get(source.name)
            has_failed = outcome is not None and outcome.failure
            if not self._is_done(source.name, run_id) and not has_failed and can_reread(source):
                missed.append(share.number_by_url[source.url])
        if self.team.is_connected:
            return missed
        # The other ranks' shares are for them to finish, or for a rerun.
        rank = self.team.rank
        return [number for number in missed if number % rank.world_size == rank.index]

    def _is_done(self, name: str, run_id: str) -> bool:
        """Tell whether the folder holds the shard, and not just a copy that this run was to replace."""
        receipt = self.folder_state.finished.get(name)
        if receipt is None:
            return False
        if name in self._outcomes or receipt.run == run_id:
            return True
        return self.settings.redo not in ("damaged", "all") and name not in self.folder_state.pending

    def _sum_up(
        self,
        plan: JobPlan,
        planned: list[Source],
        began: float,
        announce: Announce | None,
        make_notes: MakeNotes | None,
    ) -> Summary:
        """Make the summary and announce it. Raise WouldLoseWork instead if the guard has refused a shard."""
        refused_losses = self._list_refused_losses()
        if refused_losses:
            raise refuse_midway(
                self.folder,
                self.folder_state,
                run=plan.run_id,
                losses=refused_losses,
                redo=self.settings.redo,
            )
        if plan.run_id:
            confirm_joins(self.folder_state, [source.name for source in self.sources])
        covered = self.team.select_covered(self.sources)
        summary = summarize_run(
            folder_state=self.folder_state,
            covered=covered,
            planned=planned,
            outcomes=self._outcomes,
            usages=list(self._usages.values()),
            rank=self.team.rank.index if len(covered) < len(self.sources) else None,
            accept_damaged=self.settings.accept_damaged,
            began=began,
        )
        if self.settings.dry_run:
            summary = mark_as_dry_run(summary, planned, self._foreseen_losses)
        notes = [*self._stop_reasons.values(), *summary.notes]
        if make_notes and summary.run["shards"]:
            notes += make_notes(self.folder_state)
        summary = self._complete_summary(replace(summary, notes=notes), plan.run_id)
        if announce:
            announce(summary)
        return summary
