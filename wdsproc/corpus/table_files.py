"""Opening the file of a table, which may be compressed with gzip."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError, UsageError
from wdsproc.core.text import ENCODING_ADVICE, NotTextError, text_stream


@contextmanager
def open_table(path: str) -> Iterator[Any]:
    """Open a table as a binary file of its unpacked bytes. A failure to read it becomes a UsageError."""
    try:
        with _BoundedGzip(path) if path.lower().endswith(".gz") else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def open_text(path: str, named: str | None, shown: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Open a table as a `text_stream`. A NotTextError becomes a UsageError that calls the file `shown`."""
    try:
        with open_table(path) as file, text_stream(file, named) as text:
            yield text
    except NotTextError as error:
        raise UsageError(f"{shown or path}, {error}: {ENCODING_ADVICE}") from error


class _BoundedGzip(gzip.GzipFile):
    """A gzip file that stops its reader once it has given more than a file of its size may hold."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "rb")
        self._max_bytes = limits.max_unpacked_bytes(os.path.getsize(path))

    def read(self, size: int | None = -1) -> bytes:
        return self._within_limit(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._within_limit(super().read1(size))

    def _within_limit(self, data: bytes) -> bytes:
        if self.tell() > self._max_bytes:
            raise OverLimitError(
                f"{self.name} unpacks to more than {limits.describe_unpacked_limit()}; "
                "if that is right, gunzip it first"
            )
        return data
