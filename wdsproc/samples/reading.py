"""The pipeline stage that reads shards, in place of webdataset's `tarfile_to_samples`."""

import hashlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.grouping import adjacent_members, whole_samples
from wdsproc.storage.backend import Download
from wdsproc.storage.prefetch import Prefetcher
from wdsproc.storage.registry import can_reread, open_source
from wdsproc.storage.retrying import stream_with_retries
from wdsproc.storage.sources import Source, Transfer
from wdsproc.tar.cursors import StreamCursor, open_cursor
from wdsproc.tar.scanner import scan

_TRANSFER_FAULTS = {
    *("truncated", "no_end_marker", "empty_file", "restarted_download"),
    *("bad_compression", "not_a_tar", "bad_header", "data_after_end"),
}


@dataclass(frozen=True)
class ShardReader:
    """Turns sources into events, retrying a transfer that fails.

    A source's `sha256` is checked. `content=False` skips over members' bytes where the source allows it.
    `hashed` has `ShardEnd` carry a quick hash. `wanted` is asked now and then whether to go on with a shard.
    `prefetch` takes the next source early, so it does not suit a stage before this one that claims shards.
    """

    transfer: Transfer = Transfer()
    content: bool = True
    group: Callable[[Iterable[Sample | Problem]], Iterable[Event]] = whole_samples
    hashed: bool = False
    wanted: Callable[[Source], bool] = lambda source: True
    prefetch: bool = False

    def __call__(self, sources: Iterable[Source]) -> Iterator[Event]:
        with closing(Prefetcher(sources, self.transfer, self.wanted, self.prefetch)) as queue:
            for source in queue:
                yield from self._attempts(source, queue)

    def _attempts(self, source: Source, queue: Prefetcher) -> Iterator[Event]:
        spare = int(queue.is_stale)
        retries = spare + (self.transfer.retries if can_reread(source) else 0)
        short_lengths: list[int] | None = [] if retries else None

        def attempt(number: int) -> Iterator[Event]:
            yield ShardBegin(source)
            # The object may have been replaced since it was listed, so a retry asks for its size anew.
            fresh = replace(source, size=None) if number > spare else source
            with closing(self._attempt(fresh, short_lengths, queue)) as events:
                asked = time.monotonic()
                for event in events:
                    if time.monotonic() - asked > 1:
                        if not self.wanted(source):
                            yield ShardAbort(None)
                            return
                        asked = time.monotonic()
                    yield event

        return stream_with_retries(attempt, retries, _aborted)

    def _attempt(
        self, source: Source, short_lengths: list[int] | None, queue: Prefetcher
    ) -> Generator[Event, None, None]:
        with queue.open(source) as incoming:
            quick, sha256 = xxhash.xxh3_128(), hashlib.sha256()
            digests: list[Any] = [*[quick] * self.hashed, *[sha256] * bool(source.sha256)]
            if incoming.descriptor is None:
                _hash_as_read(incoming, digests)
            cursor = open_cursor(incoming, lambda *span: self._read_again(source, *span))
            looks_cut = False
            for event in self.group(adjacent_members(scan(cursor, self.content))):
                looks_cut = looks_cut or (isinstance(event, Problem) and event.code in _TRANSFER_FAULTS)
                queue.note_progress(incoming)
                yield event
            if incoming.descriptor is not None and digests:  # which the cursor has read out of order
                os.lseek(incoming.descriptor, 0, os.SEEK_SET)
                incoming.received = 0
                _hash_as_read(incoming, digests)
            while (digests or incoming.descriptor is None) and incoming.read(1 << 20):
                pass  # only a stream's end tells whether the transfer succeeded
            # With no size to compare, only a second transfer of the same length shows the shard at fault.
            unsure = looks_cut and incoming.size is None
            if unsure and short_lengths is not None and incoming.received not in short_lengths:
                short_lengths.append(incoming.received)
                raise TransferError(f"the stream of {incoming.received} bytes is not a whole tar")
            size = incoming.received if incoming.size is None else incoming.size
        queue.note_end(incoming)
        if source.sha256 and (found := sha256.hexdigest()) != source.sha256:
            yield Problem("hash_mismatch", f"its SHA-256 is {found}; its receipt says {source.sha256}")
        yield ShardEnd(size, incoming.stamp, quick.hexdigest() if self.hashed else None)

    def _read_again(self, source: Source, position: int, size: int) -> bytes | None:
        """The target of a hard link that the stream has long passed."""
        if not can_reread(source):
            return None
        with open_source(source, self.transfer) as incoming:
            cursor = StreamCursor(incoming, lambda *span: None)
            cursor.skip(position)
            return cursor.read(size)


def _aborted(error: TransferError, final: bool) -> list[Event]:
    return [ShardAbort(Problem("transfer_failed" if final else "transfer_retried", str(error)), final)]


def _hash_as_read(incoming: Download, digests: list[Any]) -> None:
    read = incoming.read_some

    def read_and_hash(size: int) -> bytes:
        data = read(size)
        for digest in digests:
            digest.update(data)
        return data

    incoming.read_some = read_and_hash
