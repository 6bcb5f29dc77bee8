"""A folder to write to, on any backend. Only finished files ever get a name in it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeVar

from wdsproc.storage.backend import FileInfo, FolderBackend
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import StagedFile, temporary_home
from wdsproc.storage.sources import Source

T = TypeVar("T")
META = "__wdsproc__"
Listing = Mapping[str, FileInfo]


class Store:
    """Names are relative paths with forward slashes."""

    def __init__(self, url: str, backend: FolderBackend) -> None:
        self.url, self.backend = url.rstrip("/"), backend

    @cached_property
    def staging(self) -> Path:
        """The local folder in which files grow."""
        return temporary_home()

    def locate(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    def list(self, folder: str = "") -> Listing:
        """List the whole store, or one folder of it, whose name then ends in a slash."""
        top = self.locate("")
        names = ((url.removeprefix(top), entry) for url, entry in self.backend.list(top + folder).items())
        return {name: entry for name, entry in names if not name.startswith(f"{META}/tmp/")}

    def read(self, name: str) -> bytes | None:
        return self.backend.fetch(self.locate(name))

    def stream(self, name: str, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Hand the blocks of a file of any size to `consume`, and start again if the transfer fails."""

        def attempt() -> T:
            with self.backend.open(Source(self.locate(name))) as incoming:
                return consume(incoming.blocks())

        return retried(attempt, self.backend.transfer.retries)

    def download(self, name: str, file: BinaryIO) -> None:
        """Copy a stored file into an open local one."""

        def save(blocks: Iterator[bytes]) -> None:
            file.truncate(file.seek(0))
            file.writelines(blocks)

        self.stream(name, save)

    def read_many(self, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, bytes]]:
        """Those of `names` that still exist, in order. They should share a folder."""
        return ((name, data) for name in names if (data := self.read(name)) is not None)

    def write(self, name: str, data: bytes) -> None:
        with closing(StagedFile(self.staging, data)) as staged:
            self.put(staged, name)

    def update(self, files: Mapping[str, bytes], listing: Listing) -> bool:
        """Write those of `files` that differ from what is there, and say whether any did."""
        changed = [name for name, data in files.items() if self.read(name) != data]
        for name in changed:
            self.write(name, files[name])
        return bool(changed)

    def create(self, name: str, data: bytes) -> bytes | None:
        """Write a file unless it exists, and return what it then holds."""
        if (existing := self.read(name)) is not None:
            return existing
        self.write(name, data)
        return self.read(name)

    def delete(self, name: str) -> None:
        self.backend.delete(self.locate(name))

    def delete_many(self, names: Sequence[str]) -> None:
        for name in names:
            self.delete(name)

    def copy_to_top(self, folder: str, names: Sequence[str], last: Collection[str]) -> None:
        """Copy the files `names` from `folder` to the top of the store, and those in `last` after the others.

        A store may copy the rest of `folder` too, so that must equal what is at the top already.
        """
        for name in sorted(names, key=lambda name: name in last):
            with closing(StagedFile(self.staging)) as staged:
                self.download(f"{folder}/{name}", staged.file)
                self.put(staged, name)

    def delete_folder(self, name: str) -> None:
        for url in self.backend.list(self.locate(f"{name}/")):
            self.backend.delete(url)

    def put_folder(self, folder: Path) -> None:
        """Each file below it, under its relative name."""
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            self.backend.put(str(path), self.locate(path.relative_to(folder).as_posix()))

    def publish(self, staged: StagedFile, name: str, sha256: str, others: Mapping[str, bytes]) -> None:
        """With some small files. Until this returns, any of them may be there without the rest."""
        for other, data in others.items():
            self.write(other, data)
        self.put(staged, name)

    def lock(self) -> AbstractContextManager[None]:
        """Keep the other jobs that ask for this lock waiting. Only a local folder can."""
        return nullcontext()

    def holds(self, staged: StagedFile, name: str, sha256: str) -> bool:
        """Whether `name` still is what we published, rather than another job's file."""
        return hashlib.sha256(self.read(name) or b"").hexdigest() == sha256

    def write_first(self, name: str, data: bytes) -> bool:
        """True if this made the file, and surely nobody had before. Only a store whose calls cost tries."""
        return False

    def put(self, staged: StagedFile, name: str) -> None:
        staged.file.flush()
        self.backend.put(str(staged.path), self.locate(name))
