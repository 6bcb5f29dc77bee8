"""The backend of `gs://` and `az://`, through fsspec. Each file system finds its credentials by itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from wdsproc.core.errors import TransferError, first_line, require
from wdsproc.storage.backend import Download, FileInfo, FolderBackend, make_chunk_reader
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.sources import Source, redact

T = TypeVar("T")

_PACKAGE_BY_SCHEME = {"gs": "gcsfs", "az": "adlfs"}
_RANGE_BYTES = 16 << 20
_PERMANENT_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class Cloud(FolderBackend):
    """Reads and writes Google Cloud Storage and Azure Blob Storage."""

    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        """Read the file in ranges of bytes, each of which is retried by itself."""
        url = source.url
        size, stamp = self.size(url)
        position = 0

        def read_next_range() -> bytes:
            nonlocal position
            if position >= size:
                return b""
            end = min(position + _RANGE_BYTES, size)
            data = self._call(url, lambda filesystem: filesystem.cat_file(url, start=position, end=end))
            position += len(data)
            return data

        def check_unchanged() -> None:
            # Only a file of several ranges can have been put together from two versions.
            if size > _RANGE_BYTES and self.size(url) != (size, stamp):
                raise TransferError("it was replaced while it was being read")

        yield Download(make_chunk_reader(read_next_range), size=size, stamp=stamp, check_end=check_unchanged)

    def size(self, url: str) -> tuple[int, str]:
        details = self._call(url, lambda filesystem: filesystem.info(url))
        if details["type"] != "file":
            raise TransferError("it is no file", missing=True)
        return _make_file_info(details)

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        scheme = prefix.partition("://")[0]
        folder = prefix.rpartition("/")[0]
        try:
            entries = self._call(prefix, lambda filesystem: _list_folder(filesystem, folder, recursive))
        except TransferError as error:
            if error.missing:
                return {}
            raise
        listing = {}
        for name, details in entries.items():
            url = f"{scheme}://{name}"
            if details["type"] == "file" and url.startswith(prefix) and not url.endswith("/"):
                listing[url] = _make_file_info(details)
        return listing

    def put(self, path: str, url: str) -> None:
        self._call(url, lambda filesystem: filesystem.put_file(path, url))

    def delete(self, url: str) -> None:
        def delete_if_present(filesystem: Any) -> None:
            if filesystem.exists(url):
                filesystem.rm_file(url)

        self._call(url, delete_if_present)

    def _call(self, url: str, operation: Callable[[Any], T]) -> T:
        """Run `operation` on the fsspec file system of `url`, with retries, and translate its errors."""
        scheme = url.partition("://")[0]
        # With this feature on, gcsfs also talks gRPC, which does not survive the fork of a worker.
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        require(_PACKAGE_BY_SCHEME[scheme], extra=scheme, purpose=f"{scheme}://")
        import fsspec

        def attempt() -> T:
            try:
                filesystem = fsspec.filesystem(scheme)
                filesystem.invalidate_cache()
                return operation(filesystem)
            except Exception as error:  # Each service's client has errors of its own.
                status = getattr(error, "status_code", None) or getattr(error, "code", None)
                raise TransferError(
                    redact(f"{url}: {first_line(error)}"),
                    permanent=isinstance(error, (PermissionError, ValueError))
                    or status in _PERMANENT_STATUSES,
                    missing=isinstance(error, FileNotFoundError),
                ) from None

        return call_with_retries(attempt, self.transfer.retries)


def _list_folder(filesystem: Any, folder: str, recursive: bool) -> dict[str, dict[str, Any]]:
    """Return fsspec's details of each entry of the folder, by its address without the scheme."""
    # Even with a depth, the `find` of gcsfs and of adlfs fetches all that lies below.
    if not recursive:
        return {details["name"]: details for details in filesystem.ls(folder, detail=True)}
    entries = filesystem.find(folder, detail=True)
    if not isinstance(entries, dict):  # adlfs gives a list if `folder` is a file.
        return {}
    return entries


def _make_file_info(details: dict[str, Any]) -> FileInfo:
    stamp = details.get("generation") or details.get("etag") or details.get("last_modified")
    return FileInfo(size=int(details["size"]), stamp=str(stamp).strip('"'))
