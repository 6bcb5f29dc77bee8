"""Finding a table's columns of start, end, duration and channel by their names, and parsing their cells."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables.records import find_column

SECONDS = "seconds"
MILLISECONDS = "milliseconds"
SAMPLES = "samples"

# A column's name is a word such as `start` and one of these endings, which may state the column's unit.
_UNIT_BY_ENDING = {
    **dict.fromkeys(("", "_time"), None),
    **dict.fromkeys(("_s", "_sec", "_secs", "_second", "_seconds", "(s)", "(sec)", "(seconds)"), SECONDS),
    **dict.fromkeys(("_ms", "_time_ms", "(ms)"), MILLISECONDS),
    **dict.fromkeys(("_sample", "_samples"), SAMPLES),
}


def _units_by_name(*words: str) -> dict[str, str | None]:
    return {word + ending: unit for word in words for ending, unit in _UNIT_BY_ENDING.items()}


_START_NAMES = _units_by_name("start", "begin")
_END_NAMES = _units_by_name("end", "stop")
_DURATION_NAMES = _units_by_name("duration", "dur")
_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
# `1,500` may mean fifteen hundred, or one and a half.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")


class TimeColumns(NamedTuple):
    """The names of those columns that a table has, and the `unit` of start and end if the names state it."""

    start: str | None
    end: str | None
    unit: str | None
    duration: str | None
    channel: str | None


def find_time_columns(row: Mapping[str, Any]) -> TimeColumns | None:
    """Find the time columns of a row. Return None if it has no start, no end and no channel."""
    end = find_column(row, *_END_NAMES)
    start = find_column(row, *_START_NAMES)
    if end and not start:
        start = find_column(row, "offset")
    channel = find_column(row, "channel")
    if not (start or end or channel):
        return None
    stated_unit = None
    for name, unit in (_START_NAMES | _END_NAMES).items():
        if unit and find_column(row, name):
            stated_unit = unit
            break
    duration = find_column(row, *_DURATION_NAMES)
    return TimeColumns(start=start, end=end, unit=stated_unit, duration=duration, channel=channel)


def restore_end_columns(kept_cells: dict[str, Any], all_cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's kept cells with its end and duration, so that dropping those two changes no span.

    If the start is dropped too, the user means the row to have no span, and nothing is restored.
    """
    if len(kept_cells) == len(all_cells) or not find_column(kept_cells, "offset", *_START_NAMES):
        return kept_cells
    cells = dict(kept_cells)
    for column in (find_column(all_cells, *_END_NAMES), find_column(all_cells, *_DURATION_NAMES)):
        if column:
            cells[column] = all_cells[column]
    return cells


def units_per_second(unit: str, rate: int) -> int:
    if unit == SECONDS:
        return 1
    if unit == MILLISECONDS:
        return 1000
    return rate


def parse_span(row: Mapping[str, Any], columns: TimeColumns) -> tuple[float, float | None] | None:
    """Return the row's start and end in the table's own unit, or None if the row has neither.

    An end of None stands for the recording's end. Raise DataError if a cell is no number, or if just one of
    the two cells is empty.
    """
    times = []
    for column in (columns.start, columns.end):
        cell = row.get(column or "")
        number = _parse_number(cell)
        if number is None and cell not in (None, ""):
            raise DataError("bad_row", f"its {column} is {cell!r}, which is no time")
        times.append(number)
    start, end = times
    if start is None and end is None:
        return None
    if row.get(columns.end or "") == "" and not row.get(columns.duration or ""):
        raise DataError("bad_row", f"its {columns.end} is empty")
    if start is None and columns.start:
        raise DataError("bad_row", f"its {columns.start} is empty")
    if end == -1:  # Kaldi writes this for the end of the recording.
        end = None
    return start or 0.0, end


def parse_duration(row: Mapping[str, Any], columns: TimeColumns, rate: int) -> float | None:
    """Return the row's duration in seconds. The cell counts seconds unless its column's name has a unit."""
    column = columns.duration or ""
    number = _parse_number(row.get(column))
    if not number:
        return None
    duration_unit = SECONDS
    for name, unit in _DURATION_NAMES.items():
        if unit and find_column([column], name):
            duration_unit = unit
            break
    per_second = units_per_second(duration_unit, rate)
    if not per_second:
        return None
    return number / per_second


def parse_channel(row: Mapping[str, Any], columns: TimeColumns) -> int | None:
    """Return the row's channel, if that is a small number or a telephone's side, A or B.

    Any other cell names a broadcaster or the like, and gives None.
    """
    text = str(row.get(columns.channel or "")).removesuffix(".0")
    if text in ("A", "B"):
        return "AB".index(text)
    if re.fullmatch(r"[0-9]{1,2}", text):
        return int(text)
    return None


def _parse_number(cell: Any) -> float | None:
    """Read a cell such as `1.5`, `1,5` or `00:01:02.5`. Return None if it is no finite number."""
    if isinstance(cell, bool) or not isinstance(cell, (str, int, float)):
        return None
    text = str(cell).strip()
    clock = _CLOCK_TIME.fullmatch(text)
    if clock:
        hours, minutes, seconds = clock.groups()
        return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        return None
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
