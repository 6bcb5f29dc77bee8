"""Join the samples of one conversation, in the order in which they were spoken.

A conversation that is too long for one passage is cut between turns. Each later passage begins with the turn
before it as context, if that fits. So every turn bears a loss exactly once:

    turns       1 2 3 4 5 6 7
    passages    1 2 3
                   (3)4 5
                       (5)6 7
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from wdsproc.core.errors import UsageError
from wdsproc.sequences.grouping.members import Grouping, Member, PlannedPassage
from wdsproc.sequences.rows import PassageLimits

_DIGITS = re.compile(rb"(\d+)")
_PADDED_DIGITS = 20


def make_sort_key(key: bytes) -> bytes:
    """Pad the numbers in a sample's key, so that `a-9` sorts before `a-10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(_PADDED_DIGITS), key)


@dataclass
class _OpenPassage:
    """A passage to which turns are still being added, with its totals so far."""

    limits: PassageLimits
    members: list[Member] = field(default_factory=list)
    context: int = 0
    length: int = 0
    text_length: int = 0
    speakers: set[bytes] = field(default_factory=set)

    def has_room_for(self, member: Member) -> bool:
        limits = self.limits
        return (
            limits.overhead + self.length + member.length <= (limits.max_length or math.inf)
            and self.text_length + member.text_length <= (limits.max_text_length or math.inf)
            and len(self.speakers | {member.speaker}) <= (limits.max_speakers or math.inf)
        )

    def add(self, member: Member) -> None:
        self.members.append(member)
        self.length += member.length
        self.text_length += member.text_length
        self.speakers.add(member.speaker)


def join_turns(
    turns: Iterable[Member], limits: PassageLimits, grouping: Grouping
) -> Iterator[PlannedPassage]:
    """Yield the passages of one conversation. Its turns must be sorted, and each must fit by itself."""
    order_check = _OrderCheck(grouping)
    passage = _OpenPassage(limits)
    for member in turns:
        order_check.add(member)
        if not passage.has_room_for(member):
            yield PlannedPassage(passage.members, passage.context)
            last_turn = passage.members[-1]
            passage = _OpenPassage(limits, context=1)
            passage.add(last_turn)
            if not passage.has_room_for(member):
                passage = _OpenPassage(limits)
        passage.add(member)
    order_check.finish()
    yield PlannedPassage(passage.members, passage.context)


class _OrderCheck:
    """Refuses a conversation unless sorting by turn, start and key surely gives the order of speaking."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._previous: Member | None = None
        self._first_turn_by_speaker: dict[bytes, Member] = {}
        self._first_turn_by_recording: dict[bytes, Member] = {}
        self._has_times = False
        # These are for a run of turns that only their keys put in order.
        self._differing_places: set[int] = set()
        self._unordered: tuple[Member, Member] | None = None

    def add(self, member: Member) -> None:
        previous = self._previous
        self._previous = member
        if member.turn is None and member.recording:
            self._require_one_clock(member)
        if previous is None:
            return
        if (member.turn is None) != (previous.turn is None):
            self._refuse(previous, member, "only one of them has a `turn`")
        if member.turn == previous.turn and member.start_field != previous.start_field:
            name = member.start_field or previous.start_field
            self._refuse(previous, member, f"only one of them has a `{name}`")

        if (member.turn, member.start) != (previous.turn, previous.start):
            self._has_times = True
            self._differing_places.clear()
        elif not self._keys_count_up(previous, member):
            if member.turn is not None:
                self._refuse(previous, member, "they have the same `turn`")
            # Two people may begin at once. But if all turns do, as in files that are cut, that is no time.
            if not member.recording:
                self._unordered = self._unordered or (previous, member)

    def finish(self) -> None:
        if self._unordered and not self._has_times:
            self._refuse(
                *self._unordered, "they have no times, and their keys differ in more than one number"
            )

    def _require_one_clock(self, piece: Member) -> None:
        """Refuse pieces whose times may count from the starts of different recordings."""
        other = self._first_turn_by_recording.setdefault(piece.recording, piece)
        if other.shard != piece.shard:
            self._refuse(other, piece, "they are cut from two recordings of one name, in different shards")
        # The two sides of a call may be two recordings with one clock. One speaker in two shows two clocks.
        other = self._first_turn_by_speaker.setdefault(piece.speaker, piece)
        if other.recording != piece.recording:
            self._refuse(other, piece, "they count their times from the starts of different recordings")

    def _keys_count_up(self, previous: Member, member: Member) -> bool:
        """Tell whether the run's keys differ in nothing but one number, as `call7-1` and `call7-2` do."""
        # Splitting at a group puts the digits at the odd places.
        previous_parts = _DIGITS.split(make_sort_key(previous.key))
        parts = _DIGITS.split(make_sort_key(member.key))
        if parts[::2] != previous_parts[::2] or parts == previous_parts:
            return False
        for place in range(1, len(parts), 2):
            if parts[place] != previous_parts[place]:
                self._differing_places.add(place)
        return len(self._differing_places) == 1

    def _refuse(self, one: Member, other: Member, cause: str) -> NoReturn:
        raise UsageError(
            f"{self._grouping.flag} cannot tell whether {one.name} or {other.name} comes first, as {cause}. "
            "Choose another field, or use --metadata to give every sample a conversation and a `turn` in it"
        )
