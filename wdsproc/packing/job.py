"""From the data that people have to shards: list the rows, cut them into shards, write those not there."""

import os
import posixpath
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from itertools import islice

from wdsproc.core.errors import DataError, UsageError, WdsprocError
from wdsproc.core.ranks import Rank, find_rank
from wdsproc.core.text import count
from wdsproc.folder.guard import CONSENT, Guard, plan_guard, removal_losses
from wdsproc.folder.losses import Loss
from wdsproc.folder.opening import Changes, open_run, refuse_midway, require_consent
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.runs import Comparison, Run
from wdsproc.folder.sink import Author
from wdsproc.folder.streams import Axes, find_turned
from wdsproc.folder.summary import Summary
from wdsproc.folder.survey import Survey
from wdsproc.packing.archives import unpacked
from wdsproc.packing.cutting import ShardSize
from wdsproc.packing.listing import SourceListing
from wdsproc.packing.origin import Origin
from wdsproc.packing.registry import ARRAY_KINDS, SOURCES, recognize
from wdsproc.packing.repacking import lay_out
from wdsproc.packing.rows import Row
from wdsproc.packing.writing import ShardMaker
from wdsproc.runtime.driver import run_summary
from wdsproc.runtime.planning import find_corrupt, new_run
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Outcome
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.team import Team, open_team
from wdsproc.storage.scratch import disk_errors, sweep

_ROWS_TO_FIND_AXES = 1000


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    kind: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    shard_samples: int | None = None,
    shard_bytes: int | None = None,
    audio_columns: Sequence[str] = (),
    drop_columns: Sequence[str] = (),
    encoding: str | None = None,
    run: RunSettings = RunSettings(),
    run_commands: bool = False,
) -> Summary:
    """Copy a corpus, a folder, a table's recordings, parquet files or a Hub dataset into shards, in order.

    The options are the flags of the same names; `run.root` is where a table's paths start. Bad rows are
    in the summary and the receipts, and the summary's `run` has the source's `kind` and any `notes`.
    """
    began = time.monotonic()
    if find_rank(run.rank, run.world_size).world_size > 1 or run.name is not None:
        raise UsageError("pack is one process and numbers its shards: run it without ranks or a name")
    path, limit = os.path.expanduser(source), ShardSize.of(shard_samples, shard_bytes)
    folder = OutputFolder(out, run.transfer)
    origin = Origin(
        path,
        path,
        run.root,
        subset,
        split,
        _names(audio_columns),
        _names(drop_columns),
        encoding,
        run_commands,
    )
    known_as = (os.path.abspath(path) if os.path.exists(path) else path) + (f" ({subset})" if subset else "")
    recipe = Recipe("pack", shard=asdict(limit), drop_columns=sorted(origin.drop_columns))
    with disk_errors(folder.url):
        survey = folder.survey() if run.dry_run else folder.survey_to_write()
        folder.check_recipe(recipe, create=False)
        last = next((each for each in survey.runs if (each.source, each.split) == (known_as, split)), None)
        if last and last.splits is None and run.redo != "all":
            origin.as_release_1 = len({posixpath.dirname(each.name) for each in last.shards})
        with unpacked(path) as origin.path, open_team(Rank()) as team:
            try:
                kind = recognize(origin, kind)
                listing = SourceListing(SOURCES[kind].rows(origin), limit, origin, known_as)
            except UsageError as error:
                raise UsageError(origin.shown(str(error))) from error
            job = _PackJob(folder, survey, listing, limit, run, team, has_arrays=kind in ARRAY_KINDS)
            job.rehearse()
            if not run.dry_run:
                job.write(recipe)
    failures = {name: outcome.failure for name, outcome in job.outcomes.items() if outcome.failure}
    done = len(job.outcomes) - len(failures)
    this_run = {"shards": done, "audio_seconds": 0.0, "kind": kind, "notes": origin.notes(job.left_out_list)}
    return run_summary(job.survey, job.layout.shards, job.todo, failures, job.losses, run, began, this_run)


