"""Temporary files and folders, which others can tell to be live or left behind.

An owner holds a lock, which ends with its process. Some cluster file systems have no locks, or keep them to
one node. So an owner also touches its file now and then, and another node's must have gone quiet.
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
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from wdsproc.core.errors import UsageError, WdsprocError

_HOST = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
_TOUCH_SECONDS = 20
_QUIET_SECONDS = 120
_QUIET_FOLDER_SECONDS = 24 * 3600  # it can hold hours of work, of a job that is only suspended


def temporary_home() -> Path:
    home = Path(tempfile.gettempdir()) / f"wdsproc-{os.getuid()}"
    try:
        home.mkdir(0o700, exist_ok=True)  # others share the parent folder
    except OSError as error:
        raise UsageError(f"cannot make {home}: {error.strerror}; set TMPDIR") from error
    return home


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "wdsproc")


def scratch_path(folder: Path, name: str) -> Path:
    """One that `sweep` knows."""
    return folder / f".{_HOST}-{name}.tmp"


class StagedFile:
    """A file under a unique, hidden name."""

    def __init__(self, folder: Path, data: bytes = b"") -> None:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            self.path = scratch_path(folder, uuid.uuid4().hex)
            try:
                self.file = self.path.open("x+b", buffering=1 << 18)
            except FileNotFoundError:
                if folder.exists():
                    raise
                continue  # another job has just removed the empty folder
            with contextlib.suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_EX)
            if self.path.exists():  # unless a sweep came between creating and locking
                break
            self.file.close()
        _live(os.getpid()).add(self.path)
        try:
            self.file.write(data)
            self.file.flush()
        except BaseException:
            self.close()
            raise

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def move_to(self, target: Path) -> None:
        """Give the file its final name, such that a crash leaves either all of it there or none."""
        self.sync()
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(self.path, target)
        folder = os.open(target.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            os.fsync(folder)
        os.close(folder)

    def close(self) -> None:
        _live(os.getpid()).discard(self.path)
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a full disk fails the last flush too
            self.file.close()


@cache
def _live(pid: int) -> set[Path]:
    """The files of this process, which a thread keeps fresh."""
    paths: set[Path] = set()

    def touch() -> None:
        while not threading.Event().wait(_TOUCH_SECONDS):
            for path in paths.copy():
                with contextlib.suppress(OSError):
                    os.utime(path)

    threading.Thread(target=touch, name="wdsproc-scratch", daemon=True).start()
    return paths


@contextlib.contextmanager
def scratch_folder(home: Path | None = None) -> Iterator[Path]:
    """A staged file of the same name vouches for it."""
    with contextlib.closing(StagedFile(home or temporary_home())) as staged:
        scratch = staged.path.with_suffix(".d")
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def locked_folder(path: str) -> Iterator[None]:
    """Wait for a folder's lock and hold it, where the file system has locks."""
    folder = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough, as a forked child may share it
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def write_atomically(target: Path, data: bytes) -> None:
    with disk_errors(str(target)), contextlib.closing(StagedFile(target.parent, data)) as staged:
        staged.move_to(target)


def sweep(folder: Path) -> None:
    """Delete what dead owners left. A folder's file goes first, so that a live owner would notice."""
    for path in folder.glob(".*.tmp"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                dead = path.name.startswith(f".{_HOST}-")
            except BlockingIOError:
                continue
            except OSError:  # no locks on this file system
                dead = False
            quiet = _QUIET_FOLDER_SECONDS if path.with_suffix(".d").exists() else _QUIET_SECONDS
            if dead or time.time() - path.stat().st_mtime > quiet:
                path.unlink()
    for path in folder.glob(".*.d"):
        if not path.with_suffix(".tmp").exists():
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def disk_errors(out: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise WdsprocError(
            f"a temporary table failed: {error}; set TMPDIR to a folder with more room"
        ) from error
    except OSError as error:
        raise WdsprocError(f"cannot write {out}: {error}; what was finished before is kept") from error
