"""Rows of text for an encoder, and of frames with delayed codebooks for a decoder, as Dia takes them.

With the delays 0, 1 and 2, the frames a, b and c become these steps:

    codebook 0    BOS  a    b    c    EOS  pad  pad
    codebook 1    BOS  BOS  a    b    c    EOS  pad
    codebook 2    BOS  BOS  BOS  a    b    c    EOS

The decoder's input is all steps but the last, and its labels are all but the first. The turns of a row have
their texts joined by spaces, and their frames end to end.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.sequences.frames.layout import FrameRecord, Turn, TurnLayout
from wdsproc.sequences.frames.spec import DelayedSpec
from wdsproc.sequences.rows import IGNORED_LABEL, EncodedPassage, PassageLimits, SampleSize
from wdsproc.sequences.stacking import stack_arrays
from wdsproc.sequences.template import to_one_row
from wdsproc.sequences.vocabulary import find_surrounding_ids

if TYPE_CHECKING:
    import torch

_MISSING = -1  # This stands for a code that lies beyond the last step.


class DelayedLayout(TurnLayout):
    """Makes `input_ids` `[ids]`, and `decoder_input_ids` and `labels` `[steps, codebooks]`, with masks."""

    def __init__(self, record: FrameRecord, tokenizer: Any) -> None:
        super().__init__(record, tokenizer)
        assert isinstance(record.spec, DelayedSpec)
        spec = record.spec
        self._spec = spec
        self._delays = spec.delays or [0] * record.codebooks
        self._opening_ids: list[int] = []
        self._closing_ids: list[int] = []
        if tokenizer is not None:
            self._opening_ids, self._closing_ids = find_surrounding_ids(tokenizer)
        self._space_ids = self._encode_text(" ")
        self._longest_tag = self._find_longest_tag(self._encode_text)

        max_text_length = spec.max_text_length
        if max_text_length is not None:  # Each turn is measured with a space, which the first does not have.
            max_text_length += len(self._space_ids) - len(self._opening_ids) - len(self._closing_ids)
        self.limits = PassageLimits(
            overhead=max(self._delays) + (spec.eos is not None),
            max_length=spec.max_length,
            max_text_length=max_text_length,
            max_speakers=len(spec.speakers) or None,
        )

    def measure(self, turn: Turn) -> SampleSize:
        text_ids = self._encode_turn(turn, self._longest_tag)
        return SampleSize(length=len(turn.codes), text_length=len(self._space_ids) + len(text_ids))

    def build_row(self, turns: Sequence[Turn], context: int) -> EncodedPassage:
        spec = self._spec
        frames = np.concatenate([turn.codes for turn in turns])
        if spec.eos is not None:
            frames = np.pad(frames, [(0, 1), (0, 0)], constant_values=spec.eos)
        targets = frames.copy()
        targets[: sum(len(turn.codes) for turn in turns[:context])] = IGNORED_LABEL

        inputs = self._delay(frames, before=spec.bos, after=spec.pad)[:-1]
        labels = self._delay(targets, before=IGNORED_LABEL, after=IGNORED_LABEL)[1:]
        arrays = self._make_inputs(turns, inputs) | {"labels": self._orient("labels", labels)}
        return EncodedPassage(len(inputs), arrays)

    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        spec = self._spec
        text_length = spec.max_text_length if length else None
        text_padding = {"input_ids": self.record.pad_id, "attention_mask": 0}
        padding = {"decoder_input_ids": spec.pad, "decoder_attention_mask": 0, "labels": IGNORED_LABEL}
        text = stack_arrays(rows, text_padding, text_length)
        return text | stack_arrays(rows, padding, length, steps_last=spec.codebooks_first)

    def build_prompt(
        self, context: Sequence[Turn], text: str | None, codes: Any, fields: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the text of all turns, and the context's steps, whose `pad` the model fills in."""
        turns = [*context, self._make_open_turn(context, text, codes, fields)]
        frames = np.concatenate([turn.codes for turn in turns])
        return self._make_inputs(turns, self._delay(frames, before=self._spec.bos, after=self._spec.pad))

    def find_codes(self, output: Any, context: Sequence[Turn], trim: bool) -> np.ndarray:
        spec = self._spec
        steps = self._orient("decoder_input_ids", to_one_row(getattr(output, "sequences", output), axes=2))
        self._require_codebooks(steps)
        frames = np.full_like(steps, _MISSING)
        for codebook, delay in enumerate(self._delays):
            codes = steps[delay:, codebook]
            frames[: len(codes), codebook] = codes

        # The codebook that comes first decides where the audio begins and ends.
        leading_codes = frames[:, np.argmin(self._delays)]
        start = _count_leading(leading_codes == spec.bos)
        if not start:
            raise UsageError(f"the ids must begin with the code {spec.bos}, as a prompt does")
        frame_count = _count_leading(~np.isin(leading_codes[start:], self._list_endings()))
        frames = frames[start : start + frame_count]

        for turn in context:
            if not np.array_equal(frames[: len(turn.codes)], turn.codes):
                raise UsageError("the ids do not begin with the turns that were given to `after`")
            frames = frames[len(turn.codes) :]
        whole_frames = _count_leading(np.isin(frames, self._list_endings()).sum(axis=1) == 0)
        if trim and len(frames) - whole_frames <= max(self._delays):
            frames = frames[:whole_frames]
        if (frames == _MISSING).any():
            raise UsageError(f"the ids do not form whole frames: they end inside frame {whole_frames}")
        self._require_codes(frames)
        return frames

    def _list_endings(self) -> list[int]:
        """Return the values that show that a codebook has ended."""
        return [code for code in (self._spec.eos, self._spec.pad, _MISSING) if code is not None]

    def _delay(self, frames: np.ndarray, before: int, after: int) -> np.ndarray:
        """Turn `[frames, codebooks]` into `[1 + frames + the greatest delay, codebooks]`."""
        steps = np.full((1 + len(frames) + max(self._delays), len(self._delays)), after, np.int32)
        for codebook, delay in enumerate(self._delays):
            start = 1 + delay
            steps[:start, codebook] = before
            steps[start : start + len(frames), codebook] = frames[:, codebook]
        return steps

    def _orient(self, name: str, steps: np.ndarray) -> np.ndarray:
        """Swap the axes of the array if the model takes it with the codebooks first."""
        if name in self._spec.codebooks_first:
            return steps.T
        return steps

    def _make_inputs(self, turns: Sequence[Turn], steps: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays of a row but its labels."""
        arrays = {}
        if self._spec.wordings:
            text_ids = list(self._opening_ids)
            for number, tag in enumerate(self._choose_tags(turns)):
                if number:
                    text_ids += self._space_ids
                text_ids += self._encode_turn(turns[number], tag)
            text_ids += self._closing_ids
            arrays["input_ids"] = np.array(text_ids, np.int32)
            arrays["attention_mask"] = np.ones(len(text_ids), np.int8)
        arrays["decoder_input_ids"] = self._orient("decoder_input_ids", steps)
        arrays["decoder_attention_mask"] = np.ones(len(steps), np.int8)
        return arrays

    def _encode_turn(self, turn: Turn, tag: str) -> list[int]:
        """Return the ids of a turn's tag and text. A text that begins with a tag of its own gets no other."""
        if turn.text.startswith(tuple(self._spec.bytes or ())):
            return self._encode_text(turn.text)
        return self._encode_text(tag + turn.text)

    def _encode_text(self, text: str) -> list[int]:
        if not self._spec.wordings:
            return []
        if self._spec.bytes is None:
            return self._tokenize([text])[0]
        return _encode_bytes(text, self._spec.bytes)


def _encode_bytes(text: str, special_ids: dict[str, int]) -> list[int]:
    """Return the text's UTF-8, in which each of the special strings is its single id."""
    if not special_ids:
        return list(text.encode())
    longest_first = sorted(special_ids, key=len, reverse=True)
    ids: list[int] = []
    for part in re.split(f"({'|'.join(map(re.escape, longest_first))})", text):
        if part in special_ids:
            ids.append(special_ids[part])
        else:
            ids += part.encode()
    return ids


def _count_leading(flags: np.ndarray) -> int:
    """Return the number of true values before the first false one."""
    return int(np.append(flags, False).argmin())
