"""Keep a folder's passages in one file of the user's cache, from which each shard's are read when needed.

The file has each shard's `ShardPassages` in turn, and then the offset at which each of them ends.
"""

from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from wdsproc.sequences.grouping.passages import ShardPassages
from wdsproc.storage.cached_files import open_cached_file
from wdsproc.storage.shared_file import SharedFile

_OFFSET_TYPE = np.dtype("<i8")


class StoredPassages(NamedTuple):
    """Where the passages of one shard lie."""

    file: SharedFile
    offset: int
    size: int

    def read(self) -> ShardPassages:
        return ShardPassages.decode(self.file.read(self.offset, self.size))


def open_passages(
    key: bytes, shard_count: int, plan: Callable[[], Iterable[ShardPassages]]
) -> list[StoredPassages]:
    """Return each shard's passages. `plan` is called only if no process has cached them under `key`."""

    def write(file: BinaryIO) -> None:
        sizes = [file.write(passages.encode()) for passages in plan()]
        file.write(np.cumsum(sizes).astype(_OFFSET_TYPE).tobytes())

    file = open_cached_file(b"passages " + key, write)
    table_size = shard_count * _OFFSET_TYPE.itemsize
    ends = np.frombuffer(file.read(file.size - table_size, table_size), _OFFSET_TYPE).tolist()
    starts = [0, *ends[:-1]]
    return [StoredPassages(file, start, end - start) for start, end in zip(starts, ends, strict=True)]
