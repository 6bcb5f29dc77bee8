"""An Arrow row's cells to a sample: recordings as files or arrays, at the top or nested, and class names."""

import json
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.content import Content, read_file
from wdsproc.corpus.files import file_type
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.recordings import field_for, recording_extension, sniff
from wdsproc.corpus.tables import find_column
from wdsproc.samples import fields
from wdsproc.samples.pieces import without_captions

_RATES = ("sampling_rate", "sample_rate", "sr")


class Cells:
    """`blobs` are the columns that hold one file each, and `audio` those of sound. `nested` go deeper."""

    def __init__(self, origin: CorpusSource, url: str, schema: Any) -> None:
        self.origin, self.url = origin, url
        declared = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        self.features = declared.get("info", {}).get("features", {})
        self.rate = find_column(schema.names, *_RATES)
        self.waves = [f.name for f in schema if self.rate and _is_list(f.type) and self._is_wave(f)]
        self.blobs = [field.name for field in schema if _is_blob(field.type) or field.name in self.waves]
        self.nested = {
            f.name: f.type
            for f in schema
            if f.name not in self.blobs and _has_blob(f.type) and not origin.dropper.drops(f.name)
        }
        self.audio = self._audio_columns(schema)
        self.labelled = '"names"' in json.dumps(self.features)

    def content(self, values: dict[str, Any]) -> Content:
        values = _with_names(values, self.features) if self.labelled else values
        dropper = self.origin.dropper
        values = {
            name: value if name in self.blobs else dropper.without_dropped(value, name)
            for name, value in values.items()
        }
        content = Content({}, {name: value for name, value in values.items() if name not in self.blobs})
        for column in (name for name in self.blobs if name in values):
            value = values[column]
            if column in self.waves:
                value = {"array": value, "sampling_rate": values.get(self.rate or "")}
            self._add(content, column, value, column in self.audio)
        if not self.audio and len(self.nested) == 1 and (inner := self._utterances(content)):
            return Content({}, more=inner) if len(inner) > 1 else inner[0]
        for column, kind in self.nested.items():
            content.metadata[column] = self._without_files(content, column, values[column], kind)
        if not content.members and not self.audio:
            raise DataError("bad_row", f"its {' and '.join(self.nested)} holds no audio")
        return content

    def _utterances(self, row: Content) -> list[Content]:
        """Where the one recording lies in a struct, or in each of a list, with its own text beside it."""
        ((column, kind),) = self.nested.items()
        items, inner = (
            (row.metadata[column] or [], kind.value_type)
            if _is_list(kind)
            else ([row.metadata[column]], kind)
        )
        sounds = (
            [field.name for field in inner if _has_blob(field.type)]
            if _is_struct(inner) and not _is_blob(inner)
            else []
        )
        if len(sounds) != 1 or not _is_blob(inner.field(sounds[0]).type):
            return []
        shared, found = {name: value for name, value in row.metadata.items() if name != column}, []
        for item in filter(None, items):
            own = {name: value for name, value in item.items() if name != sounds[0]}
            whole = (
                len(items) == 1 and without_captions(own) == own
            )  # else the row's caption is not this one's
            found.append(Content(dict(row.members), (shared if whole else without_captions(shared)) | own))
            self._add(found[-1], sounds[0], item.get(sounds[0]), True)
        return found

    def _without_files(self, content: Content, name: str, value: Any, kind: Any) -> Any:
        """Each file becomes a member, whose field then stands in its place."""
        if value is None or not _has_blob(kind):
            return value
        if _is_blob(kind):
            return self._add(content, name, value, False)
        if _is_list(kind):
            return [
                self._without_files(content, f"{name}.{n}", v, kind.value_type) for n, v in enumerate(value)
            ]
        return {
            f.name: self._without_files(content, f"{name}.{f.name}", value[f.name], f.type)
            for f in kind
            if f.name in value
        }

    def _add(self, content: Content, name: str, value: Any, is_audio: bool) -> str | None:
        path, data = self._file(value)
        if data is None:
            if is_audio:
                raise DataError("bad_row", f"its {name} holds no audio")
            return None
        kind = sniff(data)
        if is_audio:  # a path often keeps the extension that the audio had before it was converted
            kind = kind if kind in fields.AUDIO else recording_extension(path or f"its {name}", data)
            field = field_for(name if len(self.audio) > 1 else "", str(kind))
        else:
            field = field_for(name, kind or (file_type(path) if file_type(path).isalnum() else "bin"))
        content.members[field] = data
        return field

    def _file(self, value: Any) -> tuple[str, bytes | None]:
        if not isinstance(value, dict):
            return "", value
        path, data = value.get("path") or "", value.get("bytes")
        if data is None and value.get("array") is not None:
            return "", _as_wav(value["array"], value.get(find_column(value, *_RATES) or ""))
        if data is None and path and "://" not in self.url:  # the Hub's data must not name our own files
            data = read_file(os.path.join(self.origin.root or os.path.dirname(self.url), path))
        return path, data

    def _is_wave(self, field: Any) -> bool:
        names = self.origin.settings.audio_columns or ("audio", "array", "speech", "wav", "waveform")
        return bool(find_column([field.name], *names)) and not _has_blob(field.type)

    def _audio_columns(self, schema: Any) -> list[str]:
        """Images are stored as audio is, and only the features that `datasets` declares tell them apart."""
        wanted = [find_column(schema.names, name) or name for name in self.origin.settings.audio_columns]
        if missing := [name for name in wanted if name not in self.blobs and name not in self.nested]:
            raise UsageError(
                f"--audio-columns: {self.url} has no column {missing[0]} "
                f"that holds files, or samples beside a {_RATES[0]}"
            )
        kinds = {name: each.get("_type") for name, each in self.features.items() if isinstance(each, dict)}
        structs = [
            n
            for n in self.blobs
            if schema.field(n).type.num_fields and kinds.get(n) not in ("Image", "Video", "Pdf")
        ]
        found = (
            wanted or structs or [n for n in self.blobs if fields.extension(n) in {"audio", *fields.AUDIO}]
        )
        if not found and not self.nested:
            lists = [field.name for field in schema if _is_list(field.type)]
            advice = (
                f"If {self.blobs[0]} holds them, pass --audio-columns {self.blobs[0]}"
                if self.blobs
                else (
                    f"Samples such as {lists[0]} need a column {_RATES[0]}, and --audio-columns"
                    if lists
                    else "If it has their paths, save it as CSV, and pack that"
                )
            )
            raise UsageError(
                f"{self.url} has no column of recordings, only {', '.join(schema.names)}. {advice}"
            )
        return [name for name in found if name in self.blobs]


