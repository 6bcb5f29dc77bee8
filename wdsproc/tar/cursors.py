"""A tar's uncompressed bytes, with the little stepping back that recovery from damage needs.

A `FileCursor` reads a local, uncompressed tar at any offset. A `StreamCursor` reads everything else.
"""

import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.storage.backend import Download
from wdsproc.tar.decompression import Decompressor, detect_compression
from wdsproc.tar.headers import BLOCK

CHUNK = 1 << 20
_REMEMBERED_BYTES = 64 << 20

ReadAgain = Callable[[int, int], bytes | None]
"""Reads the bytes at a position and of a size from a fresh transfer, or returns None if it cannot."""


class Cursor(Protocol):
    """A position in a tar's uncompressed bytes.

    Attributes:
        position: The offset of the next byte to be read.
        seekable: Whether bytes can be skipped without reading them, and be read later.
        problems: The faults of the compression, which are known once the end has been read.
    """

    position: int
    seekable: bool
    problems: list[Problem]

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer only at the end."""
        ...

    def skip(self, size: int) -> int:
        """Pass over the next `size` bytes, and return how many there were."""
        ...

    def step_back(self, position: int, data: bytes) -> None:
        """Go back to `position`. A stream needs `data`, which is all that was read from there on."""
        ...

    def remember(self, position: int, data: bytes) -> None:
        """Keep a member's content for a while, as a later hard link may ask for it."""
        ...

    def recall(self, position: int, size: int) -> bytes | None:
        """Return earlier bytes without moving, or None if they are out of reach."""
        ...


def open_cursor(download: Download, read_again: ReadAgain) -> Cursor:
    """Return a cursor at the start of the download, which is decompressed if it is compressed."""
    if download.descriptor is not None and download.size is not None:
        cursor = FileCursor(download.descriptor, download.size)
        if detect_compression(cursor.recall(0, BLOCK)) is None:
            return cursor
    return StreamCursor(download, read_again)


class FileCursor:
    """A cursor in a regular file. It remembers nothing, as it can read any bytes again."""

    seekable = True

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self.size = size
        self.position = 0
        self.problems: list[Problem] = []

    def read(self, size: int) -> bytes:
        data = self.recall(self.position, size)
        self.position += len(data)
        return data

    def skip(self, size: int) -> int:
        size = min(size, self.size - self.position)
        self.position += size
        return size

    def step_back(self, position: int, data: bytes) -> None:
        self.position = position

    def remember(self, position: int, data: bytes) -> None:
        pass

    def recall(self, position: int, size: int) -> bytes:
        size = min(size, self.size - position)
        try:
            data = os.pread(self.descriptor, size, position)
        except OSError as error:
            raise TransferError(f"reading failed at byte {position}: {error.strerror}") from error
        if size and not data:
            raise TransferError("the file shrank while it was being read")
        if len(data) < size:  # One read may return less than was asked for.
            return data + self.recall(position + len(data), size - len(data))
        return data


class StreamCursor:
    """A cursor in bytes that come only once.

    It remembers the latest members for hard links, and gets older ones from `read_again`.
    """

    seekable = False

    def __init__(self, download: Download, read_again: ReadAgain) -> None:
        self.position = 0
        self.problems: list[Problem] = []
        self._read_again = read_again
        self._remembered: OrderedDict[int, bytes] = OrderedDict()  # It goes by position, oldest first.
        self._remembered_bytes = 0

        first_bytes = b""
        while len(first_bytes) < BLOCK and (chunk := download.read(CHUNK)):
            first_bytes += chunk
        compression = detect_compression(first_bytes)
        self._read_chunk: Callable[[], bytes]
        if compression:
            self._buffer = b""
            self._read_chunk = Decompressor(download, first_bytes, compression, self.problems).read
        else:
            self._buffer = first_bytes
            self._read_chunk = lambda: download.read(CHUNK)
        self._buffer_used = 0

    def read(self, size: int) -> bytes:
        chunks = []
        while size and (chunk := self._read_some(size)):
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)

    def skip(self, size: int) -> int:
        remaining = size
        while remaining and (chunk := self._read_some(remaining)):
            remaining -= len(chunk)
        return size - remaining

    def step_back(self, position: int, data: bytes) -> None:
        self._buffer = data + self._buffer[self._buffer_used :]
        self._buffer_used = 0
        self.position = position

    def remember(self, position: int, data: bytes) -> None:
        # Each member counts for a block more than its size, so that empty members cannot pile up.
        self._remembered[position] = data
        self._remembered_bytes += len(data) + BLOCK
        while self._remembered and self._remembered_bytes > _REMEMBERED_BYTES:
            _, oldest = self._remembered.popitem(last=False)
            self._remembered_bytes -= len(oldest) + BLOCK

    def recall(self, position: int, size: int) -> bytes | None:
        data = self._remembered.pop(position, None)
        if data is None:
            data = self._read_again(position, size)
        else:
            self._remembered_bytes -= len(data) + BLOCK
        if data is not None:
            self.remember(position, data)  # It becomes the newest, as more links to it may follow.
        return data

    def _read_some(self, size: int) -> bytes:
        """Return up to `size` bytes from the buffer, which is refilled if it is used up."""
        if self._buffer_used == len(self._buffer):
            self._buffer = self._read_chunk()
            self._buffer_used = 0
        chunk = self._buffer[self._buffer_used : self._buffer_used + size]
        self._buffer_used += len(chunk)
        self.position += len(chunk)
        return chunk
