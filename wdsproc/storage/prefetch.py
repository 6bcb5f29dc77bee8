"""Opening the next shard while the current one is read, as `aws` takes half a second to give its first byte.

The next shard is opened only shortly before its turn, because a server drops a connection that nobody reads.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager

from wdsproc.storage.backend import Download
from wdsproc.storage.registry import backend_for, open_source
from wdsproc.storage.sources import Source, Transfer

# The next source is opened when the current one is expected to end within this time.
_LEAD_SECONDS = 3.0
# A server may have dropped a connection that has waited for longer than this.
_STALE_SECONDS = 10.0


class _EarlyDownload:
    """A download that is opened on a thread which can be abandoned, as a server may be slow to answer."""

    def __init__(self, source: Source, transfer: Transfer) -> None:
        self.start_time = time.monotonic()
        self._stack = ExitStack()
        self._download: Future[Download] = Future()
        threading.Thread(target=self._open, args=(source, transfer), daemon=True).start()

    @contextmanager
    def use(self) -> Iterator[Download]:
        """Wait until the download is open, and close it after its use."""
        try:
            yield self._download.result()
        finally:
            self.close()

    def close(self) -> None:
        """Close the download as soon as it is open, without waiting for that."""
        self._download.add_done_callback(lambda _: self._stack.close())

    def _open(self, source: Source, transfer: Transfer) -> None:
        try:
            download = self._stack.enter_context(open_source(source, transfer))
            self._download.set_result(download)
        except Exception as error:  # `use` raises the error when this shard's turn comes.
            self._download.set_exception(error)


class Prefetcher:
    """Yields the sources in turn, and opens the next one early if it is remote.

    The reader opens each source with `open`, and reports how far it is with `note_progress` and `note_end`.
    A source that was taken early is skipped if it is no longer `wanted` when its turn comes. Unless
    `enabled`, each source is taken from `sources` only when its turn comes.
    """

    def __init__(
        self, sources: Iterable[Source], transfer: Transfer, wanted: Callable[[Source], bool], enabled: bool
    ) -> None:
        self.sources = iter(sources)
        self.transfer = transfer
        self.wanted = wanted
        self.enabled = enabled
        self._next_is_taken = False
        self._next_source: Source | None = None  # It is None after the last source, too.
        self._next_download: _EarlyDownload | None = None
        self._current_download: _EarlyDownload | None = None
        # These give the speed of reading, and a guess for a source whose size is unknown.
        self._start_time = time.monotonic()
        self._finished_bytes = 0
        self._last_size = 0

    def __iter__(self) -> Iterator[Source]:
        while True:
            taken_early = self._next_is_taken
            source = self._next_source
            if not taken_early:
                source = next(self.sources, None)
            if source is None:
                return
            self._next_is_taken = False
            self._current_download = self._next_download
            self._next_download = None
            if not taken_early or self.wanted(source):
                yield source
            elif self._current_download:
                self._current_download.close()

    @property
    def is_stale(self) -> bool:
        """Tell whether the current source was opened so long ago that a failure says nothing about it."""
        if self._current_download is None:
            return False
        return time.monotonic() - self._current_download.start_time > _STALE_SECONDS

    def open(self, source: Source) -> AbstractContextManager[Download]:
        """Open the current source. Only the first attempt can use the download that was opened early."""
        early_download = self._current_download
        self._current_download = None
        if early_download:
            return early_download.use()
        return open_source(source, self.transfer)

    def note_progress(self, download: Download) -> None:
        """Open the next source if the current one will soon end.

        A source whose size is unknown is taken to be as large as the last one.
        """
        if not self.enabled or self._next_is_taken:
            return
        size = download.size or self._last_size
        if not size:
            return
        bytes_per_second = (self._finished_bytes + download.received) / (time.monotonic() - self._start_time)
        if size - download.received <= _LEAD_SECONDS * bytes_per_second:
            self._open_next()

    def note_end(self, download: Download) -> None:
        """Record that the current source has been read, and open the next one unless that is done."""
        self._finished_bytes += download.received
        self._last_size = download.received
        if self.enabled and not self._next_is_taken:
            self._open_next()

    def close(self) -> None:
        for early_download in (self._current_download, self._next_download):
            if early_download:
                early_download.close()

    def _open_next(self) -> None:
        source = next(self.sources, None)
        self._next_source = source
        self._next_is_taken = True
        if source and backend_for(source.url).remote:
            self._next_download = _EarlyDownload(source, self.transfer)
