"""Choosing a few stored samples, and finding the recordings that they were made from."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

from wdsproc.audio.decoding import read_member
from wdsproc.audio.destinations import DiskRecording
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.corpus.detection import only_path
from wdsproc.corpus.listing import CorpusListing, open_corpus
from wdsproc.folder.growth import lay_out
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.runs import Run
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.samples.events import Clip, Event, Sample, ShardAbort
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.registry import find_location, has_folders
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer

ChosenRows = Mapping[str, IndexRow]
"""Some rows of one shard's index, by key."""

_MAX_SHARDS = 8  # The samples come from few shards, because each shard must be fetched whole.


class OriginalClip(NamedTuple):
    """The sound that one audio field of the stored sample with this key was made from."""

    key: str
    audio_field: str
    clip: Clip


def choose_samples(
    folder_state: FolderState, shard_names: Sequence[str], max_samples: int, seed: int, max_seconds: float
) -> dict[str, ChosenRows]:
    """Draw samples with no recording above `max_seconds`, and return their index rows by shard."""
    rng = random.Random(seed)
    filled_names = [name for name in shard_names if folder_state.receipt_summaries[name].counts.written]
    drawn_names = rng.sample(filled_names, min(len(filled_names), _MAX_SHARDS))
    indexes = dict(folder_state.read_indexes(drawn_names, IndexRow))

    candidates = []
    for name in sorted(indexes):
        for row in indexes[name]:
            if all(recording.samples <= max_seconds * recording.rate for recording in row.source.values()):
                candidates.append((name, row))

    rows_by_shard: dict[str, dict[str, IndexRow]] = defaultdict(dict)
    for name, row in rng.sample(candidates, min(len(candidates), max_samples)):
        rows_by_shard[name][row.key] = row
    return dict(sorted(rows_by_shard.items()))


class Originals:
    """A reader of the recordings that a folder's samples were made from, in shards or in a corpus.

    `moved_sources` says where the sources are, if they are no longer where the job read them. A corpus stays
    open from its first use until `close`.
    """

    def __init__(self, folder_state: FolderState, moved_sources: Shards | None, transfer: Transfer) -> None:
        self._folder_state = folder_state
        self._moved_sources = moved_sources
        self._transfer = transfer
        self._is_corpus = folder_state.recipe.shard is not None  # Only a corpus needs a rule for shard sizes.
        self._moved_shards = None
        if moved_sources is not None and not self._is_corpus:
            self._moved_shards = expand_shards(moved_sources, transfer)
        self._corpus_by_run: dict[str, tuple[CorpusListing, dict[str, Source]]] = {}
        self._open_corpora = ExitStack()

    def read_clips(self, receipt: Receipt, rows: ChosenRows) -> Iterator[OriginalClip]:
        """Yield each recording of the chosen samples of one shard. Raises DataError or TransferError."""
        if not self._is_corpus:
            source = _find_source_shard(receipt, self._moved_shards)
            return _pick_clips(source, ShardReader(self._transfer)([source]), rows)
        listing, source_by_name = self._open_corpus_of(receipt.name)
        if receipt.name not in source_by_name:
            detail = f"{listing.corpus.given_path} no longer has the files of {receipt.name}"
            raise DataError("missing_audio", detail)
        source = source_by_name[receipt.name]
        return _pick_clips(source, CorpusReader(listing)([source]), rows)

    def close(self) -> None:
        self._open_corpora.close()

    def _open_corpus_of(self, shard_name: str) -> tuple[CorpusListing, dict[str, Source]]:
        """List the corpus that a shard came from, and give its rows to shards by name, as a rerun would."""
        run = self._find_latest_run(shard_name)
        if run is None or run.corpus is None:
            raise TransferError(f"no run records the corpus of {shard_name}")
        if run.id not in self._corpus_by_run:
            try:
                corpus_source = run.corpus.to_source(only_path(self._moved_sources or ()), run.split)
                listing = self._open_corpora.enter_context(open_corpus(corpus_source))
            except UsageError as error:
                raise TransferError(str(error)) from error
            sources = lay_out(self._folder_state, listing, afresh=False).shards
            source_by_name = {source.name: source for source in sources}
            self._corpus_by_run[run.id] = (listing, source_by_name)
        return self._corpus_by_run[run.id]

    def _find_latest_run(self, shard_name: str) -> Run | None:
        for run in self._folder_state.runs:
            if any(shard.name == shard_name for shard in run.shards):
                return run
        return None


