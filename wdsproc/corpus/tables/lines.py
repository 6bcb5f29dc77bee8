"""Reading the lines of a table, with limits that keep a wrong or damaged file from filling the memory."""

import io
import re
from collections.abc import Iterable, Iterator
from functools import partial

from wdsproc.core import limits
from wdsproc.core.errors import OverLimitError
from wdsproc.core.text import require_text
from wdsproc.corpus.tables.opening import open_text

Line = tuple[int, str]
"""A line's number, counted from 1, and its text with the line's end."""

LINES_TO_RECOGNIZE = 50
# A spreadsheet saves an empty row as bare delimiters and quotation marks, and DOS ends a file with \x1a.
_NOT_BLANK = re.compile(r'[^\s,;|"`\x1a]')
_CHARACTERS_TO_PEEK = 1 << 16


def read_lines(path: str, encoding: str | None) -> Iterator[Line]:
    """Yield the numbered lines of a file. `encoding` is the value of `--encoding`.

    Raise UsageError at the first line that is not text, by the rule in `core.text`.
    """
    with open_text(path, encoding) as text:
        for number, line in read_lines_within_limits(text, path):
            require_text(line, text.encoding, first_line=number)
            # Files that were joined end to end keep their byte-order marks.
            yield number, line.removeprefix("\ufeff")


def read_lines_within_limits(text: io.TextIOWrapper, path: str) -> Iterator[Line]:
    """Yield the numbered lines of an open file, but never read more of one line than a row may hold."""
    read_line = partial(text.readline, limits.ROW_LENGTH + 1)
    last_filled_line = 0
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
            last_filled_line = number
        elif number - last_filled_line > limits.BLANK_LINES:
            raise OverLimitError(
                f"{path}, line {last_filled_line + 1}: more than the limit of {limits.BLANK_LINES:,} blank "
                "lines follow one another from here; remove them"
            )
        yield number, line


def read_first_character(path: str, encoding: str | None) -> str:
    """Return the first character that is not white space, without reading a line that may be very long."""
    with open_text(path, encoding) as text:
        return text.read(_CHARACTERS_TO_PEEK).lstrip()[:1]


def is_blank(line: str) -> bool:
    """Tell whether a line has nothing but white space, delimiters and quotation marks."""
    return not _NOT_BLANK.search(line)


def skip_blank_lines(lines: Iterable[Line]) -> Iterator[Line]:
    return ((number, line) for number, line in lines if not is_blank(line))


def take_first_lines(lines: Iterable[Line]) -> list[Line]:
    """Return the first lines that are not blank, enough to recognize a table by."""
    first_lines = []
    total_length = 0
    for number, line in skip_blank_lines(lines):
        first_lines.append((number, line))
        total_length += len(line)
        if len(first_lines) == LINES_TO_RECOGNIZE or total_length > limits.ROW_LENGTH:
            break
    return first_lines


def split_name_and_value(lines: Iterable[Line]) -> Iterator[tuple[int, str, str]]:
    """Yield `(line number, name, value)` for lines such as Kaldi's `utt1 hello there`.

    The name is the line's first word, and the value is all the rest, which may be empty.
    """
    for number, line in lines:
        parts = line.strip().strip("\x1a").split(maxsplit=1)
        if len(parts) == 2:
            yield number, parts[0], parts[1]
        elif parts:
            yield number, parts[0], ""
