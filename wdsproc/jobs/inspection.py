"""Judging samples for what they hold, with no model in view. `check` and `repair` share this."""

from collections import Counter
from collections.abc import Iterator, Mapping

from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.decoding import read_member
from wdsproc.shards.events import Sample

Shape = frozenset[str]
"""The fields of a sample."""


def member_problems(sample: Sample) -> Iterator[Problem]:
    for field, member in sample.members.items():
        try:
            warning = read_member(sample, field, fields.extension(field) in fields.AUDIO, keep_wave=False)
        except DataError as error:
            yield Problem(error.code, error.detail, sample.key, member.offset)
        else:
            if warning:
                yield warning


def common_fields(shapes: Mapping[Shape, int]) -> Shape:
    """Those that more than half of the samples have."""
    counts: Counter[str] = Counter()
    for shape, samples in shapes.items():
        counts.update(dict.fromkeys(shape, samples))
    return frozenset(field for field, samples in counts.items() if 2 * samples > sum(shapes.values()))


def missing_audio(shapes: Mapping[Shape, int]) -> dict[Shape, str]:
    """For each shape that lacks a recording which the shard's other samples have, what it lacks."""
    stems = {
        shape: frozenset(fields.stem(field) for field in shape if fields.extension(field) in fields.AUDIO)
        for shape in shapes
    }
    with_audio: Counter[Shape] = Counter()
    for shape, samples in shapes.items():
        if stems[shape]:
            with_audio[stems[shape]] += samples
    usual, lacking = common_fields(with_audio), {}
    for shape in shapes if with_audio else ():
        # A recording under another name, as dots in a file name give, is not a missing one.
        if not stems[shape] or stems[shape] < usual:
            wanted = " and ".join(sorted(stem + "*" for stem in usual - stems[shape] if stem)) or "audio"
            lacking[shape] = (
                f"it has no {wanted} like the shard's other samples, only {', '.join(sorted(shape))}"
            )
    return lacking
