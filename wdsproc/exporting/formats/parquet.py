"""Parquet with the codes as they are, the samples' metadata, and a card that states the axes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, PartResult
from wdsproc.exporting.formats.columns import ArrayColumn, Columns
from wdsproc.exporting.formats.json_types import arrow_type
from wdsproc.exporting.formats.tables import ParquetFolder
from wdsproc.exporting.tokens import Part
from wdsproc.folder.members import StoredSample

_GROUP_ROWS = 1000
_GROUP_BYTES = 64 << 20


class CodeParquet(ParquetFolder):
    OPTIONS = ("codebook_first",)
    LOOKS = True

    def look(self, part: Part) -> Any:
        columns = Columns(self.tokens, self.layout.codebook_first)
        for _, sample in self.tokens.samples(part):
            columns.look_at(sample)
        return columns.findings()

    def settle(self, parts: Sequence[Part], looks: Iterator[Any]) -> Any:
        columns = Columns(self.tokens, self.layout.codebook_first)
        for findings in looks:
            columns.merge(findings)
        return columns.findings()

    def adopt(self, parts: Sequence[Part], settled: Any) -> None:
        super().adopt(parts, settled)
        self.columns = Columns(self.tokens, self.layout.codebook_first)
        self.columns.merge(settled)
        self.columns.give_names()

    def write(self, part: Part, files: PartFiles) -> PartResult:
        groups = _groups(sample for _, sample in self.tokens.samples(part))
        self.write_tables(part, (_table(self.columns, group) for group in groups), files)
        return PartResult(part.samples)

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        self.write_card(splits, files, "Tokens", _described(self.columns))
        return {}


def _groups(samples: Iterable[StoredSample]) -> Iterator[list[StoredSample]]:
    group, size = [], 0
    for sample in samples:
        group.append(sample)
        size += sum(len(member) for member in sample.members.values())
        if len(group) == _GROUP_ROWS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(columns: Columns, samples: Sequence[StoredSample]) -> Any:
    import pyarrow as pa

    rows = [columns.row(sample) for sample in samples]
    types = {"id": pa.string(), "length": pa.int32()}
    types |= {column: arrow_type(columns.values[name]) for name, column in columns.names.items()}
    table = {name: pa.array([row.get(name) for row in rows], kind) for name, kind in types.items()}
    for column in columns.arrays.values():
        table[column.name] = _nested([row.get(column.name) for row in rows], column)
    return pa.table(table)


def _nested(arrays: Sequence[np.ndarray | None], column: ArrayColumn) -> Any:
    """Lists within lists, built from offsets: a Python object for each code would cost far more."""
    import pyarrow as pa

    present = [array for array in arrays if array is not None]
    flat = np.concatenate([np.empty(0, column.dtype), *(array.ravel() for array in present)])
    nested = pa.array(flat, pa.from_numpy_dtype(column.dtype))
    for axis in reversed(range(column.ndim)):
        lists = [int(np.prod(array.shape[:axis])) for array in present]
        lengths = np.repeat(np.array([array.shape[axis] for array in present], np.int64), lists or 0)
        nested = pa.ListArray.from_arrays(pa.array(np.append(0, lengths.cumsum()), pa.int32()), nested)
    if len(present) == len(arrays):
        return nested
    places = iter(range(len(present)))
    return nested.take(pa.array([None if array is None else next(places) for array in arrays], pa.int32()))


def _described(columns: Columns) -> list[str]:
    lines = [
        f"`length` is the number of frames in `{columns.arrays[columns.tokens.streams[0].field].name}`.",
        "",
        "| Column | Type | Axes | Stream | Frames a second | Codebook size |",
        "| --- " * 6 + "|",
    ]
    for column in (column for column in columns.arrays.values() if column.axes):
        stream = column.stream
        facts = (stream.kind, stream.frame_rate, stream.codebook_size) if stream else ("CLIP", None, None)
        cells = (f"`{column.name}`", column.dtype.name, f"[{', '.join(column.axes)}]", *facts)
        lines.append("| " + " | ".join(str(cell or "").replace("|", "\\|") for cell in cells) + " |")
    return [*lines, "", "The other columns come from the samples' metadata."]
