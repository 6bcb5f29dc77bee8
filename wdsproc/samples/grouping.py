"""Grouping a tar's members into samples, in two steps.

`group_adjacent_members` joins the members that follow each other under one key. `drop_incomplete_samples`
then drops the samples that damage has left without some member. A tar does not say which members a sample
should have, so a sample beside damage is compared with its intact neighbours.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from wdsproc.core.problems import Problem
from wdsproc.samples.events import DroppedSample, Event, Sample, ShardBegin
from wdsproc.tar.keys import DOCUMENT_NAME, split_name
from wdsproc.tar.scanner import Member, MemberState

_NEIGHBOURS = 4


def group_adjacent_members(items: Iterable[Member | Problem]) -> Iterator[Sample | Problem]:
    """Yield each run of members with one key as a sample, whole or not, and pass the problems on.

    A sample that lies beside damage is marked `near_damage`.
    """
    sample: Sample | None = None  # This sample is being gathered.
    first_sample: Sample | None = None
    # A member named like a README is junk, unless the next member has the same key. Until then it waits here.
    document: Sample | None = None
    after_damage = False
    for item in items:
        if isinstance(item, Problem):
            if item.is_damage:
                after_damage = True
                if sample:
                    sample.near_damage = True
            elif item.code == "long_padding" and sample and sample is not first_sample:
                # If the last sample lacks members, then the zeros at the tar's end have overwritten them.
                sample.near_damage = True
            yield item
            continue

        key_and_field = split_name(item.name)
        if key_and_field is None:
            yield _report_junk(item)
            continue
        key, field = key_and_field

        if document:
            if document.key == key:
                if sample:
                    yield sample
                sample = document
            else:
                yield from map(_report_junk, document.members.values())
            document = None

        if sample and sample.key == key:
            earlier = sample.members.get(field)
            if earlier is None:
                sample.members[field] = item
                after_damage = False
                continue
            if not after_damage:
                yield Problem("repeated_member", f"{item.name} is in the tar twice", key, item.offset)
                if item.size == earlier.size and item.data == earlier.data:
                    continue
            # The repeat begins another sample with the same key. Either of the two may be incomplete.
            sample.near_damage = True
            after_damage = True
        elif DOCUMENT_NAME.fullmatch(item.name, pos=key.rfind("/") + 1):
            document = Sample(key, item.offset, {field: item}, near_damage=after_damage)
            continue

        if sample:
            yield sample
        sample = Sample(key, item.offset, {field: item}, near_damage=after_damage)
        after_damage = False
        if first_sample is None:
            first_sample = sample

    if sample:
        yield sample
    if document:
        yield from map(_report_junk, document.members.values())


def drop_incomplete_samples(items: Iterable[Sample | Problem]) -> Iterator[Sample | DroppedSample | Problem]:
    """Drop the samples that damage has left incomplete, and report the keys that come back."""
    # A shard can have millions of samples, so only each key's hash is kept, and each set of fields once.
    fields_by_key_hash: dict[int, frozenset[str]] = {}
    field_sets: dict[frozenset[str], frozenset[str]] = {}
    # These are the fields of the latest intact samples.
    neighbours: deque[frozenset[str]] = deque(maxlen=_NEIGHBOURS)
    # Samples beside damage wait here, as long as no intact sample has shown the usual fields.
    waiting: list[Sample] = []
    for item in items:
        if isinstance(item, Problem):
            yield item
            continue
        fields = frozenset(item.members)
        fields = field_sets.setdefault(fields, fields)

        earlier_fields = fields_by_key_hash.get(hash(item.key))
        if earlier_fields is not None:
            yield _report_returning_key(item, fields, earlier_fields)
            if earlier_fields & fields:
                item.near_damage = True  # It may be no whole sample, but one member that was appended anew.
        fields_by_key_hash[hash(item.key)] = fields

        if not item.near_damage:
            neighbours.append(fields)
        if not waiting and not item.near_damage:
            yield judge_sample(item, fields)
            continue
        waiting.append(item)
        if neighbours:
            yield from _judge_samples(waiting, frozenset.intersection(*neighbours))
            waiting = []
        elif len(waiting) > _NEIGHBOURS:
            yield from _judge_samples(waiting, guess_usual_fields(waiting))
            waiting = []
    yield from _judge_samples(waiting, guess_usual_fields(waiting))


def judge_sample(sample: Sample, usual: frozenset[str] | None) -> Sample | DroppedSample:
    """Return the sample if it is whole, and else the reason for dropping it.

    `usual` is the fields that its neighbours have, or None if no sample shows what the fields should be.
    """
    for member in sample.members.values():
        if member.state in (MemberState.BROKEN, MemberState.OVERSIZED):
            code = "broken_member" if member.state is MemberState.BROKEN else "over_limit"
            return sample.drop(code, f"{member.name}: {member.state.value}")
    if not sample.near_damage:
        return sample
    if usual is None:
        detail = "it lies beside damage, and no sample shows what it should hold"
        return sample.drop("incomplete_sample", detail)
    missing = usual - sample.members.keys()
    if missing:
        detail = f"it lies beside damage and lacks {', '.join(sorted(missing))}"
        return sample.drop("incomplete_sample", detail)
    return sample


def drop_repeated_keys(events: Iterable[Event]) -> Iterator[Event]:
    """Drop each sample whose key an earlier sample of its shard has brought to this stage."""
    kept_key_hashes: set[int] = set()
    for event in events:
        if isinstance(event, ShardBegin):
            kept_key_hashes = set()
        elif isinstance(event, Sample):
            key_hash = hash(event.key)
            if key_hash in kept_key_hashes:
                event = event.drop("repeated_key", "an earlier sample with this key was kept")
            else:
                kept_key_hashes.add(key_hash)
        yield event


def guess_usual_fields(samples: list[Sample]) -> frozenset[str] | None:
    """Guess a whole sample's fields from samples that all lie beside damage: every field that any has.

    Return None if there is only a single member, which shows nothing.
    """
    if len(samples) == 1 and len(samples[0].members) == 1:
        return None
    return frozenset(field for sample in samples for field in sample.members)


def _judge_samples(samples: list[Sample], usual: frozenset[str] | None) -> Iterator[Sample | DroppedSample]:
    for sample in samples:
        yield judge_sample(sample, usual)


def _report_returning_key(sample: Sample, fields: frozenset[str], earlier_fields: frozenset[str]) -> Problem:
    """Describe a sample whose key came before: as a repeat if they share a field, and else as scattered."""
    if earlier_fields & fields:
        return Problem("repeated_key", "an earlier sample has the same key", sample.key, sample.offset)
    detail = f"its {', '.join(sorted(fields))} lies apart from its {', '.join(sorted(earlier_fields))}"
    return Problem("scattered_sample", detail, sample.key, sample.offset)


def _report_junk(member: Member) -> Problem:
    return Problem("junk_member", f"{member.name} belongs to no sample", offset=member.offset)
