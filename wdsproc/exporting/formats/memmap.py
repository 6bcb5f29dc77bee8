"""Write padded rows of raw int32 with their shape beside them, as Llasa's trainer maps them."""

from collections.abc import Sequence

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import PartsBySplit, join_pieces
from wdsproc.exporting.formats.templated import (
    IdRow,
    RowCounts,
    Templated,
    count_rows,
    join_sample_lists,
    write_sample_list,
)
from wdsproc.exporting.parts import Part

_BUFFER_BYTES = 1 << 20


class Memmap(Templated):
    """For each split, one file holds int32 `[rows, length]` without a header, and another that shape."""

    DEFAULT_LENGTH = 2048
    VALIDATION = "val"
    SPLIT_FILES = r"([^/]+)_(?:input_ids\.memmap|input_ids_shape\.npy|samples\.jsonl)"

    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None:
        empty_row = np.full(self.length or 0, self.layout.record.pad_id, "<i4")
        with files.piece("ids").open("wb", buffering=_BUFFER_BYTES) as file:
            for row in rows:
                padding = empty_row[sum(row.lengths) :]
                file.writelines(ids.data for ids in (*row.ids, padding))
        write_sample_list(rows, files)

    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            join_pieces(f"{split}_input_ids.memmap", label="ids", parts=parts, delivery=delivery, files=files)
            shape = np.array([count_rows(parts), self.length])
            np.save(files.file(f"{split}_input_ids_shape.npy"), shape)
        join_sample_lists(splits, delivery, files)
