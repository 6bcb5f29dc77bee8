"""The columns of a parquet export. All samples are looked at first, as any may bring a new field."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsproc.codecs.protocol import code_type
from wdsproc.core.errors import DataError
from wdsproc.core.text import is_unicode
from wdsproc.exporting.formats import json_types
from wdsproc.exporting.tokens import TokenFolder, identity
from wdsproc.folder.members import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD

_DOCUMENTS = fields.JSON | fields.TEXT


@dataclass
class ArrayColumn:
    """`axes` is empty for an array that we know nothing of. `example` is the member that decided the type."""

    name: str
    dtype: np.dtype
    ndim: int
    axes: tuple[str, ...] = ()
    stream: Stream | None = None
    example: str = ""


class Columns:
    """`arrays` is by field. `values` has a shape for each field of the JSON, and `names` its column."""

    def __init__(self, tokens: TokenFolder, codebook_first: bool) -> None:
        self.tokens, self.codebook_first = tokens, codebook_first
        self.arrays = {stream.field: self._stream_column(stream) for stream in tokens.streams}
        self.values: dict[str, json_types.JsonShape] = {}
        self._unwanted = {stream.field for stream in tokens.all_streams} - self.arrays.keys()
        self._captions = {
            fields.extension(name).lower() for name in tokens.folder_state.recipe.caption_fields
        }
        self._differing: set[str] = set()

    def findings(self) -> dict[str, Any]:
        """What it has seen so far, as JSON."""
        arrays = {field: [each.dtype.str, each.ndim, each.example] for field, each in self.arrays.items()}
        return {"arrays": arrays, "values": self.values, "differing": sorted(self._differing)}

    def merge(self, findings: dict[str, Any]) -> None:
        for field, (dtype, ndim, example) in findings["arrays"].items():
            self._make_room(field, np.dtype(dtype), ndim, example)
        for name, shape in findings["values"].items():
            self.values[name] = json_types.merge(self.values.get(name), shape)
        self._differing.update(findings["differing"])

    def give_names(self) -> None:
        """Once all samples have been looked at."""
        taken, tokens = {"id", "length"}, self.tokens
        for column in self.arrays.values():
            column.name = _unique(column.name, "npy_", taken)
            if column.stream and column.stream.is_codes and column.example:
                tokens.note(f"{column.name} is {column.dtype}, as the values of {column.example} need that")
        # A JSON's own `id` or `length` needs a column only if it says something else than ours.
        kept = [name for name in self.values if name not in ("id", "length") or name in self._differing]
        self.names = {name: _unique(name, "json_", taken) for name in kept}
        for name, given in self.names.items():
            if name != given:
                tokens.note(f"the JSON's {name} is the column {given}, as its name is taken")
            if self.values[name] == json_types.AS_JSON:
                tokens.note(f"{given} holds JSON text, as no one type fits its values")

    def row(self, sample: StoredSample) -> dict[str, Any]:
        arrays = dict(self._arrays(sample))
        row = self._own(sample, arrays)
        for field, array in arrays.items():
            column = self.arrays[field]
            transposed = column.axes[:1] == ("codebooks",)
            row[column.name] = (array.T if transposed else array).astype(column.dtype, copy=False)
        for name, value in self._values(sample).items():
            if name in self.names:
                row[self.names[name]] = json_types.conform(value, self.values[name])
        return row

    def _values(self, sample: StoredSample) -> dict[str, Any]:
        """One odd transcript must not turn all the others into JSON."""
        values = _values(sample)
        for name in values:
            if fields.extension(name).lower() in self._captions:
                values[name] = json_types.as_text(values[name])
        return values

    def _stream_column(self, stream: Stream) -> ArrayColumn:
        # `enA.audio.tokens`, unless the codec's name is needed to tell one recording's columns apart.
        alone = Counter(each.recording for each in self.tokens.streams)[stream.recording] == 1
        subject = "" if stream.recording and alone else stream.subject
        noun = "_".join(filter(None, (subject, "tokens" if stream.is_codes else "features")))
        name = f"{stream.recording}.{noun}" if stream.recording else noun
        if not stream.is_codes:
            return ArrayColumn(name, np.dtype("float32"), 2, ("frames", "width"), stream)
        axes = ("codebooks", "frames") if self.codebook_first else ("frames", "codebooks")
        return ArrayColumn(name, np.dtype(code_type("int16", stream.codebook_size)), 2, axes, stream)

    def _arrays(self, sample: StoredSample) -> Iterator[tuple[str, np.ndarray]]:
        for field in sample.members:
            if fields.extension(field) == "npy" and field not in self._unwanted:
                stream = self.arrays[field].stream if field in self.arrays else None
                yield field, stream.by_frame(sample) if stream else sample.array(field)

    def _own(self, sample: StoredSample, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        lengths = (len(arrays[stream.field]) for stream in self.tokens.streams if stream.field in arrays)
        return {"id": json_types.storable(identity(sample)), "length": next(lengths, None)}

    def look_at(self, sample: StoredSample) -> None:
        arrays = dict(self._arrays(sample))
        for field, array in arrays.items():
            self._make_room(field, self._needed(field, array), array.ndim, f"{sample.key}.{field}")
        own = self._own(sample, arrays)
        for name, value in self._values(sample).items():
            self.values[name] = json_types.merge(self.values.get(name), json_types.shape_of(value))
            if name in own and str(value) != str(own[name]):
                self._differing.add(name)
        for field in _others(sample.members):
            self.tokens.note(f"the members named {field} are left out, being no arrays, JSON or text")

    def _needed(self, field: str, array: np.ndarray) -> np.dtype:
        """Codes are stored in a type no wider than their values need."""
        column = self.arrays.get(field)
        if not (column and column.stream and column.stream.is_codes) or np.can_cast(
            array.dtype, column.dtype
        ):
            return array.dtype
        kinds = (column.dtype, np.dtype("int32"))
        return next((kind for kind in kinds if np.array_equal(array.astype(kind), array)), np.dtype("int64"))

    def _make_room(self, field: str, dtype: np.dtype, ndim: int, member: str) -> None:
        """Values stay as they are, so a type too narrow for them gives way."""
        if field not in self.arrays:
            self.arrays[field] = _plain_column(field, dtype, ndim, member)
        column = self.arrays[field]
        if ndim != column.ndim or dtype.kind not in ("U" if column.dtype.kind == "U" else "biuf"):
            found = f"{dtype} with {ndim} axes"
            raise DataError("bad_npy", f"{member} is {found}, which the column {column.name} cannot hold")
        if not np.can_cast(dtype, column.dtype):
            column.dtype, column.example = np.result_type(column.dtype, dtype), member


def _plain_column(field: str, dtype: np.dtype, ndim: int, member: str) -> ArrayColumn:
    if field == CLIP_FIELD:
        return ArrayColumn("clip_tokens", np.dtype("int32"), 2, ("captions", "tokens"))
    return ArrayColumn(field.removesuffix(".npy"), dtype.newbyteorder("="), ndim, example=member)


def _values(sample: StoredSample) -> dict[str, Any]:
    """The fields of each JSON (`en.json` gives `en.text`), and then each other text under its own field."""
    documents = sample.documents()
    objects = {f: v for f, v in documents.items() if isinstance(v, dict) and all(map(is_unicode, v))}
    pairs = [(fields.stem(f) + name, item) for f, value in objects.items() for name, item in value.items()]
    if "json" not in documents:  # `metadata.json` is then the sample's own, under both names
        pairs = [*objects.get("metadata.json", {}).items(), *pairs]
    pairs += [(field, value) for field, value in documents.items() if field not in objects]
    taken: set[str] = set()
    return {_unique(name, "member_", taken): value for name, value in pairs}


def _others(members: Iterable[str]) -> list[str]:
    return [field for field in members if fields.extension(field) not in {"npy", *_DOCUMENTS}]


def _unique(name: str, prefix: str, taken: set[str]) -> str:
    while not name or name in taken:
        name = prefix + name
    taken.add(name)
    return name
