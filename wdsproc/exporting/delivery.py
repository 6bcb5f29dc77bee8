"""Where an export's finished parts wait, so that a rerun finds them, and how they get to their place.

.wdsproc-export/NAME/done/STAGE/N    what task N gave, written after its files
                     pieces/LABEL/N  its stretch of a file that all parts share
                     files/          the export so far
"""

import contextlib
import fcntl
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
from wdsproc.exporting.destination import STAGING, Destination, LocalDestination, RemoteDestination
from wdsproc.exporting.record import md5_of_file
from wdsproc.exporting.replacing import NewExport, apply_changes, plan_changes
from wdsproc.folder.records import RECIPE
from wdsproc.storage.registry import is_local, open_store
from wdsproc.storage.scratch import scratch_folder, sweep
from wdsproc.storage.sources import Transfer
from wdsproc.storage.stores import Store

_MAX_SYNCED = 16  # files of a task; one for each sample would wait for the disk most of the time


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
    def begin(self, digest: str, split: str | None, held: contextlib.ExitStack) -> str:
        """Return the address of the work of the export that `digest` stands for. `split` is its --split."""

    def join(self, work: str) -> None:
        self.work = open_store(work, self.transfer)

    @contextlib.contextmanager
    def task(self, stage: str, number: int) -> Iterator[tuple[PartFiles, dict[str, Any]]]:
        """Yields where to write, and a record to fill in."""
        with scratch_folder(self.work.staging) as folder:
            files, record = PartFiles(folder, number), dict[str, Any]()
            yield files, record
            names = _names(files.whole)
            record["files"] = {name: md5_of_file(f"{files.whole}/{name}") for name in names}
            self._keep(files, names)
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
    def deliver(self, export: NewExport) -> int:
        """Put the finished export in its folder, and return how many files of earlier ones were removed."""

    @abstractmethod
    def discard(self) -> None: ...

    @abstractmethod
    def _keep(self, files: PartFiles, names: list[str]) -> None: ...

    def _merge(self, export: NewExport, destination: Destination) -> int:
        """Deliver to a folder that may hold files already, such as those that a killed run has moved."""
        with destination.turn():
            changes = plan_changes(export, destination, self.overwrite)
            self._require_staged(changes.added + changes.replaced, destination)
            apply_changes(changes, export.record, destination)
        self.discard()
        return len(changes.removed)

    def _require_staged(self, names: Iterable[str], destination: Destination) -> None:
        for name in names:
            if not destination.is_staged(name):
                raise self._lost(name)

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

    def begin(self, digest: str, split: str | None, held: contextlib.ExitStack) -> str:
        """Whoever has the lock owns the work. The same export, run twice at once, has two."""
        target = self.target.resolve()
        prefix = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]
        homes = [target / STAGING] * target.exists() + [target.parent / STAGING]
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

    def deliver(self, export: NewExport) -> int:
        staged = Path(self.work.url, "files")
        destination = LocalDestination(self.target, staged)
        if not self.target.exists():
            self._require_staged(export.record.files, destination)
            record_name, record = export.record.encode()
            self.work.write(f"files/{record_name}", record)
            with contextlib.suppress(OSError):  # unless another export has just made it
                staged.rename(self.target)
            if not staged.exists():
                self.discard()
                return 0
        return self._merge(export, destination)

    def discard(self) -> None:
        for folder in (Path(self.work.url, "done"), self.work.url):
            shutil.rmtree(folder, ignore_errors=True)

    def _keep(self, files: PartFiles, names: list[str]) -> None:
        moves = [(files.whole / name, Path(self.work.url, "files", name)) for name in names]
        moves += [(files.work / name, Path(self.work.url, name)) for name in _names(files.work)]
        for source, target in moves:
            if len(moves) <= _MAX_SYNCED:
                with source.open("rb") as file:
                    os.fsync(file.fileno())
            os.replace(source, _made(target))


class _Remote(Delivery):
    """The work lies in the remote folder, and its files are copied to their places at the end."""

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self.store = open_store(url, transfer)
        super().__init__(self.store.url, overwrite, transfer)

    def begin(self, digest: str, split: str | None, held: contextlib.ExitStack) -> str:
        """No lock shows which work is abandoned, so clear only that of exports which this one replaces."""
        listing = self.store.list()
        if RECIPE in listing:
            raise UsageError(f"{self.url} is a folder of shards: export to another with -o")
        own_work = f"{digest}-{split or ''}"
        works = {name.split("/")[1] for name in listing if name.startswith(f"{STAGING}/")}
        for work in works - {own_work}:
            _, _, its_split = work.partition("-")
            if split is None or its_split == split:
                self.store.delete_folder(f"{STAGING}/{work}")
        return self.store.locate(f"{STAGING}/{own_work}")

    def deliver(self, export: NewExport) -> int:
        return self._merge(export, RemoteDestination(self.store, self._work_name))

    def discard(self) -> None:
        """The tasks' records go first, so that a kill leaves none whose files are gone."""
        self.store.delete_folder(f"{self._work_name}/done")
        self.store.delete_folder(self._work_name)

    @property
    def _work_name(self) -> str:
        return self.work.url.removeprefix(self.store.locate(""))

    def _keep(self, files: PartFiles, names: list[str]) -> None:
        if files.whole.exists():
            files.whole.rename(_made(files.work / "files"))
        if files.work.exists():
            self.work.put_folder(files.work)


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
    """List the files below a folder, by their paths in it."""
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
