"""The folder in the user's cache that keeps what `load` has worked out.

An entry is a file whose name is the hash of its key. It holds the content, and then a checksum of the name
and the content. So a file that was cut, damaged or mixed up counts as missing, and no write has to wait for
the disk. The time of an entry's last change stands for its last use.

The cache only saves work, so no failure of its disk is an error.
"""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from wdsproc.core.version import VERSION
from wdsproc.storage.scratch import StagedFile, delete_abandoned_files, get_cache_folder, keep_fresh
from wdsproc.storage.shared_file import SharedFile

MAX_UNUSED_SECONDS = 30 * 24 * 3600
MAX_CACHE_BYTES = 10 << 30
# An entry that was used this recently is kept at any size of the cache, as a running job may need it.
_RECENT_SECONDS = 24 * 3600
_TOUCH_SECONDS = 3600  # A use is noted at most this often, so that most reads write nothing.
_SWEEP_SECONDS = 3600
_SWEEP_STAMP = ".swept"
_CHECKSUM_BYTES = 16
_DISK_BLOCK_BYTES = 4096  # The smallest file takes this much room.


def get_results_folder() -> Path:
    """Return the folder of the entries. It may not exist yet, and may be deleted at any time."""
    return get_cache_folder() / "rows"


def name_entry(key: bytes) -> str:
    """Return the name under which this release keeps the content that `key` describes."""
    return hashlib.sha256(f"{VERSION}\n".encode() + key).hexdigest()[:32]


class ResultCache:
    """Reads and writes entries, which go by the names that `name_entry` gives."""

    def __init__(self) -> None:
        self.folder = get_results_folder()
        self._has_swept = False

    def has(self, name: str) -> bool:
        """Tell whether there is a file of this name, without checking it."""
        return os.path.exists(os.path.join(self.folder, name))

    def read(self, name: str) -> bytes | None:
        """Return an entry's content, or None if it is missing or damaged."""
        with suppress(OSError), open(os.path.join(self.folder, name), "rb", buffering=0) as file:
            data = file.read()
            content = data[:-_CHECKSUM_BYTES]
            if data[-_CHECKSUM_BYTES:] == _compute_checksum(name, [content]):
                _note_use(file)
                return content
        return None

    def open(self, name: str) -> SharedFile | None:
        """Check an entry a block at a time and return it open, or return None if it is missing or damaged."""
        with suppress(OSError):
            file = open(self.folder / name, "rb", buffering=0)  # noqa: SIM115 - closed with `content`
            content = SharedFile(file, size=max(0, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES))
            file.seek(content.size)
            if file.read() == _compute_checksum(name, content.blocks()):
                _note_use(file)
                # On NFS, an open file is lost if another node deletes it, so no sweep must take it for old.
                keep_fresh(self.folder / name, user=content)
                return content
        return None

    def write(self, name: str, blocks: Iterable[bytes]) -> bool:
        """Store an entry, such that nobody sees a part of it, and tell whether the disk has taken it."""
        if not self._has_swept:
            self._has_swept = True
            with suppress(OSError):
                self._sweep_if_due()
        with suppress(OSError), closing(StagedFile(self.folder)) as staged:
            checksum = xxhash.xxh3_128(name.encode())
            for block in blocks:
                checksum.update(block)
                staged.file.write(block)
            staged.file.write(checksum.digest())
            staged.file.flush()
            os.replace(staged.path, self.folder / name)
            return True
        return False

    def _sweep_if_due(self) -> None:
        """Delete what is old or too much, unless some process has done so lately."""
        stamp = self.folder / _SWEEP_STAMP
        with suppress(FileNotFoundError):
            if abs(time.time() - stamp.stat().st_mtime) < _SWEEP_SECONDS:
                return
        with suppress(OSError):  # A full disk may refuse the stamp, and needs the sweep all the more.
            stamp.touch()
        delete_abandoned_files(self.folder)

        statuses = {}
        for name in os.listdir(self.folder):
            if not name.startswith("."):
                with suppress(OSError):
                    statuses[name] = os.stat(self.folder / name)
        total_bytes = 0
        for name in sorted(statuses, key=lambda name: statuses[name].st_mtime, reverse=True):
            total_bytes += max(statuses[name].st_size, _DISK_BLOCK_BYTES)
            unused_seconds = time.time() - statuses[name].st_mtime
            is_too_much = total_bytes > MAX_CACHE_BYTES and unused_seconds > _RECENT_SECONDS
            if is_too_much or unused_seconds > MAX_UNUSED_SECONDS:
                with suppress(OSError):
                    os.unlink(self.folder / name)


def _compute_checksum(name: str, blocks: Iterable[bytes]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for block in blocks:
        checksum.update(block)
    return checksum.digest()


def _note_use(file: BinaryIO) -> None:
    with suppress(OSError):  # The cache may be read-only.
        if time.time() - os.fstat(file.fileno()).st_mtime > _TOUCH_SECONDS:
            os.utime(file.fileno())
