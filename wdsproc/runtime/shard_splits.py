"""Deciding the split of each input shard. The run stores the answer, and later commands only read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from wdsproc.corpus import splits
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.runs import PlannedShard
from wdsproc.folder.state import FolderState
from wdsproc.storage.sources import Source


def assign_splits(
    sources: Sequence[Source],
    root: str | None,
    parent_folders: Mapping[str, ParentFolder],
    folder_state: FolderState,
    asked_split: str | None,
) -> list[Source]:
    """Return the sources to read, each with its split.

    `asked_split` is `--split`, which either names the split of all sources, or chooses some of them. Sources
    that it names are written to a folder of that name, so that another split's shards may be named alike.
    """
    splits.require_split_name(asked_split)
    earlier_shards = _find_earlier_shards(folder_state)
    own_splits = [_find_own_split(source, root, parent_folders.get(source.name)) for source in sources]
    split_names = list(dict.fromkeys(split or TRAIN for split in own_splits))
    new_split = asked_split if splits.names_whole_source(asked_split, split_names) else None
    chosen = []
    for source, own_split in zip(sources, own_splits, strict=True):
        placed = _place(replace(source, split=own_split), new_split, earlier_shards.get(source.shown))
        if new_split or splits.is_asked_for(asked_split, placed.split or TRAIN, source.name):
            chosen.append(placed)
    if not chosen:
        raise splits.no_such_split_error("the input", asked_split, split_names)
    return chosen


def _find_earlier_shards(folder_state: FolderState) -> dict[str, PlannedShard]:
    """Return, by a source's address, its entry in the latest run that has stored a split for it."""
    shards = {}
    for run in reversed(folder_state.runs):
        for shard in run.shards:
            if shard.split:
                shards[shard.url] = shard
    return shards


def _find_own_split(source: Source, root: str | None, parent: ParentFolder | None) -> str | None:
    """Return the split that a source has without `--split`, or None if nothing says one.

    A name that says that the shard is held out decides. Next comes what its parent folder has stored.
    """
    split_by_name = splits.split_of_shard(source.name, root)
    if parent is None or (split_by_name and not splits.is_train(split_by_name)):
        return split_by_name
    stored_split = parent.folder_state.split_of(parent.name)
    return split_by_name if stored_split == TRAIN else stored_split


def _place(source: Source, new_split: str | None, earlier: PlannedShard | None) -> Source:
    """Return the source with its final name and split.

    It keeps the name that an earlier run gave it, and that run's split too, unless it gets a `new_split`.
    """
    # The earlier run may have put the folder of a split before the name.
    if earlier and source.name in (earlier.name, earlier.name.partition("/")[2]):
        if new_split:
            return replace(source, name=earlier.name, split=new_split)
        if earlier.split == TRAIN and source.split is None:  # A run stores `train` where nothing says one.
            return replace(source, name=earlier.name)
        return replace(source, name=earlier.name, split=earlier.split)
    if new_split is None:
        return source
    folders = source.name.split("/")[:-1]
    if new_split in folders:
        return replace(source, split=new_split)
    return replace(source, name=f"{new_split}/{source.name}", split=new_split)
