"""Where an export's finished parts wait, so that a rerun finds them, and how they get to their place.

.wdsproc-export/NAME/done/STAGE/N    what task N gave, written after its files
                     pieces/LABEL/N  its stretch of a file that all parts share
                     files/          the export so far, unless the folder is remote
"""

import contextlib
import fcntl
import filecmp
import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.folder.records import RECIPE
from wdsproc.storage.registry import is_local, open_store
from wdsproc.storage.scratch import scratch_folder, sweep
from wdsproc.storage.sources import Transfer
from wdsproc.storage.stores import Store

_STAGING = ".wdsproc-export"
_MOST_SYNCED = 16  # files of a task; one for each sample would wait for the disk most of the time


class WouldOverwrite(UsageError):
    pass


class PartFiles:
    """What one task writes: whole files of the export, and pieces of files."""

    def __init__(self, folder: Path, number: int) -> None:
        self.whole, self.work, self._number = folder / "files", folder / "work", number

    def file(self, name: str) -> Path:
        return _made(self.whole / name)

    def piece(self, label: str) -> Path:
        return _made(self.work / "pieces" / label / str(self._number))


class Delivery(ABC):
    """The leader calls `begin`, and every rank then calls `join` with what that gave."""

    work: Store

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self.url, self.overwrite, self.transfer = url, overwrite, transfer

    @abstractmethod
    def begin(self, digest: str, held: contextlib.ExitStack) -> str:
        """The address of the work of the export that `digest` stands for."""

    def join(self, work: str) -> None:
        self.work = open_store(work, self.transfer)

    @contextlib.contextmanager
    def task(self, stage: str, number: int) -> Iterator[tuple[PartFiles, dict[str, Any]]]:
        """Yields where to write, and a record to fill in."""
        with scratch_folder(self.work.staging) as folder:
            files, record = PartFiles(folder, number), dict[str, Any]()
            yield files, record
            record["files"] = _names(files.whole)
            self._keep(files, record["files"])
            self.work.write(f"done/{stage}/{number}", json.dumps(record).encode())

    def done(self, stage: str) -> set[int]:
        return {
            int(url.rpartition("/")[2]) for url in self.work.backend.list(self.work.locate(f"done/{stage}/"))
        }

    def records(self, stage: str, tasks: int) -> Iterator[dict[str, Any]]:
        return map(json.loads, self._read(f"done/{stage}", range(tasks)))

    def pieces(self, label: str, numbers: Iterable[int]) -> Iterator[bytes]:
        return self._read(f"pieces/{label}", numbers)

    @abstractmethod
    def deliver(self, names: Iterable[str]) -> None:
        """`names` are all the files that the tasks wrote."""

    @abstractmethod
    def present(self) -> list[str]:
        """The files at the top of the folder."""

    @abstractmethod
    def discard(self) -> None: ...

    @abstractmethod
    def _keep(self, files: PartFiles, names: list[str]) -> None: ...

    def _read(self, folder: str, numbers: Iterable[int]) -> Iterator[bytes]:
        names = [f"{folder}/{number}" for number in numbers]
        found = self.work.read_many(names, {})
        for name in names:
            got, data = next(found, (None, b""))
            if got != name:
                raise self._lost(name)
            yield data

    def _lost(self, name: str) -> WdsprocError:
        self.discard()
        return WdsprocError(f"something deleted {name} of the unfinished export: run the command again")


def delivery_for(out: str, overwrite: bool, transfer: Transfer) -> Delivery:
    if not out:
        raise UsageError("-o must name a folder")
    return (_Local if is_local(out) else _Remote)(out, overwrite, transfer)