def nested_names(kind: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each field of a schema or a struct, at any depth."""
    for field in kind:
        inner_path = f"{path}.{field.name}" if path else field.name
        yield field.name, inner_path
        inner = field.type
        while _is_list(inner):
            inner = inner.value_type
        if _is_struct(inner) and not _is_blob(inner):
            yield from nested_names(inner, inner_path)


def _is_struct(kind: Any) -> bool:
    return str(kind).startswith("struct<")


def _is_list(kind: Any) -> bool:
    return "list<" in str(kind).partition(":")[0]


def _is_blob(kind: Any) -> bool:
    if not _is_struct(kind):
        return str(kind) in ("binary", "large_binary", "binary_view")
    names = {field.name: field.type for field in kind}
    is_wave = "array" in names and find_column(names, *_RATES)
    return bool(is_wave) or ("bytes" in names and not _is_list(names["bytes"]))


def _has_blob(kind: Any) -> bool:
    return _is_blob(kind) or any(map(_has_blob, _inside(kind)))


def _inside(kind: Any) -> Iterator[Any]:
    return iter([kind.value_type] if _is_list(kind) else [f.type for f in kind] if _is_struct(kind) else [])


def _as_wav(array: Any, rate: Any) -> bytes:
    """Floats as float32 and integers as 16 bits, unchanged. Of two axes, the shorter has the channels."""
    try:
        wave, rate = np.array(array, ndmin=2), int(rate)
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError("bad_row", f"its samples and rate are not numbers of one shape: {error}") from error
    if (
        wave.ndim != 2
        or not wave.size
        or wave.dtype.kind not in "if"
        or not 0 < rate < 1 << 22
        or min(wave.shape) > 64
    ):
        raise DataError("bad_row", f"{wave.dtype} {list(wave.shape)} at {rate} Hz is no recording")
    floats, wave = wave.dtype.kind == "f", wave.T if wave.shape[0] <= wave.shape[1] else wave
    if not floats and not -(1 << 15) <= wave.min() <= wave.max() < 1 << 15:
        raise DataError("bad_row", "its samples are integers of over 16 bits, whose full scale is not stated")
    data, width, channels = (
        wave.astype("<f4" if floats else "<i2").tobytes(),
        4 if floats else 2,
        wave.shape[1],
    )
    # libsndfile would add the time of day to a WAV of floats.
    form = 3 if floats else 1, channels, rate, rate * channels * width, channels * width, 8 * width
    return (
        struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 36 + len(data), b"WAVEfmt ", 16, *form, b"data", len(data))
        + data
    )


def _with_names(values: dict[str, Any], features: dict[str, Any]) -> dict[str, Any]:
    """Beside each `ClassLabel`'s number or numbers, `COLUMN_name` has the name or names."""
    named = {}
    for column, value in values.items():
        feature = features.get(column) or {}
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        inner = [
            _with_names(v, feature) if isinstance(v, dict) else v
            for v in (value if isinstance(value, list) else [value])
        ]
        named[column] = inner if isinstance(value, list) else inner[0]
        if feature.get("_type") == "ClassLabel" and f"{column}_name" not in values:
            names = dict(enumerate(feature.get("names") or ()))
            named[f"{column}_name"] = (
                list(map(names.get, value)) if isinstance(value, list) else names.get(value)
            )
    return named
