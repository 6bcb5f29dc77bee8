"""Finding the recordings that stored samples were made from, in the shards or the corpus that a job read."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from wdsproc.audio.decoding import read_member
from wdsproc.audio.destinations import DiskRecording, Mix
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.corpus.batch_file import BatchFile
from wdsproc.corpus.detection import only_path
from wdsproc.corpus.listing import CorpusListing, open_corpus
from wdsproc.folder.growth import lay_out
from wdsproc.folder.receipts import Receipt
from wdsproc.folder.runs import Run
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.runtime.sound_checks import CorpusSoundCheck, ShardSoundCheck, SoundCheck
from wdsproc.samples.channels import parse_channel_field
from wdsproc.samples.events import Clip, DroppedSample, Event, Sample, ShardAbort
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.registry import find_location, has_folders
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer

ChosenRows = Mapping[str, IndexRow]
"""Some rows of one shard's index, by key."""


class OriginalClip(NamedTuple):
    """The sound that one audio field of the stored sample with this key was made from."""

    key: str
    audio_field: str
    clip: Clip


class Cut(NamedTuple):
    """The place in a source's sample of the sound for one audio field of the stored sample with this key.

    Attributes:
        member_field: The field of the source's member that has the recording.
        start: Where the sound begins in that recording, in samples.
        samples: The sound's length, or None for the whole recording.
        channel: The channels that are mixed, or None for all of them.
    """

    key: str
    audio_field: str
    member_field: str
    start: int = 0
    samples: int | None = None
    channel: Mix = None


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

    def read_clips(self, receipt: Receipt, rows: ChosenRows, checked: bool = False) -> Iterator[OriginalClip]:
        """Yield each recording of the chosen samples of one shard. Raises DataError or TransferError.

        With `checked`, a recording that is not the sound which the index describes is a DataError too.
        """
        check: SoundCheck
        if self._is_corpus:
            listing, source_by_name = self._open_corpus_of(receipt.name)
            if receipt.name not in source_by_name:
                detail = f"{listing.corpus.given_path} no longer has the files of {receipt.name}"
                raise DataError("missing_audio", detail)
            source = source_by_name[receipt.name]
            events = _read_corpus_rows(listing, source, keys=set(map(source_key_of, rows.values())))
            check = CorpusSoundCheck(self._folder_state, receipt.name)
        else:
            source = _find_source_shard(receipt, self._moved_shards)
            events = ShardReader(self._transfer)([source])
            check = ShardSoundCheck(source, receipt.source.xxh3, self._transfer)
        channels_apart = self._folder_state.recipe.channels_apart
        return _pick_clips(source, events, rows, channels_apart, check=check if checked else None)

    def open_corpora(self, shard_names: Iterable[str]) -> None:
        """List the corpora of these shards now, so that processes which are forked later share that work."""
        if self._is_corpus:
            for name in shard_names:
                self._open_corpus_of(name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the open corpora out of a pickle. A spawned process lists them again."""
        return vars(self) | {"_corpus_by_run": {}, "_open_corpora": ExitStack()}

    def close(self) -> None:
        self._open_corpora.close()

    def _open_corpus_of(self, shard_name: str) -> tuple[CorpusListing, dict[str, Source]]:
        """List the corpus that a shard came from, and give its rows to shards by name, as a rerun would."""
        run = self._latest_run_by_shard.get(shard_name)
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

    @cached_property
    def _latest_run_by_shard(self) -> dict[str, Run]:
        return {shard.name: run for run in reversed(self._folder_state.runs) for shard in run.shards}


def _read_corpus_rows(listing: CorpusListing, source: Source, keys: set[str]) -> Iterator[Event]:
    """Yield the events of only those rows of a corpus's shard that give the samples with these keys."""
    # A row that holds several samples gives them the keys `ROW-0`, `ROW-1` and so on.
    row_keys = keys | {key.rpartition("-")[0] for key in keys}
    batch = listing.batches[source.name]
    batch.rows = {key: row for key, row in batch.rows.items() if key in row_keys}
    narrowed_listing = copy.copy(listing)
    with closing(BatchFile()) as batch_file:
        batch_file.add(batch)
        narrowed_listing.batches = batch_file
        yield from CorpusReader(narrowed_listing)([source])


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


def _pick_clips(
    source: Source, events: Iterable[Event], rows: ChosenRows, channels_apart: bool, check: SoundCheck | None
) -> Iterator[OriginalClip]:
    """Yield the chosen rows' clips from the events of their source, and stop reading after the last one.

    Each clip comes once, even if a transfer is tried again. With a `check`, only a clip that passes counts.
    """
    # The cuts wait under the key of the source's sample, which the pieces of one recording share.
    waiting_cuts: dict[str, set[Cut]] = defaultdict(set)
    for row in rows.values():
        waiting_cuts[source_key_of(row)].update(list_cuts(row, channels_apart))
    # A sample that does not serve is no error yet, as a later one with its key may be the one that was kept.
    fault_by_key: dict[str, DataError] = {}

    for event in events:
        if isinstance(event, ShardAbort) and event.problem and event.final:
            raise TransferError(f"{source.shown}: {event.problem.detail}")
        if isinstance(event, DroppedSample) and event.problem.key in waiting_cuts:
            fault_by_key[event.problem.key] = DataError(event.problem.code, event.problem.detail)
        if not isinstance(event, Sample) or event.key not in waiting_cuts:
            continue

        cuts = waiting_cuts[event.key]
        try:
            for cut, clip in cut_clips(event, cuts):
                if check and not check.passes(clip, rows[cut.key].source[cut.audio_field], event):
                    fault_by_key[event.key] = DataError("hash_mismatch", f"{cut.key} now has another sound")
                    continue
                cuts.remove(cut)
                yield OriginalClip(cut.key, cut.audio_field, clip)
        except DataError as error:
            fault_by_key[event.key] = error
        if not cuts:
            del waiting_cuts[event.key]
        if not waiting_cuts:
            return

    missing_key = next(iter(waiting_cuts))
    if missing_key in fault_by_key:
        fault = fault_by_key[missing_key]
        raise DataError(fault.code, f"{source.shown} has changed since it was tokenized: {fault.detail}")
    raise DataError("missing_audio", f"{source.shown} no longer holds {missing_key} whole")


def source_key_of(row: IndexRow) -> str:
    """Return the key of the source's sample that has the sound of this row."""
    if row.piece:
        return row.piece.key
    return row.key


def list_cuts(row: IndexRow, channels_apart: bool) -> list[Cut]:
    """Say where in the source's sample each recording, or each channel, of an index row lies."""
    cuts = []
    for audio_field, recording in row.source.items():
        cut = Cut(key=row.key, audio_field=audio_field, member_field=audio_field)
        if channels_apart:
            channel_of = parse_channel_field(audio_field)
            cut = cut._replace(member_field=channel_of.audio_field, channel=(channel_of.channel,))
        if row.piece:
            cut = cut._replace(
                member_field=row.piece.field or cut.member_field,
                start=row.piece.start,
                samples=recording.samples,
                channel=cut.channel or row.piece.channel,
            )
        cuts.append(cut)
    return cuts


def cut_clips(sample: Sample, cuts: Iterable[Cut]) -> Iterator[tuple[Cut, Clip]]:
    """Decode each needed member of a sample once, and yield its cuts with their clips, in order of time.

    A long recording waits on disk, so only one clip is in memory. Raises DataError if a member is bad.
    """
    cuts_by_member: dict[str, list[Cut]] = defaultdict(list)
    for cut in sorted(cuts, key=attrgetter("start", "key", "audio_field")):
        cuts_by_member[cut.member_field].append(cut)

    for member_field, member_cuts in cuts_by_member.items():
        if member_field not in sample.members:
            raise DataError("missing_audio", f"{sample.key} has no {member_field}")
        with closing(DiskRecording(cut.channel for cut in member_cuts)) as recording:
            read_member(sample, member_field, as_audio=True, into=recording)
            whole = sample.clips[member_field]
            for cut in member_cuts:
                length = whole.samples if cut.samples is None else cut.samples
                lacks_channel = cut.channel is not None and max(cut.channel) >= whole.channels
                if cut.start + length > whole.samples or lacks_channel:
                    raise DataError("bad_segment", f"{cut.key} lies outside {sample.key}.{member_field}")
                wave = recording.read(cut.start, cut.start + length, cut.channel)
                yield cut, whole._replace(wave=wave, samples=length)
