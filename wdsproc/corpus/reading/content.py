"""The content that is read for one row, and reading local files with errors that reject just that row."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import DataError


@dataclass
class Content:
    """The bytes and the metadata of one row.

    Attributes:
        members: The bytes of the sample's members by field, as in `{"wav": ..., "txt": ...}`.
        metadata: What is to go into the sample's JSON.
        inner_samples: The samples of a row that turns out to hold several. The row itself then has no
            members.
    """

    members: dict[str, bytes]
    metadata: dict[str, Any] = field(default_factory=dict)
    inner_samples: Sequence["Content"] = ()


def stat_file(path: str) -> os.stat_result:
    """Return the status of a regular file. Raise DataError if the path is missing or is something else."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise DataError("bad_row", f"{path} does not exist") from None
    except (OSError, ValueError) as error:
        raise _unreadable_error(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise DataError("bad_row", f"{path} is not a file")
    return status


def version_of_file(status: os.stat_result) -> tuple[int, int]:
    """Return a file's size and its time of change, by which a rerun tells whether the file has changed."""
    return status.st_size, status.st_mtime_ns


def read_file(path: str, offset: int = 0, length: int | None = None) -> bytes:
    """Read a file or a part of it. Raise DataError if that fails, or if it is too large for a member."""
    try:
        with open(path, "rb") as file:
            if length is None:
                length = os.fstat(file.fileno()).st_size
            if length > limits.MEMBER_BYTES:
                raise DataError("over_limit", f"{path} is larger than {limits.MEMBER_BYTES >> 30} GiB")
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError) as error:
        raise _unreadable_error(path, error) from error


def _unreadable_error(path: str, error: Exception) -> DataError:
    cause = getattr(error, "strerror", None) or error
    return DataError("bad_row", f"cannot read {path}: {cause}")
