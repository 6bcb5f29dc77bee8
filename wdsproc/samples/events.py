"""What flows through a pipeline.

A bad transfer or checksum shows only after samples have flowed. So each attempt at a shard is
`ShardBegin`, then samples, dropped samples and problems, then `ShardEnd` or `ShardAbort`.
Only `ShardEnd` publishes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from wdsproc.core.errors import DataError
from wdsproc.core.problems import FILTERED, Problem
from wdsproc.storage.sources import Source
from wdsproc.tar.scanner import Member

# Tallies. The first is followed by a field of the JSON, and counts the samples that have it.
WITH_FIELD, ROWS_USED, ROWS_UNUSED, PIECES_LISTED = "with ", "rows used", "rows unused", "pieces"
VAD_DROPPED_MS = "milliseconds dropped by vad"
WARNED = "warned "  # followed by a code


class Clip(NamedTuple):
    """One recording. `wave` is mono float32 `[samples]`, or None once it is no longer needed."""

    wave: Any
    samples: int
    rate: int
    channels: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


class Piece(Struct, omit_defaults=True):
    """Part of a recording, in seconds. Without an `end` it goes to the recording's. Channels count from 0."""

    key: str
    start: float
    end: float | None = None
    channel: tuple[int, ...] | None = None
    json: dict[str, Any] = {}

    def described(self) -> dict[str, Any]:
        mix = self.channel
        channel = {"channel": mix[0] if len(mix) == 1 else list(mix)} if mix else {}
        return {**self.json, "start": self.start, "end": self.end, **channel}


class PackedRow(Struct, omit_defaults=True, gc=False):
    """A row of a corpus, as its shard records it.

    `version` is a hash of the row's cells and of its files' sizes and times. `sound` is its stored hash.
    A rejected row has no `sound`. `pieces` has the keys of a recording's pieces.
    """

    key: str
    version: str | None = None
    sound: str | None = None
    pieces: list[str] = []


@dataclass(slots=True)
class Sample:
    """`members`, `clips`, `parsed` and `arrays` are all by field, as are the `levels`.

    A receipt counts the `remarks`. A recording to be cut has `pieces`, and each of those `cut_from`.
    `row` names the row of `--metadata` that it took, and `piece_rows` those that single pieces took, by key.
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times quicker to load than a slot at a time, by name."""
        return Sample, _SLOTS(self)

    def drop(self, code: str, detail: str) -> "DroppedSample":
        return DroppedSample(Problem(code, detail, self.key, self.offset), tuple(self.members))


_SLOTS = attrgetter(*Sample.__slots__)


@dataclass(frozen=True)
class DroppedSample:
    """A sample that is left out, and why."""

    problem: Problem
    fields: tuple[str, ...] = ()

    @property
    def filtered(self) -> bool:
        return self.problem.code in FILTERED


@dataclass(frozen=True)
class ShardBegin:
    source: Source


@dataclass(frozen=True)
class ShardEnd:
    """What was read. `xxh3` is its hash, if that was asked for. Stages add to the `tallies`.

    A shard of a corpus has the `rows` that it stands for.
    """

    size: int | None
    stamp: str | None = None
    xxh3: str | None = None
    tallies: dict[str, int] = field(default_factory=dict)
    rows: Sequence[PackedRow] = ()


@dataclass(frozen=True)
class ShardAbort:
    """Forget this attempt. Without a `problem`, another rank has taken the shard."""

    problem: Problem | None
    final: bool = True


Event = ShardBegin | Sample | DroppedSample | Problem | ShardEnd | ShardAbort


def problem_of(event: Event) -> Problem | None:
    problem = event.problem if isinstance(event, (DroppedSample, ShardAbort)) else event
    return problem if isinstance(problem, Problem) else None


def each_sample(events: Iterable[Event], change: Callable[[Sample], None]) -> Iterator[Event]:
    """Apply `change` to every sample. Bad data drops that sample; any other exception is a bug."""
    for event in events:
        if isinstance(event, Sample):
            try:
                change(event)
            except DataError as error:
                event = event.drop(error.code, error.detail)
        yield event
