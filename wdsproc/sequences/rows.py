"""Turn stored samples into ids, and ids into the arrays that a trainer takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.core.text import count, is_unicode
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import find_recording_captions, main_caption
from wdsproc.sequences.layout import RowLayout

T = TypeVar("T")
IGNORED_LABEL = -100
"""The label that torch's loss passes over."""
LEFT_OUT_REASONS = {
    "no_text": "without text",
    "bad_text": "whose text has half a surrogate pair",
    "no_codes": "without those codes",
    "too_long": "longer than --length",
    "dropped_text": "with digits, acronyms or currency signs, which the trainer drops",
}
"""Why a sample makes no row, and how a message says so. The reader's cache relies on the order."""
_CHUNK_SIZE = 500


def in_chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield lists of as many items as a tokenizer or a table is best given at once."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _CHUNK_SIZE)), [])


def describe_left_out(counts: dict[str, int]) -> str:
    """Word the number of samples for each reason, as in "2 samples without text"."""
    phrases = [f"{count(number, 'sample')} {LEFT_OUT_REASONS[reason]}" for reason, number in counts.items()]
    return ", ".join(phrases)


def read_transcript(sample: StoredSample, caption_fields: Sequence[str], recording: str) -> tuple[str, Any]:
    """Return the main caption of one recording of the sample, and the sample's JSON."""
    documents = sample.documents(caption_fields)
    caption = main_caption(find_recording_captions(documents, caption_fields, recording))
    return caption, documents.get(fields.json_field(documents), {})


def find_reason_to_leave_out(text: str | None, sample: StoredSample, stream: Stream) -> str | None:
    """Return the key in `LEFT_OUT_REASONS` that says why the sample is unusable, or None if it is usable."""
    if stream.field not in sample.members:
        return "no_codes"
    if not text:
        return "no_text"
    if not is_unicode(text):
        return "bad_text"
    return None


def encode_samples(
    layout: RowLayout, stream: Stream, samples: Sequence[StoredSample], caption_fields: Sequence[str]
) -> list[np.ndarray | str]:
    """Return each sample's row as int32 `[ids]`, or the key in `LEFT_OUT_REASONS` if it makes no row."""
    has_text = bool(layout.record.text)
    results: list[np.ndarray | str] = []
    usable: list[int] = []
    texts: list[str] = []
    for number, sample in enumerate(samples):
        text: str | None = " "  # If rows have no text, this stand-in passes the check for it.
        if has_text:
            caption, metadata = read_transcript(sample, caption_fields, stream.recording)
            text = layout.fill_wording(caption, metadata)
        reason = find_reason_to_leave_out(text, sample, stream)
        results.append(reason or "")  # A usable sample's row takes this place below.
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


def make_row_arrays(
    sample_ids: Sequence[np.ndarray], pad_id: int, packed_length: int | None
) -> dict[str, np.ndarray]:
    """Return a trainer's arrays for one row, each `[ids]`, by the names that transformers uses.

    Without `packed_length`, the row is a single sample. With it, the samples lie end to end and are padded to
    that length, and `position_ids` counts from 0 in each sample. A packed row has no `attention_mask`,
    because transformers keeps the samples apart by their positions only if it gets no mask.
    """
    if packed_length is None:
        ids = sample_ids[0]
        return {"input_ids": ids, "labels": ids, "attention_mask": np.ones(len(ids), np.int8)}

    sample_positions = [np.arange(len(ids), dtype=np.int32) for ids in sample_ids]
    padding_length = packed_length - sum(map(len, sample_ids))
    ids = np.concatenate([*sample_ids, np.full(padding_length, pad_id, np.int32)])
    # Padding stays at position 0. If it counted up, it could run past the positions that the model has.
    positions = np.concatenate([*sample_positions, np.zeros(padding_length, np.int32)])
    # Nothing leads up to a sample's first id, so a model is asked to predict neither that nor padding.
    labels = np.where(positions > 0, ids, IGNORED_LABEL)
    return {"input_ids": ids, "labels": labels, "position_ids": positions}
