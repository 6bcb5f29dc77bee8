"""Cutting the rows of a corpus into batches, each of which becomes one shard."""

import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from wdsproc.corpus.keys import KeyAllocator
from wdsproc.corpus.settings import ShardSize
from wdsproc.corpus.utterances import Utterance

_TAR_BYTES_PER_SAMPLE = 2048  # This allows for two headers and their padding.


@dataclass
class Batch:
    """The rows that one shard will hold.

    Attributes:
        name: The shard's name, such as `dev/000003`.
        rows: The rows by key, in the shard's order.
        piece_keys: The keys of a row's pieces, by the key of the row. Rows without pieces are not in here.
        size: About how many bytes the files of the rows hold.
    """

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
        """Tell whether one more row stays within the `limit`, and within any size planned earlier."""
        if row.size and self.size == planned_size:
            return False
        samples = len(self.rows) + 1
        tar_bytes = self.size + row.size + _TAR_BYTES_PER_SAMPLE * samples
        return limit.holds(samples, tar_bytes)


def cut_into_batches(
    rows: Iterable[Utterance],
    limit: ShardSize,
    keys: KeyAllocator,
    taken: Collection[str] = (),
    planned_sizes: Mapping[str, int | None] | None = None,
) -> Iterator[Batch]:
    """Cut each split's rows into batches, which get the lowest numbers whose names are not `taken`.

    A bad row takes a place too, so that mending the row later changes only its own shard. A shard ends at the
    size that an earlier run has planned for it, as another task of a job array may be writing the next shard.
    """
    planned_sizes = planned_sizes or {}
    open_batches: dict[str, Batch] = {}  # Each split has one batch that is being filled.
    free_names: dict[str, Iterator[str]] = {}
    for row in rows:
        batch = open_batches.get(row.split)
        if batch is None:
            free_names[row.split] = _free_shard_names(row.split, taken)
        elif not batch.has_room_for(row, limit, planned_sizes.get(batch.name)):
            yield batch
            batch = None
        if batch is None:
            batch = Batch(name=next(free_names[row.split]))
            open_batches[row.split] = batch
        key = keys.take(row.split, row.name)
        batch.add(key, row, keys.take_for_pieces(row, key))
    yield from open_batches.values()


def _free_shard_names(split: str, taken: Collection[str]) -> Iterator[str]:
    for number in count():
        name = posixpath.join(split, f"{number:06d}")
        if name not in taken:
            yield name
