"""Cutting rows into shards, and reading them into samples."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec import to_builtins

from wdsproc.audio.cutting import span_of
from wdsproc.audio.recordings import outlasts, stated_shape
from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.corpus.rows import Content, Row
from wdsproc.folder.streams import Axes
from wdsproc.packing.keys import Keys
from wdsproc.samples import fields
from wdsproc.samples.events import Dropped, Piece, Sample
from wdsproc.samples.fields import ORIGINAL_KEY, json_bytes
from wdsproc.samples.pieces import PIECES
from wdsproc.tar.scanner import Member

DEFAULT_SAMPLES = 1000
DEFAULT_BYTES = 10**9
_TAR_BYTES_PER_SAMPLE = 2048  # two headers and their padding


@dataclass(frozen=True)
class ShardSize:
    """A shard ends at whichever limit it reaches first."""

    samples: int | None
    bytes: int | None

    @classmethod
    def of(cls, samples: int | None, size: int | None) -> "ShardSize":
        if any(limit is not None and limit < 1 for limit in (samples, size)):
            raise UsageError("--shard-samples and --shard-bytes must be 1 or more")
        return cls(samples, size) if samples or size else cls(DEFAULT_SAMPLES, DEFAULT_BYTES)

    def holds(self, samples: int, size: int) -> bool:
        return samples <= (self.samples or samples) and size <= (self.bytes or size)


@dataclass
class Batch:
    """One shard's rows by key, and the keys of the pieces of those that have any."""

    name: str
    rows: dict[str, Row] = field(default_factory=dict)
    piece_keys: dict[str, list[str]] = field(default_factory=dict)
    size: int = 0

    def add(self, key: str, row: Row, piece_keys: list[str]) -> None:
        self.rows[key] = row
        self.size += row.size or 0
        if piece_keys:
            self.piece_keys[key] = piece_keys

    def has_room_for(self, row: Row, limit: ShardSize) -> bool:
        samples = len(self.rows) + 1
        return limit.holds(samples, self.size + (row.size or 0) + _TAR_BYTES_PER_SAMPLE * samples)


def cut(rows: Iterable[Row], limit: ShardSize, keys: Keys, taken: Collection[str] = ()) -> Iterator[Batch]:
    """Cut each split's rows into shards, which get the lowest numbers whose names are not `taken`.

    A bad row has a place too, so that mending it later changes only that shard.
    """
    batches: dict[str, Batch] = {}
    names: dict[str, Iterator[str]] = {}
    for row in rows:
        if row.split not in batches:
            names[row.split] = _free_names(row.split, taken)
            batches[row.split] = Batch(next(names[row.split]))
        elif not batches[row.split].has_room_for(row, limit):
            yield batches[row.split]
            batches[row.split] = Batch(next(names[row.split]))
        key = keys.take(row.split, row.name)
        batches[row.split].add(key, row, keys.take_for_pieces(row, key))
    yield from batches.values()


def _free_names(split: str, taken: Collection[str]) -> Iterator[str]:
    names = (posixpath.join(split, f"{number:06d}") for number in count())
    return (name for name in names if name not in taken)


def to_samples(
    key: str, row: Row, piece_keys: Sequence[str], axes: Axes, shown: Callable[[str], str]
) -> Iterator[Sample | Dropped]:
    """A sample's `pieces` are those that its JSON lists."""
    pieces = [each.piece(own) for each, own in zip(row.pieces, piece_keys, strict=True)]

    def dropped(key: str, error: DataError) -> Dropped:
        return Dropped(Problem(error.code, shown(f"{row.place}: {error.detail}"), key))

    try:
        content = row.load()
        sound, kept = next(iter(content.members.values()), b""), []
        if outlasts(sound, row.stated):
            pieces, content.metadata = (
                [Piece(key, 0.0, row.stated, None, content.metadata)],
                {"recording": row.name},
            )
        shape = stated_shape(sound) if pieces else None
        for piece in pieces:
            try:
                if shape:
                    span_of(piece, *shape)
                kept.append(piece)
            except DataError as error:
                yield dropped(piece.key, error)
        if pieces and not kept:
            return
        if pieces := kept:
            content.metadata = {**content.metadata, PIECES: to_builtins(kept)}
        for number, part in enumerate(content.more or [content]):
            own, name = (f"{each}-{number}" if content.more else each for each in (key, row.name))
            members = _members(part, None if own == name else name)
            sample = Sample(own, 0, {}, frames=axes.frames(members), pieces=kept)
            sample.members = {f: Member(f"{own}.{f}", 0, len(data), data) for f, data in members.items()}
            yield sample
    except DataError as error:
        yield from (dropped(each, error) for each in [piece.key for piece in pieces] or [key])


def _members(content: Content, original: str | None) -> dict[str, bytes]:
    members, metadata = content.members, content.metadata
    if "json" in members and (metadata or original is not None):
        document = fields.parse_json(members["json"].decode())
        metadata = metadata | (document if isinstance(document, dict) else {"text": document})
    if original is not None:
        metadata = {**metadata, ORIGINAL_KEY: original}
    if not members:
        raise DataError("bad_row", "--drop-columns leaves it no recording")
    return members | {"json": json_bytes(metadata)} if metadata else members
