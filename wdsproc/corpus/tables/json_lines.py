"""Reading a table that has one JSON object on each line."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

from wdsproc.core import limits
from wdsproc.core.errors import DataError, OverLimitError, UsageError
from wdsproc.corpus.tables.lines import (
    LINES_TO_RECOGNIZE,
    Line,
    is_blank,
    read_lines_within_limits,
    skip_blank_lines,
)
from wdsproc.corpus.tables.opening import open_text
from wdsproc.corpus.tables.records import Record
from wdsproc.samples import fields


def parse_json_lines(lines: Iterable[Line]) -> Iterator[Record]:
    """Yield a record for each line that is not blank. A line that is no JSON object has a fault."""
    for number, line in lines:
        if is_blank(line):
            continue
        try:
            value = _parse_line(line)
        except DataError as error:
            yield Record(number, {}, fault=f"it is not one JSON object on one line: {error.detail}")
            continue
        if isinstance(value, dict):
            yield Record(number, value)
        else:
            yield Record(number, {}, fault="it is not a JSON object")


def _parse_line(line: str) -> Any:
    """Parse a line as `fields.parse_json` does, but with msgspec where that can, as it is quicker."""
    if line.count("[") + line.count("{") <= limits.JSON_DEPTH:
        try:
            return msgspec.json.decode(line)
        except ValueError:  # msgspec refuses NaN and half a surrogate pair, which Python writes.
            pass
    return fields.parse_json(line)


def read_first_object(path: str) -> dict[str, Any]:
    """Return the first object of a file that may be JSON lines, or an empty dict if it is something else.

    Layouts recognize their manifests by this. A wrong encoding is no obstacle here, or such a table would be
    passed over rather than refused.
    """
    try:
        with open_text(path, encoding=None) as text:
            lines = skip_blank_lines(read_lines_within_limits(text, path))
            for record in parse_json_lines(islice(lines, LINES_TO_RECOGNIZE)):
                if record.values:
                    return record.values
    except OverLimitError:
        # A `.json` beside a corpus can be any document on one line. A `.jsonl` may list samples, and
        # to pass over it would lose them in silence.
        if ".jsonl" in os.path.basename(path).lower():
            raise
    except UsageError:
        pass
    return {}
