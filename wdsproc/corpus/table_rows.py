"""From the rows of one table to utterances: their recordings, spans, names and the texts beside them."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus import times
from wdsproc.corpus.beside import FinderOnDisk, files_beside
from wdsproc.corpus.files import file_type
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.recordings import RECORDINGS
from wdsproc.corpus.rows import from_nemo, is_nemo, piece_name
from wdsproc.corpus.splits import split_of_file, stated_split
from wdsproc.corpus.table_reader import Table
from wdsproc.corpus.tables import Record, find_column
from wdsproc.corpus.utterances import (
    AUDIO_COLUMNS,
    IN_ZIP,
    JSON_MEMBER,
    TEXT_FIELD,
    FileLocation,
    Utterance,
    rejected,
)
from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions, main_caption
from wdsproc.samples.selection import Selection

_ONE_OF_SEVERAL = re.compile(r"(.+)_file_name|(.+_audio)", re.IGNORECASE)
_SLICE = re.compile(r"(.+):(\d{1,18}):(\d{1,18})")
_ROWS_FOR_TIMES = 40
_FIRST_ROWS = 50
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")


class TableRows:
    """One table, whose `path` is below the source's folder. Its own paths start from `base`."""

    def __init__(self, origin: CorpusSource, path: str) -> None:
        self.origin = origin
        self.path = path
        whole = os.path.join(origin.folder, path)
        self.base = origin.root or os.path.dirname(whole)
        self._audio_columns = lru_cache(256)(partial(_audio_columns, origin.settings.audio_columns))
        self._table = Table(
            path=whole,
            shown=origin.shown(whole),
            encoding=origin.encoding,
            naming_columns=lambda cells: self._audio_columns(tuple(cells)),
            names_recording=self._is_file,
            columns=origin.settings.columns,
        )
        self._locator = Locator(origin, whole)
        self._beside = FinderOnDisk(whole)
        self._shape_of = lru_cache(64)(times.read_header)
        self._below = lru_cache(4096)(lambda folder: os.path.relpath(folder or ".", self.base or "."))
        self._loader = Loader(origin)
        self.named_split = split_of_file(path)
        self.split_column: str | None = None
        self._require_recordings()

    def records(self) -> Iterator[Record]:
        return self._table.records() or iter(())

    def has_recordings(self) -> bool:
        """Tell whether any of the first rows names a file that is there."""
        entries = (self._entries(record.values)[1] for record in islice(self.records(), _FIRST_ROWS))
        return any(os.path.isfile(entry.path) for each in entries for entry in each.values())

    def stated_split(self, record: Record) -> str | None:
        return stated_split(record.values.get(self.split_column or ""))

    def states_splits(self) -> bool:
        return self.split_column is not None and any(map(self.stated_split, self.records()))

    def utterance(self, record: Record, number: int, split: str) -> Iterator[Utterance]:
        """Yield the row's utterance, unless the row asks to be skipped."""
        values = record.values
        place = f"{self.path}, line {record.line}"
        columns, entries = self._entries(values)
        given_name = self._name(values, entries if len(columns) == 1 else {})
        name = given_name or str(number)
        if record.fault or not columns or len(entries) < len(columns):
            empty = next((column for column in columns if column not in entries), "audio column")
            yield rejected(name, place, split, record.fault or f"its {empty} names no file")
            return
        if values.get("_skipme") not in (None, False, 0, "", "false", "False", "0"):
            for entry in entries.values():
                self.origin.files.use(entry.path)
            self.origin.leave_out(f"{name} ({place})", "being marked with _skipme", "row")
            return
        dropper = self.origin.dropper
        kept = {key: _typed(key, value) for key, value in values.items() if key not in columns}
        kept = dropper.without_dropped(kept)
        recordings = [
            FileLocation(entry.path, entry.form, _stem(column) if len(columns) > 1 else "", entry.at)
            for column, entry in entries.items()
            if not dropper.drops(column)
        ]
        first = entries[columns[0]]
        is_one_file = len(columns) == 1 and first.at is None
        utterance = (
            self._cut(kept, values, columns[0], first.path, name)
            if is_one_file
            else Utterance(name, first.path, kept)
        )
        utterance.place = place
        utterance.split = split
        utterance.files = recordings
        if not recordings:
            utterance.fault = "--drop-columns leaves it no recording"
        elif first.at and file_type(first.path) in fields.AUDIO:
            utterance.fault = f"it names a part of {first.path}, and pack does not cut audio"
        elif utterance.is_piece:
            self._name_piece(utterance, values, entries)
            self._give_texts(utterance)
        else:
            utterance.is_numbered = not given_name
            utterance.files += self._texts_of(utterance, is_one_file)
        yield utterance

    def folder(self, record: Record) -> str:
        """Return the folder of its first recording, from the table's own, with a slash at its end."""
        _, entries = self._entries(record.values)
        return next((self._below(os.path.dirname(entry.path)) + "/" for entry in entries.values()), "")

    def _require_recordings(self) -> None:
        """Raise UsageError unless the table has rows that name recordings."""
        table = self._table
        records = table.records()
        first = list(islice(records or (), _FIRST_ROWS))
        keys = tuple({key: None for record in first for key in record.values})
        if records is not None and not first:
            raise UsageError(f"{table.shown} has no rows")
        if {"recording_id", "sources"}.intersection(keys) and not self._audio_columns(keys):
            raise UsageError(
                f"{table.shown} is half of lhotse's manifests: give the folder that has both, with "
                "`recordings` and `supervisions` in their names"
            )
        if first and not keys:
            raise UsageError(f"{table.shown}, line {first[0].line}: {first[0].fault}")
        if records is None or not (table.header or self._audio_columns(keys)):
            wanted = " and ".join(self.origin.settings.audio_columns) or "file_name, audio or path"
            found = (
                f"its keys are {', '.join(keys)}"
                if keys
                else f"its first line is {table.top[0][1].strip()[:200]!r}"
            )
            raise UsageError(
                f"{table.shown} has no column named {wanted}: {found}. Add a header row, name the column of "
                "audio files with --audio-columns, or name all columns in order with --columns"
            )
        self.split_column = find_column(
            [key for key in keys if not self.origin.dropper.drops(key)], *_SPLIT_COLUMNS
        )
        root = table.fairseq_root if keys[0] == "audio" else None
        if root:
            self.base = self.origin.root or os.path.join(self.base, root[1])
            self.origin.files.use(f"{os.path.splitext(table.path)[0]}.wrd")
            if not os.path.isdir(self.base or "."):
                raise UsageError(
                    f"{table.shown}, line {root[0]}: the root {self.base} is not a folder; "
                    "give it with --root"
                )

    @cached_property
    def _reading(self) -> times.TimeReading | None:
        """What the table's start, end and channel mean, going by its first rows that have any."""
        columns, rows = None, []
        for record in self.records():
            row = times.with_ends(self.origin.dropper.without_dropped(record.values), record.values)
            found = times.time_columns(row)
            _, entries = self._entries(record.values)
            if found and len(entries) == 1 and not record.fault:
                columns = found if columns is None or found.start else columns
                rows.append((row, self._shape_of(next(iter(entries.values())).path)))
            if len(rows) == _ROWS_FOR_TIMES:
                break
        try:
            return columns and times.settle_reading(columns, rows)
        except times.UnclearTimes as error:
            raise UsageError(f"in {self._table.shown}, {error}") from error

    def _cut(
        self, kept: dict[str, Any], values: dict[str, Any], column: str, path: str, name: str
    ) -> Utterance:
        """Make the utterance of a row with one recording. `kept` are its `values` that are not dropped."""
        row = times.with_ends(kept, values)
        utterance = from_nemo(row, path, name) if is_nemo(row, column) else Utterance(name, path)
        utterance.metadata = kept
        if times.time_columns(row) and self._reading:
            shape = self._shape_of(path) if self._reading.needs_header else None
            times.cut_by(self._reading, utterance, row, shape)
        return utterance

    def _give_texts(self, piece: Utterance) -> None:
        """A piece inherits its recording's JSON. It takes that one's text only if it lasts as long."""
        files = self._texts_of(piece, is_one_file=True)
        piece.files += [each for each in files if each.form == JSON_MEMBER]
        if piece.text is not None or not files:
            return
        if not times.lasts_throughout(piece, self._shape_of(piece.audio)):
            files = [each for each in files if each.form == TEXT_FIELD]
        try:
            documents = self._loader.documents(files, {})
        except DataError as error:
            piece.fault = piece.fault or error.detail
            return
        for each in files:
            self.origin.files.use(each.path)
        text = main_caption(find_captions(documents, Selection.caption_fields))
        if text and not self.origin.dropper.drops("text"):
            piece.metadata["text"] = text

    def _name_piece(self, piece: Utterance, values: dict[str, Any], entries: dict[str, FileLocation]) -> None:
        piece.metadata.setdefault("recording", self._name({}, entries))
        identity = self._name(values, {})
        piece.name = identity or piece_name(piece)

    def _texts_of(self, utterance: Utterance, is_one_file: bool) -> list[FileLocation]:
        """List the text that NeMo's `text_filepath` names, and the files beside the recording."""
        found = []
        named = utterance.metadata.get("text_filepath")
        if isinstance(named, str) and utterance.text is None:
            found.append(FileLocation(self._locator.find(named) or named, TEXT_FIELD, "text"))
        if is_one_file and self._beside.may_find(utterance.audio):
            found += files_beside(utterance.audio, self._beside)
        return found

    def _entries(self, values: dict[str, Any]) -> tuple[list[str], dict[str, FileLocation]]:
        """Return a row's audio columns, and by column the recordings that they name."""
        columns = self._audio_columns(tuple(values))
        if len(columns) > 1 and not self.origin.settings.audio_columns:  # `tgt_audio` may hold units
            columns = [column for column in columns if not re.fullmatch(r"[\d ]+", str(values[column]))]
        entries = {column: self._entry(values[column]) for column in columns}
        return columns, {column: entry for column, entry in entries.items() if entry}

    def _entry(self, cell: Any) -> FileLocation | None:
        cell = cell.get("path") if isinstance(cell, dict) else cell
        if not isinstance(cell, str) or not cell.strip():
            return None
        sliced = _SLICE.fullmatch(cell.strip())
        text = sliced[1] if sliced else cell.strip()
        path = os.path.join(self.base, text)
        if not os.path.exists(path):
            # Windows separates folders with backslashes, and macOS stores accents as separate characters.
            spellings = [unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD")]
            paths = [os.path.join(self.base, spelling) for spelling in spellings]
            path = next(filter(os.path.exists, paths), None) or self._elsewhere(spellings[0]) or paths[0]
        return (
            FileLocation(path, IN_ZIP, at=(int(sliced[2]), int(sliced[3]))) if sliced else FileLocation(path)
        )

    def _elsewhere(self, path: str) -> str | None:
        """A recipe's paths start wherever it was run. A table in a folder of its own names its own files."""
        is_own = posixpath.basename(self.path).lower().startswith("metadata.")
        return None if is_own else self._locator.find(path)

    def _is_file(self, cell: str) -> bool:
        return (
            file_type(cell) in RECORDINGS
            or bool(_SLICE.fullmatch(cell))
            or os.path.isfile(os.path.join(self.base, cell))
        )

    def _name(self, values: dict[str, Any], entries: dict[str, FileLocation]) -> str | None:
        """A `file_name` names its sample, as in a folder without a table. Otherwise an id comes first."""
        given = values.get(find_column(values, "id") or "")
        identity = str(given).strip() if isinstance(given, (str, int)) else None
        entry = next(iter(entries.values()), None)
        if entry is None or entry.at or (identity and not find_column(entries, "file_name")):
            return identity
        folder, file = os.path.split(entry.path)
        stem = os.path.splitext(file)[0] if file_type(file) in RECORDINGS else file
        below = self._below(folder)
        return posixpath.join(posixpath.dirname(self.path), "" if below == "." else below, stem)


def _audio_columns(named: Sequence[str], columns: Collection[str]) -> list[str]:
    if named:
        found = [find_column(columns, name) for name in named]
        return [column for column in found if column] if all(found) else []
    main = find_column(columns, *AUDIO_COLUMNS)
    return [main] if main else [column for column in columns if _ONE_OF_SEVERAL.fullmatch(column)]


def _stem(column: str) -> str:
    match = _ONE_OF_SEVERAL.fullmatch(column)
    return match[1] if match and match[1] else column


def _typed(column: str, value: Any) -> Any:
    """Cells stay text, since `007` may be a name. Only fairseq's lengths are known to be numbers."""
    # Not `16.000`, which is sixteen thousand in much of the world.
    is_length = isinstance(value, str) and column.endswith("n_frames")
    return int(float(value)) if is_length and re.fullmatch(r"[0-9]{1,15}(\.0)?", value) else value
