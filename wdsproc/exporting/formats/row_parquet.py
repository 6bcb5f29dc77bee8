"""Write parquet with `input_ids`, `labels` and `attention_mask`, as transformers' Trainer takes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import PartsBySplit
from wdsproc.exporting.formats.json_types import escape_surrogates
from wdsproc.exporting.formats.tables import ParquetFolder, make_list_column
from wdsproc.exporting.formats.templated import Row, RowCounts, Templated
from wdsproc.exporting.parts import Part
from wdsproc.sequences.rows import in_chunks
from wdsproc.sequences.template import TEMPLATE_FILE


class RowParquet(Templated, ParquetFolder[RowCounts]):
    """A parquet row for each row of ids. Packed rows have `position_ids` and `seq_lengths`, and no mask."""

    # Only this format has labels, without which a trainer would put a loss on the context.
    OPTIONS = (*Templated.OPTIONS, "prompt_from", "turns_of")

    def write_rows(self, part: Part, rows: Sequence[Row], files: PartFiles) -> None:
        first_row = self._make_arrays(rows[0])
        # Ids neither repeat nor compress. Stored as differences, they take half the room and little time.
        column_paths = [name + ".list.element" * array.ndim for name, array in first_row.items()]
        self.write_tables(
            part,
            map(self._make_table, in_chunks(rows)),
            files,
            column_encoding=dict.fromkeys(column_paths, "DELTA_BINARY_PACKED"),
            use_dictionary=False,
            compression="none",
            write_statistics=False,
        )

    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        maker = self.maker
        lines = [
            f"They are laid out by the template `{maker.name}`, over {maker.vocab_size:,} ids.",
            f"`{TEMPLATE_FILE}` says how the codes of `{maker.streams[0].kind}` lie in them.",
        ]
        self.write_card(splits, files, title="Rows for a language model", lines=lines)

    def _make_arrays(self, row: Row) -> dict[str, np.ndarray]:
        packed_length = self.length if self.options.pack else None
        return self.maker.make_row([passage.encoded for passage in row.passages], packed_length)

    def _make_table(self, rows: Sequence[Row]) -> Any:
        import pyarrow as pa

        columns: dict[str, Any] = {}
        if self.options.pack:
            columns["id"] = [list(map(escape_surrogates, row.names)) for row in rows]
        else:
            columns["id"] = [escape_surrogates(row.names[0]) for row in rows]
        arrays_by_row = list(map(self._make_arrays, rows))
        for name in arrays_by_row[0]:
            columns[name] = make_list_column([arrays[name] for arrays in arrays_by_row])
        if self.options.pack:
            columns["seq_lengths"] = make_list_column([np.array(row.lengths, np.int32) for row in rows])
        if self.grouping:
            texts = pa.list_(pa.string())
            columns["samples"] = pa.array([_list_names(row, "samples") for row in rows], texts)
            columns["context"] = pa.array([_list_names(row, "context") for row in rows], texts)
        return pa.table(columns)


def _list_names(row: Row, role: str) -> list[str]:
    """Return the ids of a row's `samples` or of its `context`, through all of its passages."""
    return [escape_surrogates(name) for passage in row.passages for name in getattr(passage, role)]
