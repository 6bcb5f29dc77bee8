"""Writing a tar whose bytes depend only on its samples."""

import hashlib
import io
import tarfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np

from wdsproc.tar.headers import BLOCK, NAME_BYTES

Chunk = Any
"""A run of a tar's bytes, as `bytes` or as a flat array of bytes."""
CHUNKS_PER_ARRAY = 3
"""How many chunks `make_array_chunks` returns: the headers, the values and the padding."""

# Chunks up to this size are copied together, to be written and hashed in one call.
_MAX_JOINED_BYTES = 1 << 16
# These are numpy's letters for booleans, signed and unsigned integers, floats and complex numbers.
_NUMERIC_KINDS = "biufc"
_END_MARKER_BYTES = 2 * BLOCK


class ShardWriter:
    """Writes samples to a tar, and hashes the tar as it grows.

    Unlike webdataset's `TarWriter`, it keeps members in order, tells their offsets, and takes any name.
    It writes the end marker only in `finish`, so that a tar which has failed does not look whole.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = 0
        self._digest = hashlib.sha256()

    def add(self, members: Mapping[str, bytes]) -> tuple[int, int]:
        """Write one sample's members, given by name. Return the sample's offset and length in the tar."""
        chunks = []
        for name, data in members.items():
            chunks += make_member_chunks(name, data)
        return self.add_chunks(chunks)

    def add_chunks(self, pieces: Sequence[Chunk]) -> tuple[int, int]:
        """Write chunks from `make_member_chunks` and `make_array_chunks`. Return their offset and length."""
        start = self.size
        for chunk in join_if_small(pieces):
            self._write(chunk)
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
        """Return the two blocks of zeros that end a tar, and the zeros that fill its last record."""
        filler_size = -(self.size + _END_MARKER_BYTES) % tarfile.RECORDSIZE
        return bytes(_END_MARKER_BYTES + filler_size)

    def _write(self, data: Chunk) -> None:
        self.file.write(data)
        self._digest.update(data)
        self.size += len(data)


def join_if_small(pieces: Sequence[Chunk]) -> Sequence[Chunk]:
    """Join the chunks into one, unless that would copy a large chunk."""
    if max(map(len, pieces), default=0) > _MAX_JOINED_BYTES:
        return pieces
    return [b"".join(pieces)]


def make_member_chunks(name: str, data: bytes) -> list[Chunk]:
    """Return a member as three chunks: its header, its content and its padding."""
    padding = bytes(-len(data) % BLOCK)
    return [_make_header(name, len(data)), data, padding]


def make_array_chunks(name: str, array: np.ndarray) -> list[Chunk]:
    """Return an `.npy` member as three chunks: its headers, its values and its padding.

    A large array is not copied.
    """
    if array.dtype.kind not in _NUMERIC_KINDS:
        return make_member_chunks(name, npy_bytes(array))
    npy_header = _make_npy_header(array.dtype, array.shape)
    size = len(npy_header) + array.nbytes
    values: Chunk
    if size <= _MAX_JOINED_BYTES:  # noqa: SIM108
        values = array.tobytes()
    else:
        values = array.ravel().view(np.uint8)
    padding = bytes(-size % BLOCK)
    return [_make_header(name, size) + npy_header, values, padding]


def _make_header_with_tarfile(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    info.mode = 0o444
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


# A plain header is this blank one, with a name and with new digits for the size and the checksum.
_BLANK_HEADER = _make_header_with_tarfile("", 0)
_SIZE_DIGITS = slice(124, 135)
_CHECKSUM_DIGITS = slice(148, 154)
_BEFORE_SIZE = _BLANK_HEADER[: _SIZE_DIGITS.start]
_BEFORE_CHECKSUM = _BLANK_HEADER[_SIZE_DIGITS.stop : _CHECKSUM_DIGITS.start]
_AFTER_CHECKSUM = _BLANK_HEADER[_CHECKSUM_DIGITS.stop :]
# This is what all bytes but the name and the size add to the checksum.
_FIXED_SUM = int(_BLANK_HEADER[_CHECKSUM_DIGITS], 8) - sum(_BLANK_HEADER[_SIZE_DIGITS])
_MAX_PLAIN_SIZE = 8**11 - 1  # The size has 11 octal digits.


def _make_header(name: str, size: int) -> bytes:
    """Return the same header as tarfile makes, but many times faster where one plain block is enough."""
    if len(name) > NAME_BYTES or not name.isascii() or size > _MAX_PLAIN_SIZE:
        return _make_header_with_tarfile(name, size)
    name_bytes = name.encode()
    size_digits = b"%011o" % size
    checksum_digits = b"%06o" % (_FIXED_SUM + sum(name_bytes) + sum(size_digits))
    after_name = _BEFORE_SIZE[len(name_bytes) :]
    return b"".join([name_bytes, after_name, size_digits, _BEFORE_CHECKSUM, checksum_digits, _AFTER_CHECKSUM])


def npy_bytes(array: np.ndarray) -> bytes:
    """Return the bytes that `np.save` writes for the array in C order."""
    array = np.asarray(array)
    if array.dtype.kind not in _NUMERIC_KINDS:
        buffer = io.BytesIO()
        np.save(buffer, np.asarray(array, order="C"), allow_pickle=False)
        return buffer.getvalue()
    return _make_npy_header(array.dtype, array.shape) + array.tobytes()


@lru_cache(maxsize=4096)
def _make_npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return buffer.getvalue()
