"""What every source gives: rows that are cheap to list, and are read only if their shard is written."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from wdsproc.core import limits
from wdsproc.core.errors import DataError
from wdsproc.corpus.utterances import Utterance


@dataclass
class Content:
    """A sample's members by field, and what is to go into its JSON.

    A row that turns out to hold several samples has them in `more`.
    """

    members: dict[str, bytes]
    metadata: dict[str, Any] = field(default_factory=dict)
    more: Sequence["Content"] = ()


@dataclass(frozen=True)
class Row:
    """`name` is what the key is made from, and `place` says where the user finds the row.

    `size` is about how many bytes it holds, or None if it is known to be bad. `version` changes when
    its content may have. `load` raises DataError. A recording that is to be cut has `pieces`, and one
    that is to be cut only if it is longer has its `stated` length. The name of a row that `is_numbered`
    is only its number in the source, which shifts when rows come before it.
    """

    name: str
    place: str
    split: str
    size: int | None
    version: Any
    load: Callable[[], Content]
    pieces: Sequence[Utterance] = ()
    stated: float | None = None
    is_numbered: bool = False


def bad_row(name: str, place: str, split: str, detail: str, code: str = "bad_row") -> Row:
    return Row(name, place, split, None, (place, detail), partial(_refuse, code, detail))


def _refuse(code: str, detail: str) -> NoReturn:
    raise DataError(code, detail)


def file_versions(paths: Iterable[str]) -> list[tuple[int, int]]:
    """Each file's size and time of change."""
    versions = []
    for path in paths:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            raise DataError("bad_row", f"{path} does not exist") from None
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from error
        if not os.path.isfile(path):
            raise DataError("bad_row", f"{path} is not a file")
        versions.append((status.st_size, status.st_mtime_ns))
    return versions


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
