"""One row of a table in any form, and finding a column whose name may be spelled in many ways."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Record:
    """One row of a table, before any meaning is given to its cells.

    Attributes:
        line: The number by which the user finds the row: its first line, or else its position.
        values: The cells by column. For a bad row, this holds what could be made out, if anything.
        fault: Why the row is bad, if it is.
    """

    line: int
    values: dict[str, Any]
    fault: str | None = None


def find_column(columns: Iterable[str], *wanted: str) -> str | None:
    """Return the column that has the first of the `wanted` names, or None if there is no such column.

    Case and the separators between words are ignored, so `file_name` finds a column `File Name`.
    """
    return _find_column_cached(tuple(columns), wanted)


@lru_cache(4096)  # Every row of a table asks the same questions again.
def _find_column_cached(columns: tuple[str, ...], wanted: tuple[str, ...]) -> str | None:
    columns_by_name: dict[str, str] = {}
    for column in columns:
        columns_by_name.setdefault(_normalize_name(column), column)
    for name in map(_normalize_name, wanted):
        if name in columns_by_name:
            return columns_by_name[name]
    return None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()
