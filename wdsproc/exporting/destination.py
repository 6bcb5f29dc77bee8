"""The folder that a finished export goes to, on a local disk or in remote storage.

Names are paths inside that folder, with forward slashes.
"""

import contextlib
import os
import posixpath
import random
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.core.notices import notice
from wdsproc.exporting.record import RECORDS_FOLDER, md5_of_blocks, md5_of_file
from wdsproc.sequences.template import TEMPLATE_FILE
from wdsproc.storage.scratch import StagedFile, locked_folder
from wdsproc.storage.stores import Listing, Store

STAGING = ".wdsproc-export"
"""The hidden folder that holds the work of unfinished exports."""
_DESCRIBING_FILES = (
    "README.md",
    TEMPLATE_FILE,
)  # These describe the other files, so they are put in place last.
_TURN_FILE = "turn"
_MAX_WAITING_SECONDS = 300


class Destination(ABC):
    """The operations that delivering an export needs on its folder, wherever that folder is.

    An export calls the methods that read or change the folder only during its `turn`.
    """

    url: str

    def locate(self, name: str) -> str:
        return f"{self.url}/{name}"

    @abstractmethod
    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Wait until no other export is changing the folder, and keep the others waiting."""

    @abstractmethod
    def list_files(self) -> list[str]:
        """List the folder's files, without the work of unfinished exports."""

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Say whether anything has this name, or is in the way of a file of this name."""

    @abstractmethod
    def is_file(self, name: str) -> bool:
        """Say whether an existing name is that of a regular file, with no link on the way to it."""

    @abstractmethod
    def find_matching_hash(self, name: str, hashes: Collection[str]) -> str | None:
        """Return the one of `hashes` that an existing file has, or None if it has none of them."""

    @abstractmethod
    def is_staged(self, name: str) -> bool:
        """Say whether the new export's file of this name is ready for `move_in`."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return the content of a small file."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write a small file, such that all of it is there or none."""

    @abstractmethod
    def move_in(self, names: Sequence[str]) -> None:
        """Put these files of the new export in their places, and those that describe the others last."""

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Delete these files."""

    @abstractmethod
    def remove_empty_folders(self, names: Sequence[str]) -> None:
        """Delete the folders that these files were in, as far as they are empty."""


class LocalDestination(Destination):
    """A local folder. No symbolic link inside it is followed, or taken for a file that an export wrote."""

    def __init__(self, folder: Path, staged: Path) -> None:
        """`staged` is the folder in which the new export's files wait."""
        self.url = str(folder)
        self._staged = staged
        self._plain_folders = {"": True}

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with locked_folder(self.url):
            if not self._is_plain_folder(RECORDS_FOLDER):
                raise UsageError(
                    f"{self.locate(RECORDS_FOLDER)} is a link or a file, so nothing was written: "
                    "move it, or choose another folder with -o"
                )
            yield

    def list_files(self) -> list[str]:
        names = []
        for folder, subfolders, files in os.walk(self.url):
            if STAGING in subfolders:
                subfolders.remove(STAGING)
            parents = Path(folder).relative_to(self.url).parts
            names += ["/".join((*parents, file)) for file in files]
        return names

    def exists(self, name: str) -> bool:
        return not self._is_plain_folder(posixpath.dirname(name)) or os.path.lexists(self.locate(name))

    def find_matching_hash(self, name: str, hashes: Collection[str]) -> str | None:
        if not self.is_file(name):
            return None
        md5 = md5_of_file(self.locate(name))
        return md5 if md5 in hashes else None

    def is_staged(self, name: str) -> bool:
        return os.path.exists(f"{self._staged}/{name}")

    def read(self, name: str) -> bytes:
        if not self.is_file(name):
            return b""
        return Path(self.locate(name)).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        with contextlib.closing(StagedFile(self._staged.parent, data)) as file:
            file.move_to(Path(self.locate(name)))

    def move_in(self, names: Sequence[str]) -> None:
        for name in sorted(names, key=lambda name: name in _DESCRIBING_FILES):
            target = Path(self.locate(name))
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._staged / name, target)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            Path(self.locate(name)).unlink(missing_ok=True)

    def remove_empty_folders(self, names: Sequence[str]) -> None:
        folders = set()
        for name in names:
            folder = posixpath.dirname(name)
            while folder:
                folders.add(folder)
                folder = posixpath.dirname(folder)
        for folder in sorted(folders, reverse=True):  # This order has each folder before its parent.
            with contextlib.suppress(OSError):
                os.rmdir(self.locate(folder))

    def is_file(self, name: str) -> bool:
        if not self._is_plain_folder(posixpath.dirname(name)):
            return False
        return stat.S_ISREG(os.lstat(self.locate(name)).st_mode)

    def _is_plain_folder(self, name: str) -> bool:
        """Say whether each part of this path is a real folder, or is free to become one."""
        if name not in self._plain_folders:
            path = self.locate(name)
            is_obstacle = os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path))
            self._plain_folders[name] = not is_obstacle and self._is_plain_folder(posixpath.dirname(name))
        return self._plain_folders[name]


