"""Write padded rows of raw int32 with their shape beside them, as Llasa's trainer maps them.

That trainer opens only files named `train_` and `val_`. So all training splits share the first name, and all
validation splits share the second.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.corpus.splits import TRAIN, is_train, is_validation
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import PartsBySplit, join_pieces
from wdsproc.exporting.formats.templated import (
    Row,
    RowCounts,
    Templated,
    count_rows,
    join_sample_lists,
    write_sample_list,
)
from wdsproc.exporting.parts import Part
from wdsproc.exporting.settings import FormatOptions
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.sequences.chat import count_chat_ids, is_for_llasa
from wdsproc.sequences.survey import limit_length

_BUFFER_BYTES = 1 << 20
_LLASA_MAX_IDS = 2048  # Llasa's trainer cuts each row here, after it has wrapped the row in a chat.


class Memmap(Templated):
    """For each split, one file holds int32 `[rows, length]` without a header, and another that shape."""

    DEFAULT_LENGTH = _LLASA_MAX_IDS
    VALIDATION = "val"
    SPLIT_FILES = r"([^/]+)_(?:input_ids\.memmap|input_ids_shape\.npy|samples\.jsonl)"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        record = self.layout.record
        self._is_for_llasa = is_for_llasa(record)
        if self._is_for_llasa and options.pack:
            raise UsageError("Llasa's trainer takes one sample in each row: leave out --pack")
        self._in_chat = self._is_for_llasa and self.layout.has_chat_template
        # A greater length shows that the user has raised the trainer's limit too.
        if self._in_chat and (self.length or 0) <= _LLASA_MAX_IDS:
            room = _LLASA_MAX_IDS - count_chat_ids(record, self.layout.tokenizer)
            self.limits = limit_length(self.limits, room)

    def describe_rows(self) -> dict[str, Any]:
        description = super().describe_rows()
        if self._in_chat:
            description["in_chat"] = True
        return description

    def write_rows(self, part: Part, rows: Sequence[Row], files: PartFiles) -> None:
        empty_row = np.full(self.length or 0, self.layout.record.pad_id, "<i4")
        with files.piece("ids").open("wb", buffering=_BUFFER_BYTES) as file:
            for row in rows:
                padding = empty_row[sum(row.lengths) :]
                file.writelines(ids.data for ids in (*row.ids, padding))
        write_sample_list(rows, files)

    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        parts_by_name: PartsBySplit[RowCounts] = {}
        for split, parts in splits.items():
            parts_by_name.setdefault(self._name_files(split), []).extend(parts)
        for name, parts in parts_by_name.items():
            join_pieces(f"{name}_input_ids.memmap", label="ids", parts=parts, delivery=delivery, files=files)
            shape = np.array([count_rows(parts), self.length])
            np.save(files.file(f"{name}_input_ids_shape.npy"), shape)
        join_sample_lists(parts_by_name, delivery, files)
        if self._is_for_llasa and self.tokens.has_all_splits and self.VALIDATION not in parts_by_name:
            self.tokens.note("Llasa's trainer also opens val_ files: make them with --holdout")

    def _name_files(self, split: str) -> str:
        """Return the name with which a split's files begin."""
        if is_train(split):
            return TRAIN
        if is_validation(split):
            return self.VALIDATION
        return split
