"""The one reader of tables, for `pack`, `tokenize` and `--metadata`. It finds a file's form, and reads it."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from wdsproc.core.errors import UsageError, first_line, require
from wdsproc.corpus import fairseq, tables
from wdsproc.corpus.columns import name_columns
from wdsproc.corpus.json_lists import json_items
from wdsproc.corpus.tables import Heading, Line, Record

_SKIPPED = "-"
_JSON_LINES = ("json", "jsonl", "ndjson")
_SPREADSHEETS = ("csv", "tsv")


@dataclass(frozen=True)
class Table:
    """A table is parquet, a JSON list, JSON lines, cells under a header or in a bare list, fairseq's
    manifest, or lines of a name and a text.

    `naming_columns` picks from a header the columns that name a row's recording, and `names_recording` tells
    such a cell from a piece of text. `columns` is the flag of that name. Errors call the file `shown`.
    """

    path: str
    shown: str
    encoding: str | None
    naming_columns: Callable[[Collection[str]], list[str]]
    names_recording: Callable[[str], bool]
    columns: Sequence[str] = ()

    def records(self) -> Iterator[Record] | None:
        """Read the rows. Return None if the file has none of those forms."""
        if self._extension == "parquet":
            return self._renamed(self._parquet_records())
        first = tables.first_character(self.path, self.encoding)
        if first == "[":  # a list may be one line, far longer than a row
            return self._renamed(self._list_records())
        if first == "{" or self._extension in _JSON_LINES:
            return self._renamed(tables.json_records(self._lines()))
        if not self.top:
            return iter(())
        if self.columns:
            return self._by_position(self.columns)
        if self.header:
            return self._under(self.header)
        if self.is_bare_list:
            return self._by_position(self._guessed_columns())
        if self.fairseq_root:
            return self._manifest_records(self.fairseq_root)
        if self._extension not in _SPREADSHEETS and self.names_recording(self.top[0][1].split()[0]):
            return (Record(n, {"key": name, "text": text}) for n, name, text in tables.pairs(self._lines()))
        return None

    @cached_property
    def top(self) -> list[Line]:
        return tables.top_lines(self._lines())

    @cached_property
    def is_bare_list(self) -> bool:
        """Whether it has no header, and most lines are a recording's name, a bar and more."""
        firsts = [line.partition("|")[0].strip() for _, line in self.top if "|" in line]
        return 2 * len(firsts) > len(self.top) and not self.header and any(map(self.names_recording, firsts))

    @cached_property
    def fairseq_root(self) -> Line | None:
        """The line that says where the paths start, if this is fairseq's manifest."""
        is_other = self.columns or self._extension in (*_JSON_LINES, "parquet") or self.header
        return None if is_other or self.is_bare_list else fairseq.find_root(self.top)

    @property
    def _extension(self) -> str:
        return self.path.lower().removesuffix(".gz").rpartition(".")[2]

    @cached_property
    def header(self) -> Heading | None:
        """In a text file, a header has no spaces, or a transcript with commas might pass for one."""

        def is_header(cells: list[str]) -> bool:
            is_plain = self._extension in _SPREADSHEETS or " " not in "".join(cells)
            return is_plain and bool(self.naming_columns(cells))

        return tables.find_header(self.top, is_header, self._extension == "csv")

    def _lines(self) -> Iterator[Line]:
        return tables.read_lines(self.path, self.encoding)

    def _under(self, header: Heading) -> Iterator[Record]:
        naming = self.naming_columns(header.cells)
        return tables.table_records(self._lines(), header, self.shown, naming, self.names_recording)

    def _guessed_columns(self) -> list[str]:
        names = name_columns([_between_bars(line) for _, line in self.top if "|" in line])
        if names is None:
            number, line = self.top[0]
            raise UsageError(
                f"{self.shown} has no header, and its rows leave in doubt which column is the text, as in "
                f"line {number}: {line.strip()[:200]!r}. Name them in order, as in "
                "--columns audio,text,speaker"
            )
        return names

    def _by_position(self, names: Sequence[str]) -> Iterator[Record]:
        """Read the cells under these names. A first line that names no recording is skipped as a header."""
        cells = [f"{_SKIPPED}{n}" if name == _SKIPPED else name for n, name in enumerate(names)]
        naming = self.naming_columns(cells)
        if not naming:
            raise UsageError(
                f"--columns must name the column of recordings: call it `audio`, in {self.shown}"
            )
        number, line = self.top[0]
        delimiter = next((each for each in "|\t;," if each in line), "|")
        header = Heading(0, cells, delimiter, quoting=delimiter in ",;")
        first = next(tables.table_records([(number, line)], header, self.shown, naming, self.names_recording))
        if self.columns and first.fault:
            raise UsageError(
                f"--columns names {len(names)} columns, but {self.shown}, line {number}: {first.fault}"
            )
        is_header = self.header and self.header.line == number
        first_name = str(first.values.get(naming[0]))
        if self.columns and (is_header or not (self.names_recording(first_name) or "." in first_name)):
            header = replace(header, line=number)
        is_bare_list = delimiter == "|" and not header.line
        records = self._bar_records(cells) if is_bare_list else self._under(header)
        return map(_without_skipped, records)

    def _bar_records(self, names: Sequence[str]) -> Iterator[Record]:
        """Such lists have no quoting, and may leave out an empty last cell."""
        held = None
        for number, line in self._lines():
            if tables.is_blank(line):
                continue
            cells = _between_bars(line)
            if held and (len(cells) == 1 or (" " in cells[0] and not self.names_recording(cells[0]))):
                fault = f"line {number} is no row, so its text may go on there; remove the line break"
                held = replace(held, fault=fault)
            if held:
                yield held
            may_be_short = names[-1] == "text" and "text_original" in names
            fits = len(names) - may_be_short <= len(cells) <= len(names)
            row_fault = None if fits else f"it has {len(cells)} cells where the list has {len(names)}"
            held = Record(number, dict(zip(names, cells, strict=False)), row_fault)
        if held:
            yield held

    def _manifest_records(self, root: Line) -> Iterator[Record]:
        entries = fairseq.manifest_records(self._lines(), root)
        words = f"{os.path.splitext(self.path)[0]}.wrd"
        if os.path.isfile(words):
            return fairseq.with_words(entries, tables.read_lines(words, self.encoding), words)
        return entries

    def _list_records(self) -> Iterator[Record]:
        for number, item in enumerate(json_items(self.path, shown=self.shown, encoding=self.encoding), 1):
            yield (
                Record(number, item)
                if isinstance(item, dict)
                else Record(number, {}, "it is not a JSON object")
            )

    def _parquet_records(self) -> Iterator[Record]:
        parquet = require("pyarrow.parquet", "datasets", "a table in parquet")
        try:
            with open(self.path, "rb") as file:
                batches = parquet.ParquetFile(file).iter_batches(1024)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from (Record(number, row) for number, row in enumerate(rows))
        except Exception as error:  # pyarrow has a kind of error for each part of a file
            raise UsageError(f"cannot read {self.shown} as parquet: {first_line(error)}") from error

    def _renamed(self, records: Iterator[Record]) -> Iterator[Record]:
        """Where rows have keys of their own, `--columns` renames them in the order of the first row."""
        return map(partial(_with_names, {}, self.columns), records) if self.columns else records


def _with_names(new_names: dict[str, str], names: Sequence[str], record: Record) -> Record:
    if not new_names:
        new_names.update(zip(record.values, names, strict=False))
    renamed = ((new_names.get(key, key), value) for key, value in record.values.items())
    return replace(record, values={key: value for key, value in renamed if key != _SKIPPED})


def _without_skipped(record: Record) -> Record:
    kept = {name: value for name, value in record.values.items() if not name.startswith(_SKIPPED)}
    return replace(record, values=kept)


def _between_bars(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().rstrip("|").split("|")]
