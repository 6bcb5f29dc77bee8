"""Choosing a few stored samples, and finding the recordings that they were made from."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from wdsproc.audio.decoding import read_member
from wdsproc.audio.destinations import DiskRecording
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.corpus.listing import CorpusListing, open_corpus
from wdsproc.corpus.telling import only_path
from wdsproc.folder.growth import lay_out
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.samples.events import Clip, Event, Sample, ShardAbort
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards, expand
from wdsproc.storage.registry import has_folders, location
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer

ChosenRows = Mapping[str, IndexRow]
"""Lines of one shard's index, by key."""

_MAX_SHARDS = 8


def choose_samples(
    folder_state: FolderState, names: Sequence[str], samples: int, seed: int, max_seconds: float
) -> dict[str, ChosenRows]:
    """By shard. They come from few shards, as each must be fetched whole."""
    draw = random.Random(seed)
    names = [name for name in names if folder_state.receipt_summaries[name].counts.written]
    indexes = dict(folder_state.indexes(draw.sample(names, min(len(names), _MAX_SHARDS)), IndexRow))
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


class Originals:
    """Finds the recordings that a folder's samples were made from, in shards or in a corpus.

    `moved` says where those are now, if not where the job read them.
    """

    def __init__(self, folder_state: FolderState, moved: Shards | None, transfer: Transfer) -> None:
        self._folder_state = folder_state
        self._moved = moved
        self._transfer = transfer
        self._is_corpus = folder_state.recipe.shard is not None
        self._moved_shards = None if moved is None or self._is_corpus else expand(moved, transfer)
        self._corpora: dict[str, tuple[CorpusListing, dict[str, Source]]] = {}
        self._open = ExitStack()

    def clips(self, receipt: Receipt, wanted: ChosenRows) -> Iterator[tuple[str, str, Clip]]:
        """Yield the key, audio field and clip of each recording of the wanted samples of one shard."""
        if not self._is_corpus:
            source = _source_of(receipt, self._moved_shards)
            return _wanted_clips(source, ShardReader(self._transfer)([source]), wanted)
        listing, sources = self._corpus_of(receipt.name)
        if receipt.name not in sources:
            raise DataError(
                "missing_audio", f"{listing.origin.given} no longer has the files of {receipt.name}"
            )
        source = sources[receipt.name]
        return _wanted_clips(source, CorpusReader(listing)([source]), wanted)

    def close(self) -> None:
        self._open.close()

    def _corpus_of(self, name: str) -> tuple[CorpusListing, dict[str, Source]]:
        """List the corpus that this shard came from, and find its rows as a rerun would."""
        runs = (run for run in self._folder_state.runs if any(shard.name == name for shard in run.shards))
        run = next(runs, None)
        if run is None or run.corpus is None:
            raise TransferError(f"no run records the corpus of {name}")
        if run.id not in self._corpora:
            try:
                origin = run.corpus.origin(only_path(self._moved or ()), run.split)
                listing = self._open.enter_context(open_corpus(origin))
            except UsageError as error:
                raise TransferError(str(error)) from error
            layout = lay_out(self._folder_state, listing, afresh=False)
            self._corpora[run.id] = listing, {source.name: source for source in layout.shards}
        return self._corpora[run.id]


def _source_of(receipt: Receipt, moved: Sequence[Source] | None) -> Source:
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


def _wanted_clips(
    source: Source, events: Iterable[Event], wanted: ChosenRows
) -> Iterator[tuple[str, str, Clip]]:
    left: dict[str, list[IndexRow]] = defaultdict(list)
    for row in wanted.values():
        left[row.piece.key if row.piece else row.key].append(row)
    for event in events:
        if isinstance(event, ShardAbort) and event.problem and event.final:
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
        with closing(DiskRecording(row.piece.channel if row.piece else None for _, row in wanted)) as tape:
            read_member(sample, field, as_audio=True, into=tape)
            for audio, row in wanted:
                clip, piece = sample.clips[field], row.piece
                start, length = (piece.start, row.source[audio].samples) if piece else (0, clip.samples)
                wave = tape.read(start, start + length, piece.channel if piece else None)
                found.append((row.key, audio, clip._replace(wave=wave, samples=length)))
    return found
