"""One run of `pack` in its folder: decide on the shards, rehearse the changed ones, and write."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from wdsproc.core.errors import DataError, WdsprocError
from wdsproc.core.ranks import Rank
from wdsproc.core.text import count
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row
from wdsproc.folder.guard import CONSENT, Guard, plan_guard, removal_losses, require_consent
from wdsproc.folder.losses import SAMPLES, SOUND, Loss
from wdsproc.folder.opening import Changes, open_run, refuse_midway
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.runs import Comparison, Run
from wdsproc.folder.sink import Author
from wdsproc.folder.streams import Axes, find_turned
from wdsproc.folder.survey import Survey
from wdsproc.packing.listing import SourceListing
from wdsproc.packing.repacking import ShardLayout
from wdsproc.packing.writing import ShardMaker
from wdsproc.runtime.planning import find_corrupt, new_run
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Outcome
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.team import Team
from wdsproc.storage.scratch import sweep

_ROWS_TO_FIND_AXES = 1000


class PackRun:
    """`layout` has all shards that stand for the source, and `todo` those that must be written."""

    def __init__(
        self,
        folder: OutputFolder,
        survey: Survey,
        listing: SourceListing,
        layout: ShardLayout,
        settings: RunSettings,
        team: Team,
        has_arrays: bool,
    ) -> None:
        self.folder = folder
        self.listing = listing
        self.settings = settings
        self.team = team
        self.layout = layout
        self._note_retired()
        self.names = {shard.name for shard in self.layout.shards}
        self.corrupt = find_corrupt(survey, sorted(self.names)) if settings.redo == "corrupt" else {}
        self.survey = replace(survey, comparisons=[*survey.comparisons, Comparison(outdated=self.corrupt)])
        finished = self.survey.finished
        kept = {name for name, brief in finished.items() if settings.redo not in ("all", brief.status)}
        kept -= self.layout.changed
        self.todo = [shard for shard in self.layout.shards if shard.name not in kept]
        self.turned = self._turned_fields() if has_arrays else sorted(survey.axes.turned)
        self.maker = ShardMaker(self.survey, listing, layout.shards, Axes({}, self.turned), settings)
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
                self.outcomes = self.maker.write(todo, self.guard, author, progress)
            self.survey = folder.describe()
            refused = [loss for outcome in self.outcomes.values() for loss in outcome.losses]
            if refused:
                raise refuse_midway(folder, self.survey, run.id, refused, self.settings.redo)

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

    def _advice(self) -> list[str]:
        """Say how to keep the samples that the source lacks, and still pack what it has."""
        shards = {loss.shard for loss in self.losses if loss.kind in (SAMPLES, SOUND)}
        if not shards:
            return []
        sources = (run.source for run in self.survey.runs if any(each.name in shards for each in run.shards))
        other = next(sources, self.listing.known_as)
        if other != self.listing.known_as:
            return [f"They were packed from {other}. To have both, give this source a --split of its own."]
        return [
            "To keep them and add new files, pack a folder of just the new ones with a --split of its own."
        ]

    def _note_retired(self) -> None:
        retired = sorted(self.layout.retired)
        if not retired:
            return
        gone = f"{count(len(retired), 'shard')} and their files are gone, such as {retired[0]}.tar"
        if not self.layout.shards:
            raise WdsprocError(f"{self.listing.known_as} has nothing left to pack: {gone}")
        self.listing.origin.note(f"{gone}; their names are not used again")

    def _new_run(self) -> Run:
        origin = self.listing.origin
        facts = {"source": self.listing.known_as, "split": origin.split, "turned": self.turned}
        run = new_run("pack", None, Rank(), self.layout.shards, **facts)
        run.retired = sorted(self.layout.retired)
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
