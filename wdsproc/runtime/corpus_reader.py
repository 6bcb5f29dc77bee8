"""The pipeline stage that reads a corpus's own files, where a job over shards has `ShardReader`."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import to_builtins

from wdsproc.audio.cutting import span_of
from wdsproc.audio.recordings import outlasts, stated_shape
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.corpus.content import Content
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder.contents import stored_hash
from wdsproc.folder.streams import Axes
from wdsproc.samples import fields
from wdsproc.samples.events import (
    PIECES_LISTED,
    DroppedSample,
    Event,
    PackedRow,
    Piece,
    Sample,
    ShardAbort,
    ShardBegin,
    ShardEnd,
)
from wdsproc.samples.pieces import PIECES, without_captions
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member


@dataclass(frozen=True)
class CorpusReader:
    """Turns each shard's rows into the samples that `pack` stores, so that `tokenize` sees the same ones.

    `axes` is for `pack`, which writes the samples as they are: they then have their frames counted, and the
    pieces that their JSON lists. `wanted` is asked now and then whether to go on with a shard.
    """

    listing: CorpusListing
    axes: Axes | None = None
    wanted: Callable[[Source], bool] = lambda source: True

    def __call__(self, sources: Iterable[Source]) -> Iterator[Event]:
        loader = Loader(self.listing.origin)
        for source in sources:
            yield from self._read(source, loader)

    def _read(self, source: Source, loader: Loader) -> Iterator[Event]:
        yield ShardBegin(source)
        batch = self.listing.spool[source.name]
        rows = []
        pieces = 0
        asked = time.monotonic()
        for key, row in batch.rows.items():
            if time.monotonic() - asked > 1:
                if not self.wanted(source):
                    yield ShardAbort(None)
                    return
                asked = time.monotonic()
            packed = PackedRow(key, self.listing.version_of(row), pieces=batch.piece_keys.get(key, []))
            rows.append(packed)
            for event in self._samples(packed, row, loader):
                pieces += len(event.pieces) if isinstance(event, Sample) else 0
                yield event
        yield ShardEnd(source.size, tallies={PIECES_LISTED: pieces} if pieces else {}, rows=rows)

    def _samples(self, packed: PackedRow, row: Utterance, loader: Loader) -> Iterator[Sample | DroppedSample]:
        """Yield what comes of one row, and note the hash of its sound in `packed`."""
        key = packed.key
        pieces = [each.piece(own) for each, own in zip(row.pieces, packed.pieces, strict=True)]
        try:
            content = loader.load(row)
            sound = next(iter(content.members.values()), b"")
            if outlasts(sound, row.stated):
                pieces = [Piece(key, 0.0, row.stated, None, content.metadata)]
                content.metadata = {"recording": row.name}
            if pieces:
                faults = _faults_of(pieces, sound)
                yield from (self._dropped(row, each, error) for each, error in faults.items())
                pieces = [piece for piece in pieces if piece.key not in faults]
                if not pieces:
                    return
                content.metadata = {**content.metadata, PIECES: to_builtins(pieces)}
            for number, part in enumerate(content.more or [content]):
                ending = f"-{number}" if content.more else ""
                members = _members(part, None if key == row.name else row.name + ending)
                packed.sound = packed.sound or stored_hash(members)
                yield self._sample(key + ending, members, pieces)
        except DataError as error:
            for each in [piece.key for piece in pieces] or [key]:
                yield self._dropped(row, each, error)

    def _sample(self, key: str, members: dict[str, bytes], pieces: Sequence[Piece]) -> Sample:
        stored = {field: Member(f"{key}.{field}", 0, len(data), data) for field, data in members.items()}
        if self.axes is None:
            return Sample(key, 0, stored)
        return Sample(key, 0, stored, frames=self.axes.frames(members), pieces=pieces)

    def _dropped(self, row: Utterance, key: str, error: DataError) -> DroppedSample:
        return DroppedSample(
            Problem(error.code, self.listing.origin.shown(f"{row.place}: {error.detail}"), key)
        )


def _faults_of(pieces: Sequence[Piece], sound: bytes) -> dict[str, DataError]:
    """Find, by key, the pieces that do not lie in the recording, as far as its header tells."""
    shape = stated_shape(sound)
    if not shape:
        return {}
    faults = {}
    for piece in pieces:
        try:
            span_of(piece, *shape)
        except DataError as error:
            faults[piece.key] = error
    return faults


def _members(content: Content, original_key: str | None) -> dict[str, bytes]:
    """Give the sample one JSON. Where its row and a JSON file beside its recording differ, the row holds."""
    members = content.members
    metadata = content.metadata
    if not members:
        raise DataError("bad_row", "--drop-columns leaves it no recording")
    if "json" in members and (metadata or original_key is not None):
        document = fields.parse_json(members["json"].decode())
        beside = document if isinstance(document, dict) else {"text": document}
        if Utterance("", "", metadata).text is not None:
            beside = without_captions(beside)
        metadata = beside | {
            name: value for name, value in metadata.items() if name not in beside or value not in (None, "")
        }
    row_text = Utterance("", "", content.metadata).text if "txt" in members else None
    if row_text and row_text != members["txt"].decode().strip():  # under some names it would come second
        metadata = {**metadata, "text": metadata.get("text") or row_text}
    if original_key is not None:
        metadata = {**metadata, fields.ORIGINAL_KEY: original_key}
    return members | {"json": fields.json_bytes(metadata)} if metadata else members
