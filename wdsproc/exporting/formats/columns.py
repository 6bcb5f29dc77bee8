"""Find the columns of a parquet export, and turn samples into its rows.

All files of an export have the same columns. Any sample may bring a new field or need a wider type, so all
samples are looked at before the first row is written.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from wdsproc.codecs.protocol import choose_code_dtype
from wdsproc.core.errors import DataError
from wdsproc.core.text import is_unicode
from wdsproc.exporting.formats import json_types
from wdsproc.exporting.formats.json_types import JsonShape
from wdsproc.exporting.tokens import TokenFolders, read_sample_id
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD

_STANDARD_COLUMNS = ("id", "length")
_EXPORTED_EXTENSIONS = {"npy", *fields.JSON, *fields.TEXT}


@dataclass
class ArrayColumn:
    """The column of one `.npy` field.

    Attributes:
        axes: The names of the axes. There are none for an array of which nothing is known.
        stream: The stream that the column holds, if it holds one.
        example: The member that decided the type, or nothing if the column still has its default type.
    """

    name: str
    dtype: np.dtype
    ndim: int
    axes: tuple[str, ...] = ()
    stream: Stream | None = None
    example: str = ""

    @property
    def holds_codes(self) -> bool:
        return self.stream is not None and self.stream.is_codes


class ArrayType(NamedTuple):
    """What the samples have shown about an `ArrayColumn`, in a form that fits in JSON."""

    dtype: str
    ndim: int
    example: str


class ColumnFindings(Struct):
    """What some samples need of the columns.

    Attributes:
        arrays: The type of each `.npy` field.
        values: The shape of each value of the samples' JSON and text.
        differing: Those of `id` and `length` for which some JSON says otherwise than the standard column.
    """

    arrays: dict[str, ArrayType]
    values: dict[str, JsonShape]
    differing: list[str]


class Columns:
    """The columns of an export: `id`, `length`, one for each value of JSON or text, and one for each array.

    They grow with each call of `look_at` or `merge`. After `assign_names`, they can `make_row`.

    Attributes:
        arrays: The column of each array, by its field.
        value_shapes: The shape of each value, by its name in the sample.
        value_columns: The name of each value's column, by the value's name in the sample.
    """

    def __init__(self, tokens: TokenFolders, codebook_first: bool) -> None:
        self._tokens = tokens
        self._codebook_first = codebook_first
        self.arrays = {stream.field: self._make_stream_column(stream) for stream in tokens.streams}
        self.value_shapes: dict[str, JsonShape] = {}
        self.value_columns: dict[str, str] = {}
        self._unwanted_fields = {stream.field for stream in tokens.all_streams} - self.arrays.keys()
        caption_fields = [name for folder in tokens.folder_states for name in folder.recipe.caption_fields]
        self._caption_names = {fields.extension(name).lower() for name in caption_fields}
        self._differing: set[str] = set()

    def look_at(self, sample: StoredSample) -> None:
        """Add and widen columns until they can hold this sample."""
        arrays = dict(self._read_arrays(sample))
        for field, array in arrays.items():
            dtype = self._find_needed_type(field, array)
            self._widen_column(field, dtype, array.ndim, member=f"{sample.key}.{field}")

        standard_values = self._make_standard_values(sample, arrays)
        for name, value in self._read_values(sample).items():
            shape = json_types.find_shape(value)
            self.value_shapes[name] = json_types.merge_shapes(self.value_shapes.get(name), shape)
            if name in standard_values and str(value) != str(standard_values[name]):
                self._differing.add(name)

        for field in sample.members:
            if fields.extension(field) not in _EXPORTED_EXTENSIONS:
                self._tokens.note(f"the members named {field} are left out, being no arrays, JSON or text")

    def report_findings(self) -> ColumnFindings:
        """Return what has been seen so far, for another process to `merge`."""
        arrays = {
            field: ArrayType(dtype=column.dtype.str, ndim=column.ndim, example=column.example)
            for field, column in self.arrays.items()
        }
        return ColumnFindings(arrays=arrays, values=self.value_shapes, differing=sorted(self._differing))

    def merge(self, findings: ColumnFindings) -> None:
        """Add and widen columns until they can also hold the samples that another process has seen."""
        for field, array_type in findings.arrays.items():
            self._widen_column(field, np.dtype(array_type.dtype), array_type.ndim, member=array_type.example)
        for name, shape in findings.values.items():
            self.value_shapes[name] = json_types.merge_shapes(self.value_shapes.get(name), shape)
        self._differing.update(findings.differing)

    def assign_names(self) -> None:
        """Give each column a name of its own, once all samples have been seen, and note any surprises."""
        note = self._tokens.note
        taken = set(_STANDARD_COLUMNS)
        for column in self.arrays.values():
            column.name = _take_unique_name(column.name, "npy_", taken)
            if column.holds_codes and column.example:
                note(f"{column.name} is {column.dtype}, as the values of {column.example} need that")

        for name, shape in self.value_shapes.items():
            if name in _STANDARD_COLUMNS and name not in self._differing:
                continue  # The JSON's own `id` or `length` only repeats the standard column.
            column_name = _take_unique_name(name, "json_", taken)
            self.value_columns[name] = column_name
            if column_name != name:
                note(f"the JSON's {name} is the column {column_name}, as its name is taken")
            if shape == json_types.AS_JSON:
                note(f"{column_name} holds JSON text, as no one type fits its values")

    def make_row(self, sample: StoredSample) -> dict[str, Any]:
        """Return the sample's cells by column. A column for which the sample has nothing is absent."""
        arrays = dict(self._read_arrays(sample))
        row = self._make_standard_values(sample, arrays)
        for field, array in arrays.items():
            column = self.arrays[field]
            if column.axes[:1] == ("codebooks",):
                array = array.T
            row[column.name] = array.astype(column.dtype, copy=False)
        for name, value in self._read_values(sample).items():
            if name in self.value_columns:
                row[self.value_columns[name]] = json_types.conform(value, self.value_shapes[name])
        return row

    def _make_stream_column(self, stream: Stream) -> ArrayColumn:
        name = self._name_stream_column(stream)
        if not stream.is_codes:
            return ArrayColumn(name, np.dtype("float32"), ndim=2, axes=("frames", "width"), stream=stream)
        axes = ("codebooks", "frames") if self._codebook_first else ("frames", "codebooks")
        dtype = np.dtype(choose_code_dtype("int16", stream.codebook_size))
        return ArrayColumn(name, dtype, ndim=2, axes=axes, stream=stream)

    def _name_stream_column(self, stream: Stream) -> str:
        """Return a name such as `mimi_tokens` or `enA.audio.tokens`.

        A named recording's column has the codec's name only if that is needed to tell its columns apart.
        """
        name = "tokens" if stream.is_codes else "features"
        recordings = [other.recording for other in self._tokens.streams]
        needs_codec = not stream.recording or recordings.count(stream.recording) > 1
        if needs_codec and stream.subject:
            name = f"{stream.subject}_{name}"
        if stream.recording:
            name = f"{stream.recording}.{name}"
        return name

    def _read_arrays(self, sample: StoredSample) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each exported array after its field. Streams have frames first, and others are as stored."""
        for field in sample.members:
            if fields.extension(field) != "npy" or field in self._unwanted_fields:
                continue
            column = self.arrays.get(field)
            if column and column.stream:
                yield field, column.stream.by_frame(sample)
            else:
                yield field, sample.array(field)

    def _read_values(self, sample: StoredSample) -> dict[str, Any]:
        """Return the values of a sample's JSON and text, by name."""
        values = _flatten_documents(sample.documents())
        for name in values:
            # Captions become text, as a single odd one would otherwise turn its whole column into JSON.
            if fields.extension(name).lower() in self._caption_names:
                values[name] = json_types.caption_as_text(values[name])
        return values

    def _make_standard_values(self, sample: StoredSample, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Return the sample's `id`, and as `length` the frames of the first exported stream that it has."""
        length = None
        for stream in self._tokens.streams:
            if stream.field in arrays:
                length = len(arrays[stream.field])
                break
        return {"id": json_types.escape_surrogates(read_sample_id(sample)), "length": length}

    def _find_needed_type(self, field: str, array: np.ndarray) -> np.dtype:
        """Return the type that a column needs for this array. Codes get none wider than their values need."""
        column = self.arrays.get(field)
        if column is None or np.can_cast(array.dtype, column.dtype) or not column.holds_codes:
            return array.dtype
        for dtype in (column.dtype, np.dtype("int32")):
            if np.array_equal(array.astype(dtype), array):
                return dtype
        return np.dtype("int64")

    def _widen_column(self, field: str, dtype: np.dtype, ndim: int, member: str) -> None:
        """Add the field's column or widen its type, so that it holds `member` without changing a value."""
        if field not in self.arrays:
            self.arrays[field] = _make_plain_column(field, dtype, ndim, member)
        column = self.arrays[field]
        fitting_kinds = "U" if column.dtype.kind == "U" else "biuf"  # Strings and numbers do not mix.
        if ndim != column.ndim or dtype.kind not in fitting_kinds:
            actual = f"{dtype} with {ndim} axes"
            raise DataError("bad_npy", f"{member} is {actual}, which the column {column.name} cannot hold")
        if not np.can_cast(dtype, column.dtype):
            column.dtype = np.result_type(column.dtype, dtype)
            column.example = member


def _make_plain_column(field: str, dtype: np.dtype, ndim: int, member: str) -> ArrayColumn:
    """Make the column of an array that is no stream."""
    if field == CLIP_FIELD:
        return ArrayColumn("clip_tokens", np.dtype("int32"), ndim=2, axes=("captions", "tokens"))
    return ArrayColumn(field.removesuffix(".npy"), dtype.newbyteorder("="), ndim=ndim, example=member)


def _flatten_documents(documents: dict[str, Any]) -> dict[str, Any]:
    """Name the values of each JSON object, and then each other document by its own field.

    The `text` of `en.json` is called `en.text`.
    """
    objects = {
        field: document
        for field, document in documents.items()
        if isinstance(document, dict) and all(map(is_unicode, document))
    }
    named_values: list[tuple[str, Any]] = []
    if "json" not in documents:
        # `metadata.json` is then the sample's own JSON, so its values appear with and without the prefix.
        named_values += objects.get("metadata.json", {}).items()
    for field, document in objects.items():
        prefix = fields.stem(field)
        named_values += [(prefix + name, value) for name, value in document.items()]
    named_values += [(field, document) for field, document in documents.items() if field not in objects]

    taken: set[str] = set()
    return {_take_unique_name(name, "member_", taken): value for name, value in named_values}


def _take_unique_name(name: str, prefix: str, taken: set[str]) -> str:
    """Put `prefix` before the name until that is neither empty nor taken, and add the result to `taken`."""
    while not name or name in taken:
        name = prefix + name
    taken.add(name)
    return name
