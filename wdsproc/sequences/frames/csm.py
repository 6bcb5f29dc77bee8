"""Rows for Sesame's CSM, in which each step is either an id of text or a whole frame.

A turn is laid out as by the chat template of transformers' `CsmProcessor`:

    input_ids       BOS  [0]  text  EOS   AUDIO  AUDIO  ...  AUDIO_EOS
    input_values    0    0    0     0     codes  codes  ...  0
    labels          -100 ...              AUDIO  AUDIO  ...  AUDIO_EOS

Only `input_values` differs from what the processor gives, which has the waveform there. The codes keep that
name, because `Trainer` drops every column that is no argument of the model. `csm_model.py` feeds them.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.sequences.frames.layout import FrameRecord, Turn, TurnLayout
from wdsproc.sequences.rows import IGNORED_LABEL, EncodedPassage, PassageLimits, SampleSize
from wdsproc.sequences.stacking import stack_arrays
from wdsproc.sequences.template import to_one_row

if TYPE_CHECKING:
    import torch

_AUDIO_TOKEN = "<|AUDIO|>"
_AUDIO_END_TOKEN = "<|audio_eos|>"
_END_CODE = 0  # A frame of nothing but this code ends the audio.


class CsmLayout(TurnLayout):
    """Makes `input_ids`, `attention_mask` and `labels` `[steps]`, and `input_values` `[steps, codebooks]`."""

    def __init__(self, record: FrameRecord, tokenizer: Any) -> None:
        vocabulary = tokenizer.get_vocab()
        for token in (_AUDIO_TOKEN, _AUDIO_END_TOKEN, tokenizer.bos_token, tokenizer.eos_token):
            if token not in vocabulary:
                raise UsageError(
                    f"the template {record.name} needs CSM's own tokenizer, as in --tokenizer sesame/csm-1b, "
                    f"and this one has no {token or 'BOS or no EOS token'}"
                )
        self._audio_id = vocabulary[_AUDIO_TOKEN]
        self._audio_end_id = vocabulary[_AUDIO_END_TOKEN]
        self._bos_id = tokenizer.bos_token_id
        self._eos_id = tokenizer.eos_token_id
        super().__init__(record, tokenizer)
        self._longest_tag = self._find_longest_tag(self._encode_text)
        self.limits = PassageLimits(max_length=record.spec.max_length, max_speakers=len(self._tags) or None)

    def measure(self, turn: Turn) -> SampleSize:
        return SampleSize(len(self._encode_text(self._longest_tag + turn.text)) + len(turn.codes) + 1)

    def build_row(self, turns: Sequence[Turn], context: int) -> EncodedPassage:
        ids_by_turn = []
        frames_by_turn = []
        for turn, tag in zip(turns, self._choose_tags(turns), strict=True):
            text_ids = self._encode_text(tag + turn.text)
            audio_ids = [self._audio_id] * len(turn.codes)
            ids_by_turn.append(np.array([*text_ids, *audio_ids, self._audio_end_id], np.int32))
            frames = np.full((len(ids_by_turn[-1]), self.record.codebooks), _END_CODE, np.int32)
            frames[len(text_ids) : -1] = turn.codes
            frames_by_turn.append(frames)

        ids = np.concatenate(ids_by_turn)
        labels = ids.copy()
        labels[(ids != self._audio_id) & (ids != self._audio_end_id)] = IGNORED_LABEL
        labels[: sum(map(len, ids_by_turn[:context]))] = IGNORED_LABEL
        arrays: dict[str, np.ndarray] = {
            "input_ids": ids,
            "attention_mask": np.ones(len(ids), np.int8),
            "input_values": np.concatenate(frames_by_turn),
            "labels": labels,
        }
        return EncodedPassage(len(ids), arrays)

    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        pad_id = self.record.pad_id
        padding = {"input_ids": pad_id, "attention_mask": 0, "input_values": 0, "labels": IGNORED_LABEL}
        return stack_arrays(rows, padding, length)

    def build_prompt(
        self, context: Sequence[Turn], text: str | None, codes: Any, fields: dict[str, Any]
    ) -> dict[str, Any]:
        row = self.build_row([*context, self._make_open_turn(context, text, codes, fields)], context=0)
        names = ["input_ids", "attention_mask"]
        if context:  # A prompt of text alone suits a model that has not been prepared, too.
            names.append("input_values")
        return {name: row.arrays[name][:-1] for name in names}  # The last step would end the new audio.

    def find_codes(self, output: Any, context: Sequence[Turn], trim: bool) -> np.ndarray:
        """Return generated frames up to the one that ends them, or the last audio of a row's `input_values`.

        `generate` returns nothing of its prompt, so the context does not matter.
        """
        frames = to_one_row(getattr(output, "sequences", output), axes=2)
        self._require_codebooks(frames)
        # `generate` also stops at a frame that has another code in just its last codebook.
        is_end = (frames[:, :-1] == _END_CODE).all(axis=1)
        runs = [run for run in np.split(frames, np.flatnonzero(is_end)) if len(run)]
        audio = frames[:0]
        if len(frames) and not is_end[0]:
            audio = runs[0]
        else:  # A row begins with text. Each run then begins with a step that is no audio.
            for run in runs:
                if len(run) > 1:
                    audio = run[1:]
        self._require_codes(audio)
        return audio

    def prepare_model(self, model: Any) -> None:
        from wdsproc.sequences.frames.csm_model import accept_codes

        accept_codes(model, audio_ids=(self._audio_id, self._audio_end_id), codebooks=self.record.codebooks)

    def _find_markers(self) -> list[int]:
        return [self._audio_id, self._audio_end_id]

    def _encode_text(self, text: str) -> list[int]:
        return [self._bos_id, *self._tokenize([text])[0], self._eos_id]
