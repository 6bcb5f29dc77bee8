"""The pipeline stage that reads shards, in place of webdataset's `tarfile_to_samples`."""

import hashlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import xxhash

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.grouping import drop_incomplete_samples, group_adjacent_members
from wdsproc.storage.backend import BLOCK_BYTES, Download
from wdsproc.storage.prefetch import Prefetcher
from wdsproc.storage.registry import can_reread, open_source
from wdsproc.storage.retrying import stream_with_retries
from wdsproc.storage.sources import Source, Transfer
from wdsproc.tar.cursors import StreamCursor, open_cursor
from wdsproc.tar.scanner import scan

# A faulty transfer of a good shard can cause these problems.
_POSSIBLE_TRANSFER_FAULTS = {
    "truncated",
    "no_end_marker",
    "empty_file",
    "restarted_download",
    "bad_compression",
    "not_a_tar",
    "bad_header",
    "data_after_end",
}
_ASK_IF_WANTED_SECONDS = 1


@dataclass(frozen=True)
class ShardReader:
    """Turns sources into events, and tries a transfer again if it fails. It checks a source's `sha256`.

    Attributes:
        content: Whether the members' bytes are needed. If not, they are skipped where the source allows it.
        group: The step that decides what becomes of samples that lie beside damage.
        hashed: Whether `ShardEnd` carries a quick hash of the shard.
        wanted: Is asked now and then whether to go on with a shard.
        prefetch: Whether to take the next source early. That does not suit a pipeline in which a stage
            before this one claims shards.
    """

    transfer: Transfer = Transfer()
    content: bool = True
    group: Callable[[Iterable[Sample | Problem]], Iterable[Event]] = drop_incomplete_samples
    hashed: bool = False
    wanted: Callable[[Source], bool] = lambda source: True
    prefetch: bool = False

    def __call__(self, sources: Iterable[Source]) -> Iterator[Event]:
        prefetcher = Prefetcher(sources, self.transfer, wanted=self.wanted, enabled=self.prefetch)
        with closing(prefetcher):
            for source in prefetcher:
                yield from self._read_with_retries(source, prefetcher)

    def _read_with_retries(self, source: Source, prefetcher: Prefetcher) -> Iterator[Event]:
        """Yield the events of each attempt at one shard, from its `ShardBegin` to its end or abort."""
        # A connection that has waited long may have been dropped, which must not cost the shard a retry.
        free_retries = 1 if prefetcher.is_stale else 0
        retries = free_retries
        if can_reread(source):
            retries += self.transfer.retries
        damaged_lengths: list[int] | None = [] if retries else None

        def attempt(number: int) -> Iterator[Event]:
            yield ShardBegin(source)
            source_to_open = source
            if number > free_retries:
                # The object may have been replaced since it was listed, so a retry asks for its size anew.
                source_to_open = replace(source, size=None)
            with closing(self._read_once(source_to_open, damaged_lengths, prefetcher)) as events:
                last_asked = time.monotonic()
                for event in events:
                    if time.monotonic() - last_asked > _ASK_IF_WANTED_SECONDS:
                        if not self.wanted(source):
                            yield ShardAbort(problem=None)
                            return
                        last_asked = time.monotonic()
                    yield event

        return stream_with_retries(attempt, retries, on_failure=_abort_attempt)

    def _read_once(
        self, source: Source, damaged_lengths: list[int] | None, prefetcher: Prefetcher
    ) -> Generator[Event, None, None]:
        """Yield the events of one transfer up to `ShardEnd`, or raise TransferError.

        `damaged_lengths` has the lengths of the earlier transfers that looked cut. It is None if the shard
        gets no retries.
        """
        quick_hash = xxhash.xxh3_128()
        sha256 = hashlib.sha256()
        hashes: list[Any] = []
        if self.hashed:
            hashes.append(quick_hash)
        if source.sha256:
            hashes.append(sha256)

        with prefetcher.open(source) as download:
            is_stream = download.descriptor is None
            if is_stream:
                _hash_while_reading(download, hashes)
            cursor = open_cursor(download, partial(self._read_again, source))
            looks_cut = False
            for event in self.group(group_adjacent_members(scan(cursor, self.content))):
                if isinstance(event, Problem) and event.code in _POSSIBLE_TRANSFER_FAULTS:
                    looks_cut = True
                prefetcher.note_progress(download)
                yield event
            if is_stream:
                _read_to_end(download)  # Only a stream's end tells whether the transfer succeeded.
            elif hashes:
                _hash_file(download, hashes)
            if looks_cut and download.size is None and damaged_lengths is not None:
                _require_repeated_length(download.received, damaged_lengths)
            size = download.received if download.size is None else download.size
        prefetcher.note_end(download)

        if source.sha256 and sha256.hexdigest() != source.sha256:
            detail = f"its SHA-256 is {sha256.hexdigest()}; its receipt says {source.sha256}"
            yield Problem("hash_mismatch", detail)
        xxh3 = quick_hash.hexdigest() if self.hashed else None
        yield ShardEnd(size=size, stamp=download.stamp, xxh3=xxh3)

    def _read_again(self, source: Source, position: int, size: int) -> bytes | None:
        """Fetch the target of a hard link, which the stream has long passed, with a second transfer."""
        if not can_reread(source):
            return None
        with open_source(source, self.transfer) as download:
            cursor = StreamCursor(download, read_again=lambda position, size: None)
            cursor.skip(position)
            return cursor.read(size)


def _abort_attempt(error: TransferError, final: bool) -> list[Event]:
    code = "transfer_failed" if final else "transfer_retried"
    return [ShardAbort(Problem(code, str(error)), final=final)]


def _require_repeated_length(length: int, damaged_lengths: list[int]) -> None:
    """Blame the transfer for a tar that looks cut, unless an earlier transfer had the same length.

    With no stated size to compare, only a second transfer of the same length shows the shard at fault.
    """
    if length not in damaged_lengths:
        damaged_lengths.append(length)
        raise TransferError(f"the stream of {length} bytes is not a whole tar")


def _hash_file(download: Download, hashes: list[Any]) -> None:
    """Hash a regular file in a pass of its own, because the cursor has read it out of order."""
    assert download.descriptor is not None
    os.lseek(download.descriptor, 0, os.SEEK_SET)
    download.received = 0
    _hash_while_reading(download, hashes)
    _read_to_end(download)


def _hash_while_reading(download: Download, hashes: list[Any]) -> None:
    """Make the download feed all that is read from here on to each of the hashes."""
    read_some = download.read_some

    def read_and_hash(size: int) -> bytes:
        data = read_some(size)
        for running_hash in hashes:
            running_hash.update(data)
        return data

    download.read_some = read_and_hash


def _read_to_end(download: Download) -> None:
    while download.read(BLOCK_BYTES):
        pass
