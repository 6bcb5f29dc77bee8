"""Keep an export's finished tasks so that a rerun finds them, and put its files in place at the end.

Until then, everything lies in a work folder, `.wdsproc-export/NAME/`:

    done/STAGE/N      the record of task N, which is written after its files
    pieces/LABEL/N    what task N adds to a file that all parts share
    files/            the export so far
"""

import contextlib
import enum
import fcntl
import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.exporting.destination import STAGING, Destination, LocalDestination, RemoteDestination
from wdsproc.exporting.record import md5_of_file
from wdsproc.exporting.replacing import NewExport, apply_changes, plan_changes
from wdsproc.folder.records import RECIPE
from wdsproc.storage.registry import is_local, open_store
from wdsproc.storage.scratch import delete_abandoned_files, scratch_folder
from wdsproc.storage.sources import Transfer
from wdsproc.storage.stores import Store

# A task with more files is not synced, as one with a file for each sample would mostly wait for the disk.
_MAX_SYNCED_FILES = 16


class TaskRecord(msgspec.Struct):
    """What a finished task leaves in `done/`.

    Attributes:
        result: What the task has returned. Once it is read back, this is plain JSON.
        notes: The notes for the user that the task's process had gathered.
        files: The MD5 of each whole file that the task wrote, by its path in the export.
    """

    result: object = None
    notes: list[str] = []
    files: dict[str, str] = {}


class PartFiles:
    """Gives a task the local paths to write to. What it writes there is kept only if the task ends well."""

    def __init__(self, scratch: Path, task_number: int) -> None:
        self.whole_files_folder = scratch / "files"
        self.work_folder = scratch / "work"
        self._task_number = task_number

    def file(self, name: str) -> Path:
        """Return where to write a whole file, which will have this path in the export."""
        return _make_parents(self.whole_files_folder / name)

    def piece(self, label: str) -> Path:
        """Return where to write this task's piece of a file that the format's `finish` puts together."""
        return _make_parents(self.work_folder / "pieces" / label / str(self._task_number))


class Delivery(ABC):
    """The work folder of one export, and the way from there to the folder `url` that the user has named.

    The leader calls `begin`, and every rank then calls `join` with the address that `begin` returned.
    """

    work: Store

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self.url = url
        self._overwrite = overwrite
        self._transfer = transfer

    @abstractmethod
    def begin(self, digest: str, split: str | None, cleanup: contextlib.ExitStack) -> str:
        """Clear abandoned work, and return the address of the work folder of the export with this digest.

        `split` is the export's --split. Any lock is held until `cleanup` is closed.
        """

    def join(self, work_url: str) -> None:
        self.work = open_store(work_url, self._transfer)

    @contextlib.contextmanager
    def task(self, stage: str, number: int) -> Iterator[tuple[PartFiles, TaskRecord]]:
        """Yield where a task may write, and a record to fill in. Store both when the task has ended well."""
        with scratch_folder(self.work.staging) as scratch:
            files = PartFiles(scratch, number)
            record = TaskRecord()
            yield files, record
            names = _list_files(files.whole_files_folder)
            record.files = {name: md5_of_file(f"{files.whole_files_folder}/{name}") for name in names}
            self._store_files(files, names)
            # Only Python's own JSON takes half a surrogate pair, which a sample's key can hold.
            self.work.write(f"done/{stage}/{number}", json.dumps(msgspec.to_builtins(record)).encode())

    def list_done(self, stage: str) -> set[int]:
        """Return the numbers of the stage's finished tasks."""
        urls = self.work.backend.list(self.work.locate(f"done/{stage}/"))
        return {int(url.rpartition("/")[2]) for url in urls}

    def read_records(self, stage: str, task_count: int) -> Iterator[TaskRecord]:
        for data in self._read_numbered(f"done/{stage}", range(task_count)):
            yield msgspec.convert(json.loads(data), TaskRecord)

    def read_pieces(self, label: str, part_numbers: Iterable[int]) -> Iterator[bytes]:
        """Yield the piece that each of these parts has written under `label`, in the order given."""
        return self._read_numbered(f"pieces/{label}", part_numbers)

    @abstractmethod
    def deliver(self, export: NewExport) -> int:
        """Put the finished export in its folder, and return how many files of earlier ones were removed."""

    @abstractmethod
    def discard(self) -> None:
        """Delete the work folder. The records go first, so that a kill leaves none whose files are gone."""

    @abstractmethod
    def _store_files(self, files: PartFiles, names: list[str]) -> None:
        """Move a task's pieces, and its whole files of these names, to the work folder."""

    def _merge_into(self, destination: Destination, export: NewExport) -> int:
        """Deliver to a folder that may hold files already, such as those that a killed run has moved."""
        with destination.turn():
            changes = plan_changes(export, destination, self._overwrite)
            self._require_staged(changes.added + changes.replaced, destination)
            apply_changes(changes, export.record, destination)
        self.discard()
        return len(changes.removed)

    def _require_staged(self, names: Iterable[str], destination: Destination) -> None:
        for name in names:
            if not destination.is_staged(name):
                raise self._abandon_work(name)

    def _read_numbered(self, folder: str, numbers: Iterable[int]) -> Iterator[bytes]:
        names = [f"{folder}/{number}" for number in numbers]
        contents = self.work.read_many(names, {})  # This passes over a file that is missing.
        for name in names:
            name_read, data = next(contents, (None, b""))
            if name_read != name:
                raise self._abandon_work(name)
            yield data

    def _abandon_work(self, lost_name: str) -> WdsprocError:
        """Discard work that has lost a file, so that a rerun starts afresh, and return the error to raise."""
        self.discard()
        return WdsprocError(f"something deleted {lost_name} of the unfinished export: run the command again")


