"""Rows for Kyutai's Moshi: a stream of text, and the codes of both sides of a call, frame by frame.

    codes[0]       text          pad  pad  next  "Hel"  "lo"  pad  next  "you"
    codes[1:9]     Moshi's side
    codes[9:17]    the user's side

This is the sample of moshi-finetune. Nothing is delayed, because the model does that itself.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.core.errors import DataError, UsageError, first_line, require
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.sequences.frames.layout import FrameLayout, FrameRecord, Turn
from wdsproc.sequences.frames.spec import MoshiSpec
from wdsproc.sequences.frames.word_times import UnusableWords, Word, read_words
from wdsproc.sequences.rows import EncodedPassage, PassageLimits, SampleSize
from wdsproc.sequences.stacking import stack_arrays
from wdsproc.sequences.template import to_one_row

if TYPE_CHECKING:
    import torch

TEXT_PAD_ID = 3
"""The text of a frame in which no word is written."""
WORD_FOLLOWS_ID = 0
"""The text of such a frame just before a word."""
NO_STEP = -1
"""What pads the rows of a batch."""


class MoshiLayout(FrameLayout):
    """Makes `codes` `[1 + 2 * codebooks, frames]`. A turn is a whole call, with the text among its codes."""

    joins_samples = False

    def __init__(self, record: FrameRecord, tokenizer: Any) -> None:
        super().__init__(record, tokenizer)
        assert isinstance(record.spec, MoshiSpec)
        self._spec = record.spec
        self._row_count = 1 + 2 * record.codebooks
        self.limits = PassageLimits(max_length=record.spec.max_length)

    def read_turn(
        self, sample: StoredSample, streams: Sequence[Stream], caption_fields: Sequence[str]
    ) -> Turn | str:
        if any(stream.field not in sample.members for stream in streams):
            return "no_codes"
        own_codes, user_codes = (self._read_codes(sample, stream) for stream in streams)
        if len(own_codes) != len(user_codes):
            detail = f"the two sides of {sample.key} have {len(own_codes)} and {len(user_codes)} frames"
            raise DataError("bad_npy", f"{detail}: tokenize one file of both with --channels each")

        try:
            words = read_words(sample.metadata(), len(own_codes) / self.record.frame_rate, self._spec)
        except UnusableWords as error:
            return error.reason
        text_ids = self._place_words(words, frame_count=len(own_codes))
        return Turn(text="", codes=np.column_stack([text_ids, own_codes, user_codes]))

    def measure(self, turn: Turn) -> SampleSize:
        return SampleSize(len(turn.codes))

    def build_row(self, turns: Sequence[Turn], context: int) -> EncodedPassage:
        (call,) = turns
        return EncodedPassage(len(call.codes), {"codes": call.codes.T})

    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        if "codes" not in rows[0]:
            raise UsageError("the rows have lost their `codes`: give Trainer template.prepare_model(model)")
        return stack_arrays(rows, {"codes": NO_STEP}, length, steps_last=["codes"])

    def build_prompt(
        self, context: Sequence[Turn], text: str | None, codes: Any, fields: dict[str, Any]
    ) -> dict[str, Any]:
        """Return what continues a call from the first frames of its row, or begins one without `codes`."""
        if text is not None:
            raise UsageError("Moshi writes its own text: give `prompt` the start of a row as `codes`")
        arguments: dict[str, Any] = {"return_audio_codes": True, "return_audio_waveforms": False}
        if codes is None:
            return arguments

        row = to_one_row(codes, axes=2)
        if len(row) != self._row_count or not row.size or row.min() < 0:
            raise UsageError(f"codes must be [{self._row_count}, frames], as a row without padding is")
        own_codes, user_codes = np.split(row[1:], 2)
        return arguments | {
            "input_ids": row[0],
            "attention_mask": np.ones_like(row[0]),
            "moshi_audio_codes": own_codes,
            "user_audio_codes": user_codes,
        }

    def find_codes(self, output: Any, context: Sequence[Turn], trim: bool) -> np.ndarray:
        """Return Moshi's side of what `generate` gives or of a row, or else the one side that is given."""
        frames = to_one_row(getattr(output, "audio_codes", output), axes=2).T
        if frames.shape[1] == self._row_count:
            frames = frames[:, 1 : 1 + self.record.codebooks]
        self._require_codebooks(frames)
        frames = frames[(frames != NO_STEP).any(axis=1)]
        self._require_codes(frames)
        return frames

    def prepare_model(self, model: Any) -> None:
        from wdsproc.sequences.frames.moshi_model import accept_codes

        accept_codes(model, self.record)

    def _place_words(self, words: Sequence[Word], frame_count: int) -> np.ndarray:
        """Return the stream of text as int32 `[frames]`, by the rule of moshi-finetune.

        A word's ids fill the frames from the one in which it begins. Those that do not fit before the next
        word or the end are dropped, and so is a word of no duration.
        """
        words = [word for word in words if word.end is None or word.end > word.start]
        starts = [max(math.floor(word.start * self.record.frame_rate), 0) for word in words]
        ends = [*starts[1:], frame_count]
        stream = np.full(frame_count, TEXT_PAD_ID, np.int32)
        for number, word_ids in enumerate(self._tokenize([word.text for word in words])):
            start = starts[number]
            room = min(ends[number], frame_count) - start
            if room <= 0 or not word_ids:
                continue
            written_ids = word_ids[:room]
            stream[start : start + len(written_ids)] = written_ids
            if start > 0 and stream[start - 1] == TEXT_PAD_ID:
                stream[start - 1] = WORD_FOLLOWS_ID
        return stream


def load_sentencepiece(path: Path) -> Any:
    """Return Kyutai's SentencePiece model as a tokenizer of transformers, which an export can store."""
    transformers = require("transformers", "transformers", "--tokenizer")
    require("google.protobuf", "transformers", "a SentencePiece model")
    from transformers.convert_slow_tokenizer import MoshiConverter

    try:
        backend = MoshiConverter(str(path)).converted()
    except Exception as error:  # protobuf and the converter each have errors of their own.
        raise UsageError(f"--tokenizer {path} does not load: {first_line(error)}") from error
    unknown_token = backend.id_to_token(WORD_FOLLOWS_ID)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=unknown_token)
