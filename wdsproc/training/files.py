"""Token shards as checked files that can be read at any offset, wherever they are stored."""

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
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from wdsproc.core.errors import DataError, TransferError
from wdsproc.core.notices import notice
from wdsproc.folder.members import StoredSample, samples_in
from wdsproc.folder.stored import REDO_ADVICE, PlaceRow, StoredShard
from wdsproc.storage.registry import backend_for, is_local
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import scratch_path, temporary_home
from wdsproc.storage.sources import Transfer
from wdsproc.tar.headers import BLOCK

T = TypeVar("T")
_DOWNLOADS = 4
_OUTAGE_RETRIES = 40  # about 17 minutes
_PLACE_BYTES = 16


@dataclass
class _Open:
    """`places` has each sample's offset and size."""

    file: BinaryIO
    places: np.ndarray
    copy: Path


class OpenShards:
    """The shards that are in use, and those that come next.

    The first process on a node to need one checks it. In a temporary file it leaves the tar, if that is
    remote, and then the samples' places. A rank's workers go through the same shards in step, so all have
    that file open by the time the first of them unlinks it.
    """

    def __init__(self, transfer: Transfer) -> None:
        patient = transfer.retries >= Transfer.retries
        self.retries = max(transfer.retries, _OUTAGE_RETRIES * patient)
        self.transfer = replace(transfer, retries=0)
        self._files: dict[StoredShard, Future[_Open]] = {}
        self._pool = ThreadPoolExecutor(_DOWNLOADS, "wdsproc-reader")
        self._closing = threading.Event()

    def keep(self, shards: Iterable[StoredShard]) -> None:
        """Begin to open these, in order, and close all others."""
        wanted = dict.fromkeys(shards)
        for shard in self._files.keys() - wanted:
            future = self._files.pop(shard)
            if not future.cancel() and not future.exception():
                future.result().file.close()
                future.result().copy.unlink(missing_ok=True)
        for shard in wanted:
            if shard not in self._files:
                self._files[shard] = self._pool.submit(self._patiently, self._open, shard)

    def sample(self, shard: StoredShard, number: int) -> StoredSample:
        held = self._files[shard].result()
        offset, size = held.places[number].tolist()

        def read_anew(shard: StoredShard) -> bytes:
            held.file.close()
            held.file = self._open(shard).file
            return os.pread(held.file.fileno(), size, offset)

        try:
            data = os.pread(held.file.fileno(), size, offset)
        except OSError:
            data = self._patiently(read_anew, shard)
        try:
            (found,) = samples_in(io.BytesIO(data if len(data) == size else b""))
        except ValueError:
            detail = f"{shard.url} has no sample at byte {offset}: {REDO_ADVICE}"
            raise DataError("bad_header", detail) from None
        return found

    def close(self) -> None:
        self._closing.set()
        self.keep(())
        self._pool.shutdown(wait=False)

    def _patiently(self, call: Callable[[StoredShard], T], shard: StoredShard) -> T:
        """A training run costs far more to start again than to keep waiting."""
        waiting = False

        def attempt() -> T:
            nonlocal waiting
            self._stop_if_closing()
            try:
                return call(shard)
            except OSError as error:
                place = (
                    "" if error.filename == shard.url else f" (or its copy in {temporary_home()}: see TMPDIR)"
                )
                lasting = error.errno in (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EMFILE)
                fault = TransferError(f"{shard.url}: {error.strerror}{place}", lasting)
            except TransferError as error:
                fault = error
            if self.retries and not fault.permanent and not waiting:
                notice(f"{fault}; waiting for the storage to come back")
            waiting = True
            raise fault

        return retried(attempt, self.retries, self._closing.wait)

    def _stop_if_closing(self) -> None:
        if self._closing.is_set():
            raise TransferError("the reader was closed", permanent=True)

    def _open(self, shard: StoredShard) -> _Open:
        local = is_local(shard.url)
        version = backend_for(shard.url).size(shard.url) if local else None
        path = scratch_path(temporary_home(), hashlib.sha256(ascii((shard, version)).encode()).hexdigest())
        start, size = 0 if local else shard.size, shard.count * _PLACE_BYTES

        def take(block: bytes) -> None:
            self._stop_if_closing()
            if not local:
                copy.write(block)

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(path.unlink, missing_ok=True)
            copy = on_failure.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b"))
            with contextlib.suppress(OSError):  # without locks, several write the same bytes
                fcntl.flock(copy, fcntl.LOCK_EX)
            if os.fstat(copy.fileno()).st_size != start + size:
                shard.check(self.transfer, take)
                copy.write(self._places(shard).tobytes())
            copy.seek(start)
            places = np.frombuffer(copy.read(size), np.int64).reshape(-1, 2)
            with contextlib.suppress(OSError):
                fcntl.flock(copy, fcntl.LOCK_UN)
            file = open(shard.url, "rb") if local else copy  # noqa: SIM115 - closed by `keep`
            on_failure.pop_all()
        if local:
            copy.close()
        return _Open(file, places, path)

    def _places(self, shard: StoredShard) -> np.ndarray:
        rows = shard.rows(backend_for(shard.index_url, self.transfer).fetch(shard.index_url), PlaceRow)
        places = np.array([[row.offset for row in rows], [row.size for row in rows]], np.int64).T
        # A receipt may have no hash of its index, but samples lie end to end.
        if (places[1:, 0] != places[:-1].sum(1)).any() or (places % BLOCK).any():
            raise DataError("hash_mismatch", f"{shard.index_url} does not describe its tar: {REDO_ADVICE}")
        return places
