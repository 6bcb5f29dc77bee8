"""Rows that are a single line of ids, in which a language model's vocabulary has a token for each code.

A passage of several samples has their ids end to end, each sample laid out by the whole template.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.folder.records import to_plain
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.sequences.decoding import CodecRecord
from wdsproc.sequences.id_template import IdTemplate
from wdsproc.sequences.layout import RowLayout
from wdsproc.sequences.rows import (
    IGNORED_LABEL,
    EncodedPassage,
    Passage,
    RowMaker,
    SampleSize,
    find_reason_to_leave_out,
    read_transcript,
)
from wdsproc.sequences.stacking import stack_id_rows

if TYPE_CHECKING:
    import torch


class IdRowMaker(RowMaker):
    """Makes `input_ids` and `labels`, each int32 `[ids]`, from one stream of codes."""

    packs = True

    def __init__(self, layout: RowLayout, stream: Stream) -> None:
        self.layout = layout
        self.name = layout.record.name
        self.streams = [stream]
        self.digest = layout.digest
        self.vocab_size = layout.record.vocab_size

    def measure(
        self, samples: Sequence[StoredSample], caption_fields: Sequence[str]
    ) -> list[SampleSize | str]:
        results = self._encode_samples(samples, caption_fields)
        return [ids if isinstance(ids, str) else SampleSize(len(ids)) for ids in results]

    def encode(
        self, passages: Sequence[Passage], caption_fields: Sequence[str]
    ) -> list[EncodedPassage | str]:
        samples = [sample for passage in passages for sample in passage.samples]
        results = iter(self._encode_samples(samples, caption_fields))
        return [_join_samples(list(islice(results, len(passage.samples))), passage) for passage in passages]

    def make_row(
        self, passages: Sequence[EncodedPassage], packed_length: int | None
    ) -> dict[str, np.ndarray]:
        """Return a trainer's arrays for one row, each `[ids]`, by the names that transformers uses.

        With `packed_length`, the passages lie end to end and are padded to that length, and `position_ids`
        counts from 0 in each. A packed row has no `attention_mask`, because transformers keeps the passages
        apart by their positions only if it gets no mask.
        """
        if packed_length is None:
            (passage,) = passages
            return passage.arrays | {"attention_mask": np.ones(passage.length, np.int8)}

        padding_length = packed_length - sum(passage.length for passage in passages)
        padding = np.full(padding_length, self.layout.record.pad_id, np.int32)
        ids = np.concatenate([*(passage.arrays["input_ids"] for passage in passages), padding])
        labels = np.concatenate([*(passage.arrays["labels"] for passage in passages), padding])
        passage_positions = [np.arange(passage.length, dtype=np.int32) for passage in passages]
        # Padding stays at position 0. If it counted up, it could run past the positions that the model has.
        positions = np.concatenate([*passage_positions, np.zeros(padding_length, np.int32)])
        # Nothing leads up to a passage's first id, so a model is asked to predict neither that nor padding.
        labels[positions == 0] = IGNORED_LABEL
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def stack(self, rows: Sequence[Mapping[str, Any]], length: int | None) -> "dict[str, torch.Tensor]":
        return stack_id_rows(rows, self.layout.record.pad_id, length)

    @property
    def tokenizer(self) -> Any:
        return self.layout.tokenizer

    def describe(self) -> dict[str, Any]:
        return to_plain(self.layout.record)

    def make_template(self, codec_record: CodecRecord, length: int | None) -> IdTemplate:
        return IdTemplate(self.layout, codec_record, length=length)

    def _encode_samples(
        self, samples: Sequence[StoredSample], caption_fields: Sequence[str]
    ) -> list[np.ndarray | str]:
        """Return each sample's ids as int32 `[ids]`, or the key in `LEFT_OUT_REASONS` if it has none."""
        layout = self.layout
        (stream,) = self.streams
        has_text = bool(layout.record.text)
        results: list[np.ndarray | str] = []
        usable: list[int] = []
        texts: list[str] = []
        for number, sample in enumerate(samples):
            text: str | None = " "  # If rows have no text, this stand-in passes the check for it.
            if has_text:
                caption, metadata = read_transcript(sample, caption_fields, stream.recording)
                text = layout.wordings.fill(caption, metadata)
            reason = find_reason_to_leave_out(text, sample, stream)
            results.append(reason or "")  # A usable sample's ids take this place below.
            if text and not reason:
                usable.append(number)
                texts.append(text)

        audio_ids = _encode_audio(layout, stream, [samples[number] for number in usable])
        text_ids: Sequence[list[int] | None] = [None] * len(usable)
        if has_text:
            text_ids = layout.encode_texts(texts)
        for number, text_part, audio_part in zip(usable, text_ids, audio_ids, strict=True):
            results[number] = layout.build_row(text_part, audio_part)
        return results


def _join_samples(results: list[Any], passage: Passage) -> EncodedPassage | str:
    """Put the ids of a passage's samples end to end, unless one of the `results` is a reason instead."""
    for result in results:
        if isinstance(result, str):
            return result
    ids = results[0]
    if len(results) > 1:
        ids = np.concatenate(results)
    labels = ids
    if passage.context:
        labels = ids.copy()
        labels[: sum(map(len, results[: passage.context]))] = IGNORED_LABEL
    return EncodedPassage(len(ids), {"input_ids": ids, "labels": labels})


def _encode_audio(layout: RowLayout, stream: Stream, samples: Sequence[StoredSample]) -> list[np.ndarray]:
    """Return the audio ids of each sample, or raise a DataError that names the first with wrong codes."""
    clips = [stream.by_frame(sample) for sample in samples]
    audio_ids = layout.encode_audio(clips)
    if audio_ids is not None:
        return audio_ids
    is_wrong = [layout.encode_audio([clip]) is None for clip in clips]
    culprit = samples[is_wrong.index(True)]
    wanted = f"{layout.record.codebooks} codebooks of {layout.record.codebook_size}"
    raise DataError("bad_npy", f"{culprit.key}.{stream.field} does not hold {wanted}")
