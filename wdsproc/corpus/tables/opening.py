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
def open_text(path: str, encoding: str | None, shown_path: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Open a table as a `text_stream`. `encoding` is the value of `--encoding`.

    A NotTextError inside the block becomes a UsageError, which calls the file `shown_path` if that is given.
    """
    try:
        with _open_unpacked(path) as file, text_stream(file, encoding) as text:
            yield text
    except NotTextError as error:
        raise UsageError(f"{shown_path or path}, {error}: {ENCODING_ADVICE}") from error


@contextmanager
def _open_unpacked(path: str) -> Iterator[Any]:
    """Open a table as a binary file of its unpacked bytes. A failure to read it becomes a UsageError."""
    try:
        if path.lower().endswith(".gz"):
            with _BoundedGzip(path) as unpacked_file:
                yield unpacked_file
        else:
            with open(path, "rb") as file:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {path}: {cause}") from error


class _BoundedGzip(gzip.GzipFile):
    """A gzip file that raises OverLimitError once it has given more than a file of its size may hold."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "rb")
        self._max_bytes = limits.max_unpacked_bytes(os.path.getsize(path))

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._require_within_limit()
        return data

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        self._require_within_limit()
        return data

    def _require_within_limit(self) -> None:
        if self.tell() > self._max_bytes:
            raise OverLimitError(
                f"{self.name} unpacks to more than {limits.describe_unpacked_limit()}; "
                "if that is right, gunzip it first"
            )
