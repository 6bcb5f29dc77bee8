"""Turning the records of a corpus's table into utterances, with their recordings, spans, names and texts."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.locating import Locator
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.reading.recordings import RECORDING_EXTENSIONS
from wdsproc.corpus.sidecars import SidecarFinder, find_sidecars
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import split_of_cell, split_of_file
from wdsproc.corpus.tables import fairseq, times
from wdsproc.corpus.tables.manifests import is_nemo_row, make_piece_name, parse_nemo_row
from wdsproc.corpus.tables.reader import Table
from wdsproc.corpus.tables.records import Record, find_column
from wdsproc.corpus.tables.time_columns import find_time_columns, restore_end_columns
from wdsproc.corpus.utterances import (
    AUDIO_COLUMNS,
    IN_ZIP,
    JSON_MEMBER,
    TEXT_FIELD,
    FileLocation,
    Utterance,
    make_rejected_row,
)
from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions, main_caption
from wdsproc.samples.selection import Selection

# A table with several recordings in each row has columns such as `left_file_name` or `src_audio`.
_ONE_OF_SEVERAL_AUDIO_COLUMNS = re.compile(r"(.+)_file_name|(.+_audio)", re.IGNORECASE)
_PATH_OFFSET_LENGTH = re.compile(r"(.+):(\d{1,18}):(\d{1,18})")
_ROWS_TO_INFER_TIMES = 40
_ROWS_TO_RECOGNIZE = 50
_MAX_LINE_SHOWN = 200
_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
# NeMo's `_skipme` has one of these values in a row that is to be kept.
_NOT_SKIPPED = (None, False, 0, "", "false", "False", "0")


class TableRows:
    """One table of a corpus, whose rows name recordings. Raises UsageError if the file is no such table.

    A layout whose cells name recordings in another way overrides `_locate_recording`, `_names_recording` and
    `_name_sample`, as `layouts/ljspeech.py` does.

    Attributes:
        path: The table's path below the corpus's folder.
        split_of_path: The split that this path states, if any.
        split_column: The column that states each row's split, if there is one and it is not dropped.
    """

    def __init__(self, corpus: CorpusSource, path: str) -> None:
        self.corpus = corpus
        self.path = path
        full_path = os.path.join(corpus.folder, path)
        self._base_folder = corpus.root or os.path.dirname(full_path)  # The paths in the cells start here.
        # Most rows ask the same questions as the row before, so these three functions are cached.
        self._audio_columns_among = lru_cache(256)(partial(find_audio_columns, corpus.settings.audio_columns))
        self._read_shape = lru_cache(64)(times.read_shape)
        self._relative_to_base = lru_cache(4096)(
            lambda folder: os.path.relpath(folder or ".", self._base_folder or ".")
        )
        self._table = Table(
            path=full_path,
            shown_path=corpus.with_given_path(full_path),
            encoding=corpus.encoding,
            find_audio_columns=lambda cells: self._audio_columns_among(tuple(cells)),
            names_recording=self._names_recording,
            columns=corpus.settings.columns,
        )
        self._locator = Locator(corpus, full_path)
        self._sidecar_finder = SidecarFinder(full_path)
        self._loader = Loader(corpus)
        self.split_of_path = split_of_file(path)

        columns = self._read_columns()
        kept_columns = [column for column in columns if not corpus.dropper.drops(column)]
        self.split_column = find_column(kept_columns, *_SPLIT_COLUMNS)
        if columns[0] == "audio" and self._table.fairseq_root:
            self._use_fairseq_root(self._table.fairseq_root)

    def _read_columns(self) -> tuple[str, ...]:
        """Return the columns of the first rows. Raise UsageError unless those rows name recordings."""
        table = self._table
        records = table.read_records()
        if records is None:
            _, line = table.first_lines[0]
            raise self._no_audio_column_error(f"its first line is {line.strip()[:_MAX_LINE_SHOWN]!r}")
        first_records = list(islice(records, _ROWS_TO_RECOGNIZE))
        if not first_records:
            raise UsageError(f"{table.shown_path} has no rows")
        columns = tuple(dict.fromkeys(column for record in first_records for column in record.values))
        if not columns:
            raise UsageError(f"{table.shown_path}, line {first_records[0].line}: {first_records[0].fault}")
        has_audio_column = bool(self._audio_columns_among(columns))
        if not has_audio_column and ("recording_id" in columns or "sources" in columns):
            raise UsageError(
                f"{table.shown_path} is half of lhotse's manifests: give the folder that has both, with "
                "`recordings` and `supervisions` in their names"
            )
        if not table.header and not has_audio_column:
            raise self._no_audio_column_error(f"its keys are {', '.join(columns)}")
        return columns

    def _no_audio_column_error(self, finding: str) -> UsageError:
        wanted = " and ".join(self.corpus.settings.audio_columns) or "file_name, audio or path"
        return UsageError(
            f"{self._table.shown_path} has no column named {wanted}: {finding}. Add a header row, name the "
            "column of audio files with --audio-columns, or name all columns in order with --columns"
        )

    def _use_fairseq_root(self, root: fairseq.RootLine) -> None:
        """Let the paths start at the folder on the manifest's first line, unless `--root` overrides that."""
        self._base_folder = self.corpus.root or os.path.join(self._base_folder, root.folder)
        self.corpus.files.mark_used(fairseq.transcripts_path(self._table.path))
        if not os.path.isdir(self._base_folder or "."):
            raise UsageError(
                f"{self._table.shown_path}, line {root.number}: the root {self._base_folder} is not a "
                "folder; give it with --root"
            )

    # Questions about the rows

    def read_records(self) -> Iterator[Record]:
        """Read the table from its start."""
        return self._table.read_records() or iter(())

    def has_recordings(self) -> bool:
        """Tell whether any of the first rows names a file that exists."""
        for record in islice(self.read_records(), _ROWS_TO_RECOGNIZE):
            _, recordings = self._find_recordings(record.values)
            if any(os.path.isfile(recording.path) for recording in recordings.values()):
                return True
        return False

    def stated_split(self, record: Record) -> str | None:
        """Return the split that a row names in its split column, if any."""
        return split_of_cell(record.values.get(self.split_column or ""))

    def has_stated_splits(self) -> bool:
        return self.split_column is not None and any(map(self.stated_split, self.read_records()))

    def recording_folder(self, record: Record) -> str:
        """Return the folder of a row's first recording, or an empty string if the row names no recording.

        The folder is relative to where the table's paths start, and ends in a slash.
        """
        _, recordings = self._find_recordings(record.values)
        first_recording = next(iter(recordings.values()), None)
        if first_recording is None:
            return ""
        return self._relative_to_base(os.path.dirname(first_recording.path)) + "/"

    # Making a row's utterance

    def make_utterance(self, record: Record, number: int, split: str) -> Iterator[Utterance]:
        """Yield the row's one utterance, or nothing if the row asks to be skipped.

        `number` becomes the name of a row that has no other name.
        """
        cells = record.values
        place = f"{self.path}, line {record.line}"
        audio_columns, recordings = self._find_recordings(cells)
        has_one_recording = len(audio_columns) == 1
        given_name = self._name_sample(cells, recordings if has_one_recording else {})
        name = given_name or str(number)
        if record.fault or not audio_columns or len(recordings) < len(audio_columns):
            empty_columns = [column for column in audio_columns if column not in recordings]
            empty_column = empty_columns[0] if empty_columns else "audio column"
            fault = record.fault or f"its {empty_column} names no file"
            yield make_rejected_row(name=name, place=place, split=split, fault=fault)
            return
        if cells.get("_skipme") not in _NOT_SKIPPED:
            for recording in recordings.values():
                self.corpus.files.mark_used(recording.path)
            self.corpus.leave_out(f"{name} ({place})", "being marked with _skipme", "row")
            return

        metadata = {key: _convert_cell(key, cell) for key, cell in cells.items() if key not in audio_columns}
        metadata = self.corpus.dropper.without_dropped(metadata)
        files = []
        for column, recording in recordings.items():
            if not self.corpus.dropper.drops(column):
                member_stem = "" if has_one_recording else _member_stem(column)
                files.append(FileLocation(recording.path, recording.form, name=member_stem, at=recording.at))

        first_recording = recordings[audio_columns[0]]
        is_one_file = has_one_recording and first_recording.at is None
        utterance = Utterance(name=name, audio=first_recording.path, metadata=metadata)
        if is_one_file:
            utterance = self._with_span(utterance, cells, audio_columns[0])
        utterance.place = place
        utterance.split = split
        utterance.files = files
        if not files:
            utterance.fault = "--drop-columns leaves it no recording"
        elif first_recording.at and extension_of(first_recording.path) in fields.AUDIO:
            utterance.fault = f"it names a part of {first_recording.path}, and pack does not cut audio"
        elif utterance.is_piece:
            self._name_piece(utterance, cells, recordings)
            self._inherit_texts(utterance)
        else:
            utterance.is_numbered = not given_name
            utterance.files += self._find_text_files(utterance, is_one_file)
        yield utterance

    def _with_span(self, utterance: Utterance, cells: dict[str, Any], audio_column: str) -> Utterance:
        """Return the utterance of a row with one recording, with any span and channel that the row names."""
        metadata = utterance.metadata
        row = restore_end_columns(metadata, cells)
        if is_nemo_row(row, audio_column):
            utterance = parse_nemo_row(row, audio=utterance.audio, name=utterance.name)
            utterance.metadata = metadata  # A column that is dropped must not be stored after all.
        if find_time_columns(row) and self._time_meaning:
            shape = None
            if self._time_meaning.needs_shape:
                shape = self._read_shape(utterance.audio)
            times.apply_times(self._time_meaning, utterance, row, shape)
        return utterance

    @cached_property
    def _time_meaning(self) -> times.TimeMeaning | None:
        """What the table's start, end and channel mean, going by its first rows that have any of those."""
        table_columns = None
        rows_and_shapes = []
        for record in self.read_records():
            kept_cells = self.corpus.dropper.without_dropped(record.values)
            row = restore_end_columns(kept_cells, record.values)
            row_columns = find_time_columns(row)
            _, recordings = self._find_recordings(record.values)
            if not row_columns or len(recordings) != 1 or record.fault:
                continue
            # In JSON, rows can differ in their keys. A row with a start shows more than one without.
            if table_columns is None or row_columns.start:
                table_columns = row_columns
            (recording,) = recordings.values()
            rows_and_shapes.append((row, self._read_shape(recording.path)))
            if len(rows_and_shapes) == _ROWS_TO_INFER_TIMES:
                break
        if table_columns is None:
            return None
        try:
            return times.infer_time_meaning(table_columns, rows_and_shapes)
        except times.UnclearTimes as error:
            raise UsageError(f"in {self._table.shown_path}, {error}") from error

    def _name_sample(self, cells: dict[str, Any], recordings: dict[str, FileLocation]) -> str | None:
        """Return the row's id, or else its recording's path without the extension, or else None.

        A column `file_name` wins over an id, so that a sample has the same name as in a folder with no table.
        """
        id_cell = cells.get(find_column(cells, "id") or "")
        row_id = str(id_cell).strip() if isinstance(id_cell, (str, int)) else None
        recording = next(iter(recordings.values()), None)
        if recording is None or recording.at:
            return row_id
        if row_id and not find_column(recordings, "file_name"):
            return row_id
        folder, stem = os.path.split(recording.path)
        if extension_of(stem) in RECORDING_EXTENSIONS:
            stem = os.path.splitext(stem)[0]
        relative_folder = self._relative_to_base(folder)
        if relative_folder == ".":
            relative_folder = ""
        return posixpath.join(posixpath.dirname(self.path), relative_folder, stem)

    def _name_piece(
        self, piece: Utterance, cells: dict[str, Any], recordings: dict[str, FileLocation]
    ) -> None:
        """Name a piece by its row's id or by its times, and note the name of its recording."""
        piece.metadata.setdefault("recording", self._name_sample(cells={}, recordings=recordings))
        row_id = self._name_sample(cells=cells, recordings={})
        piece.name = row_id or make_piece_name(piece)

    def _find_text_files(self, utterance: Utterance, is_one_file: bool) -> list[FileLocation]:
        """List the text that NeMo's `text_filepath` names, and the sidecars of the recording."""
        files = []
        text_path = utterance.metadata.get("text_filepath")
        if isinstance(text_path, str) and utterance.text is None:
            files.append(FileLocation(self._locator.find(text_path) or text_path, TEXT_FIELD, name="text"))
        if is_one_file and self._sidecar_finder.may_have_sidecars(utterance.audio):
            files += find_sidecars(utterance.audio, self._sidecar_finder.find_file)
        return files

    def _inherit_texts(self, piece: Utterance) -> None:
        """Give a piece its recording's JSON, and a text if its row has none.

        The recording's own text is true of the piece only if the piece lasts as long as the recording.
        """
        files = self._find_text_files(piece, is_one_file=True)
        piece.files += [location for location in files if location.form == JSON_MEMBER]
        if piece.text is not None or not files:
            return
        if not times.lasts_throughout(piece, self._read_shape(piece.audio)):
            files = [location for location in files if location.form == TEXT_FIELD]
        try:
            documents = self._loader.load_documents(files, metadata={})
        except DataError as error:
            piece.fault = piece.fault or error.detail
            return
        for location in files:
            self.corpus.files.mark_used(location.path)
        text = main_caption(find_captions(documents, Selection.caption_fields))
        if text and not self.corpus.dropper.drops("text"):
            piece.metadata["text"] = text

    # Finding the files that cells name

    def _find_recordings(self, cells: dict[str, Any]) -> tuple[list[str], dict[str, FileLocation]]:
        """Return a row's audio columns, and the recording of each of those columns that is not empty."""
        columns = self._audio_columns_among(tuple(cells))
        if len(columns) > 1 and not self.corpus.settings.audio_columns:
            # fairseq's `tgt_audio` may hold discrete units, as numbers, in place of a path.
            columns = [column for column in columns if not re.fullmatch(r"[\d ]+", str(cells[column]))]
        recordings = {}
        for column in columns:
            recording = self._locate_recording(cells[column])
            if recording:
                recordings[column] = recording
        return columns, recordings

    def _locate_recording(self, cell: Any) -> FileLocation | None:
        """Return the file that a cell names, which need not exist. Return None if the cell is empty."""
        if isinstance(cell, dict):
            cell = cell.get("path")
        if not isinstance(cell, str) or not cell.strip():
            return None
        zip_member = _PATH_OFFSET_LENGTH.fullmatch(cell.strip())
        written_path = zip_member[1] if zip_member else cell.strip()
        path = os.path.join(self._base_folder, written_path)
        if not os.path.exists(path):
            path = self._search_for_file(written_path)
        if zip_member:
            return FileLocation(path, IN_ZIP, at=(int(zip_member[2]), int(zip_member[3])))
        return FileLocation(path)

    def _search_for_file(self, written_path: str) -> str:
        """Look for a file that is not where its cell says. If it is nowhere, return where it should be."""
        # Windows separates folders with backslashes, and macOS stores accents as separate characters.
        with_slashes = written_path.replace("\\", "/")
        composed = unicodedata.normalize("NFC", with_slashes)
        decomposed = unicodedata.normalize("NFD", with_slashes)
        for spelling in (composed, decomposed):
            path = os.path.join(self._base_folder, spelling)
            if os.path.exists(path):
                return path
        # A recipe's paths start wherever it was run, but a `metadata.csv` names the files of its own folder.
        if not is_metadata_file(self.path):
            located_path = self._locator.find(composed)
            if located_path:
                return located_path
        return os.path.join(self._base_folder, composed)

    def _names_recording(self, cell: str) -> bool:
        """Tell whether a cell names a recording, rather than being a piece of text."""
        return (
            extension_of(cell) in RECORDING_EXTENSIONS
            or bool(_PATH_OFFSET_LENGTH.fullmatch(cell))
            or os.path.isfile(os.path.join(self._base_folder, cell))
        )


