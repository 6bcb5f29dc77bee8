"""Megatron's `.bin` and `.idx`. Each row is a sequence, and a document of its own."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, join_pieces
from wdsproc.exporting.formats.templated import IdRow, Templated, join_samples, list_samples
from wdsproc.exporting.tokens import Part

_TYPE_CODES = {"<u2": 8, "<i4": 4}
_MAX_FOR_16_BITS = 65499


class Megatron(Templated):
    SPLIT_FILES = r"([^/]+)(?:\.bin|\.idx|_samples\.jsonl)"

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.record.vocab_size <= _MAX_FOR_16_BITS else "<i4")

    def write_rows(self, part: Part, rows: Sequence[IdRow], files: PartFiles) -> None:
        ids = np.concatenate([each for row in rows for each in row.ids])
        files.piece("ids").write_bytes(ids.astype(self._dtype, copy=False).data)
        files.piece("lengths").write_bytes(np.array([sum(row.lengths) for row in rows], "<i4").data)
        list_samples(rows, files)

    def finish_rows(
        self, splits: BySplit, rows: dict[str, int], delivery: Delivery, files: PartFiles
    ) -> None:
        for split, made in splits.items():
            join_pieces(f"{split}.bin", "ids", made, delivery, files)
            with files.file(f"{split}.idx").open("wb") as file:
                file.writelines(self._index([part.number for part, _ in made], rows[split], delivery))
        join_samples(splits, delivery, files)

    def _index(self, parts: list[int], rows: int, delivery: Delivery) -> Iterator[bytes]:
        yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _TYPE_CODES[self._dtype.str], rows, rows + 1)
        yield from delivery.pieces("lengths", parts)
        start = 0
        for piece in delivery.pieces("lengths", parts):
            sizes = np.frombuffer(piece, "<i4").astype("<i8") * self._dtype.itemsize
            yield (start + np.cumsum(sizes) - sizes).tobytes()
            start += int(sizes.sum())
        for first in range(0, rows + 1, 1 << 20):
            yield np.arange(first, min(first + (1 << 20), rows + 1), dtype="<i8").tobytes()
