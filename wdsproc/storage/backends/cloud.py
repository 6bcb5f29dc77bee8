"""`gs://` and `az://`, through fsspec. Each filesystem finds its credentials in its own way."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from wdsproc.core.errors import TransferError, first_line, require
from wdsproc.storage.backend import Download, FileInfo, FolderBackend, reader_of
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source, redact

_PACKAGES = {"gs": "gcsfs", "az": "adlfs"}
_RANGE_BYTES = 16 << 20


class Cloud(FolderBackend):
    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        """In ranges, each of which is retried by itself."""
        (size, stamp), position = self.size(source.url), 0

        def next_range() -> bytes:
            nonlocal position
            if position >= size:
                return b""
            span = {"start": position, "end": min(position + _RANGE_BYTES, size)}
            data = self._call(source.url, lambda fs: fs.cat_file(source.url, **span))
            position += len(data)
            return data

        def check_unchanged() -> None:
            if size > _RANGE_BYTES and self.size(source.url) != (size, stamp):
                raise TransferError("it was replaced while it was being read")

        yield Download(reader_of(next_range), size, stamp, check_unchanged)

    def size(self, url: str) -> tuple[int, str]:
        info = self._call(url, lambda fs: fs.info(url))
        if info["type"] != "file":
            raise TransferError("it is no file", missing=True)
        return _entry(info)

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        scheme, folder = prefix.partition("://")[0], prefix.rpartition("/")[0]

        def describe(filesystem: Any) -> dict[str, Any]:
            # Even with a depth, the `find` of gcsfs and of adlfs fetches all that lies below.
            if not recursive:
                return {info["name"]: info for info in filesystem.ls(folder, detail=True)}
            found = filesystem.find(folder, detail=True)
            return found if isinstance(found, dict) else {}  # adlfs gives a list if `folder` is a file

        try:
            found = self._call(prefix, describe)
        except TransferError as error:
            if error.missing:
                return {}
            raise
        files = {f"{scheme}://{name}": info for name, info in found.items() if info["type"] == "file"}
        return {url: _entry(info) for url, info in files.items() if url.startswith(prefix) and url[-1] != "/"}

    def put(self, path: str, url: str) -> None:
        self._call(url, lambda fs: fs.put_file(path, url))

    def delete(self, url: str) -> None:
        self._call(url, lambda fs: fs.exists(url) and fs.rm_file(url))

    def _call(self, url: str, call: Callable[[Any], Any]) -> Any:
        scheme = url.partition("://")[0]
        # With that, gcsfs also talks gRPC, which does not survive the fork of a loader worker.
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        require(_PACKAGES[scheme], scheme, f"{scheme}://")
        import fsspec

        def attempt() -> Any:
            try:
                filesystem = fsspec.filesystem(scheme)
                filesystem.invalidate_cache()
                return call(filesystem)
            except Exception as error:  # each service's client has errors of its own
                status = getattr(error, "status_code", None) or getattr(error, "code", None)
                lasting = isinstance(error, (PermissionError, ValueError)) or status in (400, 401, 403)
                missing = isinstance(error, FileNotFoundError)
                raise TransferError(redact(f"{url}: {first_line(error)}"), lasting, missing) from None

        return retried(attempt, self.transfer.retries)


def _entry(info: dict[str, Any]) -> FileInfo:
    stamp = info.get("generation") or info.get("etag") or info.get("last_modified")
    return FileInfo(int(info["size"]), str(stamp).strip('"'))
