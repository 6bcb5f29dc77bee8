"""The columns by which a table's rows may name parts of their recordings: a start, an end and a channel.

Such columns do not say what they mean. SpeechBrain counts samples, most tables count seconds, and some give
the place in a longer recording from which their clips were cut already. The recordings themselves tell.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any, BinaryIO, NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.corpus.tables import find_column
from wdsproc.corpus.utterances import Utterance

SECONDS, MILLISECONDS, SAMPLES = "seconds", "milliseconds", "samples"
_ENDINGS = {
    **dict.fromkeys(("", "_time")),
    **dict.fromkeys(("_s", "_sec", "_secs", "_second", "_seconds", "(s)", "(sec)", "(seconds)"), SECONDS),
    **dict.fromkeys(("_ms", "_time_ms", "(ms)"), MILLISECONDS),
    **dict.fromkeys(("_sample", "_samples"), SAMPLES),
}
_STARTS = {f"{word}{ending}": unit for word in ("start", "begin") for ending, unit in _ENDINGS.items()}
_ENDS = {f"{word}{ending}": unit for word in ("end", "stop") for ending, unit in _ENDINGS.items()}
_DURATIONS = {f"{word}{ending}": unit for word in ("duration", "dur") for ending, unit in _ENDINGS.items()}
_LIKE_AN_END = re.compile(r"(dur|end|len|stop|until)", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_SLACK_SECONDS = 0.1
_SHORTEST_SECONDS = 0.05
_MAX_ROWS = 0.8  # a few bad rows must not change how a table is read


class RecordingShape(NamedTuple):
    """What a recording's header says."""

    seconds: float
    rate: int
    channels: int


class TimeColumns(NamedTuple):
    """`unit` is None where their names do not give it."""

    start: str | None
    end: str | None
    unit: str | None
    duration: str | None
    channel: str | None


class TimeReading(NamedTuple):
    """How a table's times are meant. Without a `unit` they do not cut.

    If the first recordings `are_cut` already, a row's times cut only a recording that they lie inside.
    """

    columns: TimeColumns
    unit: str | None
    takes_channel: bool
    are_cut: bool

    @property
    def needs_header(self) -> bool:
        return self.are_cut or self.unit == SAMPLES


class UnclearTimes(Exception):
    """The recordings do not show what the times mean. The message says what to do."""


def read_header(file: str | BinaryIO) -> RecordingShape | None:
    """Read a recording's header. Return None if that fails: the recording is then rejected elsewhere."""
    import av

    with (
        suppress(av.FFmpegError, OSError, IndexError, ValueError),
        open(file, "rb") if isinstance(file, str) else file as opened,
        av.open(opened, "r") as container,
    ):
        stream = container.streams.audio[0]
        if container.duration:
            return RecordingShape(container.duration / av.time_base, stream.rate, stream.layout.nb_channels)
    return None


def time_columns(row: Mapping[str, Any]) -> TimeColumns | None:
    end = find_column(row, *_ENDS)
    start = find_column(row, *_STARTS) or (end and find_column(row, "offset"))
    channel = find_column(row, "channel")
    if not (start or end or channel):
        return None
    units = (unit for name, unit in (_STARTS | _ENDS).items() if unit and find_column(row, name))
    return TimeColumns(start, end, next(units, None), find_column(row, *_DURATIONS), channel)


