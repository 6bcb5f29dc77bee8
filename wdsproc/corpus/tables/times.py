"""Working out what a table's start, end and channel mean, and giving each row the span that they name.

Such columns seldom say what they mean. SpeechBrain counts samples, most tables count seconds, and some give
the place in a longer recording from which their clips were cut already. So `infer_time_meaning` compares some
rows with the lengths of their recordings, and `apply_times` then applies the result to each row.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any, BinaryIO, NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables.manifests import SUM_DECIMALS
from wdsproc.corpus.tables.records import find_column
from wdsproc.corpus.tables.time_columns import (
    MILLISECONDS,
    SAMPLES,
    SECONDS,
    TimeColumns,
    parse_channel,
    parse_duration,
    parse_span,
    units_per_second,
)
from wdsproc.corpus.utterances import Utterance

_NAME_LIKE_AN_END = re.compile(r"(dur|end|len|stop|until)", re.IGNORECASE)
_SLACK_SECONDS = 0.1
_SLACKS_PER_SHORT_CLIP = 50  # For a short clip, the slack is at most a fiftieth of its length.
_DURATION_SLACK_SECONDS = 0.02
_SHORTEST_USUAL_SECONDS = 0.05
_SHARE_THAT_MUST_AGREE = 0.8  # A few bad rows must not change how a table is read.


class RecordingShape(NamedTuple):
    """What a recording's header says."""

    seconds: float
    rate: int
    channels: int


class TimeMeaning(NamedTuple):
    """How the time columns of a table are meant.

    Attributes:
        unit: What the start and the end count. If this is None, they cut nothing.
        selects_channel: True if the channel column chooses a channel, as the recordings have several.
        clips_are_cut: True if the first recordings are just as long as their spans, and so were cut already.
            A row's times then cut only a recording that they lie inside.
    """

    columns: TimeColumns
    unit: str | None
    selects_channel: bool
    clips_are_cut: bool

    @property
    def needs_shape(self) -> bool:
        """Whether `apply_times` needs the shape of each recording, which costs reading its header."""
        return self.clips_are_cut or self.unit == SAMPLES


class UnclearTimes(Exception):
    """The recordings do not show what the times mean. The message tells the user what to do."""


class _TimedRow(NamedTuple):
    """A row's times beside its recording's shape. Each method says what would hold in a given unit.

    `start` and `end` are as the table has them, and `duration` is in seconds.
    """

    start: float
    end: float | None
    duration: float | None
    shape: RecordingShape

    def start_seconds(self, unit: str) -> float:
        return self.start / units_per_second(unit, self.shape.rate)

    def length_seconds(self, unit: str) -> float:
        if self.end is not None:
            return (self.end - self.start) / units_per_second(unit, self.shape.rate)
        if self.duration:
            return self.duration
        return self.shape.seconds - self.start_seconds(unit)

    def is_as_long_as_recording(self, unit: str) -> bool:
        slack = min(_SLACK_SECONDS, self.shape.seconds / _SLACKS_PER_SHORT_CLIP)
        return abs(self.length_seconds(unit) - self.shape.seconds) <= slack

    def fits_in_recording(self, unit: str) -> bool:
        start = self.start_seconds(unit)
        end = start + self.length_seconds(unit)
        return start < self.shape.seconds and end <= self.shape.seconds + _SLACK_SECONDS

    def is_part_of_recording(self, unit: str) -> bool:
        is_shorter = self.length_seconds(unit) < self.shape.seconds - _SLACK_SECONDS
        return is_shorter and self.fits_in_recording(unit)

    def lies_in_another_recording(self, unit: str) -> bool:
        """Tell whether the span begins past the recording's end, and yet is about as long as that is."""
        is_about_as_long = self.length_seconds(unit) > self.shape.seconds / 2
        return is_about_as_long and self.start_seconds(unit) >= self.shape.seconds

    def agrees_with_duration(self, unit: str) -> bool:
        """Tell whether the start and the end alone give the length that the duration column states."""
        if self.duration is None:
            return False
        length = self._replace(duration=None).length_seconds(unit)
        return abs(length - self.duration) <= _DURATION_SLACK_SECONDS


def read_shape(file: str | BinaryIO) -> RecordingShape | None:
    """Read a recording's header. Return None if that fails: the recording is then rejected elsewhere."""
    import av

    with suppress(av.FFmpegError, OSError, IndexError, ValueError):
        if isinstance(file, str):
            file = open(file, "rb")  # noqa: SIM115
        with file, av.open(file, "r") as container:
            stream = container.streams.audio[0]
            if container.duration:
                seconds = container.duration / av.time_base
                return RecordingShape(seconds=seconds, rate=stream.rate, channels=stream.layout.nb_channels)
    return None


def lasts_throughout(piece: Utterance, shape: RecordingShape | None) -> bool:
    """Tell whether a piece lasts from its recording's start to the end."""
    if piece.start:
        return False
    if piece.end is None:
        return True
    return shape is not None and piece.end >= shape.seconds - _SLACK_SECONDS


