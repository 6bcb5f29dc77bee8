"""The pipeline stage that reads a corpus's own files, where a job over shards has `ShardReader`."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import to_builtins

from wdsproc.audio.cutting import find_piece_span
from wdsproc.audio.recordings import is_longer_than, read_stated_shape
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.reading.content import Content
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder.contents import hash_stored_sound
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

_ASK_SECONDS = 1


@dataclass(frozen=True)
class CorpusReader:
    """Turns each shard's rows into the samples that `pack` stores, so that `tokenize` sees the same ones.

    Attributes:
        axes: Given by `pack`, which writes the samples as they are. Each sample then has the frames of its
            arrays counted, and carries the pieces that its JSON lists.
        wanted: Asked about once a second whether to go on with a shard, which another rank may have taken.
    """

    listing: CorpusListing
    axes: Axes | None = None
    wanted: Callable[[Source], bool] = lambda source: True

    def __call__(self, sources: Iterable[Source]) -> Iterator[Event]:
        loader = Loader(self.listing.corpus)
        for source in sources:
            yield from self._read_shard(source, loader)

    def _read_shard(self, source: Source, loader: Loader) -> Iterator[Event]:
        """Yield the events of one shard. Its end has a record of each row, by which a rerun sees changes."""
        yield ShardBegin(source)
        batch = self.listing.batches[source.name]
        packed_rows = []
        piece_count = 0
        last_asked = time.monotonic()
        for key, row in batch.rows.items():
            if time.monotonic() - last_asked > _ASK_SECONDS:
                if not self.wanted(source):
                    yield ShardAbort(None)
                    return
                last_asked = time.monotonic()
            packed_row = PackedRow(key, self.listing.version_of(row), pieces=batch.piece_keys.get(key, []))
            packed_rows.append(packed_row)
            for event in self._read_row(packed_row, row, loader):
                if isinstance(event, Sample):
                    piece_count += len(event.pieces)
                yield event
        tallies = {PIECES_LISTED: piece_count} if piece_count else {}
        yield ShardEnd(source.size, tallies=tallies, rows=packed_rows)

    def _read_row(
        self, packed_row: PackedRow, row: Utterance, loader: Loader
    ) -> Iterator[Sample | DroppedSample]:
        """Yield the samples of one row, or their rejections, and note the sound's hash in `packed_row`."""
        key = packed_row.key
        pieces = [
            utterance.to_piece(piece_key)
            for utterance, piece_key in zip(row.pieces, packed_row.pieces, strict=True)
        ]
        try:
            content = loader.load(row)
            recording = next(iter(content.members.values()), b"")  # The recording is the first member.
            if is_longer_than(recording, row.stated_duration):
                # The row states a shorter length, so it stands for only the start of its recording.
                pieces = [Piece(key, start=0.0, end=row.stated_duration, json=content.metadata)]
                content.metadata = {"recording": row.name}
            if pieces:
                faults = _find_misplaced_pieces(pieces, recording)
                for piece_key, fault in faults.items():
                    yield self._reject(row, piece_key, fault)
                pieces = [piece for piece in pieces if piece.key not in faults]
                if not pieces:
                    return
                content.metadata = {**content.metadata, PIECES: to_builtins(pieces)}
            # A row that turns out to hold several samples gives them numbered keys.
            for number, part in enumerate(content.inner_samples or [content]):
                suffix = f"-{number}" if content.inner_samples else ""
                original_key = None if key == row.name else row.name + suffix
                members = _make_members(part, original_key)
                if not packed_row.sound:
                    packed_row.sound = hash_stored_sound(members)
                yield self._make_sample(key + suffix, members, pieces)
        except DataError as error:
            rejected_keys = [piece.key for piece in pieces] or [key]
            for rejected_key in rejected_keys:
                yield self._reject(row, rejected_key, error)

    def _make_sample(self, key: str, data_by_field: dict[str, bytes], pieces: Sequence[Piece]) -> Sample:
        """Make a sample as a tar's reader would. All offsets are 0, since no tar holds it."""
        members = {
            field: Member(f"{key}.{field}", 0, len(data), data) for field, data in data_by_field.items()
        }
        if self.axes is None:
            return Sample(key, 0, members)
        return Sample(key, 0, members, frames=self.axes.count_frames(data_by_field), pieces=pieces)

    def _reject(self, row: Utterance, key: str, error: DataError) -> DroppedSample:
        detail = self.listing.corpus.with_given_path(f"{row.place}: {error.detail}")
        return DroppedSample(Problem(error.code, detail, key))


def _find_misplaced_pieces(pieces: Sequence[Piece], recording: bytes) -> dict[str, DataError]:
    """Find, by key, the pieces that do not lie in the recording, as far as its header tells."""
    shape = read_stated_shape(recording)
    if not shape:
        return {}
    faults = {}
    for piece in pieces:
        try:
            find_piece_span(piece, *shape)
        except DataError as error:
            faults[piece.key] = error
    return faults


def _make_members(content: Content, original_key: str | None) -> dict[str, bytes]:
    """Return a sample's members by field, with one JSON member for all that is known of the sample.

    `original_key` is the row's own name, if the sample could not have that as its key.
    """
    members = content.members
    metadata = content.metadata
    if not members:
        raise DataError("bad_row", "--drop-columns leaves it no recording")
    if "json" in members and (metadata or original_key is not None):
        metadata = _merge_with_json_file(metadata, members["json"])
    if "txt" in members:
        # The row's caption wins over a text file, but under some names the file would be found before it.
        row_text = Utterance("", "", content.metadata).text
        if row_text and row_text != members["txt"].decode().strip():
            metadata = {**metadata, "text": metadata.get("text") or row_text}
    if original_key is not None:
        metadata = {**metadata, fields.ORIGINAL_KEY: original_key}
    if not metadata:
        return members
    return members | {"json": fields.json_bytes(metadata)}


def _merge_with_json_file(row_metadata: dict[str, Any], json_file: bytes) -> dict[str, Any]:
    """Merge a row's cells with the JSON file beside its recording. Where the two differ, the row wins.

    An empty cell does not replace a value of the file. A row with a caption replaces all the file's captions.
    """
    document = fields.parse_json(json_file.decode())
    file_metadata = document if isinstance(document, dict) else {"text": document}
    if Utterance("", "", row_metadata).text is not None:
        file_metadata = without_captions(file_metadata)
    merged = dict(file_metadata)
    for name, value in row_metadata.items():
        if name not in file_metadata or value not in (None, ""):
            merged[name] = value
    return merged
