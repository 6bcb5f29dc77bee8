"""A large file of the user's cache, which one of the processes that need it writes while the others wait."""

import errno
import os
import tempfile
import time
from collections.abc import Callable
from typing import BinaryIO

from wdsproc.core.errors import WdsprocError
from wdsproc.storage.claims import FolderClaims, pause
from wdsproc.storage.result_cache import ResultCache, name_entry
from wdsproc.storage.shared_file import SharedFile


def open_cached_file(key: bytes, write: Callable[[BinaryIO], None]) -> SharedFile:
    """Return the file that `key` describes, which may be large.

    Of the processes that share a cache, the first to come has `write` fill an empty file, and the others wait
    for that. `write` is called at most once, and may seek and read.
    """
    cache = ResultCache()
    name = name_entry(b"file " + key)
    claims = FolderClaims(cache.folder)
    waiting_since = time.monotonic()
    while True:
        cached = cache.open(name)
        if cached is not None:
            return cached
        with claims.claim(name) as is_mine:
            if is_mine:
                cached = cache.open(name)  # The last holder may have finished just now.
                if cached is not None:
                    return cached
                # The file is written elsewhere first, so that a cache which fills up loses no work.
                written = _write_temporary_file(write)
                cache.write(name, written.blocks())
                return cache.open(name) or written
        pause(waiting_since)


def _write_temporary_file(write: Callable[[BinaryIO], None]) -> SharedFile:
    """Have `write` fill a file without a name. It gets a file object of its own, which it may close."""
    try:
        with tempfile.TemporaryFile() as file:
            with open(file.fileno(), "r+b", closefd=False) as writable:
                write(writable)
            readable = open(os.dup(file.fileno()), "rb", buffering=0)  # noqa: SIM115 - closed with the result
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise WdsprocError(
            f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with more room"
        ) from error
    return SharedFile(readable, size=os.fstat(readable.fileno()).st_size)
