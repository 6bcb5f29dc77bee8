"""The step from planning a run to writing its shards, which `pack`, `tokenize` and `repair` all take here.

It is also where finished work is removed once the user has consented, and where a run is taken back if the
guard stops it midway.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec import Struct

from wdsproc.core.errors import WouldLoseWork
from wdsproc.core.notices import notice
from wdsproc.core.ranks import Rank
from wdsproc.core.text import count
from wdsproc.folder.guard import CONSENTING_REDO_VALUES
from wdsproc.folder.leases import clear_dead_leases, hold_lease
from wdsproc.folder.losses import REPEATS, Loss, make_refusal
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.runs import Comparison, Run
from wdsproc.folder.sink import WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.trimming import trim_shard
from wdsproc.storage.sources import Source


class FolderChanges(Struct, frozen=True):
    """What a run's plan means for the shards that the folder has already.

    Attributes:
        comparison: What the run has found of the finished shards.
        removed: The names of the shards that the run will remove.
    """

    comparison: Comparison
    removed: list[str]


@contextmanager
def open_run(
    folder: OutputFolder,
    folder_state: FolderState,
    run: Run,
    rank: Rank,
    todo: Sequence[Source],
    changes: FolderChanges,
    losses: Sequence[Loss],
) -> Iterator[FolderState]:
    """Lease the shards in `todo`, remove what the user has consented to, and record the run.

    Yield the very object `folder_state`, or a new snapshot if this job or another has changed the folder
    since it was taken. The lease lasts until the block ends.
    """
    is_leader = rank.index == 0
    with ExitStack() as stack:
        if is_leader:
            clear_dead_leases(folder.store, folder_state.listing)
        if todo:
            other_job_appeared = stack.enter_context(
                hold_lease(folder.store, run, todo, folder_state.listing)
            )
            if other_job_appeared:
                folder_state = folder.read_state()

        author = WriterIdentity(run=run.id, rank=rank.index)
        folder_state = remove_consented_work(
            folder, folder_state, removed=changes.removed, losses=losses, author=author
        )

        if is_leader:
            folder.record_run(run)
        else:  # The tasks of a job array need not each store the same long list.
            folder.record_run(run, unless_in=folder_state.listing)
        folder.record_comparison(run, changes.comparison)
        yield folder_state


def refuse_midway(
    folder: OutputFolder, folder_state: FolderState, run: str, losses: Sequence[Loss], redo: str | None
) -> WouldLoseWork:
    """Take back a run whose shards the guard refused at publication, and return the error to raise.

    `run` is the run's id. Any shard that the run has published stays.
    """
    was_retracted = folder.retract_run(folder_state, run)
    outcome = "nothing was changed" if was_retracted else "these shards were not written"
    folder.update_overviews()
    advice = ["The run may have stopped before it came to further such shards. --dry-run lists them all."]
    return make_refusal(
        folder.url, losses, outcome=outcome, advice=advice, has_consent=redo in CONSENTING_REDO_VALUES
    )


def remove_consented_work(
    folder: OutputFolder,
    folder_state: FolderState,
    removed: Iterable[str],
    losses: Iterable[Loss],
    author: WriterIdentity,
) -> FolderState:
    """Remove the shards in `removed`, and take the repeats among `losses` out of their earlier shards.

    The caller must have the user's consent. Return the very object `folder_state` if there was nothing to
    do, and else a new snapshot.
    """
    moved_keys: dict[str, set[str]] = defaultdict(set)
    for loss in losses:
        if loss.kind == REPEATS:
            moved_keys[loss.shard].update(loss.keys)

    to_remove = set(removed)
    for name, keys in moved_keys.items():
        if name not in folder_state.finished:  # An unfinished shard can only go whole.
            to_remove.add(name)
            continue
        has_samples_left = trim_shard(folder_state, name, keys, author)
        if not has_samples_left:
            to_remove.add(name)

    with_tars = sorted(to_remove & folder_state.with_tars)
    if with_tars:
        notice(f"removing {count(len(with_tars), 'shard')}, such as {with_tars[0]}.tar")
    if to_remove:
        folder.remove_shards(folder_state, to_remove)
    if to_remove or moved_keys:
        return folder.read_state()
    return folder_state