def infer_time_meaning(
    columns: TimeColumns, rows: Sequence[tuple[Mapping[str, Any], RecordingShape | None]]
) -> TimeMeaning:
    """Work out what the columns mean, from pairs of a row and the shape of its recording.

    Raise UnclearTimes if the rows leave that in doubt.
    """
    readable = [(row, shape) for row, shape in rows if shape]
    selects_channel = any(
        parse_channel(row, columns) is not None and shape.channels > 1 for row, shape in readable
    )
    timed_rows = []
    for row, shape in readable:
        with suppress(DataError):
            span = parse_span(row, columns)
            if span:
                start, end = span
                duration = parse_duration(row, columns, shape.rate)
                timed_rows.append(_TimedRow(start=start, end=end, duration=duration, shape=shape))
    if not timed_rows:
        return TimeMeaning(columns, unit=None, selects_channel=selects_channel, clips_are_cut=False)

    possible_units = _possible_units(columns, timed_rows)
    for candidate in possible_units:
        if all(timed_row.is_as_long_as_recording(candidate) for timed_row in timed_rows):
            return TimeMeaning(columns, unit=candidate, selects_channel=selects_channel, clips_are_cut=True)

    unit = _choose_unit(columns, timed_rows, possible_units)
    if unit and not columns.end and not columns.duration:
        # Each piece would run to its recording's end, which is wrong if the end has a name that is not known.
        first_row, _ = readable[0]
        for name in first_row:
            if _NAME_LIKE_AN_END.match(name):
                raise UnclearTimes(
                    f"{columns.start} has no end, unless that is in {name}: call that column end or duration"
                )
    return TimeMeaning(columns, unit=unit, selects_channel=selects_channel, clips_are_cut=False)


def _possible_units(columns: TimeColumns, rows: Sequence[_TimedRow]) -> list[str]:
    """Return the unit that the columns' names state, or else all that the numbers allow."""
    if columns.unit:
        return [columns.unit]
    for row in rows:
        for time in (row.start, row.end):
            if time is not None and not float(time).is_integer():
                return [SECONDS]
    return [SECONDS, MILLISECONDS, SAMPLES]


def _choose_unit(
    columns: TimeColumns, rows: Sequence[_TimedRow], possible_units: Sequence[str]
) -> str | None:
    """Return the unit in which the spans cut their recordings, or None if they lie in other recordings."""

    def holds_for_most_rows(condition: Callable[[_TimedRow, str], bool], unit: str) -> bool:
        agreeing_rows = [row for row in rows if condition(row, unit)]
        return len(agreeing_rows) >= _SHARE_THAT_MUST_AGREE * len(rows)

    if len(possible_units) == 1:
        if holds_for_most_rows(_TimedRow.lies_in_another_recording, possible_units[0]):
            return None
        return possible_units[0]

    fitting = [unit for unit in possible_units if holds_for_most_rows(_TimedRow.fits_in_recording, unit)]
    if SECONDS in fitting:
        return SECONDS
    # Any span fits if its unit is small enough, so the usual piece must also be long enough to be a sound.
    plausible = []
    for unit in fitting:
        if median(row.length_seconds(unit) for row in rows) >= _SHORTEST_USUAL_SECONDS:
            plausible.append(unit)
    confirmed = [unit for unit in plausible if holds_for_most_rows(_TimedRow.agrees_with_duration, unit)]
    if not confirmed and SAMPLES in plausible and find_column([columns.end or ""], "stop"):
        return SAMPLES  # SpeechBrain calls its columns `start` and `stop`, and counts samples.
    candidates = confirmed or plausible
    if len(candidates) == 1:
        return candidates[0]
    names = " and ".join(name for name in (columns.start, columns.end) if name)
    raise UnclearTimes(
        f"the recordings do not show whether {names} count seconds, milliseconds or samples. Call them "
        "start_seconds and end_seconds, start_ms and end_ms, or start_sample and end_sample, in the table or "
        "with --columns. If the recordings are cut already, leave them out with --drop-columns"
    )


def apply_times(
    meaning: TimeMeaning, utterance: Utterance, row: Mapping[str, Any], shape: RecordingShape | None
) -> None:
    """Give the utterance the span and the channel that its row names, unless it has them already.

    `shape` is used only if `meaning.needs_shape`. A bad cell gives the utterance a fault.
    """
    channel = parse_channel(row, meaning.columns)
    if meaning.selects_channel and channel is not None and utterance.channel is None:
        utterance.channel = (channel,)
    if meaning.unit is None or utterance.start is not None:
        return
    try:
        span = parse_span(row, meaning.columns)
    except DataError as error:
        utterance.fault = error.detail
        return
    if span is None:
        return
    start, end = span
    rate = shape.rate if shape else 0
    duration = parse_duration(row, meaning.columns, rate)
    if meaning.clips_are_cut:
        if shape is None:
            return
        timed_row = _TimedRow(start=start, end=end, duration=duration, shape=shape)
        if not timed_row.is_part_of_recording(meaning.unit):
            return
    per_second = units_per_second(meaning.unit, rate)
    if not per_second:
        utterance.fault = "its times count samples, and its recording states no rate"
        return
    utterance.start = start / per_second
    if end is not None:
        utterance.end = end / per_second
    elif duration:
        utterance.end = round(utterance.start + duration, SUM_DECIMALS)
