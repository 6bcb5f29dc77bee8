"""LJSpeech, and lists in its form: no header, and bars between a recording, its text and its speaker."""

import os
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from wdsproc.corpus.files import extension_of
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_train, split_of_file
from wdsproc.corpus.tables.reader import Table
from wdsproc.corpus.tables.records import Record, find_column
from wdsproc.corpus.tables.row_splits import list_table_utterances
from wdsproc.corpus.tables.rows import TableRows
from wdsproc.corpus.utterances import AUDIO_COLUMNS, FileLocation, Utterance, without_extension
from wdsproc.samples import fields

_LIST_NAMES = r"metadata.*\.csv|.*(list|train|val|dev|test|held|hold).*\.(txt|csv)|.*\.list"
_AUDIO_FOLDERS = ("wavs", "wav", "")


def files(corpus: CorpusSource) -> list[str]:
    """List the files that have bars between their cells and no header."""
    if corpus.settings.audio_columns:
        return []
    pattern = _LIST_NAMES if corpus.files.is_folder else ".*"
    lists = []
    for path in corpus.files_named(pattern, "csv", "txt", "list"):
        if not _is_transcript(corpus, path) and _is_bare_list(corpus, path):
            lists.append(path)
    split_by_list = {}
    for path in lists:
        split = split_of_file(posixpath.basename(path))
        if split:
            split_by_list[path] = split
    # Beside a training list, a `metadata.csv` has all the same rows again.
    if any(map(is_train, split_by_list.values())):
        return list(split_by_list)
    return lists


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    return list_table_utterances(corpus, files(corpus), table_class=_ListRows)


def _is_transcript(corpus: CorpusSource, path: str) -> bool:
    """Tell whether a text file lies beside a recording of its name.

    A folder can have very many transcripts with names such as `test_1.txt`, which need not all be opened.
    """
    if extension_of(path) != "txt":
        return False
    stem = os.path.join(corpus.folder, os.path.splitext(path)[0])
    return any(os.path.isfile(f"{stem}.{extension}") for extension in ("wav", "flac", "mp3"))


def _is_bare_list(corpus: CorpusSource, path: str) -> bool:
    """Look at a file's first lines. `_ListRows` cannot do that, as it refuses any file that is no table."""
    full_path = os.path.join(corpus.folder, path)
    table = Table(
        path=full_path,
        shown_path=corpus.with_given_path(full_path),
        encoding=corpus.encoding,
        find_audio_columns=_find_audio_column,
        names_recording=_RecordingFinder(corpus, path).names_recording,
    )
    return table.is_bare_list


def _find_audio_column(columns: Collection[str]) -> list[str]:
    column = find_column(columns, *AUDIO_COLUMNS)
    return [column] if column else []


class _ListRows(TableRows):
    """The rows of a list, whose first cell is the sample's name and also leads to its recording."""

    def __init__(self, corpus: CorpusSource, path: str) -> None:
        self._finder = _RecordingFinder(corpus, path)  # The base class needs this to read the first rows.
        super().__init__(corpus, path)

    def read_records(self) -> Iterator[Record]:
        for record in super().read_records():
            yield replace(record, values=self._with_both_texts(record.values))

    def _with_both_texts(self, cells: dict[str, Any]) -> dict[str, Any]:
        """Fill in the spoken `text` or the written `text_original`, if a row has only one of the two."""
        if "text_original" in cells:
            text = cells.pop("text", "") or cells["text_original"]
            return {"text": text, **cells}
        has_only_audio_and_text = len(cells) == 2 and "text" in cells
        if has_only_audio_and_text and not self.corpus.dropper.drops("text"):
            return cells | {"text_original": cells["text"]}
        return cells

    def _locate_recording(self, cell: Any) -> FileLocation | None:
        if not cell:
            return None
        return FileLocation(self._finder.find(cell) or self._finder.usual_path(cell))

    def _names_recording(self, cell: str) -> bool:
        return self._finder.names_recording(cell)

    def _name_sample(self, cells: dict[str, Any], recordings: dict[str, FileLocation]) -> str | None:
        column = find_column(cells, *AUDIO_COLUMNS)
        if column and recordings:
            return without_extension(cells[column])
        return super()._name_sample(cells, recordings)


class _RecordingFinder:
    """Finds the recordings of one list, which names them by path, or by id in a folder such as `wavs/`."""

    def __init__(self, corpus: CorpusSource, list_path: str) -> None:
        if corpus.root:
            self._folders = [corpus.root]
        else:
            list_folder = os.path.join(corpus.folder, posixpath.dirname(list_path))
            self._folders = [os.path.join(list_folder, name) for name in _AUDIO_FOLDERS]
        self._locator = Locator(corpus, os.path.join(corpus.folder, list_path))

    def find(self, cell: str) -> str | None:
        file_name = _file_name_of(cell)
        for folder in self._folders:
            path = os.path.join(folder, file_name)
            if os.path.isfile(path):
                return path
        return self._locator.find(file_name)

    def usual_path(self, cell: str) -> str:
        """Return where a recording should be, for the message that says it is missing."""
        return os.path.join(self._folders[0], _file_name_of(cell))

    def names_recording(self, cell: str) -> bool:
        return extension_of(cell) in fields.AUDIO or self.find(cell) is not None


def _file_name_of(cell: str) -> str:
    path = cell.replace("\\", "/")
    if extension_of(path) in fields.AUDIO:
        return path
    return f"{path}.wav"