class _Local(Delivery):
    """A new folder appears in one step; one that exists gets whole files."""

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self.target = Path(url).expanduser()
        super().__init__(str(self.target), overwrite, transfer)
        if self.target.exists() and not self.target.is_dir():
            raise UsageError(f"{self.target} is a file, not a folder")
        if (self.target / RECIPE).exists():
            raise UsageError(f"{self.target} is a folder of shards: export to another with -o")

    def begin(self, digest: str, held: contextlib.ExitStack) -> str:
        """Whoever has the lock owns the work. The same export, run twice at once, has two."""
        target = self.target.resolve()
        prefix = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]
        homes = [target / _STAGING] * target.exists() + [target.parent / _STAGING]
        for home in homes:
            held.callback(_remove_if_empty, home)
            sweep(home)
            for other in home.glob(f"{prefix}-*"):
                with contextlib.ExitStack() as stack:
                    usable = other.name == f"{prefix}-{digest}-0" and (other / "files").exists()
                    if not (usable and home == homes[0]) and _lock(other, stack):
                        shutil.rmtree(other, ignore_errors=True)
        works = (homes[0] / f"{prefix}-{digest}-{number}" for number in count())
        work = next(each for each in works if _lock(each, held) is not False)
        (work / "files").mkdir(exist_ok=True)
        return str(work)

    def deliver(self, names: Iterable[str]) -> None:
        """A file that an earlier run has moved already is where it belongs."""
        folder = Path(self.work.url, "files")
        for name in names:
            if not os.path.exists(f"{folder}/{name}") and not os.path.exists(f"{self.target}/{name}"):
                raise self._lost(name)
        if not self.target.exists():
            with contextlib.suppress(OSError):  # unless another export has just made it
                folder.rename(self.target)
        left = _names(folder)
        for name in () if self.overwrite else left:
            if (self.target / name).exists() and not filecmp.cmp(folder / name, self.target / name, False):
                raise WouldOverwrite(
                    f"{self.target / name} exists and differs, so nothing was written: "
                    "choose another folder with -o, or pass --overwrite"
                )
        for name in left:
            os.replace(folder / name, _made(self.target / name))
        self.discard()

    def present(self) -> list[str]:
        return sorted(entry.name for entry in os.scandir(self.target) if entry.is_file())

    def discard(self) -> None:
        for folder in (Path(self.work.url, "done"), self.work.url):
            shutil.rmtree(folder, ignore_errors=True)

    def _keep(self, files: PartFiles, names: list[str]) -> None:
        moves = [(files.whole / name, Path(self.work.url, "files", name)) for name in names]
        moves += [(files.work / name, Path(self.work.url, name)) for name in _names(files.work)]
        for source, target in moves:
            if len(moves) <= _MOST_SYNCED:
                with source.open("rb") as file:
                    os.fsync(file.fileno())
            os.replace(source, _made(target))


class _Remote(Delivery):
    """Nothing can be moved there, so files go straight to their place. A mark says whose they are."""

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self.store = open_store(url, transfer)
        super().__init__(self.store.url, overwrite, transfer)

    def begin(self, digest: str, held: contextlib.ExitStack) -> str:
        listing, mark = self.store.list(), f"{_STAGING}/{digest}.begun"
        if RECIPE in listing:
            raise UsageError(f"{self.url} is a folder of shards: export to another with -o")
        if listing and mark not in listing:
            if not self.overwrite:
                other = min(listing, key=lambda name: name.startswith("."))
                raise UsageError(
                    f"{self.store.locate(other)} is not from this export, "
                    "so nothing was written: choose another folder with -o, or pass --overwrite"
                )
            self.store.delete_folder(_STAGING)
        self.store.write(mark, b"")
        return self.store.locate(f"{_STAGING}/{digest}")

    def deliver(self, names: Iterable[str]) -> None:
        listing = self.store.list()
        if missing := next((name for name in names if name not in listing), None):
            raise self._lost(missing)
        self.discard()

    def present(self) -> list[str]:
        return sorted(name for name in self.store.list() if "/" not in name)

    def discard(self) -> None:
        self.store.delete_folder(self.work.url.removeprefix(self.store.locate("")))

    def _keep(self, files: PartFiles, names: list[str]) -> None:
        if files.work.exists():
            files.work.rename(files.file(self.work.url.removeprefix(self.store.locate(""))))
        if files.whole.exists():
            self.store.put_folder(files.whole)


def _lock(work: Path, held: contextlib.ExitStack) -> bool | None:
    """None on a file system without locks."""
    try:
        fcntl.flock(held.enter_context(_made(work / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _names(folder: Path) -> list[str]:
    """The deepest first, so that a card comes after the files that it names."""
    return [
        os.path.join(below, name)[len(str(folder)) + 1 :]
        for below, _, files in os.walk(folder, topdown=False)
        for name in sorted(files)
    ]


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
