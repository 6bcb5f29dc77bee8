"""Turning the cells of one parquet or Arrow row into a sample.

Each blob, which `arrow_types.py` defines as a value that holds one file, becomes a member. Blobs may be
columns of their own, or lie inside lists and structs. All other values go into the sample's JSON.
"""

import json
import os
from typing import Any

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.reading.arrow_types import RATE_COLUMNS, contains_blob, is_blob, is_list, is_struct
from wdsproc.corpus.reading.content import Content, read_file
from wdsproc.corpus.reading.recordings import make_field, recording_extension, sniff_extension
from wdsproc.corpus.reading.wav import array_to_wav
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.tables.records import find_column
from wdsproc.samples import fields
from wdsproc.samples.pieces import without_captions

_WAVE_COLUMNS = ("audio", "array", "speech", "wav", "waveform")


class RowConverter:
    """Sorts the columns of one file by what they hold, and then converts that file's rows."""

    def __init__(self, corpus: CorpusSource, url: str, schema: Any) -> None:
        self._corpus = corpus
        self._url = url
        # Hugging Face datasets declares in the schema what each column means, and calls that its features.
        declared = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        self._features = declared.get("info", {}).get("features", {})
        self._has_class_labels = '"names"' in json.dumps(self._features)
        self._rate_column = find_column(schema.names, *RATE_COLUMNS)

        self._wave_columns: list[str] = []  # These are bare lists of samples, with a rate in another column.
        self._file_columns: list[str] = []  # These hold one file each. They include the wave columns.
        self._nested_columns: dict[str, Any] = {}  # These have files deeper inside. The values are types.
        for field in schema:
            if self._is_wave_column(field):
                self._wave_columns.append(field.name)
                self._file_columns.append(field.name)
            elif is_blob(field.type):
                self._file_columns.append(field.name)
            elif contains_blob(field.type) and not corpus.dropper.drops(field.name):
                self._nested_columns[field.name] = field.type
        self.audio_columns = self._find_audio_columns(schema)  # These file columns hold the sample's sound.

    def _is_wave_column(self, field: Any) -> bool:
        if not self._rate_column or not is_list(field.type):
            return False
        names = self._corpus.settings.audio_columns or _WAVE_COLUMNS
        return bool(find_column([field.name], *names)) and not contains_blob(field.type)

    def _find_audio_columns(self, schema: Any) -> list[str]:
        """Return the file columns that hold sound. Raise UsageError if the file has no sound anywhere."""
        columns = self._requested_audio_columns(schema)
        if not columns:
            columns = [name for name in self._file_columns if self._is_audio_struct(schema.field(name))]
        if not columns:
            audio_names = {"audio", *fields.AUDIO}
            columns = [name for name in self._file_columns if fields.extension(name) in audio_names]
        if not columns and not self._nested_columns:
            raise self._no_audio_error(schema)
        return [name for name in columns if name in self._file_columns]

    def _requested_audio_columns(self, schema: Any) -> list[str]:
        """Return the columns that `--audio-columns` names, as the file spells them."""
        columns = []
        for requested in self._corpus.settings.audio_columns:
            name = find_column(schema.names, requested) or requested
            if name not in self._file_columns and name not in self._nested_columns:
                raise UsageError(
                    f"--audio-columns: {self._url} has no column {name} "
                    f"that holds files, or samples beside a {RATE_COLUMNS[0]}"
                )
            columns.append(name)
        return columns

    def _is_audio_struct(self, field: Any) -> bool:
        """Tell sound from images, which are stored alike. Only the declared features show the difference."""
        feature = self._features.get(field.name)
        if isinstance(feature, dict) and feature.get("_type") in ("Image", "Video", "Pdf"):
            return False
        return field.type.num_fields > 0

    def _no_audio_error(self, schema: Any) -> UsageError:
        list_columns = [field.name for field in schema if is_list(field.type)]
        if self._file_columns:
            advice = f"If {self._file_columns[0]} holds them, pass --audio-columns {self._file_columns[0]}"
        elif list_columns:
            advice = f"Samples such as {list_columns[0]} need a column {RATE_COLUMNS[0]}, and --audio-columns"
        else:
            advice = "If it has their paths, save it as CSV, and pack that"
        names = ", ".join(schema.names)
        return UsageError(f"{self._url} has no column of recordings, only {names}. {advice}")

    def to_content(self, cells: dict[str, Any]) -> Content:
        """Convert one row, whose `cells` are by column. Raise DataError if the row has no usable sound."""
        if self._has_class_labels:
            cells = _with_label_names(cells, self._features)
        content = Content(members={})
        for column, value in cells.items():
            if column not in self._file_columns:
                content.metadata[column] = self._corpus.dropper.without_dropped(value, column)
        for column in self._file_columns:
            if column not in cells:  # The column is dropped.
                continue
            blob = cells[column]
            if column in self._wave_columns:
                blob = {"array": blob, "sampling_rate": cells.get(self._rate_column or "")}
            self._add_member(content, column, blob, is_audio=column in self.audio_columns)

        if not self.audio_columns and len(self._nested_columns) == 1:
            samples = self._split_into_samples(content)
            if len(samples) == 1:
                return samples[0]
            if samples:
                return Content(members={}, inner_samples=samples)
        for column, arrow_type in self._nested_columns.items():
            value = content.metadata[column]
            content.metadata[column] = self._extract_blobs(content, column, value, arrow_type)
        if not content.members and not self.audio_columns:
            raise DataError("bad_row", f"its {' and '.join(self._nested_columns)} holds no audio")
        return content

    def _split_into_samples(self, row: Content) -> list[Content]:
        """Make a sample of each struct in the one nested column, if such a struct has just one recording.

        The column is a struct or a list of structs, whose other fields, such as a text, go with their own
        recording. Return an empty list if the column has any other form.
        """
        ((column, column_type),) = self._nested_columns.items()
        if is_list(column_type):
            items = row.metadata[column] or []
            item_type = column_type.value_type
        else:
            items = [row.metadata[column]]
            item_type = column_type
        if not is_struct(item_type) or is_blob(item_type):
            return []
        blob_fields = [field for field in item_type if contains_blob(field.type)]
        if len(blob_fields) != 1 or not is_blob(blob_fields[0].type):
            return []
        sound_name = blob_fields[0].name

        row_metadata = {name: value for name, value in row.metadata.items() if name != column}
        samples = []
        for item in items:
            if not item:
                continue
            item_metadata = {name: value for name, value in item.items() if name != sound_name}
            # The row's caption is true of an item only if that is the only item, and has none of its own.
            if len(items) == 1 and without_captions(item_metadata) == item_metadata:
                inherited = row_metadata
            else:
                inherited = without_captions(row_metadata)
            sample = Content(members=dict(row.members), metadata=inherited | item_metadata)
            self._add_member(sample, sound_name, item.get(sound_name), is_audio=True)
            samples.append(sample)
        return samples

    def _extract_blobs(self, content: Content, path: str, value: Any, arrow_type: Any) -> Any:
        """Add each blob in a nested value as a member. Return the value with each blob's field in its place.

        `path` names the value, as in `replies.0`, and becomes the start of the members' fields.
        """
        if value is None or not contains_blob(arrow_type):
            return value
        if is_blob(arrow_type):
            return self._add_member(content, path, value, is_audio=False)
        if is_list(arrow_type):
            return [
                self._extract_blobs(content, f"{path}.{index}", item, arrow_type.value_type)
                for index, item in enumerate(value)
            ]
        struct = {}
        for field in arrow_type:
            if field.name in value:
                inner_path = f"{path}.{field.name}"
                struct[field.name] = self._extract_blobs(content, inner_path, value[field.name], field.type)
        return struct

    def _add_member(self, content: Content, name: str, blob: Any, is_audio: bool) -> str | None:
        """Add a blob to the content's members, and return its field. Only sound may not be missing."""
        path, data = self._read_blob(blob)
        if data is None:
            if is_audio:
                raise DataError("bad_row", f"its {name} holds no audio")
            return None
        extension = sniff_extension(data)
        if is_audio:
            # The bytes come first, as a path often keeps the extension from before the audio was converted.
            if extension is None or extension not in fields.AUDIO:
                extension = recording_extension(path or f"its {name}", data)
            has_several_recordings = len(self.audio_columns) > 1
            field = make_field(name if has_several_recordings else "", extension)
        else:
            extension = extension or extension_of(path)
            field = make_field(name, extension if extension.isalnum() else "bin")
        content.members[field] = data
        return field

    def _read_blob(self, blob: Any) -> tuple[str, bytes | None]:
        """Return the path that a blob states, which may be empty, and the bytes of its file, if any."""
        if not isinstance(blob, dict):
            return "", blob
        path = blob.get("path") or ""
        data = blob.get("bytes")
        if data is None and blob.get("array") is not None:
            rate = blob.get(find_column(blob, *RATE_COLUMNS) or "")
            return "", array_to_wav(blob["array"], rate)
        # Data from the Hub must not be able to name the user's own files.
        if data is None and path and "://" not in self._url:
            folder = self._corpus.root or os.path.dirname(self._url)
            data = read_file(os.path.join(folder, path))
        return path, data


def _with_label_names(cells: dict[str, Any], features: dict[str, Any]) -> dict[str, Any]:
    """Return the cells with `COLUMN_name` beside each `ClassLabel`, holding the names of its numbers."""
    result: dict[str, Any] = {}
    for column, value in cells.items():
        # The feature of a list is declared either as `[item]` or as `{"feature": item}`.
        feature = features.get(column) or {}
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)

        if isinstance(value, dict):
            result[column] = _with_label_names(value, feature)
        elif isinstance(value, list):
            result[column] = [
                _with_label_names(item, feature) if isinstance(item, dict) else item for item in value
            ]
        else:
            result[column] = value

        if feature.get("_type") == "ClassLabel" and f"{column}_name" not in cells:
            names_by_number = dict(enumerate(feature.get("names") or ()))
            if isinstance(value, list):
                result[f"{column}_name"] = list(map(names_by_number.get, value))
            else:
                result[f"{column}_name"] = names_by_number.get(value)
    return result
