"""Describing how a corpus was read before a job works on it, so that the user can stop a misreading."""

import posixpath
from collections.abc import Iterator
from itertools import islice

from wdsproc.core.errors import DataError
from wdsproc.core.text import count
from wdsproc.corpus.batches import Batch
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.utterances import IN_PARQUET, Utterance
from wdsproc.samples.captions import find_captions, main_caption
from wdsproc.samples.metadata import get_speaker
from wdsproc.samples.selection import Selection

_MAX_EXAMPLES = 3
_MAX_TEXT_SHOWN = 80


def describe_listing(listing: CorpusListing) -> Iterator[str]:
    """Yield a line with the counts by split, and then a line for each of a few example utterances."""
    corpus = listing.corpus
    counts = listing.samples_by_split()
    by_split = ", ".join(f"{split} {samples:,}" for split, samples in counts.items())
    yield f"{corpus.given_path} was read as {listing.kind}: {count(counts.total(), 'utterance')} ({by_split})"

    first_shard_by_split: dict[str, str] = {}
    for shard in listing.initial_shards:
        first_shard_by_split.setdefault(posixpath.dirname(shard) or TRAIN, shard)
    examples_per_split = max(1, _MAX_EXAMPLES // len(first_shard_by_split))
    loader = Loader(corpus)
    for split, shard in islice(first_shard_by_split.items(), _MAX_EXAMPLES):
        for row, utterance in islice(_good_utterances(listing.batches[shard]), examples_per_split):
            yield corpus.with_given_path(f"  {split}: {_describe_utterance(row, utterance, loader)}")


def _good_utterances(batch: Batch) -> Iterator[tuple[Utterance, Utterance]]:
    """Yield `(row, utterance)` for the rows without a fault. The utterance is the row, or a piece of it."""
    for row in batch.rows.values():
        if not row.fault:
            for utterance in row.pieces or [row]:
                yield row, utterance


def _describe_utterance(row: Utterance, utterance: Utterance, loader: Loader) -> str:
    documents = _read_documents(utterance, loader)
    text = main_caption(find_captions(documents, Selection.caption_fields))
    speaker = get_speaker(documents["json"])
    if len(text) > _MAX_TEXT_SHOWN:
        text = text[:_MAX_TEXT_SHOWN] + "..."
    parts = [
        row.audio or row.place,
        _describe_span(utterance),
        "no speaker" if speaker is None else f"speaker {speaker}",
        f"text {text!r}" if text else "no text",
    ]
    return ", ".join(parts)


def _describe_span(utterance: Utterance) -> str:
    if utterance.start is None:
        span = "whole"
    elif utterance.end is None:
        span = f"from {utterance.start:g} s"
    else:
        span = f"{utterance.start:g} to {utterance.end:g} s"
    if utterance.channel is None:
        return span
    return f"{span} of channel {'+'.join(map(str, utterance.channel))}"


def _read_documents(utterance: Utterance, loader: Loader) -> dict[str, object]:
    """Read an utterance's JSON and text, but no recording that lies in a file of its own."""
    files = [location for location in utterance.files if not location.is_sound or location.form == IN_PARQUET]
    try:
        return loader.load_documents(files, utterance.metadata)
    except DataError:  # The job reports this when it reads the row.
        return {"json": utterance.metadata}
