"""Cutting a corpus's rows into the batches that become its shards."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from wdsproc.corpus.keys import Keys
from wdsproc.corpus.settings import ShardSize
from wdsproc.corpus.utterances import Utterance

_TAR_BYTES_PER_SAMPLE = 2048  # two headers and their padding


@dataclass
class Batch:
    """One shard's rows by key, and the keys of the pieces of those that have any."""

    name: str
    rows: dict[str, Utterance] = field(default_factory=dict)
    piece_keys: dict[str, list[str]] = field(default_factory=dict)
    size: int = 0

    def add(self, key: str, row: Utterance, piece_keys: list[str]) -> None:
        self.rows[key] = row
        self.size += row.size
        if piece_keys:
            self.piece_keys[key] = piece_keys

    def has_room_for(self, row: Utterance, limit: ShardSize, planned_size: int | None) -> bool:
        if row.size and self.size == planned_size:
            return False
        samples = len(self.rows) + 1
        return limit.holds(samples, self.size + row.size + _TAR_BYTES_PER_SAMPLE * samples)


def cut(
    rows: Iterable[Utterance],
    limit: ShardSize,
    keys: Keys,
    taken: Collection[str] = (),
    planned_sizes: Mapping[str, int | None] | None = None,
) -> Iterator[Batch]:
    """Cut each split's rows into shards, which get the lowest numbers whose names are not `taken`.

    A bad row has a place too, so that mending it later changes only that shard. A shard ends at the size
    that an earlier run has planned for it, as another task of a job array may be writing the next one.
    """
    sizes = planned_sizes or {}
    batches: dict[str, Batch] = {}
    names: dict[str, Iterator[str]] = {}
    for row in rows:
        batch = batches.get(row.split)
        if batch is None:
            names[row.split] = _free_names(row.split, taken)
            batch = batches[row.split] = Batch(next(names[row.split]))
        elif not batch.has_room_for(row, limit, sizes.get(batch.name)):
            yield batch
            batch = batches[row.split] = Batch(next(names[row.split]))
        key = keys.take(row.split, row.name)
        batch.add(key, row, keys.take_for_pieces(row, key))
    yield from batches.values()


def _free_names(split: str, taken: Collection[str]) -> Iterator[str]:
    names = (posixpath.join(split, f"{number:06d}") for number in count())
    return (name for name in names if name not in taken)
