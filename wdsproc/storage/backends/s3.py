"""`s3://`, through the aws CLI. Each call takes half a second to start, so the store makes few."""

import bisect
import contextlib
import glob
import hashlib
import os
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import Download, FileInfo, FolderBackend, require_size
from wdsproc.storage.backends.aws import Aws, is_express, split_url
from wdsproc.storage.scratch import StagedFile, scratch_folder
from wdsproc.storage.sources import Source
from wdsproc.storage.stores import Listing, Store

_MAX_PATTERNS = 12  # the CLI tries each of them on every object
_MAX_DELETED = 1000  # S3's limit for one request
_ONE_TRIAL = threading.Lock()


class S3Store(Store):
    backend: "S3"
    _conditional: bool | None = None  # whether a write can be made to depend on a key being free

    def read_many(self, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, bytes]]:
        """One `aws s3 sync` of the files that start as the wanted ones do.

        It passes over the others among those, as it finds stand-ins of their size. S3 Express has no
        `sync`, so there they are all copied.
        """
        wanted = dict.fromkeys(names)
        if len(wanted) < 2:
            yield from super().read_many(wanted, listing)
            return
        top = os.path.commonpath([os.path.dirname(name) for name in wanted])
        starts = _few_starts(wanted, len(top) + 1)
        only = ["--exclude=*", *(f"--include={glob.escape(start[len(top) + 1 :])}*" for start in starts)]
        with scratch_folder(self.staging) as folder:
            command, flag = ("cp", "--recursive") if is_express(self.url) else ("sync", "--size-only")
            for name, entry in listing.items() if command == "sync" else ():
                if name.startswith(starts) and name not in wanted and ".." not in name.split("/"):
                    with _made(folder, name).open("wb") as file:
                        file.truncate(entry.size)
            self.backend.aws.get(command, self.locate(f"{top}/"), f"{folder}/{top}", *only, flag)
            yield from ((name, (folder / name).read_bytes()) for name in wanted if (folder / name).exists())

    def update(self, files: Mapping[str, bytes], listing: Listing) -> bool:
        with scratch_folder(self.staging) as folder:
            for name, data in files.items():
                # A small object's ETag is its MD5. Where it is not, the file is merely written again.
                if listing.get(name) != (len(data), hashlib.md5(data, usedforsecurity=False).hexdigest()):
                    _made(folder, name).write_bytes(data)
            if changed := bool(os.listdir(folder)):
                self.put_folder(folder)
            return changed

    def delete_many(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _MAX_DELETED):
            batch = names[start : start + _MAX_DELETED]
            if not self.backend.aws.delete_many([self.locate(name) for name in batch]):
                super().delete_many(batch)

    def copy_to_top(self, folder: str, names: Sequence[str], last: Collection[str]) -> None:
        """Copy inside the bucket. That can fail where a download and an upload work, as with --sse-c."""
        aws = self.backend.aws
        try:
            if names:
                excluded = [f"--exclude={name}" for name in last]
                aws.put(self.locate(f"{folder}/"), self.locate(""), "--recursive", *excluded)
            for name in sorted(set(names).intersection(last)):
                aws.put(self.locate(f"{folder}/{name}"), self.locate(name))
        except TransferError:
            super().copy_to_top(folder, names, last)

    def delete_folder(self, name: str) -> None:
        self.backend.aws.delete_folder(self.locate(f"{name}/"))

    def put_folder(self, folder: Path) -> None:
        self.backend.aws.put(str(folder), self.locate(""), "--recursive")

    def publish(self, staged: StagedFile, name: str, sha256: str, others: Mapping[str, bytes]) -> None:
        staged.file.flush()
        with scratch_folder(self.staging) as folder:
            for other, data in others.items():
                _made(folder, other).write_bytes(data)
            try:
                os.link(staged.path, _made(folder, name))
            except OSError:  # the file system has no hard links
                shutil.copyfile(staged.path, folder / name)
            self.backend.aws.put(str(folder), self.locate(""), "--recursive", sha256=sha256)

    def write_first(self, name: str, data: bytes) -> bool:
        """Some servers ignore the condition, so the first write that succeeds is repeated, and must fail."""
        if self._conditional is False:
            return False
        with contextlib.closing(StagedFile(self.staging, data)) as staged:
            put = partial(Aws(self.backend.aws.options).put_new, str(staged.path), self.locate(name))
            try:
                if not put():
                    return False
                with _ONE_TRIAL:
                    if self._conditional is None:
                        self._conditional = not put()
            except TransferError:
                self._conditional = self._conditional or False
                return False
        return self._conditional

    def holds(self, staged: StagedFile, name: str, sha256: str) -> bool:
        try:
            metadata = self.backend.aws.head(self.locate(name)).get("Metadata", {})
        except TransferError as error:
            if error.missing:
                return False
            raise
        # A server that drops metadata leaves nothing to compare.
        return {key.lower(): value for key, value in metadata.items()}.get("sha256", sha256) == sha256


class S3(FolderBackend):
    store = S3Store

    @property
    def aws(self) -> Aws:
        return Aws(self.transfer.aws_input, self.transfer.retries)

    def open(self, source: Source) -> contextlib.AbstractContextManager[Download]:
        size, stamp = self.size(source.url) if source.size is None else (source.size, source.stamp)
        return self.aws.stream(source.url, self.transfer.stall_seconds).incoming("aws", size, stamp)

    def size(self, url: str) -> tuple[int, str]:
        head = Aws(self.transfer.aws_input).head(url)
        return head["ContentLength"], head["ETag"].strip('"')

    def top(self, url: str) -> str:
        return f"s3://{split_url(url)[0]}"

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        return self.aws.list(prefix, recursive)

    def put(self, path: str, url: str) -> None:
        """From a file, never a pipe: S3 commits a cut object when a pipe's producer dies."""
        self.aws.put(path, url)

    def delete(self, url: str) -> None:
        self.aws.delete(url)

    def _whole(self, url: str, max_bytes: int | None) -> bytes:
        """In one call, and to a file: on standard output, a download that restarts is written twice."""
        with scratch_folder() as folder:
            Aws(self.transfer.aws_input).get("cp", url, f"{folder}/file")
            require_size((folder / "file").stat().st_size, max_bytes)
            return (folder / "file").read_bytes()


def _made(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _few_starts(names: Collection[str], shortest: int) -> tuple[str, ...]:
    """The longest beginnings of `names` of which there are only a few."""
    lengths = range(shortest + 1, max(map(len, names)) + 1)
    more = bisect.bisect(lengths, _MAX_PATTERNS, key=lambda length: len({name[:length] for name in names}))
    return tuple(sorted({name[: shortest + more] for name in names}))
