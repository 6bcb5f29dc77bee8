"""Text tables as people and spreadsheets save them, read into records."""

import csv
import io
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import DataError, OverLimitError, UsageError
from wdsproc.core.text import require_text
from wdsproc.corpus.table_files import open_text
from wdsproc.samples import fields

Line = tuple[int, str]
_LINES_TO_RECOGNIZE = 50
_DELIMITERS = "\t,;|"
_NOT_BLANK = re.compile(r'[^\s,;|"`\x1a]')
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_FILE_OR_NONE = re.compile(r"^$|\w\.\w{2,4}$")
_BROKEN = "line {} is no row, so its {} cell may {} there; remove the line break"


@dataclass(frozen=True)
class Record:
    """With a `fault`, `values` holds what could be made out, if anything."""

    line: int
    values: dict[str, Any]
    fault: str | None = None


@dataclass(frozen=True)
class Heading:
    """`quoting` is False for fairseq's tables, in which a quotation mark is a character like any other."""

    line: int
    cells: list[str]
    delimiter: str
    quoting: bool


def read_lines(path: str, named: str | None) -> Iterator[Line]:
    """Yield a file's lines with their ends, numbered from 1. `named` is the value of `--encoding`.

    Raises UsageError at the first line that is not text, by the rule in `core.text`.
    """
    with open_text(path, named) as text:
        for number, line in _lines_within_limits(text, path):
            require_text(line, text.encoding, first_line=number)
            yield number, line.removeprefix("\ufeff")  # files that were joined keep their marks


def _lines_within_limits(text: io.TextIOWrapper, path: str) -> Iterator[Line]:
    """Yield the numbered lines of a file, but never read more of one line than a row may hold."""
    read_line = partial(text.readline, limits.ROW_LENGTH + 1)
    last_filled = 0
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > limits.ROW_LENGTH:
            raise OverLimitError(
                f"{path}, line {number}: it is longer than the limit of {limits.ROW_LENGTH:,} characters; "
                "a table has each row on a line of its own"
            )
        # Each value follows one of these characters, which can be counted without parsing the line.
        if len(line) > limits.ROW_VALUES and sum(map(line.count, ",[{")) > limits.ROW_VALUES:
            raise OverLimitError(
                f"{path}, line {number}: it has more than the limit of {limits.ROW_VALUES:,} values; "
                "a table has each row on a line of its own"
            )
        if _NOT_BLANK.search(line):
            last_filled = number
        elif number - last_filled > limits.BLANK_LINES:
            raise OverLimitError(
                f"{path}, line {last_filled + 1}: more than the limit of {limits.BLANK_LINES:,} blank lines "
                "follow one another from here; remove them"
            )
        yield number, line


def first_character(path: str, named: str | None) -> str:
    """Return the first character that is not white space, without reading a line that may be very long."""
    with open_text(path, named) as text:
        return text.read(1 << 16).lstrip()[:1]


def is_blank(line: str) -> bool:
    return not _NOT_BLANK.search(line)


def json_records(lines: Iterable[Line]) -> Iterator[Record]:
    for number, line in lines:
        if is_blank(line):
            continue
        try:
            value = fields.parse_json(line)
        except DataError as error:
            yield Record(number, {}, f"it is not one JSON object on one line: {error.detail}")
            continue
        if isinstance(value, dict):
            yield Record(number, value)
        else:
            yield Record(number, {}, "it is not a JSON object")


def top_lines(lines: Iterable[Line]) -> list[Line]:
    """Return the first lines that are not blank, enough to recognize a table by."""
    top = []
    length = 0
    for number, line in _filled(lines):
        top.append((number, line))
        length += len(line)
        if len(top) == _LINES_TO_RECOGNIZE or length > limits.ROW_LENGTH:
            break
    return top


def first_object(path: str) -> dict[str, Any]:
    """Return the first object of a file that may be JSON lines, or an empty one if it is something else.

    A wrong encoding is no obstacle here, or such a table would be passed over rather than refused.
    """
    try:
        with open_text(path, None) as text:
            lines = _filled(_lines_within_limits(text, path))
            for record in json_records(islice(lines, _LINES_TO_RECOGNIZE)):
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


def _filled(lines: Iterable[Line]) -> Iterator[Line]:
    return ((number, line) for number, line in lines if not is_blank(line))


def pairs(lines: Iterable[Line]) -> Iterator[tuple[int, str, str]]:
    """Of lines that hold a name, white space and a value: the line's number, and those two."""
    for number, line in lines:
        if words := line.strip().strip("\x1a").split(None, 1):
            yield number, words[0], "".join(words[1:])


def find_column(columns: Iterable[str], *wanted: str) -> str | None:
    """The column that is the first of `wanted`, whatever its case and whatever separates its words."""
    return _first_of(tuple(columns), wanted)


@lru_cache(4096)  # every row of a table asks again
def _first_of(columns: tuple[str, ...], wanted: tuple[str, ...]) -> str | None:
    known = {_bare(column): column for column in reversed(columns)}
    return next((known[_bare(name)] for name in wanted if _bare(name) in known), None)


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()


