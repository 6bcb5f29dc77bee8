"""What a job says of its corpus before it works, so that the user can stop one that has misread it."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from wdsproc.core.errors import DataError
from wdsproc.core.text import count
from wdsproc.corpus import utterances
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.utterances import Utterance
from wdsproc.samples.captions import find_captions, main_caption
from wdsproc.samples.metadata import speaker_of
from wdsproc.samples.selection import Selection

_MAX_SHOWN = 3
_LONGEST_TEXT = 80


def what_was_understood(listing: CorpusListing) -> Iterator[str]:
    """Yield a line with the counts by split, and one each for the first utterances of the first splits."""
    origin = listing.origin
    counts = listing.samples_by_split()
    by_split = ", ".join(f"{split} {number:,}" for split, number in counts.items())
    yield f"{origin.given} was read as {listing.kind}: {count(counts.total(), 'utterance')} ({by_split})"
    first_shards: dict[str, str] = {}
    for name in listing.first_cut:
        first_shards.setdefault(posixpath.dirname(name) or TRAIN, name)
    loader = Loader(origin)
    for split, name in islice(first_shards.items(), _MAX_SHOWN):
        rows = (row for row in listing.spool[name].rows.values() if not row.fault)
        pairs = ((row, piece) for row in rows for piece in row.pieces or [row])
        for row, utterance in islice(pairs, max(1, _MAX_SHOWN // len(first_shards))):
            yield origin.shown(f"  {split}: {_described(row, utterance, loader)}")


def _described(row: Utterance, utterance: Utterance, loader: Loader) -> str:
    """`utterance` is the `row` itself, or one of its pieces."""
    documents = _documents(utterance, loader)
    text = main_caption(find_captions(documents, Selection.caption_fields))
    speaker = speaker_of(documents["json"])
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    parts = [
        row.audio or row.place,
        _span(utterance),
        "no speaker" if speaker is None else f"speaker {speaker}",
        f"text {text!r}" if text else "no text",
    ]
    return ", ".join(parts)


def _span(utterance: Utterance) -> str:
    if utterance.start is None:
        span = "whole"
    elif utterance.end is None:
        span = f"from {utterance.start:g} s"
    else:
        span = f"{utterance.start:g} to {utterance.end:g} s"
    if utterance.channel is None:
        return span
    return f"{span} of channel {'+'.join(map(str, utterance.channel))}"


def _documents(utterance: Utterance, loader: Loader) -> dict[str, object]:
    """Read its JSON and its text, but no recording that lies in a file of its own."""
    files = [each for each in utterance.files if not each.is_sound or each.form == utterances.IN_PARQUET]
    with suppress(DataError):
        return loader.documents(files, utterance.metadata)
    return {"json": utterance.metadata}
