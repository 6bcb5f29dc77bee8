"""Finding which form a table has, and reading its rows as records.

These forms are tried in order:

1. Parquet, a JSON list, or JSON lines. Each row has keys of its own.
2. Delimited cells whose columns `--columns` names.
3. Delimited cells under a header.
4. A bare list such as LJSpeech's, with bars between its cells and no header.
5. fairseq's manifest.
6. Lines of a name and a text, such as Kaldi's `text`.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wdsproc.core.errors import UsageError, first_line, require
from wdsproc.corpus.tables import fairseq
from wdsproc.corpus.tables.delimited import Header, find_header, parse_delimited
from wdsproc.corpus.tables.json_lines import parse_json_lines
from wdsproc.corpus.tables.json_lists import json_items
from wdsproc.corpus.tables.lines import (
    Line,
    is_blank,
    read_first_character,
    read_lines,
    split_name_and_value,
    take_first_lines,
)
from wdsproc.corpus.tables.records import Record
from wdsproc.corpus.tables.text_columns import guess_column_names

_SKIPPED = "-"  # In `--columns`, this name leaves a column out.
_JSON_EXTENSIONS = ("json", "jsonl", "ndjson")
_SPREADSHEET_EXTENSIONS = ("csv", "tsv")
_PARQUET_BATCH_ROWS = 1024
_MAX_LINE_SHOWN = 200


@dataclass(frozen=True)
class Table:
    """One file that may be a table. The caller says how its rows name their recordings.

    Attributes:
        path: The path to open.
        shown_path: What errors call the file.
        encoding: The value of `--encoding`.
        find_audio_columns: Takes the names of columns, and returns those that name a row's recording. A line
            for which it returns any is a header.
        names_recording: Tells whether a cell names a recording, rather than being a piece of text.
        columns: The value of `--columns`.
    """

    path: str
    shown_path: str
    encoding: str | None
    find_audio_columns: Callable[[Collection[str]], list[str]]
    names_recording: Callable[[str], bool]
    columns: Sequence[str] = ()

    def read_records(self) -> Iterator[Record] | None:
        """Return the rows from the start of the file, or None if the file has none of the known forms."""
        if self._extension == "parquet":
            return self._apply_columns_flag(self._read_parquet())
        first_character = read_first_character(self.path, self.encoding)
        if first_character == "[":  # A JSON list may be one line, which is far longer than a row.
            return self._apply_columns_flag(self._read_json_list())
        if first_character == "{" or self._extension in _JSON_EXTENSIONS:
            return self._apply_columns_flag(parse_json_lines(self._read_lines()))
        if not self.first_lines:
            return iter(())
        if self.columns:
            return self._read_by_position(self.columns)
        if self.header:
            return self._read_below(self.header)
        if self.is_bare_list:
            return self._read_by_position(self._guess_columns())
        if self.fairseq_root:
            return self._read_fairseq_manifest(self.fairseq_root)
        _, line = self.first_lines[0]
        if self._extension not in _SPREADSHEET_EXTENSIONS and self.names_recording(line.split()[0]):
            return self._read_names_and_texts()
        return None

    # Recognizing the form

    @cached_property
    def first_lines(self) -> list[Line]:
        """The first lines that are not blank."""
        return take_first_lines(self._read_lines())

    @cached_property
    def header(self) -> Header | None:
        return find_header(self.first_lines, self._is_header, is_csv=self._extension == "csv")

    def _is_header(self, cells: list[str]) -> bool:
        # In a plain text file a header has no spaces, or a transcript with commas might pass for one.
        if self._extension not in _SPREADSHEET_EXTENSIONS and " " in "".join(cells):
            return False
        return bool(self.find_audio_columns(cells))

    @cached_property
    def is_bare_list(self) -> bool:
        """Whether the file has no header, and most of its lines are a recording's name, a bar and more."""
        first_cells = [line.partition("|")[0].strip() for _, line in self.first_lines if "|" in line]
        mostly_has_bars = 2 * len(first_cells) > len(self.first_lines)
        return mostly_has_bars and not self.header and any(map(self.names_recording, first_cells))

    @cached_property
    def fairseq_root(self) -> fairseq.RootLine | None:
        """The line that says where the paths start, or None if the file is not fairseq's manifest."""
        has_keys = self._extension in (*_JSON_EXTENSIONS, "parquet")
        if self.columns or has_keys or self.header or self.is_bare_list:
            return None
        return fairseq.find_root_line(self.first_lines)

    @property
    def _extension(self) -> str:
        return self.path.lower().removesuffix(".gz").rpartition(".")[2]

    def _guess_columns(self) -> list[str]:
        """Name the columns of a bare list by what its first rows hold. Raise UsageError if in doubt."""
        rows = [_split_at_bars(line) for _, line in self.first_lines if "|" in line]
        names = guess_column_names(rows)
        if names is None:
            number, line = self.first_lines[0]
            raise UsageError(
                f"{self.shown_path} has no header, and its rows leave in doubt which column is the text, as "
                f"in line {number}: {line.strip()[:_MAX_LINE_SHOWN]!r}. Name them in order, as in "
                "--columns audio,text,speaker"
            )
        return names

    # Reading each form

    def _read_lines(self) -> Iterator[Line]:
        return read_lines(self.path, self.encoding)

    def _read_below(self, header: Header) -> Iterator[Record]:
        return self._parse_delimited(self._read_lines(), header)

    def _parse_delimited(self, lines: Iterable[Line], header: Header) -> Iterator[Record]:
        return parse_delimited(
            lines,
            header,
            shown_path=self.shown_path,
            audio_columns=self.find_audio_columns(header.cells),
            names_recording=self.names_recording,
        )

    def _read_by_position(self, names: Sequence[str]) -> Iterator[Record]:
        """Read delimited cells under these names, which come from `--columns` or from a guess."""
        unique_names = list(names)
        for position, name in enumerate(names):
            if name == _SKIPPED:
                unique_names[position] = f"{_SKIPPED}{position}"
        header = self._make_header(unique_names)
        if header.delimiter == "|" and not header.line:
            records = self._read_bare_list(unique_names)
        else:
            records = self._read_below(header)
        return map(_without_skipped_columns, records)

    def _make_header(self, names: list[str]) -> Header:
        """Make a header with these names. With `--columns`, it replaces any header on the first line."""
        audio_columns = self.find_audio_columns(names)
        if not audio_columns:
            raise UsageError(
                f"--columns must name the column of recordings: call it `audio`, in {self.shown_path}"
            )
        number, line = self.first_lines[0]
        delimiter = next((character for character in "|\t;," if character in line), "|")
        header = Header(line=0, cells=names, delimiter=delimiter, uses_quotes=delimiter in ",;")
        first_record = next(self._parse_delimited([(number, line)], header))
        if not self.columns:
            return header
        if first_record.fault:
            raise UsageError(
                f"--columns names {len(names)} columns, but {self.shown_path}, line {number}: "
                f"{first_record.fault}"
            )
        is_known_header = self.header is not None and self.header.line == number
        audio_cell = str(first_record.values.get(audio_columns[0]))
        if is_known_header or not (self.names_recording(audio_cell) or "." in audio_cell):
            return replace(header, line=number)
        return header

    def _read_bare_list(self, names: Sequence[str]) -> Iterator[Record]:
        """Read lines of cells between bars. Such lists have no quoting."""
        fewest_cells = len(names)
        if names[-1] == "text" and "text_original" in names:
            fewest_cells -= 1  # Lists in LJSpeech's form may leave out an empty spoken text.
        pending = None  # A record waits here until the next line shows whether its text goes on there.
        for number, line in self._read_lines():
            if is_blank(line):
                continue
            cells = _split_at_bars(line)
            if pending:
                is_stray_line = len(cells) == 1 or (" " in cells[0] and not self.names_recording(cells[0]))
                if is_stray_line:
                    pending = replace(
                        pending,
                        fault=f"line {number} is no row, so its text may go on there; remove the line break",
                    )
                yield pending
            fault = None
            if not fewest_cells <= len(cells) <= len(names):
                fault = f"it has {len(cells)} cells where the list has {len(names)}"
            pending = Record(number, dict(zip(names, cells, strict=False)), fault)
        if pending:
            yield pending

    def _read_fairseq_manifest(self, root: fairseq.RootLine) -> Iterator[Record]:
        records = fairseq.parse_manifest(self._read_lines(), root)
        words_path = fairseq.transcripts_path(self.path)
        if os.path.isfile(words_path):
            return fairseq.add_transcripts(records, read_lines(words_path, self.encoding), words_path)
        return records

    def _read_names_and_texts(self) -> Iterator[Record]:
        for number, name, text in split_name_and_value(self._read_lines()):
            yield Record(number, {"key": name, "text": text})

    def _read_json_list(self) -> Iterator[Record]:
        items = json_items(self.path, shown_path=self.shown_path, encoding=self.encoding)
        for number, item in enumerate(items, 1):
            if isinstance(item, dict):
                yield Record(number, item)
            else:
                yield Record(number, {}, fault="it is not a JSON object")

    def _read_parquet(self) -> Iterator[Record]:
        parquet = require("pyarrow.parquet", "datasets", "a table in parquet")
        try:
            with open(self.path, "rb") as file:
                batches = parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS)
                rows = (row for batch in batches for row in batch.to_pylist())
                for number, row in enumerate(rows):
                    yield Record(number, row)
        except Exception as error:  # pyarrow has a kind of error for each part of a file.
            raise UsageError(f"cannot read {self.shown_path} as parquet: {first_line(error)}") from error

    def _apply_columns_flag(self, records: Iterator[Record]) -> Iterator[Record]:
        if self.columns:
            return _rename_keys(records, self.columns)
        return records


def _rename_keys(records: Iterable[Record], names: Sequence[str]) -> Iterator[Record]:
    """Give new names to the keys of rows that have their own, in the order of the first row's keys."""
    new_names: dict[str, str] = {}
    for record in records:
        if not new_names:
            new_names = dict(zip(record.values, names, strict=False))
        values = {}
        for key, value in record.values.items():
            new_name = new_names.get(key, key)
            if new_name != _SKIPPED:
                values[new_name] = value
        yield replace(record, values=values)


def _without_skipped_columns(record: Record) -> Record:
    kept = {name: value for name, value in record.values.items() if not name.startswith(_SKIPPED)}
    return replace(record, values=kept)


def _split_at_bars(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().rstrip("|").split("|")]
