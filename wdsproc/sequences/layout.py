"""A template that has been fitted to one codec and one tokenizer, so that every part of a row has its ids."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct, structs

from wdsproc.folder.records import dump_record
from wdsproc.sequences.spec import AUDIO_PART, TEXT_PART
from wdsproc.sequences.vocabulary import TextEncoder, extend_tokenizer
from wdsproc.sequences.wording import Wordings


class TemplateRecord(Struct, frozen=True):
    """The facts of a fitted template, as an export stores them in `template.json`.

    Attributes:
        row: The ids of a row, with the strings `text` and `audio` where a sample's own ids go.
        text: The wordings of the text, such as "{speaker}: {text}". It is empty if rows have no text.
        markers: The id of each token that the template names.
        first_id: The id at which the markers and the codes begin.
        audio_offset: The id of code 0 of the first codebook. The other codes follow, codebook by codebook.
        frame_rate: The frames in a second, or 0 if the recipe does not say.
        drop_repeats: Whether a frame is dropped if its first code is that of the frame before.
        vocab_size: The number of ids, with the markers and the codes.
    """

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
    """Turns a sample's text and codes into a row of ids, as a `TemplateRecord` prescribes.

    `added_tokens` are the tokens that `tokenizer` still lacks. Rows without text need no tokenizer.

    Attributes:
        codebook_offsets: The id of code 0 of each codebook, as int32 `[codebooks]`.
    """

    def __init__(
        self, record: TemplateRecord, tokenizer: Any = None, added_tokens: Sequence[str] = ()
    ) -> None:
        self.record = record
        self._tokenizer = tokenizer
        self._added_tokens = added_tokens
        codebook_numbers = np.arange(record.codebooks, dtype=np.int32)
        self.codebook_offsets = record.audio_offset + record.codebook_size * codebook_numbers
        self.wordings = Wordings(record.text)
        self._text_encoder: TextEncoder | None = None
        if tokenizer is not None:
            reserved_ids = {*record.markers.values(), record.pad_id}
            self._text_encoder = TextEncoder(tokenizer, record.first_id, reserved_ids)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer with the markers and codes. They are added on first use, as that takes seconds."""
        if self._tokenizer is not None:
            extend_tokenizer(
                self._tokenizer,
                self._added_tokens,
                vocab_size=self.record.vocab_size,
                pad_id=self.record.pad_id,
            )
        return self._tokenizer

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides a sample's ids."""
        encoder_digest = self._text_encoder.digest if self._text_encoder else ""
        return hashlib.sha256(dump_record([self.record, encoder_digest, self._added_tokens])).hexdigest()[:16]

    def with_last_id(self, token_id: int) -> "RowLayout":
        """Return the same layout with one more id at the end of every row."""
        record = structs.replace(self.record, row=[*self.record.row, token_id])
        return RowLayout(record, self._tokenizer, self._added_tokens)

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    @property
    def eos_id(self) -> int | None:
        """The id of the tokenizer's own end token, or None if there is none."""
        return getattr(self._tokenizer, "eos_token_id", None)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        if not self._text_encoder or not texts:
            return []
        return self._text_encoder(texts)

    def encode_audio(self, clips: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """Turn each clip's codes `[frames, codebooks]` into int32 ids `[frames * codebooks]`.

        Return None if any clip does not hold this codec's codes. For speed, the clips are laid end to end
        and converted as one array.
        """
        record = self.record
        if any(clip.shape[1:] != (record.codebooks,) or clip.dtype.kind not in "iu" for clip in clips):
            return None
        if not clips:
            return []
        codes = np.concatenate(clips)
        if codes.min(initial=0) < 0 or codes.max(initial=0) >= record.codebook_size:
            return None

        ids = codes.astype(np.int32, order="C")
        frame_bounds = np.cumsum([0, *map(len, clips)])
        if record.drop_repeats:
            repeats = np.flatnonzero(ids[1:, 0] == ids[:-1, 0]) + 1
            repeats = np.setdiff1d(repeats, frame_bounds)  # A clip's first frame repeats nothing.
            ids = np.delete(ids, repeats, axis=0)
            frame_bounds = frame_bounds - np.searchsorted(repeats, frame_bounds)
        ids += self.codebook_offsets

        flat_ids = ids.ravel()
        id_bounds = (frame_bounds * record.codebooks).tolist()
        return [flat_ids[start:end] for start, end in pairwise(id_bounds)]

    def build_row(self, text_ids: list[int] | None, audio_ids: np.ndarray | None) -> np.ndarray:
        """Put text and audio between the markers, and return int32 `[ids]`.

        The row stops before the first part that is None, which makes it a prompt for that part.
        """
        before_audio: list[int] = []
        after_audio: list[int] = []
        current_side = before_audio
        for item in self.record.row:
            if isinstance(item, int):
                current_side.append(item)
            elif item == TEXT_PART and text_ids is not None:
                current_side += text_ids
            elif item == AUDIO_PART and audio_ids is not None:
                current_side = after_audio
            else:
                break
        if audio_ids is None or current_side is before_audio:  # The row stops before its audio.
            audio_ids = np.empty(0, np.int32)
        return np.concatenate([np.array(before_audio, np.int32), audio_ids, np.array(after_audio, np.int32)])
