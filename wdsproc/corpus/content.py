"""What is read of one row, and reading a local file with errors that name it."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import DataError


@dataclass
class Content:
    """A sample's members by field, and what is to go into its JSON.

    A row that turns out to hold several samples has them in `more`.
    """

    members: dict[str, bytes]
    metadata: dict[str, Any] = field(default_factory=dict)
    more: Sequence["Content"] = ()


def file_status(path: str) -> os.stat_result:
    """Raises DataError unless the path is that of a file."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise DataError("bad_row", f"{path} does not exist") from None
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError("bad_row", f"{path} is not a file")
    return status


def version_of_file(status: os.stat_result) -> tuple[int, int]:
    """Return a file's size and its time of change."""
    return status.st_size, status.st_mtime_ns


def read_file(path: str, offset: int = 0, length: int | None = None) -> bytes:
    try:
        with open(path, "rb") as file:
            length = os.fstat(file.fileno()).st_size if length is None else length
            if length > limits.MEMBER_BYTES:
                raise DataError("over_limit", f"{path} is larger than {limits.MEMBER_BYTES >> 30} GiB")
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: str, error: Exception) -> DataError:
    return DataError("bad_row", f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