class _PackJob:
    """Making one decides on the shards. `rehearse` finds what they would lose, and `write` writes them."""

    def __init__(
        self,
        folder: OutputFolder,
        survey: Survey,
        listing: SourceListing,
        limit: ShardSize,
        settings: RunSettings,
        team: Team,
        has_arrays: bool,
    ) -> None:
        self.folder = folder
        self.listing = listing
        self.settings = settings
        self.team = team
        self.layout = lay_out(survey, listing, limit, afresh=settings.redo == "all")
        self._note_retired()
        self.names = {shard.name for shard in self.layout.shards}
        self.corrupt = find_corrupt(survey, sorted(self.names)) if settings.redo == "corrupt" else {}
        self.survey = replace(survey, comparisons=[*survey.comparisons, Comparison(outdated=self.corrupt)])
        finished = self.survey.finished
        kept = {name for name, brief in finished.items() if settings.redo not in ("all", brief.status)}
        kept -= self.layout.changed
        self.todo = [shard for shard in self.layout.shards if shard.name not in kept]
        self.turned = self._turned_fields() if has_arrays else sorted(survey.axes.turned)
        self.maker = ShardMaker(self.survey, listing, Axes({}, self.turned), settings)
        self.guard = self._make_guard()
        self.losses: list[Loss] = []
        self.confirmed: dict[str, dict[str, bytes]] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.left_out_list = "a real run's list"

    def rehearse(self) -> None:
        """Raise WouldLose if the run would take anything out of the folder without consent."""
        settings = self.settings
        todo = [shard.name for shard in self.todo]
        names = {*self.guard.plan.to_rehearse(todo, settings.redo, settings.dry_run), *self.layout.changed}
        shards = [shard for shard in self.todo if shard.name in names]
        with closing(Progress(self.team, len(shards), settings.progress)) as progress:
            if shards:
                progress.say(
                    f"reading {count(len(shards), 'shard')} first, to see that nothing would be lost"
                )
            self.losses, self.confirmed = self.maker.rehearse(shards, self.guard, progress)
        self.todo = [shard for shard in self.todo if shard.name not in self.confirmed]
        if settings.redo not in CONSENT or settings.dry_run:
            removed = sorted(self.layout.removed & self.survey.with_tars)
            self.losses += removal_losses(self.folder.store, removed, f"not in {self.listing.known_as}")
        require_consent(self.folder.url, self.losses, settings.redo, self._advice())

    def write(self, recipe: Recipe) -> None:
        folder, origin = self.folder, self.listing.origin
        folder.check_recipe(recipe, create=True)
        run = self._new_run()
        todo = {shard.name for shard in self.todo}
        with open_run(folder, self.survey, run, Rank(), self.todo, self._changes(), self.losses) as survey:
            if survey is not self.survey:
                self.survey = survey
                self.guard = self._make_guard()
            if len(origin.left_out):
                source = f"{self.listing.known_as} {origin.split}"
                self.left_out_list = folder.record_left_out(source, origin.left_out)
            records = {path: data for record in self.confirmed.values() for path, data in record.items()}
            folder.store.update(records, survey.listing)
            sweep(folder.store.staging)
            with closing(Progress(self.team, len(todo), self.settings.progress)) as progress:
                author = Author(run.id, 0)
                self.outcomes = self.maker.write(self.layout.shards, todo, self.guard, author, progress)
            self.survey = folder.describe()
            refused = [loss for outcome in self.outcomes.values() for loss in outcome.losses]
            if refused:
                raise refuse_midway(folder, self.survey, run.id, refused)

    def _make_guard(self) -> Guard:
        todo = [shard.name for shard in self.todo]
        standing = self.names | self.layout.removed
        plan = plan_guard(self.survey, todo, standing, self.settings.redo, self._with_other_sources)
        return Guard(self.folder.store, plan)

    def _with_other_sources(self, names: list[str]) -> set[str]:
        """Select the shards that came from another source, or another `--split`, which is still there."""
        this = (self.listing.known_as, self.listing.origin.split)
        found: set[str] = set()
        for run in self.survey.runs:
            source = run.source or ""
            is_there = os.path.exists(source) or not os.path.isabs(source)  # any other is a name on the Hub
            if (source, run.split) != this and is_there:
                found.update(shard.name for shard in run.shards)
        return found.intersection(names)

    def _changes(self) -> Changes:
        """A changed shard can be read until it is replaced, but counts as work that is left."""
        finished = self.survey.finished
        pending: dict[str, str | None] = dict.fromkeys(self.survey.pending)
        pending |= {shard.name: finished[shard.name].run for shard in self.todo if shard.name in finished}
        return Changes(Comparison(outdated=self.corrupt, pending=pending), sorted(self.layout.removed))

    def _advice(self) -> str:
        """Say so if the shards that would lose samples came from another source."""
        shards = {loss.shard for loss in self.losses}
        for run in self.survey.runs:
            if any(shard.name in shards for shard in run.shards) and run.source != self.listing.known_as:
                return f"They were packed from {run.source}. To have both, give this source its own --split."
        return ""

    def _note_retired(self) -> None:
        retired = sorted(self.layout.retired)
        if not retired:
            return
        gone = f"the tars and the files of {count(len(retired), 'shard')} are gone, such as {retired[0]}.tar"
        if not self.layout.shards:
            raise WdsprocError(f"{self.listing.known_as} has nothing left to pack: {gone}")
        self.listing.origin.note(f"{gone}; their names are not used again")

    def _new_run(self) -> Run:
        origin = self.listing.origin
        facts = {"source": self.listing.known_as, "split": origin.split, "turned": self.turned}
        run = new_run("pack", None, Rank(), self.layout.shards, **facts)
        if not origin.as_release_1:
            run.splits = sorted(set(map(posixpath.dirname, self.names)) - {""})
        return run

    def _turned_fields(self) -> list[str]:
        """Shards that stay have settled which axis is time. Without any, the first rows show it."""
        replaced = {shard.name for shard in self.todo} | self.layout.removed
        if self.survey.finished.keys() - replaced:
            return sorted(self.survey.axes.turned)
        rows = (row for shard in self.layout.shards for row in self.listing.spool[shard.name].rows.values())
        return _turned(rows, self.listing.origin)


def _turned(rows: Iterable[Row], origin: Origin) -> list[str]:
    """Which axis of their arrays is time shows in the first rows."""

    def arrays() -> Iterator[dict[str, bytes]]:
        for row in islice(rows, _ROWS_TO_FIND_AXES):
            with suppress(DataError):
                members = row.load().members
                if not any(field.endswith("npy") for field in members):
                    return
                yield members

    with suppress(DataError):
        for field in (turned := find_turned(arrays())):
            origin.note(f"time is taken to be the axis of {field} that varies, which is not the usual one")
        return turned
    return []


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
