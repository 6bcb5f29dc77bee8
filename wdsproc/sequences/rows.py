"""Stored samples to ids, and those to the arrays that a trainer takes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from wdsproc.core.errors import DataError
from wdsproc.core.text import count, is_unicode
from wdsproc.folder.members import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import captions_of, main_caption
from wdsproc.sequences.layout import RowLayout

T = TypeVar("T")
IGNORED = -100
"""The label that torch's loss passes over."""
REASONS = {
    "no_text": "without text",
    "bad_text": "whose text has half a surrogate pair",
    "no_codes": "without those codes",
    "too_long": "longer than --length",
}


def in_chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """As many as a tokenizer or a table is best given at once."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, 500)), [])


def left_out_in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count(number, 'sample')} {REASONS[reason]}" for reason, number in counts.items())


def transcript(sample: StoredSample, captions: Sequence[str], recording: str) -> tuple[str, Any]:
    """Return the main caption of one recording of the sample, and the sample's JSON."""
    parsed = sample.documents(captions)
    text = main_caption(captions_of(parsed, captions, recording))
    return text, parsed.get(fields.json_field(parsed), {})


def fault_of(text: str | None, sample: StoredSample, stream: Stream) -> str | None:
    """One of `REASONS`."""
    if stream.field not in sample.members:
        return "no_codes"
    return "no_text" if not text else None if is_unicode(text) else "bad_text"


def ids_of_samples(
    layout: RowLayout, stream: Stream, samples: Sequence[StoredSample], captions: Sequence[str]
) -> list[np.ndarray | str]:
    """For each sample its int32 ids, or the reason why it has none."""
    texts: list[Any] = [" "] * len(samples)
    if layout.record.text:
        found = (transcript(sample, captions, stream.recording) for sample in samples)
        texts = [layout.worded(text, metadata) for text, metadata in found]
    results: list[Any] = [fault_of(text, sample, stream) for text, sample in zip(texts, samples, strict=True)]
    good = [number for number, fault in enumerate(results) if not fault]
    clips = [stream.by_frame(samples[number]) for number in good]
    if (audio := layout.audio_ids(clips)) is None:
        wrong = next(n for n, clip in zip(good, clips, strict=True) if layout.audio_ids([clip]) is None)
        wanted = f"{layout.record.codebooks} codebooks of {layout.record.codebook_size}"
        raise DataError("bad_npy", f"{samples[wrong].key}.{stream.field} does not hold {wanted}")
    encoded = iter(layout.text_ids([texts[number] for number in good]) if layout.record.text else ())
    for number, ids in zip(good, audio, strict=True):
        results[number] = layout.row(next(encoded, None), ids)
    return results


def row_arrays(parts: Sequence[np.ndarray], pad_id: int, length: int | None) -> dict[str, np.ndarray]:
    """One sample's row, or with `length` several samples in a padded row, each counting from position 0."""
    if length is None:
        return {"input_ids": parts[0], "labels": parts[0], "attention_mask": np.ones(len(parts[0]), np.int8)}
    sizes = [len(part) for part in parts]
    used = np.arange(length) < sum(sizes)
    ids = np.concatenate([*parts, np.full(length - sum(sizes), pad_id, np.int32)])
    positions = np.concatenate([np.arange(n, dtype=np.int32) for n in (*sizes, length - sum(sizes))])
    labels = np.where(used & (positions > 0), ids, IGNORED)  # nothing leads up to a sample's first id
    return {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": used.view(np.int8),
        "position_ids": positions,
    }