def find_header(
    lines: Sequence[Line], names_audio: Callable[[list[str]], bool], is_csv: bool
) -> Heading | None:
    """The first line that names an audio column. One with several cells wins, as a title has but one."""
    found = []
    for number, line in lines:
        for delimiter in _DELIMITERS:
            try:
                cells = [cell.strip() for cell in next(csv.reader([line], **_dialect(delimiter)), [])]
            except csv.Error:
                continue
            if names_audio(cells):
                found.append(Heading(number, cells, delimiter, is_csv or delimiter != "\t" or '"' in line))
    several = [header for header in found if sum(map(bool, header.cells)) > 1]
    return next(iter(several or found), None)


def table_records(
    lines: Iterable[Line], header: Heading, path: str, audio: Sequence[str], is_file: Callable[[str], bool]
) -> Iterator[Record]:
    """That a cell of the `audio` columns names a file tells a row from a piece of some cell's text."""
    names = [_column_name(cell) for cell in header.cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{path}, line {header.line}: two columns are named {repeated[0]}; rename one")
    width = max(number for number, name in enumerate(names, 1) if name)

    places = [header.cells.index(column) for column in audio]
    # A line break in the first or the last column leaves a row that looks whole.
    text_first, text_last = 0 not in places and names[0].lower() != "id", width - 1 not in places

    def is_row(cells: list[str]) -> bool:
        return any(is_file(cells[place].strip().strip('"')) for place in places if place < len(cells))

    held, stray = None, None  # until the next line shows whether its last cell goes on there
    body = (line for line in lines if line[0] > header.line)
    for number, raw, fault in _rows(body, header, path, is_row):
        cells = [cell.strip() for cell in raw]
        if not fault and (is_blank("".join(cells)) or cells == header.cells):  # joined tables repeat it
            continue
        if stray and text_first:
            fault = fault or _BROKEN.format(stray, "first", "begin")
        like_row = len(cells) == width and any(_FILE_OR_NONE.search(cells[place]) for place in places)
        stray = None if like_row or is_row(cells) else number
        if stray and text_last and held and not held.fault:
            held = replace(held, fault=_BROKEN.format(stray, "last", "go on"))
        if not fault and (len(cells) < width or any(cells[len(names) :])):
            fault = f"it has {len(cells)} cells where the header has {len(names)}"
            if header.quoting and len(cells) > width:
                fault += f"; put text that holds {header.delimiter!r} in quotation marks"
        named = enumerate(zip(names, cells, strict=False), 1)
        values = {name or f"column_{n}": cell for n, (name, cell) in named if name or cell}
        if held:
            yield held
        held = Record(number, values, fault)
    if held:
        yield held


def _column_name(cell: str) -> str:
    """`TGT_TEXT` and `Tgt Text` are `tgt_text`, but `enA.url` has its case on purpose."""
    recased = cell != cell.lower() and cell in (cell.upper(), cell.title(), cell.capitalize())
    return re.sub(r"\s+", "_", cell.lower()) if recased else cell


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _bare_cells(line: str, delimiter: str) -> list[str]:
    cells = line.rstrip("\r\n").split(delimiter)
    # A spreadsheet wraps a cell that has quotation marks, and doubles them. No transcript looks so.
    wrapped = (_QUOTED.fullmatch(cell) if '""' in cell[1:-1] else None for cell in cells)
    return [m[1].replace('""', '"') if m else cell for m, cell in zip(wrapped, cells, strict=True)]


def _rows(
    lines: Iterator[Line], header: Heading, path: str, is_row: Callable[[list[str]], bool]
) -> Iterator[tuple[int, list[str], str | None]]:
    """A quoted cell may span lines, but never take in another row: the lines that it would are read again.

    Between tabs or bars, quotation marks that do not pair up are text. Elsewhere they cost their own line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_LENGTH))
    again: deque[Line] = deque()
    taken: list[Line] = []
    delimiter = header.delimiter

    def feed() -> Iterator[str]:
        yield taken[0][1]
        rows = int(is_row(taken[0][1].split(delimiter)))
        length = len(taken[0][1])
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            if (rows := rows + is_row(line[1].split(delimiter))) > 1:
                raise csv.Error(f"they would take in the row on line {line[0]}")
            length += len(line[1])
            if len(taken) > limits.ROW_LINES or length > limits.ROW_LENGTH:
                raise OverLimitError(
                    f"{path}, line {taken[0][0]}: a quoted cell makes this row longer than the limit of "
                    f"{limits.ROW_LINES:,} lines or {limits.ROW_LENGTH:,} characters; "
                    "close its quotation marks"
                )
            yield line[1]

    while first := again.popleft() if again else next(lines, None):
        taken[:], (number, text) = [first], first
        if '"' not in text:
            yield number, text.split(delimiter), None
            continue
        try:
            cells, fault = next(csv.reader(feed(), strict=True, **_dialect(delimiter))), None
        except csv.Error as error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _bare_cells(text, delimiter)
            fault = f'its quotation marks do not pair up ({error}); inside a quoted cell, write " as ""'
        if not header.quoting and len(taken) == 1:
            cells = _bare_cells(text, delimiter)
        yield number, [cell.replace("\r\n", "\n") for cell in cells], fault if delimiter in ",;" else None