def _find_source_shard(receipt: Receipt, moved_shards: Sequence[Source] | None) -> Source:
    """Return the input shard of a receipt: the one that it names, or its namesake among `moved_shards`."""
    name = receipt.name
    url = receipt.source.url
    if moved_shards is None:
        # A folder must not decide what is run, so of a `pipe:` command only the tar that it names is taken.
        address = find_location(url)
        if address is None:
            raise TransferError(f"{name} was read from a stream")
        return Source(url if has_folders(url) else address)

    matches = [source for source in moved_shards if _may_be_named(source, name)]
    if (
        not matches and len(moved_shards) == 1 and find_location(url) is None
    ):  # A stream has no name to go by.
        matches = list(moved_shards)
    if not matches:
        raise TransferError(f"none of the sources is named {name}")
    shortest = min(matches, key=lambda source: len(source.url))
    return replace(shortest, name=name)


def _may_be_named(source: Source, name: str) -> bool:
    """Tell whether the source's address ends in a shard's name. A source without an address may be any."""
    address = find_location(source.url) or f"/{name}"
    return TAR_SUFFIX.sub("", address).endswith(f"/{name}")


def _pick_clips(source: Source, events: Iterable[Event], rows: ChosenRows) -> Iterator[OriginalClip]:
    """Yield the chosen rows' clips from the events of their source, and stop reading after the last one."""
    # The rows wait under the key of the source's sample, which the pieces of one recording share.
    waiting_rows: dict[str, list[IndexRow]] = defaultdict(list)
    for row in rows.values():
        source_key = row.piece.key if row.piece else row.key
        waiting_rows[source_key].append(row)

    for event in events:
        if isinstance(event, ShardAbort) and event.problem and event.final:
            raise TransferError(f"{source.shown}: {event.problem.detail}")
        if isinstance(event, Sample) and event.key in waiting_rows:
            # If this sample is bad or lacks the field, a later one with its key may be the one that was kept.
            with suppress(DataError, KeyError):
                yield from _decode_clips(event, waiting_rows[event.key])
                del waiting_rows[event.key]
        if not waiting_rows:
            return
    missing_key = next(iter(waiting_rows))
    raise DataError("missing_audio", f"{source.shown} no longer holds {missing_key} whole")


def _decode_clips(sample: Sample, rows: list[IndexRow]) -> list[OriginalClip]:
    """Decode each needed member of a source's sample once, and return the rows' original clips."""
    uses_by_member: dict[str, list[tuple[IndexRow, str]]] = defaultdict(list)
    for row in rows:
        for audio_field in row.source:
            member_field = row.piece.field if row.piece and row.piece.field else audio_field
            uses_by_member[member_field].append((row, audio_field))

    originals = []
    for member_field, uses in uses_by_member.items():
        mixes = [row.piece.channel if row.piece else None for row, _ in uses]
        with closing(DiskRecording(mixes)) as recording:
            read_member(sample, member_field, as_audio=True, into=recording)
            whole = sample.clips[member_field]
            for row, audio_field in uses:
                if row.piece:
                    length = row.source[audio_field].samples
                    wave = recording.read(row.piece.start, row.piece.start + length, row.piece.channel)
                else:
                    length = whole.samples
                    wave = recording.read(0, length)
                originals.append(
                    OriginalClip(row.key, audio_field, whole._replace(wave=wave, samples=length))
                )
    return originals
