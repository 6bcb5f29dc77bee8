"""The step from planning a run to writing it, which `pack`, `tokenize` and `repair` all take here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec import Struct

from wdsproc.core.errors import WouldLoseWork
from wdsproc.core.notices import notice
from wdsproc.core.ranks import Rank
from wdsproc.core.text import count
from wdsproc.folder.guard import CONSENT
from wdsproc.folder.leases import clear_dead_leases, leased
from wdsproc.folder.losses import REPEATS, Loss, refusal
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.runs import Comparison, Run
from wdsproc.folder.sink import WriterIdentity
from wdsproc.folder.state import FolderState
from wdsproc.folder.trimming import trim_shard
from wdsproc.storage.sources import Source


class Changes(Struct, frozen=True):
    """What a run has found of the shards that are there, and the names of those that it will remove."""

    comparison: Comparison
    removed: list[str]


@contextmanager
def open_run(
    folder: OutputFolder,
    folder_state: FolderState,
    run: Run,
    rank: Rank,
    todo: Sequence[Source],
    changes: Changes,
    losses: Sequence[Loss],
) -> Iterator[FolderState]:
    """Lease the shards in `todo`, remove what the user has consented to, and record the run.

    Yields the `folder_state` itself, or a new one if this or another job has changed the folder since.
    """
    with ExitStack() as held:
        if rank.index == 0:
            clear_dead_leases(folder.store, folder_state.listing)
        if todo:
            others_came = held.enter_context(leased(folder.store, run, todo, folder_state.listing))
            folder_state = folder.read_state() if others_came else folder_state
        folder_state = give_up(
            folder, folder_state, changes.removed, losses, WriterIdentity(run.id, rank.index)
        )
        # The tasks of a job array need not each store the same long list.
        folder.record_run(run, unless_in=folder_state.listing if rank.index else None)
        folder.record_comparison(run, changes.comparison)
        yield folder_state


def refuse_midway(
    folder: OutputFolder, folder_state: FolderState, run: str, losses: Sequence[Loss], redo: str | None
) -> WouldLoseWork:
    """Make the error for shards that the guard refused when they were about to be published."""
    outcome = "nothing was changed" if folder.retract(folder_state, run) else "these shards were not written"
    folder.describe()
    advice = ["The run may have stopped before it came to further such shards. --dry-run lists them all."]
    return refusal(folder.url, losses, outcome, advice, has_consent=redo in CONSENT)


def give_up(
    folder: OutputFolder,
    folder_state: FolderState,
    removed: Iterable[str],
    losses: Iterable[Loss],
    author: WriterIdentity,
) -> FolderState:
    """With the user's consent, remove these shards, and take repeats out of their earlier shards.

    Returns the `folder_state` itself if there was nothing to do, and else a new one.
    """
    moved: dict[str, set[str]] = defaultdict(set)
    for loss in losses:
        if loss.kind == REPEATS:
            moved[loss.shard].update(loss.keys)
    names = set(removed)
    for name, keys in moved.items():
        if name not in folder_state.finished or not trim_shard(folder_state, name, keys, author):
            names.add(name)
    with_tars = sorted(names & folder_state.with_tars)
    if with_tars:
        notice(f"removing {count(len(with_tars), 'shard')}, such as {with_tars[0]}.tar")
    if names:
        folder.withdraw(folder_state, names)
    return folder.read_state() if names or moved else folder_state
