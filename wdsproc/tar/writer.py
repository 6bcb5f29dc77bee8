"""Writing a tar whose bytes depend only on its samples."""

import hashlib
import io
import tarfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np

from wdsproc.tar.headers import BLOCK

Chunk = Any
"""Bytes, or a flat array of them."""
PIECES_OF_ARRAY = 3  # as `array_pieces` gives them: the headers, the values and the padding
_JOINED_BYTES = 1 << 16  # pieces up to this size are copied together, to be written and hashed in one call
_NUMBERS = "biufc"


class ShardWriter:
    """Unlike webdataset's `TarWriter`, it keeps members in order, tells their offsets, takes any name,
    and leaves a tar without its end marker unless `finish` is called."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self._digest = hashlib.sha256()

    def add(self, members: Mapping[str, bytes]) -> tuple[int, int]:
        """Write one sample's members, by name. Returns the offset and length of all that."""
        return self.add_pieces([piece for member in members.items() for piece in member_pieces(*member)])

    def add_pieces(self, pieces: Sequence[Chunk]) -> tuple[int, int]:
        """The same, from what `member_pieces` and `array_pieces` give."""
        start = self.size
        for piece in joined_if_small(pieces):
            self._write(piece)
        return start, self.size - start

    def finish(self) -> str:
        """Write the end marker, and return the tar's SHA-256."""
        self._write(self._end_marker())
        return self._digest.hexdigest()

    def sha256(self) -> str:
        """Return the SHA-256 that the tar would have if it were finished now."""
        digest = self._digest.copy()
        digest.update(self._end_marker())
        return digest.hexdigest()

    def _end_marker(self) -> bytes:
        return bytes(2 * BLOCK + -(self.size + 2 * BLOCK) % tarfile.RECORDSIZE)

    def _write(self, data: Chunk) -> None:
        self.file.write(data)
        self._digest.update(data)
        self.size += len(data)


def joined_if_small(pieces: Sequence[Chunk]) -> Sequence[Chunk]:
    """Join the pieces into one, unless that would copy a large one."""
    if max(map(len, pieces), default=0) > _JOINED_BYTES:
        return pieces
    return [b"".join(pieces)]


def member_pieces(name: str, data: bytes) -> list[Chunk]:
    return [_header(name, len(data)), data, bytes(-len(data) % BLOCK)]


def array_pieces(name: str, array: np.ndarray) -> list[Chunk]:
    """Return an `.npy` member in three pieces. A large array is not copied."""
    if array.dtype.kind not in _NUMBERS:
        return member_pieces(name, npy_bytes(array))
    header = _npy_header(array.dtype, array.shape)
    size = len(header) + array.nbytes
    values = array.tobytes() if size <= _JOINED_BYTES else array.ravel().view(np.uint8)
    return [_header(name, size) + header, values, bytes(-size % BLOCK)]


def _header_by_tarfile(name: str, size: int) -> bytes:
    header = tarfile.TarInfo(name)
    header.size, header.mode = size, 0o444
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8")


_BLANK = _header_by_tarfile("", 0)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


def _header(name: str, size: int) -> bytes:
    """The same bytes as tarfile's, many times sooner where one plain block is enough."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        return _header_by_tarfile(name, size)
    spelled, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(spelled) + sum(digits))
    return b"".join([spelled, _BLANK[len(spelled) : 124], digits, _BLANK[135:148], checksum, _BLANK[154:]])


def npy_bytes(array: np.ndarray) -> bytes:
    """As `np.save` writes it in C order."""
    array = np.asarray(array)
    if array.dtype.kind not in _NUMBERS:
        np.save(buffer := io.BytesIO(), np.asarray(array, order="C"), allow_pickle=False)
        return buffer.getvalue()
    return _npy_header(array.dtype, array.shape) + array.tobytes()


@lru_cache(maxsize=4096)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()
