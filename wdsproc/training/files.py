"""Open token shards as checked files that can be read at any offset, wherever they are stored."""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from wdsproc.core.errors import DataError, TransferError
from wdsproc.core.notices import notice
from wdsproc.folder.stored_samples import StoredSample, read_stored_samples
from wdsproc.folder.stored_shards import REDO_ADVICE, PlaceRow, StoredShard
from wdsproc.storage.registry import backend_for, is_local
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.scratch import get_temporary_folder, scratch_path
from wdsproc.storage.sources import Transfer
from wdsproc.tar.headers import BLOCK

T = TypeVar("T")
_DOWNLOAD_THREADS = 4
_OUTAGE_RETRIES = 40  # With the pauses between them, these last about 17 minutes.
_PERMANENT_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EMFILE)
_EXTENT_BYTES = 16  # A sample's extent is its offset and its size, each an int64.


@dataclass
class _OpenShard:
    """A shard that has been checked.

    Attributes:
        file: The local tar itself, or the copy of a remote one.
        extents: Each sample's offset and size in `file`, as `[samples, 2]`.
        scratch_path: The temporary file that the processes of a node share.
        corrections: Each sample's line of the shard's corrections, or nothing if the shard has none.
    """

    file: BinaryIO
    extents: np.ndarray
    scratch_path: Path
    corrections: list[bytes]