def is_metadata_file(path: str) -> bool:
    """Tell whether a table is named like `metadata.csv`, which describes the folder that it lies in."""
    return posixpath.basename(path).lower().startswith("metadata.")


def find_audio_columns(requested: Sequence[str], columns: Collection[str]) -> list[str]:
    """Return the columns that name recordings: all that `--audio-columns` has `requested`, or the usual."""
    if requested:
        matches = [find_column(columns, name) for name in requested]
        present = [column for column in matches if column]
        return present if len(present) == len(requested) else []
    main_column = find_column(columns, *AUDIO_COLUMNS)
    if main_column:
        return [main_column]
    return [column for column in columns if _ONE_OF_SEVERAL_AUDIO_COLUMNS.fullmatch(column)]


def _member_stem(column: str) -> str:
    """Return the name of a column's member: `left` for `left_file_name`, and otherwise the column's own."""
    match = _ONE_OF_SEVERAL_AUDIO_COLUMNS.fullmatch(column)
    if match and match[1]:
        return match[1]
    return column


def _convert_cell(column: str, cell: Any) -> Any:
    """Turn fairseq's lengths into numbers. All other cells stay as they are, since `007` may be a name."""
    is_length = isinstance(cell, str) and column.endswith("n_frames")
    # `16.000` stays text, because it is sixteen thousand in much of the world.
    if is_length and re.fullmatch(r"[0-9]{1,15}(\.0)?", cell):
        return int(float(cell))
    return cell
