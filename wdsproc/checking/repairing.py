"""`repair`, which writes clean copies of damaged or badly packed shards."""

import os
from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from wdsproc.checking.regrouping import regroup
from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.streams import Axes
from wdsproc.folder.summary import Summary
from wdsproc.runtime.driver import Announce
from wdsproc.runtime.publishing import Publisher
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.shard_job import ShardJob
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import open_team
from wdsproc.runtime.windows import cut_windows, make_drafts
from wdsproc.runtime.workers import Pipeline, run_in_workers
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards


class _Inherited(Struct, frozen=True):
    """What the repaired folder takes over from the parent folders of its sources.

    Attributes:
        recipe: The recipe for the repaired folder, with what the parents' recipe says of their tokens.
        transposed: The fields whose time is on the other axis than is usual.
    """

    recipe: Recipe
    transposed: list[str]


def repair(
    shards: Shards,
    out: str | os.PathLike[str],
    *,
    run: RunSettings = RunSettings(),
    announce: Announce | None = None,
) -> Summary:
    """Copy every whole sample, byte for byte, into `out`. The receipts there list what was lost."""
    # Damage is what this job expects, and by default no number of rejects fails a shard.
    max_rejected = 1.0 if run.max_rejected is None else run.max_rejected
    run = replace(run, accept_damaged=True, max_rejected=max_rejected)
    with open_team(find_rank(run.rank, run.world_size)) as team:
        job = ShardJob(shards, out, run, team, find_all_parents=True)
        inherited = team.share(partial(_inherit_from_parents, job), _Inherited)

        def make_pipeline(share: RankShare, publisher: Publisher) -> Pipeline:
            max_workers = cores_per_rank() if run.workers is None else run.workers
            workers = min(max_workers, len(share.list_expected()))
            axes = Axes(inherited.recipe.streams, inherited.transposed)
            return Pipeline(
                claim_sources=share.make_claiming_pipeline(),
                # The reader's own grouping would drop the fragments that `regroup` can put together.
                read_fragments=ShardReader(run.transfer, group=lambda fragments: fragments, hashed=True),
                regroup=partial(regroup, staging=publisher.staging, axes=axes),
                cut_windows=cut_windows,
                make_drafts=make_drafts,
                receive=partial(run_in_workers, workers=workers),
                publish=publisher,
            )

        return job.run(inherited.recipe, make_pipeline, announce, transposed=inherited.transposed)


def _inherit_from_parents(job: ShardJob) -> _Inherited:
    """Describe the sources' tokens as their parent folders do. Raise UsageError if the parents disagree."""
    parents = {parent.folder_state.url: parent.folder_state for parent in job.parent_folders.values()}
    token_recipes = [parent.recipe for parent in parents.values() if parent.recipe.streams]
    if job.stored_recipe.job == "repair" and not job.stored_recipe.streams:
        token_recipes = []  # A folder keeps to the recipe that it began with.
    recipe = Recipe("repair")
    if token_recipes:
        first = token_recipes[0]
        if any(other.streams != first.streams or other.clip != first.clip for other in token_recipes):
            raise UsageError(
                f"{' and '.join(parents)} hold different tokens: repair each into a folder of its own"
            )
        recipe = structs.replace(first, job="repair")
    transposed = {field for parent in parents.values() for field in parent.axes.transposed}
    return _Inherited(recipe=recipe, transposed=sorted(transposed))
