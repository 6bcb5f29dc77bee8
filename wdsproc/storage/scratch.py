"""Temporary files and folders, of which another process can tell whether they are in use or left behind.

The owner of a file holds a lock on it, which ends with the owner's process. Some cluster file systems have no
locks, or keep them to one node. So the owner also touches its file now and then, and `delete_abandoned_files`
deletes another node's file only after that file has gone untouched for a while.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import sqlite3
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from wdsproc.core.errors import UsageError, WdsprocError

_HOST_ID = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
_TOUCH_SECONDS = 20
_ABANDONED_FILE_SECONDS = 120
# A folder is given longer, because it can hold hours of work of a job that is only suspended.
_ABANDONED_FOLDER_SECONDS = 24 * 3600
_WRITE_BUFFER_BYTES = 1 << 18


def get_temporary_folder() -> Path:
    """Return this user's folder for wdsproc's temporary files, and make it if it is missing."""
    folder = Path(tempfile.gettempdir()) / f"wdsproc-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)  # Other users share the folder above it.
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}; set TMPDIR") from error
    return folder


def get_cache_folder() -> Path:
    """Return the folder in which wdsproc keeps files from one run to the next. It may not exist yet."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache, "wdsproc")


def scratch_path(folder: Path, name: str) -> Path:
    """Return a hidden path in the folder, which `delete_abandoned_files` takes for a file of this host."""
    return folder / f".{_HOST_ID}-{name}.tmp"


class StagedFile:
    """A file that grows under a unique, hidden name, so that nobody sees it before it is finished.

    It begins with `data`, and stays locked while it is open. `close` deletes it unless it has been moved.
    """

    def __init__(self, folder: Path, data: bytes = b"") -> None:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            self.path = scratch_path(folder, uuid.uuid4().hex)
            try:
                self.file = self.path.open("x+b", buffering=_WRITE_BUFFER_BYTES)
            except FileNotFoundError:
                if folder.exists():
                    raise
                continue  # Another job has just removed the empty folder.
            with contextlib.suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_EX)
            if self.path.exists():
                break
            self.file.close()  # A sweep deleted the file between its creation and its locking.
        _get_live_paths(os.getpid())[id(self)] = self.path
        try:
            self.file.write(data)
            self.file.flush()
        except BaseException:
            self.close()
            raise

    def sync(self) -> None:
        """Wait until all that was written is on the disk."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def move_to(self, target: Path) -> None:
        """Give the file its final name, such that a crash leaves either all of it there or none."""
        self.sync()
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(self.path, target)
        folder_descriptor = os.open(target.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(folder_descriptor)
        os.close(folder_descriptor)

    def close(self) -> None:
        _get_live_paths(os.getpid()).pop(id(self), None)
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # On a full disk, the last flush fails too.
            self.file.close()


def keep_fresh(path: Path, user: object) -> None:
    """Touch a file now and then, for as long as the object `user` exists."""
    paths = _get_live_paths(os.getpid())
    paths[id(user)] = path
    weakref.finalize(user, paths.pop, id(user), None)


@cache
def _get_live_paths(pid: int) -> dict[int, Path]:
    """Return the files that this process keeps fresh, by the `id` of each one's user.

    The first call starts the thread that touches them. The cache goes by `pid`, so that a forked process gets
    files and a thread of its own.
    """
    paths: dict[int, Path] = {}

    def keep_touching() -> None:
        while not threading.Event().wait(_TOUCH_SECONDS):
            for path in paths.copy().values():
                with contextlib.suppress(OSError):
                    os.utime(path)

    threading.Thread(target=keep_touching, name="wdsproc-scratch", daemon=True).start()
    return paths


@contextlib.contextmanager
def scratch_folder(home: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder inside `home`, and delete it with its content afterwards.

    A staged file of the same name, but for its suffix, shows `delete_abandoned_files` that the folder is in
    use.
    """
    with contextlib.closing(StagedFile(home or get_temporary_folder())) as marker:
        folder = marker.path.with_suffix(".d")
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def locked_folder(path: str) -> Iterator[None]:
    """Wait for a folder's lock and hold it, where the file system has locks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # Closing would not release the lock if a forked child shares the descriptor.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def write_atomically(target: Path, data: bytes) -> None:
    """Write a local file, such that a crash leaves either all of it there or none."""
    with translate_disk_errors(str(target)), contextlib.closing(StagedFile(target.parent, data)) as staged:
        staged.move_to(target)


def delete_abandoned_files(folder: Path) -> None:
    """Delete the temporary files and folders that dead processes have left in the folder.

    A scratch folder's marker file is deleted first, so that an owner which is still alive would notice.
    """
    for path in folder.glob(".*.tmp"):
        with contextlib.suppress(OSError):
            _delete_if_abandoned(path)
    for path in folder.glob(".*.d"):
        if not path.with_suffix(".tmp").exists():
            shutil.rmtree(path, ignore_errors=True)


def _delete_if_abandoned(path: Path) -> None:
    """Delete a staged file if its owner is known to be dead, or has not touched it for too long."""
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A free lock proves nothing about an owner on another node.
            owner_is_dead = path.name.startswith(f".{_HOST_ID}-")
        except BlockingIOError:  # The owner holds the lock.
            return
        except OSError:  # This file system has no locks.
            owner_is_dead = False
        max_age = _ABANDONED_FILE_SECONDS
        if path.with_suffix(".d").exists():
            max_age = _ABANDONED_FOLDER_SECONDS
        if owner_is_dead or time.time() - path.stat().st_mtime > max_age:
            path.unlink()


@contextlib.contextmanager
def translate_disk_errors(out: str) -> Iterator[None]:
    """Turn a failure of the disk, while `out` is being written, into an error that says what to do."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise WdsprocError(
            f"a temporary table failed: {error}; set TMPDIR to a folder with more room"
        ) from error
    except OSError as error:
        raise WdsprocError(f"cannot write {out}: {error}; what was finished before is kept") from error
