"""Write Megatron's `.bin` and `.idx`. Each row is a sequence, and a document of its own.

Megatron's `GPTDataset` joins documents end to end, and finds their bounds again only by its tokenizer's end
token. So every sample ends in that token, and has it nowhere else.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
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
from wdsproc.sequences.id_rows import IdRowMaker

_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_VERSION = 1
_TYPE_CODES = {"<u2": 8, "<i4": 4}  # These are Megatron's numbers for the types of ids.
_MAX_VOCAB_FOR_16_BITS = 65499
_DOCUMENTS_AT_ONCE = 1 << 20


class Megatron(Templated):
    """For each split, `.bin` has the ids of all rows end to end, and `.idx` says where each row lies."""

    SPLIT_FILES = r"([^/]+)(?:\.bin|\.idx|_samples\.jsonl)"

    def __init__(self, tokens: TokenFolders, options: FormatOptions) -> None:
        super().__init__(tokens, options)
        self._end_id = self._choose_end_id()
        if self.layout.record.row[-1] != self._end_id:
            self.maker = IdRowMaker(self.layout.with_last_id(self._end_id), self.maker.streams[0])

    def _choose_end_id(self) -> int:
        """Return the tokenizer's end token, or the row's last marker if that token cannot end documents."""
        *inner_items, last_item = self.layout.record.row
        eos_id = self.layout.eos_id
        if eos_id is not None and eos_id not in inner_items:
            return eos_id
        if isinstance(last_item, int) and last_item not in inner_items:
            self.tokens.note(f"documents end in the id {last_item}, so Megatron's `eod` must be that id")
            return last_item
        raise UsageError(
            "Megatron needs a token that ends each document and comes nowhere else: "
            f"end the row of the template {self.layout.record.name} with one"
        )

    def write_once(self, files: PartFiles) -> None:
        tokenizer = self.layout.tokenizer
        if tokenizer is not None:  # Megatron takes its `eod` from the saved tokenizer's end token.
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self._end_id)
        super().write_once(files)

    def describe_rows(self) -> dict[str, Any]:
        return super().describe_rows() | {"eod_id": self._end_id}

    @property
    def _id_type(self) -> np.dtype:
        if self.layout.record.vocab_size <= _MAX_VOCAB_FOR_16_BITS:
            return np.dtype("<u2")
        return np.dtype("<i4")

    def write_rows(self, part: Part, rows: Sequence[Row], files: PartFiles) -> None:
        all_ids = np.concatenate([ids for row in rows for ids in row.ids])
        files.piece("ids").write_bytes(all_ids.astype(self._id_type, copy=False).data)
        row_lengths = np.array([sum(row.lengths) for row in rows], "<i4")
        files.piece("lengths").write_bytes(row_lengths.data)
        write_sample_list(rows, files)

    def finish_rows(self, splits: PartsBySplit[RowCounts], delivery: Delivery, files: PartFiles) -> None:
        for split, parts in splits.items():
            join_pieces(f"{split}.bin", label="ids", parts=parts, delivery=delivery, files=files)
            part_numbers = [part.number for part in parts]
            with files.file(f"{split}.idx").open("wb") as file:
                file.writelines(self._make_index(part_numbers, count_rows(parts), delivery))
        join_sample_lists(splits, delivery, files)

    def _make_index(self, part_numbers: list[int], row_count: int, delivery: Delivery) -> Iterator[bytes]:
        """Yield an `.idx` a stretch at a time. It has a header and three arrays."""
        document_bounds = row_count + 1
        type_code = _TYPE_CODES[self._id_type.str]
        yield _INDEX_MAGIC + struct.pack("<QBQQ", _INDEX_VERSION, type_code, row_count, document_bounds)

        # The first array has each row's number of ids.
        yield from delivery.read_pieces("lengths", part_numbers)

        # The second has each row's offset in `.bin`, in bytes.
        part_offset = 0
        for piece in delivery.read_pieces("lengths", part_numbers):
            row_bytes = np.frombuffer(piece, "<i4").astype("<i8") * self._id_type.itemsize
            yield (part_offset + np.cumsum(row_bytes) - row_bytes).tobytes()
            part_offset += int(row_bytes.sum())

        # The third has the row at which each document begins, and the row at which the last one ends.
        for start in range(0, document_bounds, _DOCUMENTS_AT_ONCE):
            stop = min(start + _DOCUMENTS_AT_ONCE, document_bounds)
            yield np.arange(start, stop, dtype="<i8").tobytes()
