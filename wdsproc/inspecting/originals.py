"""Choosing a few stored samples, and finding the recordings that they were made from."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from wdsproc.audio.decoding import read_member
from wdsproc.audio.tape import Tape
from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.stored import IndexRow
from wdsproc.folder.survey import Survey
from wdsproc.samples.events import Abort, Clip, Sample
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.registry import has_folders, location
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer

ChosenRows = Mapping[str, IndexRow]
"""Lines of one shard's index, by key."""

_MOST_SHARDS = 8


def choose_samples(
    survey: Survey, names: Sequence[str], samples: int, seed: int, max_seconds: float
) -> dict[str, ChosenRows]:
    """By shard. They come from few shards, as each must be fetched whole."""
    draw = random.Random(seed)
    names = [name for name in names if survey.briefs[name].counts.written]
    indexes = dict(survey.indexes(draw.sample(names, min(len(names), _MOST_SHARDS)), IndexRow))
    rows = [
        (name, row)
        for name in sorted(indexes)
        for row in indexes[name]
        if all(clip.samples <= max_seconds * clip.rate for clip in row.source.values())
    ]
    chosen: dict[str, dict[str, IndexRow]] = defaultdict(dict)
    for name, row in draw.sample(rows, min(len(rows), samples)):
        chosen[name][row.key] = row
    return dict(sorted(chosen.items()))


def source_of(receipt: Receipt, moved: Sequence[Source] | None) -> Source:
    url, name = receipt.source.url, receipt.name
    if moved is None:
        place = location(url)  # never a receipt's `pipe:` command: a folder must not decide what we run
        if place is None:
            raise TransferError(f"{name} was read from a stream")
        return Source(url if has_folders(url) else place)
    matches = [s for s in moved if TAR_SUFFIX.sub("", location(s.url) or f"/{name}").endswith(f"/{name}")]
    if not matches and len(moved) == 1 and location(url) is None:  # a stream has no name to go by
        matches = list(moved)
    if not matches:
        raise TransferError(f"none of the sources is named {name}")
    return replace(min(matches, key=lambda source: len(source.url)), name=name)


def source_clips(source: Source, wanted: ChosenRows, transfer: Transfer) -> Iterator[tuple[str, str, Clip]]:
    """The key, audio field and clip of each recording of the wanted samples."""
    left: dict[str, list[IndexRow]] = defaultdict(list)
    for row in wanted.values():
        left[row.piece.key if row.piece else row.key].append(row)
    for event in ShardReader(transfer)([source]):
        if isinstance(event, Abort) and event.problem and event.final:
            raise TransferError(f"{source.shown}: {event.problem.detail}")
        if isinstance(event, Sample) and event.key in left:
            with suppress(DataError, KeyError):  # a later copy of the key may be the one that was kept
                yield from _clips(event, left[event.key])
                del left[event.key]
        if not left:
            return
    raise DataError("missing_audio", f"{source.shown} no longer holds {next(iter(left))} whole")


def _clips(sample: Sample, rows: list[IndexRow]) -> list[tuple[str, str, Clip]]:
    found = []
    pairs = [(row.piece and row.piece.field or audio, audio, row) for row in rows for audio in row.source]
    for field in dict.fromkeys(field for field, _, _ in pairs):
        wanted = [(audio, row) for each, audio, row in pairs if each == field]
        with closing(Tape(row.piece.channel if row.piece else None for _, row in wanted)) as tape:
            read_member(sample, field, as_audio=True, keep_wave=tape)
            for audio, row in wanted:
                clip, piece = sample.clips[field], row.piece
                start, length = (piece.start, row.source[audio].samples) if piece else (0, clip.samples)
                wave = tape.read(start, start + length, piece.channel if piece else None)
                found.append((row.key, audio, clip._replace(wave=wave, samples=length)))
    return found
