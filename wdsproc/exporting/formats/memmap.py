"""Padded rows of raw int32 with their shape beside them, as Llasa's trainer maps them."""

from collections.abc import Sequence

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, join_pieces
from wdsproc.exporting.formats.templated import IdRow, Templated, join_samples, list_samples
from wdsproc.exporting.tokens import Part


class Memmap(Templated):
    DEFAULT_LENGTH = 2048
    VALIDATION = "val"
    SPLIT_FILES = r"([^/]+)_(?:input_ids\.memmap|input_ids_shape\.npy|samples\.jsonl)"

    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None:
        padding = np.full(self.length or 0, self.record.pad_id, "<i4")
        with files.piece("ids").open("wb", buffering=1 << 20) as file:
            for row in rows:
                file.writelines(ids.data for ids in (*row.ids, padding[sum(row.lengths) :]))
        list_samples(rows, files)

    def finish_rows(
        self, splits: BySplit, rows: dict[str, int], delivery: Delivery, files: PartFiles
    ) -> None:
        for split, made in splits.items():
            join_pieces(f"{split}_input_ids.memmap", "ids", made, delivery, files)
            np.save(files.file(f"{split}_input_ids_shape.npy"), np.array([rows[split], self.length]))
        join_samples(splits, delivery, files)
