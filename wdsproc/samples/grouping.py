"""From members to samples."""

from collections import deque
from collections.abc import Iterable, Iterator

from wdsproc.core.problems import Problem
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardBegin
from wdsproc.tar.keys import DOCUMENT_NAME, split_name
from wdsproc.tar.scanner import Member, State

_NEIGHBOURS = 4


def adjacent_members(items: Iterable[Member | Problem]) -> Iterator[Sample | Problem]:
    """Each run of members with one key, whole or not. Those beside damage are marked `near_damage`."""
    sample: Sample | None = None
    document: Sample | None = None  # a README, unless the next member shows it to be a sample's
    first: Sample | None = None
    after_damage = False
    for item in items:
        if isinstance(item, Problem):
            if item.is_damage:
                after_damage = True
                if sample:
                    sample.near_damage = True
            elif item.code == "long_padding" and sample and sample is not first:
                sample.near_damage = True  # if it is a half, the zeros were members once
            yield item
            continue
        parts = split_name(item.name)
        if parts is None:
            yield _junk(item)
            continue
        key, field = parts
        if document and document.key == key:
            if sample:
                yield sample
            sample = document
        elif document:
            yield from map(_junk, document.members.values())
        document = None
        if sample and sample.key == key:
            earlier = sample.members.get(field)
            if earlier is None:
                sample.members[field] = item
                after_damage = False
                continue
            if not after_damage:
                yield Problem("repeated_member", f"{item.name} is in the tar twice", key, item.offset)
                if (earlier.size, earlier.data) == (item.size, item.data):
                    continue
            sample.near_damage = after_damage = True
        elif DOCUMENT_NAME.fullmatch(item.name, key.rfind("/") + 1):
            document = Sample(key, item.offset, {field: item}, after_damage)
            continue
        if sample:
            yield sample
        sample, after_damage = Sample(key, item.offset, {field: item}, after_damage), False
        first = first or sample
    if sample:
        yield sample
    if document:
        yield from map(_junk, document.members.values())


def whole_samples(items: Iterable[Sample | Problem]) -> Iterator[Sample | DroppedSample | Problem]:
    """Drop the samples that damage has left incomplete, and report keys that come back."""
    seen: dict[int, frozenset[str]] = {}
    shapes: dict[frozenset[str], frozenset[str]] = {}  # one copy of each set of fields
    neighbours: deque[frozenset[str]] = deque(maxlen=_NEIGHBOURS)
    waiting: list[Sample] = []  # beside damage, before any intact sample has shown the usual fields
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        fields = frozenset(item.members)
        fields = shapes.setdefault(fields, fields)
        earlier = seen.get(hash(item.key))
        if earlier is not None and earlier & fields:
            yield Problem("repeated_key", "an earlier sample has the same key", item.key, item.offset)
            item.near_damage = True  # it may be one member that was appended anew
        elif earlier is not None:
            detail = f"its {', '.join(sorted(fields))} lies apart from its {', '.join(sorted(earlier))}"
            yield Problem("scattered_sample", detail, item.key, item.offset)
        seen[hash(item.key)] = fields
        if not item.near_damage:
            neighbours.append(fields)
        if not neighbours and len(waiting) < _NEIGHBOURS:
            waiting.append(item)
            continue
        if waiting or item.near_damage:
            usual = frozenset.intersection(*neighbours) if neighbours else all_fields([*waiting, item])
            yield from (judge_sample(sample, usual) for sample in [*waiting, item])
            waiting = []
        else:
            yield judge_sample(item, fields)
    yield from (judge_sample(sample, all_fields(waiting)) for sample in waiting)


def judge_sample(sample: Sample, usual: frozenset[str] | None) -> Sample | DroppedSample:
    """The sample if it is whole. `usual` is its neighbours' fields, or None if nothing shows them."""
    for member in sample.members.values():
        if member.state in (State.BROKEN, State.OVERSIZED):
            code = "broken_member" if member.state is State.BROKEN else "over_limit"
            return sample.drop(code, f"{member.name}: {member.state.value}")
    if sample.near_damage and usual is None:
        return sample.drop(
            "incomplete_sample", "it lies beside damage, and no sample shows what it should hold"
        )
    if sample.near_damage and usual and (missing := usual - sample.members.keys()):
        return sample.drop(
            "incomplete_sample", f"it lies beside damage and lacks {', '.join(sorted(missing))}"
        )
    return sample


def first_copies(events: Iterable[Event]) -> Iterator[Event]:
    """Of the samples that share a key, keep the first that got this far."""
    kept: set[int] = set()
    for event in events:
        if isinstance(event, ShardBegin):
            kept = set()
        elif isinstance(event, Sample) and hash(event.key) in kept:
            event = event.drop("repeated_key", "an earlier sample with this key was kept")
        elif isinstance(event, Sample):
            kept.add(hash(event.key))
        yield event


def all_fields(samples: list[Sample]) -> frozenset[str] | None:
    """The best guess at a whole sample's fields when all lie beside damage. One member shows nothing."""
    if len(samples) == 1 and len(samples[0].members) == 1:
        return None
    return frozenset(field for sample in samples for field in sample.members)


def _junk(member: Member) -> Problem:
    return Problem("junk_member", f"{member.name} belongs to no sample", offset=member.offset)
