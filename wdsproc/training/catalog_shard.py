"""What a reader's plan knows of a shard."""

from dataclasses import dataclass

import numpy as np

from wdsproc.folder.stored_shards import StoredShard
from wdsproc.training.passage_file import StoredPassages


@dataclass(frozen=True, slots=True)
class CatalogShard:
    """A shard, with the choice of its samples that the reader reads.

    With `pack`, one of these stands for a whole bundle of shards. The plan then takes the bundle's packed
    rows for its samples, and needs to know nothing of packing.

    Attributes:
        count: The number of samples that are read. For a bundle, it is the number of rows.
        kept_bits: A bit for each stored sample that says whether it is read, or None if all are.
        lengths_start: Where, in the catalog's `Lengths`, those of the samples that are read begin. For a
            bundle, its table of rows begins there.
        passages: With `prompt_from` or `turns_of`, the passages that the samples which are read begin.
        bundled: The shards of a bundle. It is empty for a plain shard.
    """

    name: str
    file: StoredShard
    count: int
    kept_bits: bytes | None = None
    lengths_start: int = 0
    passages: StoredPassages | None = None
    bundled: tuple["CatalogShard", ...] = ()

    @property
    def plain_shards(self) -> tuple["CatalogShard", ...]:
        """The shards of a bundle, or else just this shard."""
        return self.bundled or (self,)

    def sample_numbers(self) -> np.ndarray:
        """Return the number in the tar of each sample that is read, as `[count]`."""
        if self.kept_bits is None:
            return np.arange(self.count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(self.kept_bits, np.uint8)))
