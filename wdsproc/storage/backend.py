"""What a scheme provides. Adding one is a module in `backends/` and a line in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from wdsproc.core.errors import TransferError
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source, Transfer, redact

BLOCK_BYTES = 1 << 20


class FileInfo(NamedTuple):
    """A stored file. Its `stamp` changes whenever it is written again."""

    size: int
    stamp: str


class FetchError(TransferError):
    """A small file could not be fetched. The message names the file, and `reason` says only what failed."""

    def __init__(self, message: str, permanent: bool = False, reason: str = "") -> None:
        super().__init__(message, permanent)
        self.reason = reason


@dataclass
class Download:
    """A transfer in progress. Reading reports its end only once the transfer is known to be whole."""

    read_some: Callable[[int], bytes]
    size: int | None = None
    stamp: str | None = None
    check_exit: Callable[[], None] | None = None
    descriptor: int | None = None  # of a regular file, which can be read at any offset
    received: int = 0

    def read(self, size: int) -> bytes:
        try:
            data = self.read_some(size)
        except OSError as error:
            raise TransferError(redact(f"reading failed after {self.received} bytes: {error!r}")) from error
        self.received += len(data)
        if not data and self.check_exit:
            self.check_exit()
        if self.size is not None and self.received > self.size:
            raise TransferError(
                f"more than the expected {self.size} bytes came; the transfer may have restarted"
            )
        if self.size is not None and not data and self.received < self.size:
            raise TransferError(f"the transfer ended after {self.received} of {self.size} bytes")
        return data

    def blocks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(BLOCK_BYTES), b"")

    def read_all(self, max_bytes: int | None) -> bytes:
        """Return the whole file, but stop as soon as it is known to be larger than `max_bytes`."""
        require_size(self.size or 0, max_bytes)
        blocks = []
        for block in self.blocks():
            require_size(self.received, max_bytes)
            blocks.append(block)
        return b"".join(blocks)


def require_size(size: int, max_bytes: int | None) -> None:
    """Raise a permanent TransferError if a file is too large to be read into memory."""
    if max_bytes is not None and size > max_bytes:
        raise TransferError(f"it is larger than the limit of {max_bytes >> 20} MiB", permanent=True)


def reader_of(next_chunk: Callable[[], bytes]) -> Callable[[int], bytes]:
    """An `Download`'s `read_some`, for a client that chooses the sizes of its chunks. The last is empty."""
    rest = memoryview(b"")

    def read(size: int) -> bytes:
        nonlocal rest
        rest = rest or memoryview(next_chunk())
        data, rest = bytes(rest[:size]), rest[size:]
        return data

    return read


class Backend(ABC):
    """Only `open` is needed to read shards. Failures are TransferErrors."""

    remote = True
    """Whether a transfer is slow to begin, and cannot be read at any offset."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer

    @abstractmethod
    def open(self, source: Source) -> AbstractContextManager[Download]:
        """One attempt."""

    def size(self, url: str) -> tuple[int | None, str | None]:
        """With the stamp. By a transfer that is dropped at once, as a signed URL does not allow HEAD."""

        def attempt() -> tuple[int | None, str | None]:
            with self.open(Source(url)) as incoming:
                return incoming.size, incoming.stamp

        return retried(attempt, 0)  # which still waits where the server asks for that

    def location(self, url: str) -> str | None:
        """Where it lives, as an absolute path or a bare URL; None for a nameless stream."""
        return url

    def pin(self, url: str, earlier: Iterable[str], pins: dict[str, str]) -> str:
        """At one version, where a place has versions: that in `pins`, or in the `earlier` addresses."""
        return url

    def rereads(self, url: str) -> bool:
        return True

    def fetch(self, url: str, max_bytes: int | None = None) -> bytes | None:
        """Return a small file, or None if it surely is not there. One over `max_bytes` fails for good."""
        try:
            return retried(lambda: self._whole(url, max_bytes), self.transfer.retries)
        except TransferError as error:
            if error.missing:
                return None
            raise FetchError(f"{redact(url)}: {error}", error.permanent, reason=str(error)) from error

    def _whole(self, url: str, max_bytes: int | None) -> bytes:
        with self.open(Source(url)) as incoming:
            return incoming.read_all(max_bytes)


class FolderBackend(Backend):
    """One that also has folders, for patterns and for output."""

    def top(self, url: str) -> str:
        """The bucket, or the like, that it lies in. Nothing above that is a folder."""
        return "/".join(url.split("/")[:3])

    @abstractmethod
    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """By URL, the files whose URLs start with `prefix`."""

    @abstractmethod
    def put(self, path: str, url: str) -> None:
        """Store a local file, such that either all of it is there or none."""

    @abstractmethod
    def delete(self, url: str) -> None: ...
