"""What a reader's plan knows of a shard."""

from dataclasses import dataclass

import numpy as np

from wdsproc.folder.stored import StoredShard


@dataclass(frozen=True, slots=True)
class CatalogShard:
    """`count` of its samples are read, and their lengths begin at `first`. `kept` has a bit for each.

    With `members`, it stands for a bundle of those shards, and counts the rows that they fill.
    """

    name: str
    file: StoredShard
    count: int
    kept: bytes | None = None
    first: int = 0
    members: tuple["CatalogShard", ...] = ()

    @property
    def files(self) -> list[StoredShard]:
        return [each.file for each in self.members or (self,)]

    def numbers(self) -> np.ndarray:
        """In the shard, of the samples to read."""
        if self.kept is None:
            return np.arange(self.count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.kept, np.uint8)))
