"""Write parquet with `input_ids`, `labels` and `attention_mask`, as transformers' Trainer takes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import PartsBySplit
from wdsproc.exporting.formats.json_types import escape_surrogates
from wdsproc.exporting.formats.tables import ParquetFolder, make_list_column
from wdsproc.exporting.formats.templated import IdRow, RowCounts, Templated
from wdsproc.exporting.parts import Part
from wdsproc.sequences.rows import in_chunks, make_row_arrays
from wdsproc.sequences.template import TEMPLATE_FILE

_ARRAY_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")


class RowParquet(Templated, ParquetFolder[RowCounts]):
    """A parquet row for each row of ids. Packed rows have `position_ids` and `seq_lengths`, and no mask."""

    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None:
        make_table = self._make_packed_table if self.options.pack else self._make_unpacked_table
        # Ids neither repeat nor compress. Stored as differences, they take half the room and little time.
        self.write_tables(
            part,
            map(make_table, in_chunks(rows)),
            files,
            column_encoding={f"{name}.list.element": "DELTA_BINARY_PACKED" for name in _ARRAY_COLUMNS},
            use_dictionary=False,
            compression="none",
            write_statistics=False,
        )

    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        record = self.layout.record
        lines = [
            f"They are laid out by the template `{record.name}`, over {record.vocab_size:,} ids.",
            f"`{TEMPLATE_FILE}` has the markers, and the offset of the codes of `{record.codec}`.",
        ]
        self.write_card(splits, files, title="Rows for a language model", lines=lines)

    def _make_unpacked_table(self, rows: Sequence[IdRow]) -> Any:
        """Make a table of rows with one sample each. For speed, their arrays are made as one and then cut."""
        import pyarrow as pa

        row_ids = [row.ids[0] for row in rows]
        offsets = np.cumsum([0, *map(len, row_ids)], dtype=np.int32)
        arrays = make_row_arrays([np.concatenate(row_ids)], self.layout.record.pad_id, packed_length=None)

        columns: dict[str, Any] = {"id": [escape_surrogates(row.names[0]) for row in rows]}
        for name, values in arrays.items():
            columns[name] = pa.ListArray.from_arrays(offsets, values)
        return pa.table(columns)

    def _make_packed_table(self, rows: Sequence[IdRow]) -> Any:
        import pyarrow as pa

        pad_id = self.layout.record.pad_id
        arrays_by_row = [make_row_arrays(row.ids, pad_id, packed_length=self.length) for row in rows]

        columns: dict[str, Any] = {"id": [list(map(escape_surrogates, row.names)) for row in rows]}
        for name in arrays_by_row[0]:
            columns[name] = make_list_column([arrays[name] for arrays in arrays_by_row])
        columns["seq_lengths"] = make_list_column([np.array(row.lengths, np.int32) for row in rows])
        return pa.table(columns)
