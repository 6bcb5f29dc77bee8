"""Judging samples by what they hold, with no codec in view. `check` and `repair` share this."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from wdsproc.audio.decoding import read_member
from wdsproc.audio.destinations import Nowhere
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.folder.card import find_datasets_warnings
from wdsproc.samples import fields
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardEnd
from wdsproc.tar.headers import BLOCK

FieldSet = frozenset[str]
"""The fields that one sample has."""
_BATCH_BYTES = 1 << 20
# Latin-1 stands for every code page of one byte a character. In the last three, a character's second byte
# can be a backslash, which would break a JSON that is read as Latin-1.
_OTHER_ENCODINGS = ("latin-1", "utf-16-le", "utf-16-be", "cp932", "gb18030", "big5")


def find_member_problems(sample: Sample) -> Iterator[Problem]:
    """Decode or parse each member of a sample, and yield its errors and warnings."""
    for field, member in sample.members.items():
        try:
            yield from _read_in_any_encoding(sample, field)
        except DataError as error:
            # A recording that wdsproc cannot tokenize may well be intact, so that is only a warning here.
            tolerated = error.code == "unsupported_audio"
            yield Problem(error.code, error.detail, key=sample.key, offset=member.offset, tolerated=tolerated)
        else:
            yield from find_datasets_warnings(sample.key, field, member)


def _read_in_any_encoding(sample: Sample, field: str) -> list[Problem]:
    """Read a member and return its warnings. Text is at fault only if no `--encoding` would make it whole.

    What the text says is not used, so it does not matter which of the encodings is the true one.
    """
    extension = fields.extension(field)
    try:
        return read_member(sample, field, as_audio=extension in fields.AUDIO, into=Nowhere())
    except DataError:
        if extension in fields.JSON or extension in fields.TEXT:
            for encoding in _OTHER_ENCODINGS:
                with suppress(DataError):
                    return read_member(sample, field, as_audio=False, encoding=encoding)
        raise


def inspect_samples(events: Iterable[Event], threads: int) -> Iterator[Event]:
    """Yield the events in order, each sample followed by the problems of its members.

    The decoders release the GIL, so threads help. Each thread takes a batch of events at a time.
    """
    if threads < 2:
        yield from _inspect_in_this_thread(events)
        return
    with ThreadPoolExecutor(threads) as executor:
        submitted: deque[Future[list[Event]]] = deque()
        batch: list[Event] = []
        batch_bytes = 0
        for event in events:
            batch.append(event)
            if isinstance(event, Sample):
                batch_bytes += sum(member.size + BLOCK for member in event.members.values())
            else:
                batch_bytes += BLOCK
            ends_attempt = isinstance(event, (ShardEnd, ShardAbort))
            if ends_attempt or batch_bytes > _BATCH_BYTES:
                # The generator does its work when the thread makes a list of it.
                submitted.append(executor.submit(list, _inspect_in_this_thread(batch)))
                batch = []
                batch_bytes = 0
            max_submitted = 0 if ends_attempt else threads
            while len(submitted) > max_submitted:
                yield from submitted.popleft().result()


def _inspect_in_this_thread(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        if isinstance(event, Sample):
            yield from find_member_problems(event)


def find_common_fields(sample_counts: Mapping[FieldSet, int], share: float = 0.5) -> FieldSet:
    """Return the fields that more than `share` of the samples have, from the count of each set of fields."""
    samples_with_field: Counter[str] = Counter()
    for field_set, samples in sample_counts.items():
        for field in field_set:
            samples_with_field[field] += samples
    threshold = share * sum(sample_counts.values())
    return frozenset(field for field, samples in samples_with_field.items() if samples > threshold)


def find_missing_audio(sample_counts: Mapping[FieldSet, int]) -> dict[FieldSet, str]:
    """Return a message for each set of fields that lacks a recording which the shard's other samples have.

    Recordings are compared by the stems of their fields, so that `flac` in place of `wav` is no fault.
    """
    audio_stems: dict[FieldSet, FieldSet] = {}
    samples_by_stems: Counter[FieldSet] = Counter()
    for field_set, samples in sample_counts.items():
        stems = frozenset(map(fields.stem, fields.find_audio_fields(field_set)))
        audio_stems[field_set] = stems
        if stems:
            samples_by_stems[stems] += samples
    if not samples_by_stems:
        return {}
    usual_stems = find_common_fields(samples_by_stems)
    messages = {}
    for field_set, stems in audio_stems.items():
        # A recording under another name, as dots in a file name give, is not a missing one.
        if not stems or stems < usual_stems:
            patterns = sorted(stem + "*" for stem in usual_stems - stems if stem)
            missing = " and ".join(patterns) or "audio"
            present = ", ".join(sorted(field_set))
            messages[field_set] = f"it has no {missing} like the shard's other samples, only {present}"
    return messages
