"""Making the tars of `pack`: once in a rehearsal where finished work is at stake, and once to publish."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from wdsproc.core.errors import WdsprocError
from wdsproc.core.problems import Problem
from wdsproc.folder.contents import stored_hash
from wdsproc.folder.guard import Guard
from wdsproc.folder.losses import Loss
from wdsproc.folder.packed_rows import PackedRow, rows_record
from wdsproc.folder.sink import (
    DEFAULT_REJECTED_SAMPLES,
    DEFAULT_REJECTED_SHARE,
    Author,
    ShardSink,
    is_too_many,
)
from wdsproc.folder.streams import Axes
from wdsproc.folder.survey import Survey
from wdsproc.packing.cutting import to_samples
from wdsproc.packing.listing import SourceListing
from wdsproc.runtime.progress import Progress
from wdsproc.runtime.publishing import Outcome, consult, publish
from wdsproc.runtime.settings import Handler, RunSettings
from wdsproc.samples.events import PIECES_LISTED, End, Sample
from wdsproc.storage.scratch import temporary_home
from wdsproc.storage.sources import Source


class _Filled(NamedTuple):
    """A tar that has all its samples. Of those, `recordings` are to be cut into `pieces`."""

    sink: ShardSink
    rows: list[PackedRow]
    pieces: int
    recordings: int

    def record(self) -> dict[str, bytes]:
        return rows_record(self.sink.source.name, self.sink.writer.sha256(), self.rows)


class Rehearsed(NamedTuple):
    """`confirmed` has the new record of each shard whose rows have new versions but give the same tar."""

    losses: list[Loss]
    confirmed: dict[str, dict[str, bytes]]


class ShardMaker:
    """`shards` are all that stand for the source, in order."""

    def __init__(
        self,
        survey: Survey,
        listing: SourceListing,
        shards: Sequence[Source],
        axes: Axes,
        settings: RunSettings,
    ) -> None:
        self.shards = shards
        self.survey = survey
        self.listing = listing
        self.axes = axes
        self.settings = settings
        self._samples = sum(listing.samples[shard.name] for shard in shards)
        self._known_bad = sum(listing.known_bad[shard.name] for shard in shards)

    def rehearse(self, shards: Sequence[Source], guard: Guard, progress: Progress) -> Rehearsed:
        found = Rehearsed([], {})
        for shard in shards:
            with self._filled(shard, Author("", 0), handler=None) as filled:
                if self._is_as_stored(filled.sink):
                    found.confirmed[shard.name] = filled.record()
                else:
                    failure = self._too_many_rejects(filled, filled.sink.bad.total())
                    found.losses.extend(guard.judge(filled.sink.attempt(failure)).losses)
            progress.advance(shards=1)
        return found

    def write(self, todo: set[str], guard: Guard, author: Author, progress: Progress) -> dict[str, Outcome]:
        """Write the shards that are named in `todo`, up to any that the guard refuses."""
        rejected = 0
        outcomes = {}
        for shard in self.shards:
            if shard.name not in todo:
                rejected += self.survey.briefs[shard.name].counts.rejected
                continue
            with self._filled(shard, author, self.settings.handler) as filled:
                rejected += filled.sink.bad.total()
                outcomes[shard.name] = self._conclude(filled, guard, rejected)
            progress.advance(shards=1)
            if outcomes[shard.name].losses:
                break
        return outcomes

    def _conclude(self, filled: _Filled, guard: Guard, rejected: int) -> Outcome:
        failure = self._too_many_rejects(filled, rejected)
        if failure:
            filled.sink.fail(failure)
            return Outcome(failure=str(failure))
        tallies = {PIECES_LISTED: filled.pieces} if filled.pieces else {}
        return publish(filled.sink, End(filled.sink.source.size, tallies=tallies), guard, filled.record())

    def _too_many_rejects(self, filled: _Filled, rejected: int) -> Problem | None:
        """A shard may be only a few rows, so a few rejects fail it only if the whole source has too many.

        `rejected` counts those of the source so far.
        """
        source_is_bad = is_too_many(max(rejected, self._known_bad), self._samples)
        share = self.settings.max_rejected
        if share is None:
            if not source_is_bad and filled.sink.rejected <= DEFAULT_REJECTED_SAMPLES:
                return None
            share = DEFAULT_REJECTED_SHARE
        return filled.sink.too_many_rejects(share, filled.pieces - filled.recordings)

    def _is_as_stored(self, sink: ShardSink) -> bool:
        brief = self.survey.finished.get(sink.source.name)
        if brief is None or self.settings.redo in ("all", brief.status):
            return False
        return brief.sha256 == sink.writer.sha256() and brief.counts.rejected == sink.rejected == 0

    @contextmanager
    def _filled(self, shard: Source, author: Author, handler: Handler | None) -> Iterator[_Filled]:
        batch = self.listing.spool[shard.name]
        staging = temporary_home() if self.settings.dry_run else None
        rows = []
        pieces = recordings = 0
        with closing(ShardSink(self.survey.store, shard, author, time.time(), staging)) as sink:
            sink.source_name = self.listing.known_as
            for key, row in batch.rows.items():
                piece_keys = batch.piece_keys.get(key, [])
                packed = PackedRow(key, self.listing.version_of(row), pieces=piece_keys)
                for event in to_samples(key, row, piece_keys, self.axes, self.listing.origin.shown):
                    if not consult(handler, event, shard):
                        raise WdsprocError(f"the handler stopped the job at {row.place}")
                    sink.add(event)
                    if isinstance(event, Sample) and packed.sound is None:
                        packed.sound = stored_hash({name: each.data for name, each in event.members.items()})
                    if isinstance(event, Sample) and event.pieces:
                        pieces += len(event.pieces)
                        recordings += 1
                rows.append(packed)
            yield _Filled(sink, rows, pieces, recordings)
