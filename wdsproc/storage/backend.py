"""The interface that each storage scheme implements.

A `Backend` opens an address as a `Download`, which checks that the transfer is whole. A `FolderBackend` can
also list, store and delete files. To add a scheme, write a module in `backends/` and a line in `registry.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from wdsproc.core.errors import TransferError
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.sources import Source, Transfer, redact

BLOCK_BYTES = 1 << 20


class FileInfo(NamedTuple):
    """A stored file's size in bytes, and a stamp that changes whenever the file is written again."""

    size: int
    stamp: str


class FetchError(TransferError):
    """A small file could not be fetched. The message names the file, and `reason` says only what failed."""

    def __init__(self, message: str, permanent: bool = False, reason: str = "") -> None:
        super().__init__(message, permanent)
        self.reason = reason


@dataclass
class Download:
    """A transfer in progress. Reading reports the end only once the transfer is known to be whole.

    Attributes:
        read_some: Returns at most the given number of bytes, and no bytes at the end.
        size: The number of bytes that should come, if that is known.
        stamp: The file's stamp as in `FileInfo`, if that is known.
        check_end: Is called after the last byte, and raises TransferError if the transfer has failed.
        descriptor: The descriptor of a regular file, which can be read at any offset. A stream has none.
        received: The number of bytes that `read` has returned.
    """

    read_some: Callable[[int], bytes]
    size: int | None = None
    stamp: str | None = None
    check_end: Callable[[], None] | None = None
    descriptor: int | None = None
    received: int = 0

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, or no bytes at the end. Raise TransferError if the transfer fails."""
        try:
            data = self.read_some(size)
        except OSError as error:
            raise TransferError(redact(f"reading failed after {self.received} bytes: {error!r}")) from error
        self.received += len(data)
        if not data and self.check_end:
            self.check_end()
        if self.size is not None and self.received > self.size:
            raise TransferError(
                f"more than the expected {self.size} bytes came; the transfer may have restarted"
            )
        if self.size is not None and not data and self.received < self.size:
            raise TransferError(f"the transfer ended after {self.received} of {self.size} bytes")
        return data

    def blocks(self) -> Iterator[bytes]:
        """Yield the rest of the file, in blocks of at most `BLOCK_BYTES`."""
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


def make_chunk_reader(next_chunk: Callable[[], bytes]) -> Callable[[int], bytes]:
    """Make a `Download.read_some` for a client that chooses the sizes of its own chunks.

    `next_chunk` must return no bytes at the end.
    """
    unread = memoryview(b"")

    def read_some(size: int) -> bytes:
        nonlocal unread
        if not unread:
            unread = memoryview(next_chunk())
        data = bytes(unread[:size])
        unread = unread[size:]
        return data

    return read_some


class Backend(ABC):
    """The way to reach the files of one scheme. To read shards, a subclass needs only `open`.

    A failed transfer raises TransferError, and a mistake of the user's raises UsageError.
    """

    remote = True
    """Whether a transfer is slow to begin, and cannot be read at any offset."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer

    @abstractmethod
    def open(self, source: Source) -> AbstractContextManager[Download]:
        """Begin one attempt at a transfer. The caller tries again if the attempt fails."""

    def size(self, url: str) -> tuple[int | None, str | None]:
        """Return the file's size and stamp, each of which is None if the backend cannot tell.

        This begins a transfer and drops it at once, because a signed URL does not allow a HEAD request.
        """

        def attempt() -> tuple[int | None, str | None]:
            with self.open(Source(url)) as download:
                return download.size, download.stamp

        # Even without retries, this waits and asks again if the server says to.
        return call_with_retries(attempt, retries=0)

    def location(self, url: str) -> str | None:
        """Return where the file lives, as an absolute path or a bare URL, or None for a nameless stream."""
        return url

    def pin(self, url: str, earlier_urls: Iterable[str], pins: dict[str, str]) -> str:
        """Return the address fixed to one version, if the scheme has versions.

        The version is the one in `pins`, or else the one that `earlier_urls` have. The caller keeps `pins`
        between calls and this method adds to it, so that all files of a dataset get the same version.
        """
        return url

    def can_reread(self, url: str) -> bool:
        """Tell whether the address gives its bytes again when it is opened a second time."""
        return True

    def fetch(self, url: str, max_bytes: int | None = None) -> bytes | None:
        """Return the content of a small file, or None if the file surely is not there.

        Raise FetchError once the retries are used up. A file over `max_bytes` is a permanent failure.
        """
        try:
            return call_with_retries(lambda: self._fetch_once(url, max_bytes), self.transfer.retries)
        except TransferError as error:
            if error.missing:
                return None
            raise FetchError(f"{redact(url)}: {error}", error.permanent, reason=str(error)) from error

    def _fetch_once(self, url: str, max_bytes: int | None) -> bytes:
        with self.open(Source(url)) as download:
            return download.read_all(max_bytes)


class FolderBackend(Backend):
    """A backend that also has folders, which wildcards and output need."""

    def top(self, url: str) -> str:
        """Return the address of the bucket, or its like, that holds `url`. Nothing above that is a folder."""
        return "/".join(url.split("/")[:3])

    @abstractmethod
    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """Return the files whose URLs start with `prefix`, by URL.

        Without `recursive`, a backend may leave out the files in folders below the prefix.
        """

    @abstractmethod
    def put(self, path: str, url: str) -> None:
        """Store a local file, such that either all of it is there or none."""

    @abstractmethod
    def delete(self, url: str) -> None:
        """Delete a file. It is no error if the file is not there."""
