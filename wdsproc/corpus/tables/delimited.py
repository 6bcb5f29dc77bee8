"""Reading CSV, TSV and similar tables, as people and spreadsheets really save them.

The aim is that one bad row costs only that row, and that no row gets a wrong or a cut text in silence.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError, UsageError
from wdsproc.corpus.tables.lines import Line, is_blank
from wdsproc.corpus.tables.records import Record

_DELIMITERS = "\t,;|"
_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"')
_EMPTY_OR_FILE_NAME = re.compile(r"^$|\w\.\w{2,4}$")
_LINE_BREAK_FAULT = "line {} is no row, so its {} cell may {} there; remove the line break"


@dataclass(frozen=True)
class Header:
    """The header of a table, and the way in which its rows are written.

    Attributes:
        line: The header's line number. It is 0 if the names of the columns do not come from the file.
        cells: The names of the columns, as they are written.
        uses_quotes: False for tables such as fairseq's, in which a quotation mark is ordinary text.
    """

    line: int
    cells: list[str]
    delimiter: str
    uses_quotes: bool


def find_header(lines: Sequence[Line], is_header: Callable[[list[str]], bool], is_csv: bool) -> Header | None:
    """Try each line with each delimiter, and return the first header whose cells `is_header` accepts.

    A header of several cells wins over a header of one cell, which may be just a title above the table.
    """
    candidates = []
    for number, line in lines:
        for delimiter in _DELIMITERS:
            try:
                raw_cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            cells = [cell.strip() for cell in raw_cells]
            if is_header(cells):
                uses_quotes = is_csv or delimiter != "\t" or '"' in line
                header = Header(line=number, cells=cells, delimiter=delimiter, uses_quotes=uses_quotes)
                candidates.append(header)
    for header in candidates:
        filled_cells = [cell for cell in header.cells if cell]
        if len(filled_cells) > 1:
            return header
    return candidates[0] if candidates else None


def parse_delimited(
    lines: Iterable[Line],
    header: Header,
    shown_path: str,
    audio_columns: Sequence[str],
    names_recording: Callable[[str], bool],
) -> Iterator[Record]:
    """Yield a record for each row below the header.

    A line is known to be a row if its cell in one of the `audio_columns` names a recording. Any other line is
    a stray line: it may be a part of some cell's text, which a bare line break has cut off.
    """
    names = _name_columns(header, shown_path)
    # A spreadsheet may save empty columns after the last one that has a name.
    width = max(position for position, name in enumerate(names, 1) if name)
    audio_positions = [header.cells.index(column) for column in audio_columns]
    # A line break in the first or the last column leaves a row that looks whole, beside a stray line.
    may_begin_with_text = 0 not in audio_positions and names[0].lower() != "id"
    may_end_with_text = width - 1 not in audio_positions

    def is_row(cells: list[str]) -> bool:
        for position in audio_positions:
            if position < len(cells) and names_recording(cells[position].strip().strip('"')):
                return True
        return False

    body = (line for line in lines if line[0] > header.line)
    pending = None  # A record waits here until the next line shows whether its last cell goes on there.
    stray_line = None
    for number, raw_cells, fault in _CellSplitter(body, header, shown_path, is_row):
        cells = [cell.strip() for cell in raw_cells]
        # Tables that were joined end to end repeat their header.
        if not fault and (is_blank("".join(cells)) or cells == header.cells):
            continue
        if stray_line and may_begin_with_text and not fault:
            fault = _LINE_BREAK_FAULT.format(stray_line, "first", "begin")

        looks_like_row = len(cells) == width and any(
            _EMPTY_OR_FILE_NAME.search(cells[position]) for position in audio_positions
        )
        stray_line = None if looks_like_row or is_row(cells) else number
        if stray_line and may_end_with_text and pending and not pending.fault:
            pending = replace(pending, fault=_LINE_BREAK_FAULT.format(stray_line, "last", "go on"))

        if not fault and (len(cells) < width or any(cells[len(names) :])):
            fault = f"it has {len(cells)} cells where the header has {len(names)}"
            if header.uses_quotes and len(cells) > width:
                fault += f"; put text that holds {header.delimiter!r} in quotation marks"
        values = {}
        for position, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            if name:
                values[name] = cell
            elif cell:
                values[f"column_{position}"] = cell
        if pending:
            yield pending
        pending = Record(number, values, fault)
    if pending:
        yield pending


def _name_columns(header: Header, shown_path: str) -> list[str]:
    """Return the names under which the columns are stored. Raise UsageError if two are the same.

    `TGT_TEXT` and `Tgt Text` both become `tgt_text`, but a name such as `enA.url` has its case on purpose.
    """
    names = []
    for cell in header.cells:
        is_recased = cell != cell.lower() and cell in (cell.upper(), cell.title(), cell.capitalize())
        if is_recased:
            names.append(re.sub(r"\s+", "_", cell.lower()))
        else:
            names.append(cell)
    for name in names:
        if name and names.count(name) > 1:
            raise UsageError(f"{shown_path}, line {header.line}: two columns are named {name}; rename one")
    return names


class _CellSplitter:
    """Splits the lines of a table into the cells of its rows.

    A quoted cell may span lines, but it may never take in another row. If it would, its quotation marks do
    not pair up, and the lines after its first are read again as rows of their own. Between tabs or bars,
    such quotation marks are just text. Between commas or semicolons, they make their own line a bad row.
    """

    def __init__(
        self, lines: Iterator[Line], header: Header, shown_path: str, is_row: Callable[[list[str]], bool]
    ) -> None:
        self._lines = lines
        self._header = header
        self._shown_path = shown_path
        self._is_row = is_row
        self._lines_to_read_again: deque[Line] = deque()

    def __iter__(self) -> Iterator[tuple[int, list[str], str | None]]:
        """Yield `(number of the first line, cells, fault)` for each row."""
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_LENGTH))
        delimiter = self._header.delimiter
        for number, text in self._remaining_lines():
            if '"' not in text:
                yield number, text.split(delimiter), None
                continue
            row_lines = [(number, text)]
            fault = None
            try:
                parser = csv.reader(
                    self._feed_parser(row_lines), strict=True, delimiter=delimiter, skipinitialspace=True
                )
                cells = next(parser)
            except csv.Error as error:
                self._lines_to_read_again.extendleft(reversed(row_lines[1:]))
                cells = _split_unquoted(text, delimiter)
                if delimiter in ",;":
                    fault = f"its quotation marks do not pair up ({error}); "
                    fault += 'inside a quoted cell, write " as ""'
            else:
                if not self._header.uses_quotes and len(row_lines) == 1:
                    cells = _split_unquoted(text, delimiter)
            yield number, [cell.replace("\r\n", "\n") for cell in cells], fault

    def _remaining_lines(self) -> Iterator[Line]:
        """Yield the lines that no row has taken. Several of these generators can take turns."""
        while True:
            if self._lines_to_read_again:
                yield self._lines_to_read_again.popleft()
                continue
            line = next(self._lines, None)
            if line is None:
                return
            yield line

    def _feed_parser(self, row_lines: list[Line]) -> Iterator[str]:
        """Yield a row's first line, and then as many further lines as the CSV parser asks for.

        Each further line is appended to `row_lines`. Raise csv.Error if two of the lines look like rows.
        """
        first_number, first_text = row_lines[0]
        yield first_text
        delimiter = self._header.delimiter
        has_seen_row = self._is_row(first_text.split(delimiter))
        length = len(first_text)
        for number, text in self._remaining_lines():
            row_lines.append((number, text))
            if self._is_row(text.split(delimiter)):
                if has_seen_row:
                    raise csv.Error(f"they would take in the row on line {number}")
                has_seen_row = True
            length += len(text)
            if len(row_lines) > limits.ROW_LINES or length > limits.ROW_LENGTH:
                raise OverLimitError(
                    f"{self._shown_path}, line {first_number}: a quoted cell makes this row longer than the "
                    f"limit of {limits.ROW_LINES:,} lines or {limits.ROW_LENGTH:,} characters; "
                    "close its quotation marks"
                )
            yield text


def _split_unquoted(line: str, delimiter: str) -> list[str]:
    """Split a line at every delimiter, and keep its quotation marks as text.

    A spreadsheet wraps a cell that has quotation marks in further ones, and doubles the inner ones. No
    transcript looks like that, so such a cell is unwrapped.
    """
    cells = line.rstrip("\r\n").split(delimiter)
    for position, cell in enumerate(cells):
        if '""' in cell[1:-1]:
            wrapped = _QUOTED_CELL.fullmatch(cell)
            if wrapped:
                cells[position] = wrapped[1].replace('""', '"')
    return cells
