"""A template fitted to one codec and one tokenizer, so that every part of a row has its ids."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

from wdsproc.folder.records import dump_record
from wdsproc.samples.metadata import known_as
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
        self._wordings = list(map(PLACEHOLDER.split, record.text))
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
        for wording in self._wordings:
            parts: list[Any] = wording.copy()
            for place in range(1, len(parts), 2):
                name = parts[place]
                parts[place] = (text or None) if name == TEXT_PART else known_as(metadata, name)
                if not isinstance(parts[place], (str, int, float)):
                    break
            else:
                return "".join(map(str, parts))
        return None

    def text_ids(self, texts: list[str]) -> list[list[int]]:
        return self._encode(texts) if self._encode and texts else []

    def audio_ids(self, clips: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Of each `[frames, codebooks]`, worked out end to end. None if any is not this codec's."""
        record = self.record
        if any(clip.shape[1:] != (record.codebooks,) or clip.dtype.kind not in "iu" for clip in clips):
            return None
        codes = np.concatenate(clips) if clips else np.empty((0, record.codebooks), np.int32)
        if codes.min(initial=0) < 0 or codes.max(initial=0) >= record.codebook_size:
            return None
        ids, bounds = codes.astype(np.int32, order="C"), np.cumsum([0, *map(len, clips)])
        if record.drop_repeats:
            repeats = np.setdiff1d(np.flatnonzero(ids[1:, 0] == ids[:-1, 0]) + 1, bounds)
            ids, bounds = np.delete(ids, repeats, axis=0), bounds - np.searchsorted(repeats, bounds)
        ids += self.offsets
        flat = ids.ravel()
        return [flat[start:end] for start, end in pairwise((bounds * record.codebooks).tolist())]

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
