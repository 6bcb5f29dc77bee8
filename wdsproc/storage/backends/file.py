"""Local paths."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from wdsproc.core.errors import TransferError, UsageError
from wdsproc.core.hashing import file_sha256
from wdsproc.storage.backend import Download, FileInfo, FolderBackend
from wdsproc.storage.scratch import StagedFile, locked_folder
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import META, Store


class LocalStore(Store):
    """It stages files in the folder itself, so that a rename publishes them."""

    def __init__(self, url: str, backend: FolderBackend) -> None:
        if os.path.exists(url) and not os.path.isdir(url):
            raise UsageError(f"{url} is a file, not a folder")
        self.url, self.backend = os.path.expanduser(url), backend
        self.staging = Path(self.url, META, "tmp")

    def create(self, name: str, data: bytes) -> bytes | None:
        target = Path(self.url, name)
        with contextlib.closing(StagedFile(self.staging, data)) as staged:
            staged.sync()
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(staged.path, target)
            except OSError:  # it exists, or the file system has no hard links
                if not target.exists():
                    staged.move_to(target)
        return self.read(name)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with locked_folder(self.url):
            yield

    def holds(self, staged: StagedFile, name: str, sha256: str) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self.locate(name), "rb") as file:
            return os.path.sameopenfile(file.fileno(), staged.file.fileno()) or file_sha256(file) == sha256
        return False

    def put(self, staged: StagedFile, name: str) -> None:
        if staged.path.exists():
            staged.move_to(Path(self.url, name))
            return
        with contextlib.closing(StagedFile(self.staging)) as again:  # another job has replaced our file
            staged.file.seek(0)
            shutil.copyfileobj(staged.file, again.file)
            again.move_to(Path(self.url, name))


class Files(FolderBackend):
    remote = False
    store = LocalStore

    @contextlib.contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        try:
            file = open(source.url, "rb", buffering=0)  # noqa: SIM115 - entered below
        except OSError as error:
            missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
            lasting = isinstance(error, (PermissionError, IsADirectoryError))
            raise TransferError(str(error.strerror), lasting, missing) from error
        with file:
            size, stamp = _size_and_stamp(os.fstat(file.fileno()))
            yield Download(file.read, size, stamp, descriptor=None if size is None else file.fileno())

    def size(self, url: str) -> tuple[int | None, str | None]:
        with contextlib.suppress(OSError, ValueError):
            return _size_and_stamp(os.stat(url))
        return None, None

    def location(self, url: str) -> str:
        return os.path.abspath(url)

    def rereads(self, url: str) -> bool:
        """A named pipe gives its bytes once, and to whoever reads first."""
        return os.path.isfile(url) or not os.path.exists(url)

    def top(self, url: str) -> str:
        return ""

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """Its stamps outlast a copy that keeps times, so that a folder's cache of receipts does too."""
        listing = {}
        for folder, _, files in os.walk(prefix):
            for path in (os.path.join(folder, name) for name in files):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    listing[path] = FileInfo(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
        return listing

    def put(self, path: str, url: str) -> None:
        os.replace(path, url)

    def delete(self, url: str) -> None:
        Path(url).unlink(missing_ok=True)


def _size_and_stamp(status: os.stat_result) -> tuple[int | None, str | None]:
    """With the inode's own time, which no program can set back."""
    regular = stat.S_ISREG(status.st_mode)
    return (status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}") if regular else (None, None)