class RemoteDestination(Destination):
    """A remote folder. Calls are slow there, so one listing answers most questions."""

    def __init__(self, store: Store, work: str) -> None:
        """`work` is the name of the folder that holds the new export's work."""
        self.url = store.url
        self._store = store
        self._work = work
        self._listing: Listing = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Leave a mark, and go on only if no other export has left one. Remote storage has no locks."""
        mark = f"{self._work}/{_TURN_FILE}"
        deadline = time.monotonic() + _MAX_WAITING_SECONDS
        has_waited = False
        while True:
            self._store.write(mark, b"")
            try:
                self._listing = self._store.list()
                other_marks = [name for name in self._listing if _is_mark(name) and name != mark]
                if not other_marks:
                    yield
                    return
            finally:
                self._store.delete(mark)
            if time.monotonic() > deadline:
                raise WdsprocError(
                    f"another export has not finished putting its files in {self.url}. If it was killed, run "
                    f"it again or delete {self.locate(other_marks[0])}. Then run this command again"
                )
            if not has_waited:
                notice(f"waiting for another export to put its files in {self.url}")
                has_waited = True
            # The pause is random, so that two exports that wait for each other fall out of step.
            time.sleep(random.uniform(1, 8))

    def list_files(self) -> list[str]:
        return [name for name in self._listing if not name.startswith(f"{STAGING}/")]

    def exists(self, name: str) -> bool:
        return name in self._listing

    def is_file(self, name: str) -> bool:
        return True

    def find_matching_hash(self, name: str, hashes: Collection[str]) -> str | None:
        # A small S3 object's stamp is its MD5. Any other file has to be read.
        md5 = self._listing[name].stamp
        if md5 not in hashes:
            md5 = self._store.stream(name, md5_of_blocks)
        return md5 if md5 in hashes else None

    def is_staged(self, name: str) -> bool:
        return f"{self._work}/files/{name}" in self._listing

    def read(self, name: str) -> bytes:
        return self._store.read(name) or b""

    def write(self, name: str, data: bytes) -> None:
        self._store.write(name, data)

    def move_in(self, names: Sequence[str]) -> None:
        self._store.copy_to_top(f"{self._work}/files", names, last=_DESCRIBING_FILES)
        # Copying a folder succeeds even if another export has cleared it meanwhile.
        missing = set(names).difference(self._store.list())
        if missing:
            raise WdsprocError(
                f"something deleted {min(missing)} of the unfinished export: run the command again"
            )

    def remove(self, names: Sequence[str]) -> None:
        self._store.delete_many(names)

    def remove_empty_folders(self, names: Sequence[str]) -> None:
        """Do nothing, since remote storage has no empty folders."""


def _is_mark(name: str) -> bool:
    """Say whether this is the file by which an export claims its turn in a remote folder."""
    parts = name.split("/")
    return len(parts) == 3 and parts[0] == STAGING and parts[2] == _TURN_FILE