def with_ends(kept: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Give the `kept` cells of a row back its end or duration, so that dropping those changes no span."""
    if len(kept) == len(values) or not find_column(kept, "offset", *_STARTS):
        return kept
    ends = filter(None, (find_column(values, *_ENDS), find_column(values, *_DURATIONS)))
    return kept | {column: values[column] for column in ends}


def lasts_throughout(piece: Utterance, shape: RecordingShape | None) -> bool:
    reaches_end = piece.end is None or (shape is not None and piece.end >= shape.seconds - _SLACK_SECONDS)
    return not piece.start and reaches_end


def settle_reading(
    columns: TimeColumns, rows: Sequence[tuple[Mapping[str, Any], RecordingShape | None]]
) -> TimeReading:
    """Work out what the columns mean, from some rows and the shapes of their recordings."""
    known = [(row, shape) for row, shape in rows if shape]
    takes_channel = any(_channel(row, columns) is not None and shape.channels > 1 for row, shape in known)
    spans = []
    for row, shape in known:
        with suppress(DataError):
            span = _span(row, columns)
            if span:
                spans.append((span, shape, _duration(row, columns, shape.rate)))
    if not spans:
        return TimeReading(columns, None, takes_channel, are_cut=False)
    units = _possible_units(columns, spans)
    whole = next((unit for unit in units if all(_is_whole_clip(unit, *each) for each in spans)), None)
    unit = whole or _unit_of(columns, spans, units)
    if unit and not (whole or columns.end or columns.duration):
        unread = next(filter(_LIKE_AN_END.match, known[0][0]), None)
        if unread:
            raise UnclearTimes(
                f"{columns.start} has no end, unless that is in {unread}: call that column end or duration"
            )
    return TimeReading(columns, unit, takes_channel, are_cut=whole is not None)


def cut_by(
    reading: TimeReading, utterance: Utterance, row: Mapping[str, Any], shape: RecordingShape | None
) -> None:
    """Give the utterance the span and channel that its row names, unless it has them. See `needs_header`."""
    channel = _channel(row, reading.columns)
    if reading.takes_channel and channel is not None and utterance.channel is None:
        utterance.channel = (channel,)
    if reading.unit is None or utterance.start is not None:
        return
    try:
        span = _span(row, reading.columns)
    except DataError as error:
        utterance.fault = error.detail
        return
    if span is None:
        return
    rate = shape.rate if shape else 0
    duration = _duration(row, reading.columns, rate)
    if reading.are_cut and not (shape and _is_a_part(reading.unit, span, shape, duration)):
        return
    per_second = _per_second(reading.unit, rate)
    if not per_second:
        utterance.fault = "its times count samples, and its recording states no rate"
        return
    start, end = span
    utterance.start = start / per_second
    if end is not None:
        utterance.end = end / per_second
    elif duration:
        utterance.end = round(utterance.start + duration, 9)


_Span = tuple[float, float | None]
_Evidence = Sequence[tuple[_Span, RecordingShape, float | None]]


def _possible_units(columns: TimeColumns, spans: _Evidence) -> list[str]:
    if columns.unit:
        return [columns.unit]
    are_whole = all(float(value).is_integer() for span, _, _ in spans for value in span if value is not None)
    return [SECONDS, MILLISECONDS, SAMPLES] if are_whole else [SECONDS]


def _unit_of(columns: TimeColumns, spans: _Evidence, units: Sequence[str]) -> str | None:
    """Return the unit in which the spans cut their recordings, or None if they lie in other ones."""

    def most(holds: Any, unit: str) -> bool:
        return sum(holds(unit, *each) for each in spans) >= _MAX_ROWS * len(spans)

    fitting = [unit for unit in units if most(_fits, unit)]
    if len(units) == 1:
        # Times that mostly begin past the end of their files are those of another, longer recording.
        return None if most(_begins_outside, units[0]) else units[0]
    if SECONDS in fitting:
        return SECONDS
    fitting = [
        unit for unit in fitting if median(_length(unit, *each) for each in spans) >= _SHORTEST_SECONDS
    ]
    agreeing = [unit for unit in fitting if most(_has_its_duration, unit)]
    if SAMPLES in fitting and find_column([columns.end or ""], "stop"):  # as SpeechBrain writes them
        agreeing = agreeing or [SAMPLES]
    if len(agreeing or fitting) == 1:
        return (agreeing or fitting)[0]
    names = " and ".join(filter(None, (columns.start, columns.end)))
    raise UnclearTimes(
        f"the recordings do not show whether {names} count seconds, milliseconds or samples. Call them "
        "start_seconds and end_seconds, start_ms and end_ms, or start_sample and end_sample, in the table or "
        "with --columns. If the recordings are cut already, leave them out with --drop-columns"
    )


def _per_second(unit: str | None, rate: int) -> int:
    return {SECONDS: 1, MILLISECONDS: 1000}.get(unit or "", rate)


def _length(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> float:
    start, end = span
    per_second = _per_second(unit, shape.rate)
    if end is None:
        return duration or shape.seconds - start / per_second
    return (end - start) / per_second


def _is_whole_clip(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> bool:
    slack = min(_SLACK_SECONDS, shape.seconds / 50)
    return abs(_length(unit, span, shape, duration) - shape.seconds) <= slack


def _fits(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> bool:
    start = span[0] / _per_second(unit, shape.rate)
    return (
        start < shape.seconds
        and start + _length(unit, span, shape, duration) <= shape.seconds + _SLACK_SECONDS
    )


def _is_a_part(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> bool:
    is_shorter = _length(unit, span, shape, duration) < shape.seconds - _SLACK_SECONDS
    return is_shorter and _fits(unit, span, shape, duration)


def _begins_outside(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> bool:
    is_about_as_long = _length(unit, span, shape, duration) > shape.seconds / 2
    return is_about_as_long and span[0] / _per_second(unit, shape.rate) >= shape.seconds


def _has_its_duration(unit: str, span: _Span, shape: RecordingShape, duration: float | None) -> bool:
    return duration is not None and abs(_length(unit, span, shape, None) - duration) <= 0.02


def _span(row: Mapping[str, Any], columns: TimeColumns) -> _Span | None:
    """Return the row's start and end as they are written. Raise DataError if one is no number."""
    values = []
    for column in (columns.start, columns.end):
        cell = row.get(column or "")
        number = _number(cell)
        if number is None and cell not in (None, ""):
            raise DataError("bad_row", f"its {column} is {cell!r}, which is no time")
        values.append(number)
    start, end = values
    if start is None and end is None:
        return None
    lacks_end = row.get(columns.end or "") == "" and not row.get(columns.duration or "")
    if lacks_end or (start is None and columns.start):
        raise DataError("bad_row", f"its {columns.end if lacks_end else columns.start} is empty")
    return start or 0.0, None if end == -1 else end


def _duration(row: Mapping[str, Any], columns: TimeColumns, rate: int) -> float | None:
    """Return the row's duration in seconds, which it is in unless its column's name says otherwise."""
    number = _number(row.get(columns.duration or ""))
    named = (
        unit for name, unit in _DURATIONS.items() if unit and find_column([columns.duration or ""], name)
    )
    per_second = _per_second(next(named, SECONDS), rate)
    return number / per_second if number and per_second else None


def _number(cell: Any) -> float | None:
    """Read `1.5`, `1,5` or `00:01:02.5`."""
    if isinstance(cell, bool) or not isinstance(cell, (str, int, float)):
        return None
    text = str(cell).strip()
    clock = _CLOCK.fullmatch(text)
    if clock:
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # a thousand and more, or one and a bit
        return None
    with suppress(ValueError):
        number = float(text.replace(",", "."))
        return number if math.isfinite(number) else None
    return None


def _channel(row: Mapping[str, Any], columns: TimeColumns) -> int | None:
    """Anything but a small number, or a telephone's side A or B, names a broadcaster or the like."""
    text = str(row.get(columns.channel or "")).removesuffix(".0")
    if text in ("A", "B"):
        return "AB".index(text)
    return int(text) if re.fullmatch(r"[0-9]{1,2}", text) else None
