"""The sample, and the other events that flow through a pipeline.

A bad transfer or checksum shows only after samples have flowed. So each attempt at a shard is a series of
events: `ShardBegin`, then samples, dropped samples and problems, and last `ShardEnd` or `ShardAbort`.
A shard's output is published only at `ShardEnd`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from wdsproc.core.errors import DataError
from wdsproc.core.problems import FILTERED, Problem
from wdsproc.samples.channels import merge_channel_seconds
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member

if TYPE_CHECKING:
    from wdsproc.samples.arrays import PackedTokens

# These are the names of the counts in `ShardEnd.tallies`, which the shard's receipt keeps.
WITH_FIELD = "with "  # A field of the JSON follows, and the count is of the samples that have that field.
ROWS_USED = "rows used"  # This and the next count rows of the side table.
ROWS_UNUSED = "rows unused"
PIECES_LISTED = "pieces"
VAD_DROPPED_MS = "milliseconds dropped by vad"
WARNED = "warned "  # A problem code follows.


class Clip(NamedTuple):
    """The decoded sound of one recording or piece.

    Attributes:
        wave: The mono sound in float32 `[samples]`, or None once it is no longer needed.
        samples: The length of the sound, which stays known after `wave` is gone.
        rate: The number of samples in a second.
        channels: How many channels the file had before they were mixed.
    """

    wave: Any
    samples: int
    rate: int
    channels: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


class Piece(Struct, omit_defaults=True):
    """A part that is to be cut from a recording, and that becomes a sample of its own.

    Attributes:
        key: The key of that sample.
        start: Where the piece begins, in seconds.
        end: Where the piece ends, in seconds, or None for the end of the recording.
        channel: The channels to mix, counted from 0, or None for all of them.
        json: The piece's metadata.
    """

    key: str
    start: float
    end: float | None = None
    channel: tuple[int, ...] | None = None
    json: dict[str, Any] = {}

    def to_metadata(self) -> dict[str, Any]:
        """Return the piece's whole JSON: its metadata, its times, and its channel if it has one."""
        metadata = {**self.json, "start": self.start, "end": self.end}
        if self.channel and len(self.channel) == 1:
            metadata["channel"] = self.channel[0]
        elif self.channel:
            metadata["channel"] = list(self.channel)
        return metadata


class PackedRow(Struct, omit_defaults=True, gc=False):
    """A row of a corpus, as the shard that holds it records it.

    Attributes:
        key: The key of the row's sample.
        version: A hash of the row's cells, and of its files' sizes and times.
        sound: The stored hash of the row's sound, or None if the row was rejected.
        pieces: The keys of the recording's pieces.
    """

    key: str
    version: str | None = None
    sound: str | None = None
    pieces: list[str] = []


class TableLookups(Struct, frozen=True):
    """The `names` that a shard has looked up in a shared side table, and a `digest` of the rows found."""

    names: list[str]
    digest: str


@dataclass(slots=True)
class Sample:
    """The members that share one key, and all that the stages learn about them.

    Attributes:
        key: The name that the members share, without their fields.
        offset: Where the first member lies in the uncompressed source tar.
        members: The members, by field.
        near_damage: Whether the sample lies beside damage in its tar, and so may lack members.
        clips: The decoded recordings, by field.
        parsed: The parsed JSON and text members, by field.
        arrays: The arrays that are to be written as new members, by field.
        frames: The number of frames of each stream, by field.
        remarks: Words for what happened to the sample, such as `without_caption`. The receipt counts them.
        pieces: The pieces into which the sample's recording is still to be cut.
        cut_from: For a sample that was cut from a recording, that recording's key and the place in it.
        levels: What `measure_levels` gives for each clip, by field.
        row: The identity of the side table's row that the sample took.
        piece_rows: The identities of the rows that single pieces took, by the piece's key.
        channels_apart: Whether each clip is one channel of a recording, named as `samples/channels.py` says.
        kept_tokens: Each codec's tokens for the clips that an earlier run has encoded, by the clip's field.
    """

    key: str
    offset: int
    members: dict[str, Member]
    near_damage: bool = False
    clips: dict[str, Clip] = field(default_factory=dict)
    parsed: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)
    frames: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    pieces: Sequence[Piece] = ()
    cut_from: dict[str, Any] | None = None
    levels: dict[str, dict[str, Any]] | None = None
    row: str | None = None
    piece_rows: dict[str, str] = field(default_factory=dict)
    channels_apart: bool = False
    kept_tokens: dict[str, list["PackedTokens"]] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """Return the length of all the sample's recordings. The channels of one recording count once."""
        seconds_by_field = {name: clip.seconds for name, clip in self.clips.items()}
        if self.channels_apart:
            seconds_by_field = merge_channel_seconds(seconds_by_field)
        return sum(seconds_by_field.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the sample as a tuple of values, which loads several times faster than slots by name."""
        return Sample, _get_slot_values(self)

    def drop(self, code: str, detail: str) -> "DroppedSample":
        """Return the event that takes this sample's place when the sample is left out."""
        problem = Problem(code, detail, key=self.key, offset=self.offset)
        return DroppedSample(problem, fields=tuple(self.members))


_get_slot_values = attrgetter(*Sample.__slots__)


@dataclass(frozen=True)
class DroppedSample:
    """A sample that is left out. `problem` says why, and `fields` are the fields that it had."""

    problem: Problem
    fields: tuple[str, ...] = ()

    @property
    def filtered(self) -> bool:
        """Tell whether the sample was left out by the user's choice, rather than rejected as bad."""
        return self.problem.code in FILTERED


@dataclass(frozen=True)
class ShardBegin:
    """The start of an attempt at a shard."""

    source: Source


@dataclass(frozen=True)
class ShardEnd:
    """The end of an attempt that has read the whole shard.

    Attributes:
        size: The size of the source that was read, in bytes.
        stamp: The stamp of the source that was read.
        xxh3: The hash of the source, if that was asked for.
        tallies: Counts for the receipt, by name, to which the stages add.
        rows: The rows of the corpus that the shard stands for, if it is made of a corpus.
        lookups: What the shard has asked of the side table, if all shards share one.
    """

    size: int | None
    stamp: str | None = None
    xxh3: str | None = None
    tallies: dict[str, int] = field(default_factory=dict)
    rows: Sequence[PackedRow] = ()
    lookups: TableLookups | None = None


@dataclass(frozen=True)
class ShardAbort:
    """The end of an attempt that has failed, so that all of its events must be forgotten.

    Attributes:
        problem: What went wrong, or None if another rank has taken the shard.
        final: Whether this was the last attempt.
    """

    problem: Problem | None
    final: bool = True


Event = ShardBegin | Sample | DroppedSample | Problem | ShardEnd | ShardAbort


def get_problem(event: Event) -> Problem | None:
    """Return the problem that the event is or carries, if any."""
    if isinstance(event, (DroppedSample, ShardAbort)):
        return event.problem
    if isinstance(event, Problem):
        return event
    return None


def apply_to_samples(events: Iterable[Event], change: Callable[[Sample], None]) -> Iterator[Event]:
    """Apply `change` to every sample. A DataError drops that sample; any other exception is a bug."""
    for event in events:
        if isinstance(event, Sample):
            try:
                change(event)
            except DataError as error:
                event = event.drop(error.code, error.detail)
        yield event