def open_delivery(out: str, overwrite: bool, transfer: Transfer) -> Delivery:
    if not out:
        raise UsageError("-o must name a folder")
    if is_local(out):
        return _LocalDelivery(out, overwrite, transfer)
    return _RemoteDelivery(out, overwrite, transfer)


class _LocalDelivery(Delivery):
    """Delivers to a local folder. A new folder appears in one step, and one that exists gets whole files.

    The work folder lies inside the target if that exists, and else beside it.
    """

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self._target = Path(url).expanduser()
        super().__init__(str(self._target), overwrite, transfer)
        if self._target.exists() and not self._target.is_dir():
            raise UsageError(f"{self._target} is a file, not a folder")
        if (self._target / RECIPE).exists():
            raise UsageError(f"{self._target} is a folder of shards: export to another with -o")

    def begin(self, digest: str, split: str | None, cleanup: contextlib.ExitStack) -> str:
        """Take a work folder by locking it. If the same export runs twice at once, each run gets its own."""
        target = self._target.resolve()
        target_hash = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]
        staging_folders = [target.parent / STAGING]
        if target.exists():
            staging_folders.insert(0, target / STAGING)
        own_staging = staging_folders[0]
        resumable_work = own_staging / f"{target_hash}-{digest}-0"

        for staging in staging_folders:
            cleanup.callback(_remove_if_empty, staging)
            delete_abandoned_files(staging)
            for work in staging.glob(f"{target_hash}-*"):
                if work != resumable_work or not (work / "files").exists():
                    _remove_if_abandoned(work)

        copy_number = 0
        work = resumable_work
        while _try_lock(work, cleanup) is _Lock.BUSY:
            copy_number += 1
            work = own_staging / f"{target_hash}-{digest}-{copy_number}"
        (work / "files").mkdir(exist_ok=True)
        return str(work)

    def deliver(self, export: NewExport) -> int:
        staged = Path(self.work.url, "files")
        destination = LocalDestination(self._target, staged)
        if not self._target.exists():
            self._require_staged(export.record.files, destination)
            record_name, record = export.record.encode()
            self.work.write(f"files/{record_name}", record)
            with contextlib.suppress(OSError):  # This fails if another export has just made the folder.
                staged.rename(self._target)
            if not staged.exists():
                self.discard()
                return 0
        return self._merge_into(destination, export)

    def discard(self) -> None:
        shutil.rmtree(Path(self.work.url, "done"), ignore_errors=True)
        shutil.rmtree(self.work.url, ignore_errors=True)

    def _store_files(self, files: PartFiles, names: list[str]) -> None:
        moves = [(files.whole_files_folder / name, Path(self.work.url, "files", name)) for name in names]
        for name in _list_files(files.work_folder):
            moves.append((files.work_folder / name, Path(self.work.url, name)))
        for source, target in moves:
            if len(moves) <= _MAX_SYNCED_FILES:
                with source.open("rb") as file:
                    os.fsync(file.fileno())
            os.replace(source, _make_parents(target))


