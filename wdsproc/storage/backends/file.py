"""The backend of local paths, and the store of a local output folder."""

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
from wdsproc.storage.stores import RECORDS_FOLDER, Store


class LocalStore(Store):
    """A local output folder. Its files grow inside the folder itself, so that a rename publishes them."""

    def __init__(self, url: str, backend: FolderBackend) -> None:
        if os.path.exists(url) and not os.path.isdir(url):
            raise UsageError(f"{url} is a file, not a folder")
        self.url = os.path.expanduser(url)
        self.backend = backend
        self.staging = Path(self.url, RECORDS_FOLDER, "tmp")

    def create(self, name: str, data: bytes) -> bytes | None:
        """Create the file as a hard link, which cannot replace a file that another job has just made."""
        target = Path(self.url, name)
        with contextlib.closing(StagedFile(self.staging, data)) as staged:
            staged.sync()
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(staged.path, target)
            except OSError:  # The file exists, or the file system has no hard links.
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
        # The staged file was published before, and another job has replaced it. Its content is still open.
        with contextlib.closing(StagedFile(self.staging)) as copy:
            staged.file.seek(0)
            shutil.copyfileobj(staged.file, copy.file)
            copy.move_to(Path(self.url, name))


class Files(FolderBackend):
    """Reads and writes local files. It also reads named pipes, which have no size."""

    remote = False
    store = LocalStore

    @contextlib.contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        try:
            file = open(source.url, "rb", buffering=0)  # noqa: SIM115 - entered below
        except OSError as error:
            missing = isinstance(error, (FileNotFoundError, NotADirectoryError))
            permanent = isinstance(error, (PermissionError, IsADirectoryError))
            raise TransferError(str(error.strerror), permanent=permanent, missing=missing) from error
        with file:
            size, stamp = _get_size_and_stamp(os.fstat(file.fileno()))
            download = Download(file.read, size=size, stamp=stamp)
            if size is not None:
                download.descriptor = file.fileno()
            yield download

    def size(self, url: str) -> tuple[int | None, str | None]:
        with contextlib.suppress(OSError, ValueError):
            return _get_size_and_stamp(os.stat(url))
        return None, None

    def location(self, url: str) -> str:
        return os.path.abspath(url)

    def can_reread(self, url: str) -> bool:
        """Return False for a named pipe or its like, which gives its bytes once, to whoever reads first."""
        return os.path.isfile(url) or not os.path.exists(url)

    def top(self, url: str) -> str:
        return ""

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        """Return the files below the folder `prefix`, at any depth.

        Unlike the stamps of `size`, these survive a copy that keeps the files' times, so that a folder's
        cache of receipts survives it too.
        """
        listing = {}
        for folder, _, files in os.walk(prefix):
            for name in files:
                path = os.path.join(folder, name)
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    listing[path] = FileInfo(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
        return listing

    def put(self, path: str, url: str) -> None:
        os.replace(path, url)

    def delete(self, url: str) -> None:
        Path(url).unlink(missing_ok=True)


def _get_size_and_stamp(status: os.stat_result) -> tuple[int | None, str | None]:
    """Return a regular file's size and stamp. Any other kind of file has neither.

    The stamp includes the time of the inode's last change, which no program can set back.
    """
    if not stat.S_ISREG(status.st_mode):
        return None, None
    return status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}"
