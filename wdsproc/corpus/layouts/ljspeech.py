"""LJSpeech, and lists in its form: no header, and bars between a recording, its text and its speaker."""

import os
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from wdsproc.corpus.files import file_type
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.splits import is_train, split_of_file
from wdsproc.corpus.table_reader import Table
from wdsproc.corpus.table_rows import TableRows
from wdsproc.corpus.table_splits import utterances_of
from wdsproc.corpus.tables import Record, find_column
from wdsproc.corpus.utterances import AUDIO_COLUMNS, FileLocation, Utterance, without_extension
from wdsproc.samples import fields

_LISTS = r"metadata.*\.csv|.*(list|train|val|dev|test|held|hold).*\.(txt|csv)|.*\.list"
_AUDIO_FOLDERS = ("wavs", "wav", "")


def files(origin: CorpusSource) -> list[str]:
    if origin.settings.audio_columns:
        return []
    names = origin.named(_LISTS if origin.files.whole_folder else ".*", "csv", "txt", "list")
    lists = [name for name in names if not _is_transcript(origin, name) and _table(origin, name).is_bare_list]
    of_splits = {name: split for name in lists if (split := split_of_file(posixpath.basename(name)))}
    # A `metadata.csv` beside a training list has all its rows again.
    return list(of_splits) if any(map(is_train, of_splits.values())) else lists


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    return utterances_of(origin, files(origin), _ListRows)


class _ListRows(TableRows):
    """A list's first cell is the sample's name, and leads to its recording."""

    def __init__(self, origin: CorpusSource, path: str) -> None:
        self._finder = _Finder(origin, path)
        super().__init__(origin, path)

    def records(self) -> Iterator[Record]:
        for record in super().records():
            yield replace(record, values=self._with_both_texts(record.values))

    def _with_both_texts(self, values: dict[str, Any]) -> dict[str, Any]:
        """Where a row has only one form of its text, that is both the spoken and the written one."""
        if "text_original" in values:
            return {"text": values.pop("text", "") or values["text_original"], **values}
        if len(values) == 2 and "text" in values and not self.origin.dropper.drops("text"):
            return values | {"text_original": values["text"]}
        return values

    def _entry(self, cell: Any) -> FileLocation | None:
        return FileLocation(self._finder.find(cell) or self._finder.usual_place(cell)) if cell else None

    def _is_file(self, cell: str) -> bool:
        return _names_recording(self._finder, cell)

    def _name(self, values: dict[str, Any], entries: dict[str, FileLocation]) -> str | None:
        column = find_column(values, *AUDIO_COLUMNS)
        if column and entries:
            return without_extension(values[column])
        return super()._name(values, entries)


def _table(origin: CorpusSource, name: str) -> Table:
    path = os.path.join(origin.folder, name)
    names_recording = partial(_names_recording, _Finder(origin, name))
    return Table(
        path, origin.shown(path), origin.encoding, _audio_column, names_recording, origin.settings.columns
    )


def _audio_column(cells: Collection[str]) -> list[str]:
    column = find_column(cells, *AUDIO_COLUMNS)
    return [column] if column else []


def _is_transcript(origin: CorpusSource, name: str) -> bool:
    """A folder can have very many texts with names such as `test_1.txt`, each beside its recording."""
    stem = os.path.join(origin.folder, os.path.splitext(name)[0])
    return file_type(name) == "txt" and any(
        os.path.isfile(f"{stem}.{kind}") for kind in ("wav", "flac", "mp3")
    )


class _Finder:
    """A list names its recordings by path, or by id in a folder such as `wavs/` beside it."""

    def __init__(self, origin: CorpusSource, name: str) -> None:
        folder = os.path.join(origin.folder, posixpath.dirname(name))
        self._folders = (
            [origin.root] if origin.root else [os.path.join(folder, each) for each in _AUDIO_FOLDERS]
        )
        self._locator = Locator(origin, os.path.join(origin.folder, name))

    def find(self, cell: str) -> str | None:
        file = _file_name(cell)
        paths = (os.path.join(folder, file) for folder in self._folders)
        return next(filter(os.path.isfile, paths), None) or self._locator.find(file)

    def usual_place(self, cell: str) -> str:
        return os.path.join(self._folders[0], _file_name(cell))


def _file_name(cell: str) -> str:
    path = cell.replace("\\", "/")
    return path if file_type(path) in fields.AUDIO else f"{path}.wav"


def _names_recording(finder: _Finder, cell: str) -> bool:
    return file_type(cell) in fields.AUDIO or finder.find(cell) is not None
