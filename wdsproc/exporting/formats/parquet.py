"""Write parquet with the codes as they are, the samples' metadata, and a card that states the axes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import PartResult, PartsBySplit
from wdsproc.exporting.formats.columns import ArrayColumn, ColumnFindings, Columns
from wdsproc.exporting.formats.json_types import to_arrow_type
from wdsproc.exporting.formats.tables import ParquetFolder
from wdsproc.exporting.parts import Part
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.folder.stored_samples import StoredSample

# A row group ends at whichever of these it reaches first.
_GROUP_ROWS = 1000
_GROUP_BYTES = 64 << 20


class CodeParquet(ParquetFolder[None]):
    """A row for each sample, with a column for each of its arrays and for each field of its JSON."""

    OPTIONS = ("codebook_first",)
    LOOKS = True

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        super().prepare(parts, runner)
        findings = runner.look_and_settle(
            parts, look=self._find_columns, merge=self._merge_findings, record_type=ColumnFindings
        )
        self._columns = self._start_columns()
        self._columns.merge(findings)
        self._columns.assign_names()

    def write(self, part: Part, files: PartFiles) -> PartResult[None]:
        samples = (sample for _, sample in self.tokens.read_samples(part))
        tables = (_make_table(self._columns, group) for group in _cut_into_row_groups(samples))
        self.write_tables(part, tables, files)
        return PartResult(samples=part.samples)

    def finish(self, splits: PartsBySplit[None], delivery: Delivery, files: PartFiles) -> None:
        self.write_card(splits, files, title="Tokens", lines=self._describe_columns())

    def _start_columns(self) -> Columns:
        return Columns(self.tokens, self.options.codebook_first)

    def _find_columns(self, part: Part) -> ColumnFindings:
        columns = self._start_columns()
        for _, sample in self.tokens.read_samples(part):
            columns.look_at(sample)
        return columns.report_findings()

    def _merge_findings(self, findings_by_part: Iterable[ColumnFindings]) -> ColumnFindings:
        columns = self._start_columns()
        for findings in findings_by_part:
            columns.merge(findings)
        return columns.report_findings()

    def _describe_columns(self) -> list[str]:
        """Return the card's lines, with a table of the arrays whose axes are known."""
        arrays = self._columns.arrays
        first_column = arrays[self.tokens.streams[0].field]
        lines = [
            f"`length` is the number of frames in `{first_column.name}`.",
            "",
            "| Column | Type | Axes | Stream | Frames a second | Codebook size |",
            "| --- " * 6 + "|",
        ]
        lines += [_describe_column(column) for column in arrays.values() if column.axes]
        return [*lines, "", "The other columns come from the samples' metadata."]


def _describe_column(column: ArrayColumn) -> str:
    """Return a column's row of the Markdown table."""
    cells: list[object] = [f"`{column.name}`", column.dtype.name, f"[{', '.join(column.axes)}]"]
    if column.stream:
        cells += [column.stream.kind, column.stream.frame_rate, column.stream.codebook_size]
    else:
        cells += ["CLIP", None, None]
    escaped_cells = [str(cell or "").replace("|", "\\|") for cell in cells]
    return "| " + " | ".join(escaped_cells) + " |"


def _cut_into_row_groups(samples: Iterable[StoredSample]) -> Iterator[list[StoredSample]]:
    group = []
    group_bytes = 0
    for sample in samples:
        group.append(sample)
        group_bytes += sum(len(member) for member in sample.members.values())
        if len(group) == _GROUP_ROWS or group_bytes >= _GROUP_BYTES:
            yield group
            group = []
            group_bytes = 0
    if group:
        yield group


def _make_table(columns: Columns, samples: Sequence[StoredSample]) -> Any:
    """Return a pyarrow table with a row for each sample."""
    import pyarrow as pa

    rows = [columns.make_row(sample) for sample in samples]
    arrow_types = {"id": pa.string(), "length": pa.int32()}
    for value_name, column_name in columns.value_columns.items():
        arrow_types[column_name] = to_arrow_type(columns.value_shapes[value_name])

    table = {}
    for column_name, arrow_type in arrow_types.items():
        table[column_name] = pa.array([row.get(column_name) for row in rows], arrow_type)
    for column in columns.arrays.values():
        table[column.name] = _make_nested_lists([row.get(column.name) for row in rows], column)
    return pa.table(table)


def _make_nested_lists(arrays: Sequence[np.ndarray | None], column: ArrayColumn) -> Any:
    """Return a pyarrow array with lists within lists for each array, and a null for each None.

    The lists are offsets into one flat array, as a Python object for each code would cost far more.
    """
    import pyarrow as pa

    present = [array for array in arrays if array is not None]
    values = np.concatenate([np.empty(0, column.dtype), *(array.ravel() for array in present)])
    nested = pa.array(values, pa.from_numpy_dtype(column.dtype))
    for axis in reversed(range(column.ndim)):
        # An array of `[frames, codebooks]` gives `frames` lists for its last axis, and one for its first.
        list_counts = np.array([np.prod(array.shape[:axis]) for array in present], np.int64)
        axis_lengths = np.array([array.shape[axis] for array in present], np.int64)
        offsets = np.append(0, np.repeat(axis_lengths, list_counts).cumsum())
        nested = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), nested)
    if len(present) == len(arrays):
        return nested

    present_places = iter(range(len(present)))
    places = [None if array is None else next(present_places) for array in arrays]
    return nested.take(pa.array(places, pa.int32()))