class OpenShards:
    """The shards that one process is reading, and those that it will read next.

    The first process on a node to need a shard checks it. In a temporary file it leaves the tar, if that is
    remote, and then the samples' extents. A rank's workers go through the same shards in step, so all have
    that file open by the time the first of them unlinks it.
    """

    def __init__(self, transfer: Transfer) -> None:
        # An outage is waited out, unless the user has asked for fewer retries than the default.
        min_retries = _OUTAGE_RETRIES if transfer.retries >= Transfer.retries else 0
        self._retries = max(transfer.retries, min_retries)
        self._transfer = replace(transfer, retries=0)  # `_call_with_retries` does all the retrying.
        self._futures: dict[StoredShard, Future[_OpenShard]] = {}
        self._pool = ThreadPoolExecutor(_DOWNLOAD_THREADS, "wdsproc-reader")
        self._closing = threading.Event()

    def keep_open(self, shards: Iterable[StoredShard]) -> None:
        """Begin to open these shards in the background and in order, and close all others."""
        wanted = dict.fromkeys(shards)
        for shard in self._futures.keys() - wanted:
            future = self._futures.pop(shard)
            if future.cancel() or future.exception():  # The shard was never opened.
                continue
            open_shard = future.result()
            open_shard.file.close()
            open_shard.scratch_path.unlink(missing_ok=True)
        for shard in wanted:
            if shard not in self._futures:
                self._futures[shard] = self._pool.submit(self._call_with_retries, self._open, shard)

    def read_sample(self, shard: StoredShard, number: int) -> StoredSample:
        """Read one sample of a shard that was given to `keep_open`, waiting for the shard if need be."""
        open_shard = self._futures[shard].result()
        offset, size = open_shard.extents[number].tolist()
        try:
            data = os.pread(open_shard.file.fileno(), size, offset)
        except OSError:
            data = self._call_with_retries(partial(self._reopen_and_read, open_shard, offset, size), shard)
        if len(data) != size:
            data = b""  # A short read must not pass for a sample with fewer members.
        try:
            (sample,) = read_stored_samples(io.BytesIO(data))
        except ValueError:
            detail = f"{shard.url} has no sample at byte {offset}: {REDO_ADVICE}"
            raise DataError("bad_header", detail) from None
        if shard.corrections:
            shard.corrections.amend(sample, open_shard.corrections[number])
        return sample

    def close(self) -> None:
        self._closing.set()
        self.keep_open(())
        self._pool.shutdown(wait=False)

    def _reopen_and_read(self, open_shard: _OpenShard, offset: int, size: int, shard: StoredShard) -> bytes:
        open_shard.file.close()
        open_shard.file = self._open(shard).file
        return os.pread(open_shard.file.fileno(), size, offset)

    def _call_with_retries(self, call: Callable[[StoredShard], T], shard: StoredShard) -> T:
        """Retry `call(shard)` through an outage, as restarting a training run costs more than waiting."""
        is_first_failure = True

        def attempt() -> T:
            nonlocal is_first_failure
            self._stop_if_closing()
            try:
                return call(shard)
            except OSError as error:
                failure = _as_transfer_error(error, shard)
            except TransferError as error:
                failure = error
            if is_first_failure and self._retries and not failure.permanent:
                notice(f"{failure}; waiting for the storage to come back")
            is_first_failure = False
            raise failure

        return call_with_retries(attempt, self._retries, self._closing.wait)

    def _stop_if_closing(self) -> None:
        if self._closing.is_set():
            raise TransferError("the reader was closed", permanent=True)

    def _open(self, shard: StoredShard) -> _OpenShard:
        """Open a shard, and check it unless another process of this node has done so."""
        corrections = shard.corrections.read_lines() if shard.corrections else []
        is_local_shard = is_local(shard.url)
        size_on_disk = None
        extents_offset = shard.size
        if is_local_shard:
            size_on_disk = backend_for(shard.url).size(shard.url)  # A tar that has changed is checked anew.
            extents_offset = 0
        extents_size = shard.count * _EXTENT_BYTES
        scratch_name = hashlib.sha256(ascii((shard, size_on_disk)).encode()).hexdigest()
        path = scratch_path(get_temporary_folder(), scratch_name)

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(path.unlink, missing_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            scratch = on_failure.enter_context(open(descriptor, "r+b"))
            with contextlib.suppress(OSError):  # Without locks, several processes write the same bytes.
                fcntl.flock(scratch, fcntl.LOCK_EX)
            is_complete = os.fstat(scratch.fileno()).st_size == extents_offset + extents_size
            if not is_complete:
                self._check_into(scratch, shard, copy_tar=not is_local_shard)
            scratch.seek(extents_offset)
            extents = np.frombuffer(scratch.read(extents_size), np.int64).reshape(-1, 2)
            with contextlib.suppress(OSError):
                fcntl.flock(scratch, fcntl.LOCK_UN)
            file: BinaryIO = scratch
            if is_local_shard:
                file = open(shard.url, "rb")  # noqa: SIM115 - `keep_open` closes it
            on_failure.pop_all()
        if is_local_shard:
            scratch.close()
        return _OpenShard(file=file, extents=extents, scratch_path=path, corrections=corrections)

    def _check_into(self, scratch: BinaryIO, shard: StoredShard, copy_tar: bool) -> None:
        """Check the tar against its receipt, and then write the extents, which mark the file as complete."""

        def take_block(block: bytes) -> None:
            self._stop_if_closing()
            if copy_tar:
                scratch.write(block)

        shard.check(self._transfer, take_block)
        scratch.write(self._read_extents(shard).tobytes())

    def _read_extents(self, shard: StoredShard) -> np.ndarray:
        """Return each sample's offset and size from the shard's index, as int64 `[samples, 2]`."""
        index = backend_for(shard.index_url, self._transfer).fetch(shard.index_url)
        rows = shard.parse_index(index, PlaceRow)
        extents = np.array([[row.offset for row in rows], [row.size for row in rows]], np.int64).T
        # A receipt may have no hash of its index. But samples must lie end to end, in whole blocks.
        has_gaps = (extents[1:, 0] != extents[:-1].sum(axis=1)).any()
        if has_gaps or (extents % BLOCK).any():
            raise DataError("hash_mismatch", f"{shard.index_url} does not describe its tar: {REDO_ADVICE}")
        return extents


def _as_transfer_error(error: OSError, shard: StoredShard) -> TransferError:
    message = f"{shard.url}: {error.strerror}"
    if error.filename != shard.url:
        message += f" (or its copy in {get_temporary_folder()}: see TMPDIR)"
    return TransferError(message, permanent=error.errno in _PERMANENT_ERRORS)
