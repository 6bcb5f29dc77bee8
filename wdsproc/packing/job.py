"""From the data that people have to shards: list the rows, cut them into shards, write those not there."""

import os
import posixpath
import time
from collections.abc import Sequence
from dataclasses import asdict

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import Rank, find_rank
from wdsproc.corpus.archives import unpacked
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.registry import ARRAY_KINDS, SOURCES, recognize
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.summary import Summary
from wdsproc.packing.cutting import ShardSize
from wdsproc.packing.listing import SourceListing
from wdsproc.packing.repacking import lay_out
from wdsproc.packing.running import PackRun
from wdsproc.runtime.driver import run_summary
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.team import open_team
from wdsproc.storage.scratch import disk_errors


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
            layout = lay_out(survey, listing, limit, afresh=run.redo == "all")
            job = PackRun(folder, survey, listing, layout, run, team, has_arrays=kind in ARRAY_KINDS)
            job.rehearse()
            if not run.dry_run:
                job.write(recipe)
    failures = {name: outcome.failure for name, outcome in job.outcomes.items() if outcome.failure}
    done = len(job.outcomes) - len(failures)
    this_run = {"shards": done, "audio_seconds": 0.0, "kind": kind, "notes": origin.notes(job.left_out_list)}
    return run_summary(job.survey, job.layout.shards, job.todo, failures, job.losses, run, began, this_run)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
