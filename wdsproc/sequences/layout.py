"""A template fitted to one codec and one tokenizer, so that every part of a row has its ids."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

from wdsproc.folder.records import dump_record
from wdsproc.samples.expression import known_as
from wdsproc.sequences.spec import AUDIO_PART, PLACEHOLDER, TEXT_PART
from wdsproc.sequences.vocabulary import TextEncoder, extend


class TemplateRecord(Struct, frozen=True):
    """`row` has ids, and `text` and `audio` where those go. Markers and codes begin at `first_id`."""

    name: str
    row: list[int | str]
    text: list[str]
    markers: dict[str, int]
    first_id: int
    audio_offset: int
    codec: str
    codebooks: int
    codebook_size: int
    frame_rate: float
    drop_repeats: bool
    pad_id: int
    vocab_size: int


class RowLayout:
    """`added` are the tokens that `tokenizer` still lacks."""

    def __init__(self, record: TemplateRecord, tokenizer: Any = None, added: Sequence[str] = ()) -> None:
        self.record, self._tokenizer, self._added = record, tokenizer, added
        self.offsets = record.audio_offset + record.codebook_size * np.arange(
            record.codebooks, dtype=np.int32
        )
        reserved = {*record.markers.values(), record.pad_id}
        self._encode = None if tokenizer is None else TextEncoder(tokenizer, record.first_id, reserved)

    @cached_property
    def tokenizer(self) -> Any:
        """Extended only when it is asked for, as that takes seconds."""
        if self._tokenizer is not None:
            extend(self._tokenizer, self._added, self.record.vocab_size, self.record.pad_id)
        return self._tokenizer

    @cached_property
    def digest(self) -> str:
        text = self._encode.digest if self._encode else ""
        return hashlib.sha256(dump_record([self.record, text, self._added])).hexdigest()[:16]

    def worded(self, text: str, metadata: Any) -> str | None:
        """By the first wording whose fields the sample has."""
        for wording in self.record.text:
            if wording == "{text}":
                return text or None
            parts: list[Any] = PLACEHOLDER.split(wording)
            parts[1::2] = [
                (text or None) if name == TEXT_PART else known_as(metadata, name) for name in parts[1::2]
            ]
            if all(isinstance(part, (str, int, float)) for part in parts):
                return "".join(map(str, parts))
        return None

    def text_ids(self, texts: list[str]) -> list[list[int]]:
        return self._encode(texts) if self._encode and texts else []

    def audio_ids(self, frames: np.ndarray) -> np.ndarray | None:
        """Of `[frames, codebooks]`. None if they are not this codec's."""
        record = self.record
        if frames.ndim != 2 or frames.shape[1] != record.codebooks or frames.dtype.kind not in "iu":
            return None
        ids = frames.astype(np.int32, order="C")
        if ids.view(np.uint32).max(initial=0) >= record.codebook_size:
            return None
        if record.drop_repeats and (repeats := ids[1:, 0] == ids[:-1, 0]).any():
            ids = ids[np.append(True, ~repeats)]
        ids += self.offsets
        return ids.ravel()

    def row(self, text: list[int] | None, audio: np.ndarray | None) -> np.ndarray:
        """Up to the first of its parts that is None."""
        before: list[int] = []
        after: list[int] = []
        side = before
        for item in self.record.row:
            if isinstance(item, int):
                side.append(item)
            elif item == TEXT_PART and text is not None:
                side += text
            elif item == AUDIO_PART and audio is not None:
                side = after
            else:
                break
        middle = audio if side is after and audio is not None else np.empty(0, np.int32)
        return np.concatenate([np.array(before, np.int32), middle, np.array(after, np.int32)])
