"""A tar's uncompressed bytes, with the little stepping back that recovery from damage needs."""

import bz2
import lzma
import os
import zlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.storage.backend import Download
from wdsproc.tar.headers import BLOCK, parse_header

CHUNK = 1 << 20
_REMEMBERED_BYTES = 64 << 20
_FORMATS: dict[bytes, tuple[str, Callable[[], Any]]] = {
    b"\x1f\x8b": ("gzip", lambda: zlib.decompressobj(wbits=31)),
    b"BZh": ("bzip2", bz2.BZ2Decompressor),
    b"\xfd7zXZ\0": ("xz", lzma.LZMADecompressor),
}


class Cursor(Protocol):
    position: int
    seekable: bool
    problems: list[Problem]  # of the compression, known once the end has been read

    def read(self, size: int) -> bytes:
        """Fewer bytes only at the end."""
        ...

    def skip(self, size: int) -> int: ...

    def step_back(self, position: int, data: bytes) -> None:
        """Return to `position`. A stream needs `data`, all that was read since."""
        ...

    def remember(self, position: int, data: bytes) -> None:
        """A member's content, which a later hard link may ask for."""
        ...

    def recall(self, position: int, size: int) -> bytes | None: ...


def open_cursor(incoming: Download, reopen: Callable[[int, int], bytes | None]) -> Cursor:
    """`reopen` reads a range from a fresh transfer."""
    if incoming.descriptor is not None and incoming.size is not None:
        cursor = FileCursor(incoming.descriptor, incoming.size)
        if _compression(cursor.recall(0, BLOCK)) is None:
            return cursor
    return StreamCursor(incoming, reopen)


def _compression(start: bytes) -> tuple[str, Callable[[], Any]] | None:
    if parse_header(start[:BLOCK]):  # a member's name may begin like a magic number
        return None
    return next((found for magic, found in _FORMATS.items() if start.startswith(magic)), None)


class FileCursor:
    seekable = True

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor, self.size, self.position = descriptor, size, 0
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
        return data if len(data) == size else data + self.recall(position + len(data), size - len(data))


class StreamCursor:
    seekable = False

    def __init__(self, incoming: Download, reopen: Callable[[int, int], bytes | None]) -> None:
        self.position, self.reopen = 0, reopen
        self.problems: list[Problem] = []
        start = b""
        while len(start) < BLOCK and (more := incoming.read(CHUNK)):
            start += more
        compression = _compression(start)
        self._buffer, self._used = (b"" if compression else start), 0
        self._more: Callable[[], bytes] = lambda: incoming.read(CHUNK)
        if compression:
            self._more = _Decompressed(incoming, start, *compression, self.problems).read
        self._recent: OrderedDict[int, bytes] = OrderedDict()
        self._recent_bytes = 0

    def read(self, size: int) -> bytes:
        pieces = []
        while size and (piece := self._some(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def skip(self, size: int) -> int:
        left = size
        while left and (piece := self._some(left)):
            left -= len(piece)
        return size - left

    def step_back(self, position: int, data: bytes) -> None:
        self._buffer, self._used, self.position = data + self._buffer[self._used :], 0, position

    def remember(self, position: int, data: bytes) -> None:
        self._recent[position] = data
        self._recent_bytes += len(data) + BLOCK
        while self._recent and self._recent_bytes > _REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1]) + BLOCK

    def recall(self, position: int, size: int) -> bytes | None:
        data = self._recent.pop(position, None)
        if data is None:
            data = self.reopen(position, size)
        else:
            self._recent_bytes -= len(data) + BLOCK
        if data is not None:
            self.remember(position, data)
        return data

    def _some(self, size: int) -> bytes:
        if self._used == len(self._buffer):
            self._buffer, self._used = self._more(), 0
        piece = self._buffer[self._used : self._used + size]
        self._used += len(piece)
        self.position += len(piece)
        return piece


class _Decompressed:
    """Reads every member of a compressed file to its checksum, and keeps what came before a fault.

    The standard library's file classes drop the block in which a fault lies and ignore trailing junk.
    """

    _STEP = 1 << 14

    def __init__(
        self, incoming: Download, start: bytes, name: str, begin: Callable[[], Any], problems: list[Problem]
    ) -> None:
        self.incoming, self.name, self.begin, self.problems = incoming, name, begin, problems
        self.pending, self.used, self.made = start, 0, 0
        self.decoder, self.members, self.ended, self.backlog = begin(), 1, False, False

    def read(self) -> bytes:
        while not self.ended:
            data = b"" if self.backlog else self._next_input()
            if self.decoder.eof:
                if not data:
                    self.ended = True
                    break
                if not (data := data.lstrip(b"\0")):  # tape padding
                    continue
                self.decoder, self.members = self.begin(), self.members + 1
                if self.members == 2:
                    self._note(
                        "multi_member_compression", f"webdataset stops after the first {self.name} member"
                    )
            elif not data and not self.backlog:
                self._fail(f"the {self.name} stream is cut short")
                break
            if out := self._decode(data):
                self.made += len(out)
                return out
        return b""

    def _decode(self, data: bytes) -> bytes:
        data = getattr(self.decoder, "unconsumed_tail", b"") + data
        before = self.decoder.copy() if hasattr(self.decoder, "copy") else None
        try:
            out: bytes = self.decoder.decompress(data, CHUNK)
        except (zlib.error, lzma.LZMAError, OSError) as error:
            out = b"" if before is None else _until_fault(before, data)
            self.made += len(out)
            self._fail(f"{self.name} says: {error}")
            return out
        self.backlog = len(out) == CHUNK and not self.decoder.eof
        if self.decoder.eof:
            self.pending, self.used = self.decoder.unused_data + self.pending[self.used :], 0
        return out

    def _next_input(self) -> bytes:
        if self.used >= len(self.pending):
            self.pending, self.used = self.incoming.read(CHUNK), 0
        self.used += self._STEP
        return self.pending[self.used - self._STEP : self.used]

    def _fail(self, detail: str) -> None:
        self.ended = True
        while self.incoming.read(CHUNK):  # so that a faulty transfer is not taken for a damaged file
            pass
        self._note("bad_compression", detail)

    def _note(self, code: str, detail: str) -> None:
        self.problems.append(Problem(code, detail, offset=self.made))


def _until_fault(decoder: Any, data: bytes) -> bytes:
    pieces = []
    try:
        for index in range(len(data)):
            pieces.append(decoder.decompress(data[index : index + 1]))
    except zlib.error:
        pass
    return b"".join(pieces)
