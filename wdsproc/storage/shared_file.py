"""An open file that goes along with the object that holds it, into other processes and into copies."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any, BinaryIO

_BLOCK_BYTES = 1 << 20


class SharedFile:
    """The first `size` bytes of an open file, which needs no name and so may be deleted.

    A forked or spawned process reads the same file. Any other pickle holds the bytes, and unpickling puts
    them into a temporary file. Reading moves no file position, so threads and processes may read at once.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        """Take over `file`, which is closed with this object."""
        self.size = size
        self._file = file
        weakref.finalize(self, file.close)

    @classmethod
    def from_bytes(cls, content: bytes = b"") -> "SharedFile":
        """Make a temporary file that begins with `content`. It lasts as long as any process needs it."""
        shared = cls(tempfile.TemporaryFile(buffering=0), size=0)  # noqa: SIM115 - closed with the object
        shared.append(content)
        return shared

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on, or as many as lie before the end."""
        end = min(offset + size, self.size)
        parts = []
        while offset < end:  # One call reads 2 GB at most.
            part = os.pread(self._file.fileno(), end - offset, offset)
            if not part:
                raise OSError(f"{self._file.name} was cut to {offset} bytes while it was in use")
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    def blocks(self) -> Iterator[bytes]:
        """Yield all bytes, a block at a time."""
        for offset in range(0, self.size, _BLOCK_BYTES):
            yield self.read(offset, _BLOCK_BYTES)

    def append(self, data: bytes) -> None:
        """Add bytes to a file that `from_bytes` has made. If that fails, `size` stays as it was."""
        written = 0
        while written < len(data):
            written += os.pwrite(self._file.fileno(), memoryview(data)[written:], self.size + written)
        self.size += written

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the file with a process that is being spawned. Give any other copy a file of its own."""
        if context.get_spawning_popen():
            return _receive_file, (reduction.DupFd(self._file.fileno()), self.size)
        return SharedFile.from_bytes, (self.read(0, self.size),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedFile":
        """Copy a file that can grow, without holding it in memory. One that cannot needs no copy."""
        if not self._file.writable():
            return self
        copy = SharedFile.from_bytes()
        for block in self.blocks():
            copy.append(block)
        return copy


def _receive_file(descriptor: Any, size: int) -> SharedFile:
    """Open, for reading, the file that a parent process has passed on with `DupFd`."""
    return SharedFile(open(descriptor.detach(), "rb", buffering=0), size)  # noqa: SIM115
