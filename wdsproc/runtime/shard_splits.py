"""Deciding the split of each input shard. The run stores it, and later commands only read it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from wdsproc.corpus import splits
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.parent_folders import ParentFolder
from wdsproc.folder.runs import PlannedShard
from wdsproc.folder.state import FolderState
from wdsproc.storage.sources import Source


def with_splits(
    sources: Sequence[Source],
    root: str | None,
    homes: Mapping[str, ParentFolder],
    folder_state: FolderState,
    wanted: str | None,
) -> list[Source]:
    """Give each source its split. `wanted` is `--split`, which names all sources, or else chooses some.

    Sources that it names are written to a folder of that name, so that another split's may be named alike.
    """
    splits.require_split_name(wanted)
    earlier = {shard.url: shard for run in reversed(folder_state.runs) for shard in run.shards if shard.split}
    own = [_split_of(source, root, homes.get(source.name)) for source in sources]
    names = list(dict.fromkeys(split or TRAIN for split in own))
    new_name = wanted if splits.is_renamed(wanted, names) else None
    chosen = []
    for source, split in zip(sources, own, strict=True):
        placed = _placed(replace(source, split=split), new_name, earlier.get(source.shown))
        if new_name or splits.is_asked_for(wanted, placed.split or TRAIN, source.name):
            chosen.append(placed)
    if not chosen:
        raise splits.no_such_split("the input", wanted, names)
    return chosen


def _split_of(source: Source, root: str | None, home: ParentFolder | None) -> str | None:
    """A name that says it is held out wins, and then what the shard's own folder has stored."""
    named = splits.split_of_shard(source.name, root)
    if home is None or (named and not splits.is_train(named)):
        return named
    stored = home.folder_state.split_of(home.name)
    return named if stored == TRAIN else stored


def _placed(source: Source, new_name: str | None, earlier: PlannedShard | None) -> Source:
    """A source keeps the place that an earlier run gave it, and its split too unless it gets a `new_name`."""
    if earlier and source.name in (earlier.name, earlier.name.partition("/")[2]):
        is_unsplit = earlier.split == TRAIN and source.split is None
        return replace(source, name=earlier.name, split=new_name or (None if is_unsplit else earlier.split))
    if new_name is None:
        return source
    is_inside = new_name in source.name.split("/")[:-1]
    return replace(source, name=source.name if is_inside else f"{new_name}/{source.name}", split=new_name)
