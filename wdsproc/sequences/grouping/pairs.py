"""Put another sample of the same group before each sample, as its voice prompt.

The prompt comes from the sample's own shard if it can, since that costs nothing to read. Otherwise it comes
from the next shard that has any of the group, or from the one before. So only three shards' members are held
at once, even if one speaker has the whole corpus.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter

import xxhash

from wdsproc.sequences.grouping.members import LeftOutMember, Member, PlannedPassage
from wdsproc.sequences.rows import PassageLimits

_MAX_TRIES = 200  # Without a limit, a shard that is full of one jingle would take quadratic time.
_LENGTH = attrgetter("length")


def make_pairs(group: Iterable[Member], limits: PassageLimits) -> Iterator[PlannedPassage | LeftOutMember]:
    """Yield what becomes of each member of one group. The members must come shard by shard."""
    shards = (sorted(members, key=_LENGTH) for _, members in groupby(group, attrgetter("shard")))
    previous: list[Member] = []
    current = next(shards)
    for following in chain(shards, [[]]):
        for member in current:
            yield _pair_up(member, [current, following, previous], limits)
        previous = current
        current = following


def _pair_up(
    member: Member, pools: list[list[Member]], limits: PassageLimits
) -> PlannedPassage | LeftOutMember:
    """Take a prompt from the first pool that has one which fits. Each pool is sorted by length."""
    room = (limits.max_length or math.inf) - limits.overhead - member.length
    reason = "no_prompt"
    draw = xxhash.xxh3_64_intdigest(member.key)  # This is as good as random, and the same in every run.
    for pool in pools:
        short_enough = bisect_right(pool, room, key=_LENGTH)
        if any(other is not member for other in pool[short_enough : short_enough + 2]):
            reason = "too_long"
        for attempt in range(min(short_enough, _MAX_TRIES)):
            prompt = pool[(draw + attempt) % short_enough]
            if _is_other_sound(prompt, member) and _is_within_limits(prompt, member, limits):
                return PlannedPassage(members=[prompt, member], context=1)
    return LeftOutMember(member, reason)


def _is_other_sound(prompt: Member, member: Member) -> bool:
    """Tell whether the prompt is neither the sample nor a copy of it, from which a model would only copy."""
    is_copy = member.sound and prompt.sound == member.sound
    return prompt is not member and not is_copy


def _is_within_limits(prompt: Member, member: Member, limits: PassageLimits) -> bool:
    text_length = prompt.text_length + member.text_length
    speakers = len({prompt.speaker, member.speaker})
    return text_length <= (limits.max_text_length or math.inf) and speakers <= (limits.max_speakers or 2)
