"""The setting that says how samples are grouped, and what is noted of each sample for that."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.folder.filtering import hash_sound
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.samples.comparing import Incomparable, read_number
from wdsproc.samples.metadata import get_nonblank_value, get_speaker, name_group
from wdsproc.sequences.rows import SampleSize

START_FIELDS = ("start", "start_time", "begin_time", "offset", "start_time_ms")
TURN_FIELDS = ("turn", "turn_index", "turn_id")


class Member(Struct, array_like=True, gc=False):
    """What grouping knows of a usable sample. Text is kept as bytes, as a key need not be valid Unicode.

    Attributes:
        number: The sample's number in its shard's tar.
        group: The value that it shares with its group. It is empty if the sample has none.
        sound: A hash of its sound, or 0 if that is not known.
        recording: The recording that it was cut from, if it is a piece.
        start: When it begins, in any unit.
        start_field: The name of the field that gives `start`.
        turn: Its number in its conversation.
        shard: The place of its shard among those that are grouped, which `planner.py` fills in.
    """

    number: int
    key: bytes
    group: bytes
    length: int
    text_length: int
    speaker: bytes
    sound: int = 0
    recording: bytes = b""
    start: float | None = None
    start_field: str | None = None
    turn: float | None = None
    shard: int = 0

    @property
    def name(self) -> str:
        return self.key.decode(errors="surrogatepass")


class PlannedPassage(NamedTuple):
    """The members of a passage in order. The first `context` of them bear no loss."""

    members: list[Member]
    context: int


class LeftOutMember(NamedTuple):
    """A member that no passage can have. `reason` is a key of `LEFT_OUT_REASONS`."""

    member: Member
    reason: str


@dataclass(frozen=True)
class Grouping:
    """`--turns-of FIELD` if `is_turns`, and else `--prompt-from FIELD`."""

    field: str
    is_turns: bool

    @classmethod
    def from_options(cls, prompt_from: str | None, turns_of: str | None) -> "Grouping | None":
        if prompt_from is not None and turns_of is not None:
            raise UsageError("--prompt-from and --turns-of each decide what is in a row: give only one")
        field = turns_of if prompt_from is None else prompt_from
        if field is None:
            return None
        if not isinstance(field, str) or not field.strip():
            raise UsageError(f"--prompt-from and --turns-of take a field, such as speaker, not {field!r}")
        return cls(field=field.strip(), is_turns=turns_of is not None)

    @property
    def flag(self) -> str:
        """The option as the user has given it, for messages."""
        if self.is_turns:
            return f"--turns-of {self.field}"
        return f"--prompt-from {self.field}"

    def describe(self, number: int, row: IndexRow, sample: StoredSample, size: SampleSize) -> Member:
        """Note what is needed of the sample that has this number in its shard."""
        metadata = sample.metadata()
        group = get_nonblank_value(metadata, self.field)
        if isinstance(group, (list, dict)):
            raise UsageError(
                f"{self.flag} needs one value for each sample, but {sample.key} has a list or an object: "
                "leave such samples out with --where"
            )
        member = Member(
            number=number,
            key=sample.key.encode(errors="surrogatepass"),
            group=_encode_label(group),
            length=size.length,
            text_length=size.text_length,
            speaker=_encode_label(get_speaker(metadata)),
        )
        if self.is_turns:
            member.recording = _encode_label(row.piece.key if row.piece else None)
            member.start_field = self._find_field(metadata, START_FIELDS)
            member.start = self._read_number(metadata, member.start_field, sample.key)
            member.turn = self._read_number(metadata, self._find_field(metadata, TURN_FIELDS), sample.key)
        else:
            member.sound = hash_sound(row)
        return member

    def _find_field(self, metadata: Any, names: tuple[str, ...]) -> str | None:
        """Return the first of these names that the JSON has, apart from the one that names the group."""
        for name in names:
            if name != self.field and get_nonblank_value(metadata, name) is not None:
                return name
        return None

    def _read_number(self, metadata: Any, name: str | None, key: str) -> float | None:
        """Return a field as a number. It may be text, as the cells of a table are."""
        if name is None:
            return None
        value = get_nonblank_value(metadata, name)
        with suppress(Incomparable, TypeError, OverflowError):
            number = float(read_number(value) if isinstance(value, str) else value)
            if not math.isnan(number):
                return number
        raise UsageError(
            f"{self.flag} cannot put {key} in order, as its {name} is {value!r:.60}, which is no number: "
            "correct it with --metadata"
        )


def _encode_label(label: Any) -> bytes:
    """Return the name of a label's group as bytes, which are empty for None."""
    if label is None:
        return b""
    return name_group(label).encode(errors="surrogatepass")