class _RemoteDelivery(Delivery):
    """Delivers to a remote folder. The work lies in that folder, and is copied into place at the end."""

    def __init__(self, url: str, overwrite: bool, transfer: Transfer) -> None:
        self._store = open_store(url, transfer)
        super().__init__(self._store.url, overwrite, transfer)

    def begin(self, digest: str, split: str | None, cleanup: contextlib.ExitStack) -> str:
        """Clear only the work of exports that this one replaces, as no lock shows which is abandoned."""
        listing = self._store.list()
        if RECIPE in listing:
            raise UsageError(f"{self.url} is a folder of shards: export to another with -o")
        own_work = f"{digest}-{split or ''}"
        works = {name.split("/")[1] for name in listing if name.startswith(f"{STAGING}/")}
        for work in works - {own_work}:
            _, _, work_split = work.partition("-")
            if split is None or work_split == split:
                self._store.delete_folder(f"{STAGING}/{work}")
        return self._store.locate(f"{STAGING}/{own_work}")

    def deliver(self, export: NewExport) -> int:
        return self._merge_into(RemoteDestination(self._store, self._work_name), export)

    def discard(self) -> None:
        self._store.delete_folder(f"{self._work_name}/done")
        self._store.delete_folder(self._work_name)

    @property
    def _work_name(self) -> str:
        """The path of the work folder inside the remote folder."""
        return self.work.url.removeprefix(self._store.locate(""))

    def _store_files(self, files: PartFiles, names: list[str]) -> None:
        # The whole files join the pieces, so that one upload takes both.
        if files.whole_files_folder.exists():
            files.whole_files_folder.rename(_make_parents(files.work_folder / "files"))
        if files.work_folder.exists():
            self.work.put_folder(files.work_folder)


class _Lock(enum.Enum):
    """The outcome of trying to lock a work folder."""

    ACQUIRED = enum.auto()
    BUSY = enum.auto()  # Another export has the lock.
    UNSUPPORTED = enum.auto()  # The file system has no locks.


def _try_lock(work: Path, cleanup: contextlib.ExitStack) -> _Lock:
    """Try to lock a work folder until `cleanup` is closed. The folder is made if it does not exist."""
    try:
        lock_file = cleanup.enter_context(_make_parents(work / "lock").open("a"))
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return _Lock.BUSY
    except OSError:
        return _Lock.UNSUPPORTED
    return _Lock.ACQUIRED


def _remove_if_abandoned(work: Path) -> None:
    """Delete a work folder if its lock proves that no export is using it."""
    with contextlib.ExitStack() as cleanup:
        if _try_lock(work, cleanup) is _Lock.ACQUIRED:
            shutil.rmtree(work, ignore_errors=True)


def _list_files(folder: Path) -> list[str]:
    """List the files below a folder, by their paths in it."""
    prefix_length = len(str(folder)) + 1
    paths = []
    for subfolder, _, names in os.walk(folder, topdown=False):
        paths += [os.path.join(subfolder, name)[prefix_length:] for name in sorted(names)]
    return paths


def _make_parents(path: Path) -> Path:
    """Make the folders that a file needs, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
