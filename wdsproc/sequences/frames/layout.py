"""What every kind of template that keeps frames whole must know, and what the kinds share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec import Struct

from wdsproc.core.errors import DataError, UsageError
from wdsproc.folder.records import dump_record
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples.metadata import get_speaker
from wdsproc.sequences.frames.spec import AnyFrameSpec, TurnSpec
from wdsproc.sequences.rows import (
    EncodedPassage,
    PassageLimits,
    SampleSize,
    find_reason_to_leave_out,
    read_transcript,
)
from wdsproc.sequences.template import to_array, word_prompt
from wdsproc.sequences.vocabulary import TextEncoder
from wdsproc.sequences.wording import Wordings

if TYPE_CHECKING:
    import torch


class FrameRecord(Struct, frozen=True):
    """The facts of a fitted template, as an export stores them in `template.json`.

    Attributes:
        spec: The content of the template's file.
        frame_rate: The frames in a second, or 0 if the recipe does not say.
        vocab_size: The number of ids that the text can have.
        pad_id: The id with which text is padded.
    """

    name: str
    spec: AnyFrameSpec
    codec: str
    codebooks: int
    codebook_size: int
    frame_rate: float
    vocab_size: int
    pad_id: int
    has_tokenizer: bool


class Turn(NamedTuple):
    """One sample as a layout takes it, with its worded text and its `codes` as `[frames, codebooks]`."""

    text: str
    codes: np.ndarray
    speaker: str | None = None


class FrameLayout(ABC):
    """Turns samples into the arrays of one kind of model, and that model's output back into codes."""

    limits = PassageLimits()
    joins_samples = True

    def __init__(self, record: FrameRecord, tokenizer: Any) -> None:
        self.record = record
        self.tokenizer = tokenizer
        self._text_encoder: TextEncoder | None = None
        if tokenizer is not None:
            self._text_encoder = TextEncoder(tokenizer, record.vocab_size, reserved_ids=self._find_markers())

    @property
    def digest(self) -> str:
        """A hash of everything that decides a passage's arrays."""
        encoder_digest = self._text_encoder.digest if self._text_encoder else ""
        return hashlib.sha256(dump_record([self.record, encoder_digest])).hexdigest()[:16]

    @abstractmethod
    def read_turn(
        self, sample: StoredSample, streams: Sequence[Stream], caption_fields: Sequence[str]
    ) -> Turn | str:
        """Return what a row needs of the sample, or the key in `LEFT_OUT_REASONS` if it lacks that."""

    @abstractmethod
    def measure(self, turn: Turn) -> SampleSize:
        """Return the most that the turn adds to a row."""

    @abstractmethod
    def build_row(self, turns: Sequence[Turn], context: int) -> EncodedPassage:
        """Return the row of these turns, of which the first `context` bear no loss."""

    @abstractmethod
    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        """Make a batch of rows, padded to `length` steps or else to the longest row."""

    def make_turn(self, text: str | None, codes: Any, fields: dict[str, Any]) -> Turn:
        """Check the arguments of `Template.after`, and return them as a turn."""
        raise UsageError(f"the template {self.record.name} has no turns: give `prompt` the start of a row")

    @abstractmethod
    def build_prompt(
        self, context: Sequence[Turn], text: str | None, codes: Any, fields: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the arguments of `model.generate`. Their arrays do not have the axis of the batch yet."""

    @abstractmethod
    def find_codes(self, output: Any, context: Sequence[Turn], trim: bool) -> np.ndarray:
        """Return the codes `[frames, codebooks]` that follow `context` in what a model has generated."""

    def prepare_model(self, model: Any) -> None:
        """Change a model of transformers such that it takes this layout's batches. Most need nothing."""
        return

    def _find_markers(self) -> list[int]:
        """Return the ids that no text may become, beside the tokenizer's special ones."""
        return []

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        assert self._text_encoder is not None
        return self._text_encoder(texts)

    def _holds_codes(self, codes: np.ndarray) -> bool:
        """Tell whether the array is `[frames, codebooks]` of this codec's codes."""
        if codes.shape[1:] != (self.record.codebooks,) or codes.dtype.kind not in "iu":
            return False
        return codes.min(initial=0) >= 0 and codes.max(initial=0) < self.record.codebook_size

    def _read_codes(self, sample: StoredSample, stream: Stream) -> np.ndarray:
        """Return a sample's codes as int32 `[frames, codebooks]`."""
        codes = stream.by_frame(sample)
        if not self._holds_codes(codes):
            wanted = f"{self.record.codebooks} codebooks of {self.record.codebook_size}"
            raise DataError("bad_npy", f"{sample.key}.{stream.field} does not hold {wanted}")
        return codes.astype(np.int32)

    def _require_codes(self, frames: np.ndarray) -> None:
        """Refuse generated frames `[frames, codebooks]` if there are none, or if any has what is no code."""
        if not len(frames):
            raise UsageError("the ids have no whole frame of new audio")
        wrong_places = np.argwhere((frames < 0) | (frames >= self.record.codebook_size))
        if len(wrong_places):
            frame, codebook = wrong_places[0]
            raise UsageError(
                f"the ids do not form whole frames: codebook {codebook} of frame {frame} is "
                f"{frames[frame, codebook]}, and not from 0 to {self.record.codebook_size - 1}"
            )

    def _require_codebooks(self, frames: np.ndarray) -> None:
        """Refuse an array `[steps, codebooks]` that has another number of codebooks than the rows."""
        if frames.shape[1] != self.record.codebooks:
            raise UsageError(f"the ids have {frames.shape[1]} codebooks, and not {self.record.codebooks}")


class TurnLayout(FrameLayout):
    """A layout whose rows are turns, each of a speaker's tag, a transcript and one stream of codes."""

    def __init__(self, record: FrameRecord, tokenizer: Any) -> None:
        super().__init__(record, tokenizer)
        assert isinstance(record.spec, TurnSpec)
        self._wording_texts = record.spec.wordings
        self._wordings = Wordings(record.spec.wordings)
        self._tags = record.spec.speakers

    def read_turn(
        self, sample: StoredSample, streams: Sequence[Stream], caption_fields: Sequence[str]
    ) -> Turn | str:
        (stream,) = streams
        caption, metadata = read_transcript(sample, caption_fields, stream.recording)
        text: str | None = " "  # If rows have no text, this stand-in passes the check for it.
        if self._wording_texts:
            text = self._wordings.fill(caption.strip(), metadata)
        reason = find_reason_to_leave_out(text, sample, stream)
        if reason:
            return reason
        return Turn(text=text or "", codes=self._read_codes(sample, stream), speaker=_name_speaker(metadata))

    def make_turn(self, text: str | None, codes: Any, fields: dict[str, Any]) -> Turn:
        frames = to_array(codes).T
        if not self._holds_codes(frames):
            record = self.record
            raise UsageError(f"codes must be [{record.codebooks}, frames] and below {record.codebook_size}")
        worded_text = self._word_prompt(text, fields)
        return Turn(text=worded_text, codes=frames.astype(np.int32), speaker=_name_speaker(fields))

    def _make_open_turn(
        self, context: Sequence[Turn], text: str | None, codes: Any, fields: dict[str, Any]
    ) -> Turn:
        """Return the turn that a prompt asks for, which has no frames yet.

        Unless `fields` name its speaker, that is the speaker of the turn before.
        """
        if codes is not None:
            raise UsageError("give a voice prompt as template.after(its_text, codes).prompt(text)")
        speaker = _name_speaker(fields)
        if speaker is None and context:
            speaker = context[-1].speaker
        no_frames = np.empty((0, self.record.codebooks), np.int32)
        return Turn(text=self._word_prompt(text, fields), codes=no_frames, speaker=speaker)

    def _word_prompt(self, text: str | None, fields: dict[str, Any]) -> str:
        if text is None and not self._wording_texts:
            return ""
        if isinstance(text, str):
            text = text.strip()
        return word_prompt(text, fields, self._wording_texts, self.record.name)

    def _choose_tags(self, turns: Sequence[Turn]) -> list[str]:
        """Return the tag of each turn. Speakers get the template's tags in the order in which they begin."""
        if not self._tags:
            return [""] * len(turns)
        speakers = list(dict.fromkeys(turn.speaker for turn in turns))
        if len(speakers) > len(self._tags):
            raise UsageError(
                f"the template {self.record.name} takes {len(self._tags)} speakers at most, not {speakers}"
            )
        return [self._tags[speakers.index(turn.speaker)] for turn in turns]

    def _find_longest_tag(self, encode: Callable[[str], list[int]]) -> str:
        """Return the tag with the most ids. A turn is measured with it, as its own tag is not known yet."""
        return max(self._tags, key=lambda tag: len(encode(tag + "a")), default="")


def _name_speaker(metadata: Any) -> str | None:
    """Return the speaker as a string, so that 7 and "7" are the same."""
    speaker = get_speaker(metadata)
    if speaker is None:
        return None
    return str(speaker)
