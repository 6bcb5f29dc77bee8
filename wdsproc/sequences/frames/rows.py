"""Make the rows of a template that keeps frames whole, for `export` and `load`."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from wdsproc.folder.records import to_plain
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.frames.layout import FrameLayout, Turn
from wdsproc.sequences.frames.template import FrameTemplate
from wdsproc.sequences.rows import EncodedPassage, Passage, RowMaker, SampleSize

if TYPE_CHECKING:
    import torch


class FrameRowMaker(RowMaker):
    """Reads samples as turns, leaves out those that the model cannot take, and lays the others out."""

    def __init__(self, layout: FrameLayout, streams: list[Stream]) -> None:
        self._layout = layout
        self.name = layout.record.name
        self.streams = streams
        self.digest = layout.digest
        self.vocab_size = layout.record.vocab_size
        self.limits = layout.limits
        self.joins_samples = layout.joins_samples

    def measure(
        self, samples: Sequence[StoredSample], caption_fields: Sequence[str]
    ) -> list[SampleSize | str]:
        sizes: list[SampleSize | str] = []
        for sample in samples:
            turn = self._layout.read_turn(sample, self.streams, caption_fields)
            if isinstance(turn, str):
                sizes.append(turn)
            else:
                sizes.append(self._measure_turn(turn))
        return sizes

    def encode(
        self, passages: Sequence[Passage], caption_fields: Sequence[str]
    ) -> list[EncodedPassage | str]:
        return [self._encode_passage(passage, caption_fields) for passage in passages]

    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        return self._layout.stack(rows, length)

    @property
    def tokenizer(self) -> Any:
        return self._layout.tokenizer

    def describe(self) -> dict[str, Any]:
        return to_plain(self._layout.record)

    def make_template(self, codec_record: CodecRecord, length: int | None) -> FrameTemplate:
        return FrameTemplate(self._layout, codec_record, length)

    def _measure_turn(self, turn: Turn) -> SampleSize | str:
        """Return the turn's size, or a reason if even alone it is beyond the model's limits."""
        size = self._layout.measure(turn)
        limits = self.limits
        if limits.overhead + size.length > (limits.max_length or math.inf):
            return "too_long_for_model"
        if limits.max_text_length is not None and size.text_length > limits.max_text_length:
            return "too_long_for_model"
        return size

    def _encode_passage(self, passage: Passage, caption_fields: Sequence[str]) -> EncodedPassage | str:
        turns = []
        for sample in passage.samples:
            turn = self._layout.read_turn(sample, self.streams, caption_fields)
            if isinstance(turn, str):
                return turn
            size = self._measure_turn(turn)
            if isinstance(size, str):
                return size
            turns.append(turn)
        return self._layout.build_row(turns, passage.context)
