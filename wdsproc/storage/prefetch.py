"""Opening the next shard while this one is read, as `aws` takes half a second to give its first byte.

Not sooner than that needs: a server drops a connection that nobody reads.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager

from wdsproc.storage.backend import Download
from wdsproc.storage.registry import backend_for, open_source
from wdsproc.storage.sources import Source, Transfer

_LEAD_SECONDS = 3.0
_STALE_SECONDS = 10.0


class _Opening:
    """On a thread that can be abandoned, as a server may be slow to answer."""

    def __init__(self, source: Source, transfer: Transfer) -> None:
        self.began, self._stack = time.monotonic(), ExitStack()
        self._incoming: Future[Download] = Future()
        threading.Thread(target=self._open, args=(source, transfer), daemon=True).start()

    @contextmanager
    def use(self) -> Iterator[Download]:
        try:
            yield self._incoming.result()
        finally:
            self.close()

    def close(self) -> None:
        self._incoming.add_done_callback(lambda _: self._stack.close())

    def _open(self, source: Source, transfer: Transfer) -> None:
        try:
            self._incoming.set_result(self._stack.enter_context(open_source(source, transfer)))
        except Exception as error:  # raised when this shard's turn comes
            self._incoming.set_exception(error)


class Prefetcher:
    """The sources in turn. Unless `enabled`, each is taken from `sources` only when its turn comes."""

    def __init__(
        self, sources: Iterable[Source], transfer: Transfer, wanted: Callable[[Source], bool], enabled: bool
    ) -> None:
        self.sources, self.transfer, self.wanted, self.enabled = iter(sources), transfer, wanted, enabled
        self._next: list[Source | None] = []  # once it has been taken; None at the end
        self._early: _Opening | None = None  # of the next source
        self._ready: _Opening | None = None  # of the present one
        self._began, self._bytes, self._last_size = time.monotonic(), 0, 0

    def __iter__(self) -> Iterator[Source]:
        while source := self._next[0] if self._next else next(self.sources, None):
            taken_early = bool(self._next)
            self._next, self._ready, self._early = [], self._early, None
            if not taken_early or self.wanted(source):
                yield source
            elif self._ready:
                self._ready.close()

    @property
    def stale(self) -> bool:
        """Whether the present source has been open for so long that a failure says nothing about it."""
        return self._ready is not None and time.monotonic() - self._ready.began > _STALE_SECONDS

    def open(self, source: Source) -> AbstractContextManager[Download]:
        ready, self._ready = self._ready, None
        return ready.use() if ready else open_source(source, self.transfer)

    def note(self, incoming: Download) -> None:
        """Open the next source if this one will soon end. One without a size is taken to be like the last."""
        if self.enabled and not self._next and (size := incoming.size or self._last_size):
            pace = (self._bytes + incoming.received) / (time.monotonic() - self._began)
            if size - incoming.received <= _LEAD_SECONDS * pace:
                self._open_next()

    def note_end(self, incoming: Download) -> None:
        self._bytes, self._last_size = self._bytes + incoming.received, incoming.received
        if self.enabled and not self._next:
            self._open_next()

    def close(self) -> None:
        for opening in filter(None, (self._ready, self._early)):
            opening.close()

    def _open_next(self) -> None:
        self._next = [source := next(self.sources, None)]
        if source and backend_for(source.url).remote:
            self._early = _Opening(source, self.transfer)
