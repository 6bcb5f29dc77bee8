"""The backend of `s3://`, through the aws CLI.

Each call of the CLI takes half a second to start, so the store does its work in as few calls as it can.
"""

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

_MAX_INCLUDE_PATTERNS = 12  # The CLI tries each pattern on every object.
_MAX_DELETED_AT_ONCE = 1000  # This is S3's limit for one request.
_CONDITION_TEST_LOCK = threading.Lock()


class S3Store(Store):
    """An output folder on S3. It gathers files in a scratch folder, and moves them with one call."""

    backend: "S3"
    # This says whether the server can refuse a write to a key that is taken. It is None until that is tested.
    _has_conditional_writes: bool | None = None

    def read_many(self, names: Iterable[str], listing: Listing) -> Iterator[tuple[str, bytes]]:
        """Fetch the files with one `aws s3 sync`, of all files whose names begin as the wanted names do.

        The unwanted files among them get local placeholders of their size, so that `sync` passes over them.
        S3 Express has no `sync`, so there they are copied too.
        """
        wanted = dict.fromkeys(names)  # A dict is a set that keeps its order.
        if len(wanted) < 2:
            yield from super().read_many(wanted, listing)
            return
        common_folder = os.path.commonpath([os.path.dirname(name) for name in wanted])
        folder_length = len(common_folder) + 1
        prefixes = _find_few_prefixes(wanted, min_length=folder_length)
        filters = ["--exclude=*"]
        for prefix in prefixes:
            filters.append(f"--include={glob.escape(prefix[folder_length:])}*")

        with scratch_folder(self.staging) as scratch:
            url = self.locate(f"{common_folder}/")
            target = f"{scratch}/{common_folder}"
            if is_express(self.url):
                self.backend.aws.get("cp", url, target, *filters, "--recursive")
            else:
                for name, info in listing.items():
                    if name.startswith(prefixes) and name not in wanted:
                        _write_placeholder(scratch, name, info.size)
                self.backend.aws.get("sync", url, target, *filters, "--size-only")
            for name in wanted:
                path = scratch / name
                if path.exists():
                    yield name, path.read_bytes()

    def update(self, files: Mapping[str, bytes], listing: Listing) -> bool:
        """Find the changed files from the listing alone, and upload them in one call."""
        with scratch_folder(self.staging) as scratch:
            for name, data in files.items():
                # A small object's ETag is its MD5. Where it is not, the file is merely written again.
                md5 = hashlib.md5(data, usedforsecurity=False).hexdigest()
                if listing.get(name) != FileInfo(size=len(data), stamp=md5):
                    _prepare_path(scratch, name).write_bytes(data)
            changed = bool(os.listdir(scratch))
            if changed:
                self.put_folder(scratch)
            return changed

    def delete_many(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _MAX_DELETED_AT_ONCE):
            batch = names[start : start + _MAX_DELETED_AT_ONCE]
            all_deleted = self.backend.aws.delete_many([self.locate(name) for name in batch])
            if not all_deleted:
                super().delete_many(batch)

    def copy_to_top(self, folder: str, names: Sequence[str], last: Collection[str]) -> None:
        """Copy inside the bucket. If that fails, as it can with --sse-c, download and upload the files."""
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
        """Upload all the files in one call, with `sha256` in their metadata for `holds` to compare."""
        staged.file.flush()
        with scratch_folder(self.staging) as scratch:
            for other_name, data in others.items():
                _prepare_path(scratch, other_name).write_bytes(data)
            try:
                os.link(staged.path, _prepare_path(scratch, name))
            except OSError:  # The file system has no hard links.
                shutil.copyfile(staged.path, scratch / name)
            self.backend.aws.put(str(scratch), self.locate(""), "--recursive", sha256=sha256)

    def write_first(self, name: str, data: bytes) -> bool:
        """Write the file on the condition that its key is free.

        Some servers ignore that condition. So the first write that succeeds is repeated as a test, and the
        condition is trusted only if the server refuses the repeat.
        """
        if self._has_conditional_writes is False:
            return False
        aws = Aws(self.backend.aws.options, retries=0)
        with contextlib.closing(StagedFile(self.staging, data)) as staged:
            put_new = partial(aws.put_new, str(staged.path), self.locate(name))
            try:
                if not put_new():
                    return False
                with _CONDITION_TEST_LOCK:
                    if self._has_conditional_writes is None:
                        self._has_conditional_writes = not put_new()
            except TransferError:
                if self._has_conditional_writes is None:
                    self._has_conditional_writes = False
                return False
        return self._has_conditional_writes

    def holds(self, staged: StagedFile, name: str, sha256: str) -> bool:
        """Compare the hash with the one in the object's metadata, which spares a download."""
        try:
            head = self.backend.aws.head(self.locate(name))
        except TransferError as error:
            if error.missing:
                return False
            raise
        metadata = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        if "sha256" not in metadata:
            return True  # A server that drops metadata leaves nothing to compare.
        return metadata["sha256"] == sha256


class S3(FolderBackend):
    """Reads and writes S3, and the servers that are compatible with it."""

    store = S3Store

    @property
    def aws(self) -> Aws:
        return Aws(self.transfer.aws_input, retries=self.transfer.retries)

    @property
    def _aws_without_retries(self) -> Aws:
        """Return the CLI for a call that is one step of an attempt, which its caller retries as a whole."""
        return Aws(self.transfer.aws_input, retries=0)

    def open(self, source: Source) -> contextlib.AbstractContextManager[Download]:
        size = source.size
        stamp = source.stamp
        if size is None:
            size, stamp = self.size(source.url)
        child = self.aws.stream(source.url, self.transfer.stall_seconds)
        return child.open_output("aws", size=size, stamp=stamp)

    def size(self, url: str) -> tuple[int, str]:
        head = self._aws_without_retries.head(url)
        return head["ContentLength"], head["ETag"].strip('"')

    def top(self, url: str) -> str:
        bucket, _ = split_url(url)
        return f"s3://{bucket}"

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        return self.aws.list(prefix, recursive)

    def put(self, path: str, url: str) -> None:
        """Upload from a file, never from a pipe: S3 commits a cut object when a pipe's producer dies."""
        self.aws.put(path, url)

    def delete(self, url: str) -> None:
        self.aws.delete(url)

    def _fetch_once(self, url: str, max_bytes: int | None) -> bytes:
        """Download in one call, and to a file: on standard output, a download that restarts comes twice."""
        with scratch_folder() as scratch:
            path = scratch / "file"
            self._aws_without_retries.get("cp", url, str(path))
            require_size(path.stat().st_size, max_bytes)
            return path.read_bytes()


def _prepare_path(folder: Path, name: str) -> Path:
    """Return the path of a file in a local folder, after making the folders that lead to it."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_placeholder(folder: Path, name: str, size: int) -> None:
    """Write a file of zeros with this size, unless its name would lead out of the folder."""
    if ".." not in name.split("/"):
        with _prepare_path(folder, name).open("wb") as file:
            file.truncate(size)


def _find_few_prefixes(names: Collection[str], min_length: int) -> tuple[str, ...]:
    """Cut the names to the greatest length at which only a few differ, and return those prefixes."""

    def count_prefixes(length: int) -> int:
        return len({name[:length] for name in names})

    # The count never falls as the length grows, so a bisection finds where it passes the limit.
    longer_lengths = range(min_length + 1, max(map(len, names)) + 1)
    length = min_length + bisect.bisect(longer_lengths, _MAX_INCLUDE_PATTERNS, key=count_prefixes)
    return tuple(sorted({name[:length] for name in names}))
