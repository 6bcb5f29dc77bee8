"""Parquet with `input_ids`, `labels` and `attention_mask`, as transformers' Trainer takes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit
from wdsproc.exporting.formats.json_types import storable
from wdsproc.exporting.formats.tables import ParquetFolder, list_column
from wdsproc.exporting.formats.templated import IdRow, Templated
from wdsproc.exporting.tokens import Part
from wdsproc.sequences.rows import in_chunks, make_row_arrays
from wdsproc.sequences.template import TEMPLATE_FILE

# Ids neither repeat nor compress. Stored as differences, they take half the room and little time.
_WRITING = {"use_dictionary": False, "compression": "none", "write_statistics": False}
_ARRAYS = ("input_ids", "labels", "attention_mask", "position_ids")


class RowParquet(Templated, ParquetFolder):
    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None:
        encodings = {f"{name}.list.element": "DELTA_BINARY_PACKED" for name in _ARRAYS}
        self.write_tables(
            part, map(self._table, in_chunks(rows)), files, column_encoding=encodings, **_WRITING
        )

    def finish_rows(
        self, splits: BySplit, rows: dict[str, int], delivery: Delivery, files: PartFiles
    ) -> None:
        record = self.record
        lines = [
            f"They are laid out by the template `{record.name}`, over {record.vocab_size:,} ids.",
            f"`{TEMPLATE_FILE}` has the markers, and the offset of the codes of `{record.codec}`.",
        ]
        self.write_card(splits, files, "Rows for a language model", lines)

    def _table(self, rows: Sequence[IdRow]) -> Any:
        import pyarrow as pa

        if not self.layout.pack:  # end to end, all are made as one
            offsets = np.cumsum([0, *(len(row.ids[0]) for row in rows)], dtype=np.int32)
            joined = make_row_arrays([np.concatenate([row.ids[0] for row in rows])], self.record.pad_id, None)
            lists = {name: pa.ListArray.from_arrays(offsets, values) for name, values in joined.items()}
            return pa.table({"id": [storable(row.names[0]) for row in rows], **lists})
        arrays = [make_row_arrays(row.ids, self.record.pad_id, self.length) for row in rows]
        lists = {name: list_column([each[name] for each in arrays]) for name in arrays[0]}
        lists["seq_lengths"] = list_column([np.array(row.lengths, np.int32) for row in rows])
        return pa.table({"id": [list(map(storable, row.names)) for row in rows], **lists})
