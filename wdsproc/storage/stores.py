"""A folder to write to, on any backend. Only finished files ever get a name in it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeVar

from wdsproc.storage.backend import FileInfo, FolderBackend
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.scratch import StagedFile, get_temporary_folder
from wdsproc.storage.sources import Source

T = TypeVar("T")

RECORDS_FOLDER = "__wdsproc__"
"""The name of the folder, inside an output folder, that holds wdsproc's own records."""
Listing = Mapping[str, FileInfo]
"""The files of a store, by name."""


class Store:
    """An output folder. A file's name is its path in the folder, with forward slashes.

    This class needs only the methods of `FolderBackend`. `LocalStore` and `S3Store` override some methods
    to be safer or quicker, and some parameters, such as `listing`, are there only for those subclasses.
    """

    def __init__(self, url: str, backend: FolderBackend) -> None:
        self.url = url.rstrip("/")
        self.backend = backend

    @cached_property
    def staging(self) -> Path:
        """Return the local folder in which files grow until they are finished."""
        return get_temporary_folder()

    def locate(self, name: str) -> str:
        """Return the full address of a file in the store."""
        return f"{self.url.rstrip('/')}/{name}"

    def list(self, folder: str = "") -> Listing:
        """List the whole store, or one folder of it, whose name then ends in a slash."""
        store_url = self.locate("")
        listing = {}
        for url, info in self.backend.list(store_url + folder).items():
            name = url.removeprefix(store_url)
            if not name.startswith(f"{RECORDS_FOLDER}/tmp/"):
                listing[name] = info
        return listing

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if the file is not there."""
        return self.backend.fetch(self.locate(name))

    def stream(self, name: str, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Hand the blocks of a file of any size to `consume`, and start again if the transfer fails."""

        def attempt() -> T:
            with self.backend.open(Source(self.locate(name))) as download:
                return consume(download.blocks())

        return call_with_retries(attempt, self.backend.transfer.retries)

    def download(self, name: str, file: BinaryIO) -> None:
        """Copy a stored file into an open local one."""

        def save(blocks: Iterator[bytes]) -> None:
            file.seek(0)
            file.truncate(0)  # An earlier attempt may have written a part.
            file.writelines(blocks)

        self.stream(name, save)

    def read_many(self, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each file that still exists, in the order of `names`.

        The files should share a folder, which lets a store fetch them in one call.
        """
        for name in names:
            data = self.read(name)
            if data is not None:
                yield name, data

    def write(self, name: str, data: bytes) -> None:
        """Write a small file, such that either all of it is there or none."""
        with closing(StagedFile(self.staging, data)) as staged:
            self.put(staged, name)

    def update(self, files: Mapping[str, bytes], listing: Listing) -> bool:
        """Write each of `files` that differs from what is stored, and tell whether any did."""
        changed = [name for name, data in files.items() if self.read(name) != data]
        for name in changed:
            self.write(name, files[name])
        return bool(changed)

    def create(self, name: str, data: bytes) -> bytes | None:
        """Write a file unless it exists, and return what it then holds."""
        existing = self.read(name)
        if existing is not None:
            return existing
        self.write(name, data)
        return self.read(name)

    def delete(self, name: str) -> None:
        self.backend.delete(self.locate(name))

    def delete_many(self, names: Sequence[str]) -> None:
        for name in names:
            self.delete(name)

    def copy_to_top(self, folder: str, names: Sequence[str], last: Collection[str]) -> None:
        """Copy the files `names` from `folder` to the top of the store. The files in `last` are copied last.

        A store may copy the other files of `folder` too, so they must equal what is at the top already.
        """
        for name in sorted(names, key=lambda name: name in last):
            with closing(StagedFile(self.staging)) as staged:
                self.download(f"{folder}/{name}", staged.file)
                self.put(staged, name)

    def delete_folder(self, name: str) -> None:
        """Delete every file below a folder of the store."""
        for url in self.backend.list(self.locate(f"{name}/")):
            self.backend.delete(url)

    def put_folder(self, folder: Path) -> None:
        """Store each file below a local folder, under its path relative to that folder."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        for path in sorted(paths):
            name = path.relative_to(folder).as_posix()
            self.backend.put(str(path), self.locate(name))

    def publish(self, staged: StagedFile, name: str, sha256: str, others: Mapping[str, bytes]) -> None:
        """Store a finished file, whose hash is `sha256`, together with the small files in `others`.

        Until this returns, any of the files may be there without the rest.
        """
        for other_name, data in others.items():
            self.write(other_name, data)
        self.put(staged, name)

    def lock(self) -> AbstractContextManager[None]:
        """Keep the other jobs that ask for this lock waiting. Only a local folder can do that."""
        return nullcontext()

    def holds(self, staged: StagedFile, name: str, sha256: str) -> bool:
        """Tell whether `name` still is the file that this job published, rather than another job's file."""
        data = self.read(name) or b""
        return hashlib.sha256(data).hexdigest() == sha256

    def write_first(self, name: str, data: bytes) -> bool:
        """Try to write a file that does not exist yet. Return True only if this surely was its first write.

        This is a shortcut, which only a store with costly calls tries. The others write nothing.
        """
        return False

    def put(self, staged: StagedFile, name: str) -> None:
        """Store a finished file under its name."""
        staged.file.flush()
        self.backend.put(str(staged.path), self.locate(name))
