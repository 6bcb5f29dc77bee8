"""Writing a tar whose bytes depend only on its samples."""

import hashlib
import io
import tarfile
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from wdsproc.shards.headers import BLOCK


class ShardWriter:
    """Unlike webdataset's `TarWriter`, it keeps members in order, tells their offsets, takes any name,
    and leaves a tar without its end marker unless `finish` is called."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self._digest = hashlib.sha256()

    def add(self, members: Mapping[str, bytes]) -> tuple[int, int]:
        """Write one sample's members, by name. Returns the offset and length of all that."""
        start = self.size
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mode = len(data), 0o444
            self._write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
            self._write(data)
            self._write(bytes(-len(data) % BLOCK))
        return start, self.size - start

    def finish(self) -> str:
        """Write the end marker, and return the tar's SHA-256."""
        self._write(bytes(2 * BLOCK + -(self.size + 2 * BLOCK) % tarfile.RECORDSIZE))
        return self._digest.hexdigest()

    def _write(self, data: bytes) -> None:
        self.file.write(data)
        self._digest.update(data)
        self.size += len(data)


def npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(array, order="C"), allow_pickle=False)
    return buffer.getvalue()
