"""Judging samples for what they hold, with no model in view. `check` and `repair` share this."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from wdsproc.audio.decoding import read_member
from wdsproc.audio.destinations import Nowhere
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.folder.card import for_datasets
from wdsproc.samples import fields
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardEnd
from wdsproc.tar.headers import BLOCK

Shape = frozenset[str]
"""The fields of a sample."""
_BATCH_BYTES = 1 << 20
# Latin-1 stands for every code page of one byte a character. In the last three, a character's second byte
# can be a backslash, which would break a JSON that is read as Latin-1.
_OTHER_ENCODINGS = ("latin-1", "utf-16-le", "utf-16-be", "cp932", "gb18030", "big5")


def member_problems(sample: Sample) -> Iterator[Problem]:
    for field, member in sample.members.items():
        try:
            yield from _read_in_any_encoding(sample, field)
        except DataError as error:
            yield Problem(
                error.code, error.detail, sample.key, member.offset, error.code == "unsupported_audio"
            )
        else:
            yield from for_datasets(sample.key, field, member)


def _read_in_any_encoding(sample: Sample, field: str) -> list[Problem]:
    """Read a member and return its warnings. Text is at fault only if no `--encoding` would make it whole.

    What the text says is not used, so it does not matter which of the encodings is the true one.
    """
    kind = fields.extension(field)
    try:
        return read_member(sample, field, as_audio=kind in fields.AUDIO, into=Nowhere())
    except DataError:
        if kind in fields.JSON or kind in fields.TEXT:
            for encoding in _OTHER_ENCODINGS:
                with suppress(DataError):
                    return read_member(sample, field, as_audio=False, encoding=encoding)
        raise


def with_member_problems(events: Iterable[Event], threads: int) -> Iterator[Event]:
    """Follow each sample by its members' problems. The decoders release the GIL, so threads help."""
    if threads < 2:
        yield from _inspected(events)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[list[Event]]] = deque()
        batch: list[Event] = []
        size = 0
        for event in events:
            batch.append(event)
            size += (
                sum(m.size + BLOCK for m in event.members.values()) if isinstance(event, Sample) else BLOCK
            )
            last = isinstance(event, (ShardEnd, ShardAbort))
            if last or size > _BATCH_BYTES:
                pending.append(pool.submit(list, _inspected(batch)))
                batch, size = [], 0
            while len(pending) > (0 if last else threads):
                yield from pending.popleft().result()


def _inspected(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        if isinstance(event, Sample):
            yield from member_problems(event)


def common_fields(shapes: Mapping[Shape, int], share: float = 0.5) -> Shape:
    """Those that more than `share` of the samples have."""
    counts: Counter[str] = Counter()
    for shape, samples in shapes.items():
        counts.update(dict.fromkeys(shape, samples))
    return frozenset(field for field, samples in counts.items() if samples > share * sum(shapes.values()))


def missing_audio(shapes: Mapping[Shape, int]) -> dict[Shape, str]:
    """For each shape that lacks a recording which the shard's other samples have, what it lacks."""
    stems = {shape: frozenset(map(fields.stem, fields.audio_among(shape))) for shape in shapes}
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
