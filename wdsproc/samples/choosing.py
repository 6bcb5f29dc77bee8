"""The measures of a sample's sound, and the stages that apply `--where`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.captions import captions_of, main_caption, recording_name
from wdsproc.samples.events import WITH_FIELD, DroppedSample, Event, Sample, ShardBegin, ShardEnd, each_sample
from wdsproc.samples.expression import Expression
from wdsproc.samples.selection import Selection

_FULL_SCALE = 0.999
_FLOOR = 1e-10  # digital silence is at -200 dB
_ROW = 4096
_FIELDS_OF_PIECES = frozenset({"recording", "start", "end"})


def levels_of(wave: np.ndarray) -> dict[str, Any]:
    """Of the mono sound as decoded, for the index."""
    peak, whole = max(float(wave.max()), -float(wave.min())), len(wave) - len(wave) % _ROW
    rows, rest = wave[:whole].reshape(-1, _ROW), wave[whole:]
    energy = float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64)) + float(rest @ rest)
    loud = (
        np.count_nonzero(wave >= _FULL_SCALE) + np.count_nonzero(wave <= -_FULL_SCALE)
        if peak >= _FULL_SCALE
        else 0
    )
    return {
        "peak_db": _decibels(peak),
        "rms_db": _decibels(math.sqrt(energy / len(wave))),
        "clipped": float(f"{loud / len(wave):.3g}"),
        "xxh3": xxhash.xxh3_64_hexdigest(np.ascontiguousarray(wave).data),
    }


def chars_per_second(caption: str, seconds: float) -> float:
    """Measure how fast the caption is spoken, without the spaces at its ends."""
    return round(len(caption.strip()) / seconds, 2)


def fields_present(sample: Sample, where: Expression, selection: Selection) -> list[str]:
    """Name the condition's fields that the sample has, once for each of its pieces. Raises DataError."""
    if sample.pieces:
        return [name for piece in sample.pieces for name in where.present(piece.described())]
    names = set(where.present(fields.metadata_of(sample.members, selection.encoding)))
    if selection.cut:
        names |= where.fields & _FIELDS_OF_PIECES
    return list(names)


def choose_by_metadata(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Leave out, before anything is decoded, the samples and pieces that no measure could save."""
    if selection.where is None:
        yield from events
        return
    where = Expression(selection.where)
    present: Counter[str] = Counter()
    for event in events:
        if isinstance(event, ShardBegin):
            present.clear()
        elif isinstance(event, ShardEnd):
            event.tallies.update({WITH_FIELD + name: present[name] for name in sorted(where.fields)})
        if not isinstance(event, Sample):
            yield event
            continue
        with suppress(DataError):  # the decoder rejects a JSON that does not parse
            present.update(fields_present(event, where, selection))
        if event.pieces:
            yield from _choose_pieces(event, where)
        else:
            yield _choose_whole(event, where, selection)


def _choose_pieces(recording: Sample, where: Expression) -> Iterator[Event]:
    kept = []
    for piece in recording.pieces:
        reason = _why_left_out(where, piece.described())
        if reason:
            yield DroppedSample(Problem(reason.code, reason.detail, piece.key, recording.offset))
        else:
            kept.append(piece)
    recording.pieces = kept
    if kept:
        yield recording


def _choose_whole(sample: Sample, where: Expression, selection: Selection) -> Event:
    if selection.cut and where.fields & _FIELDS_OF_PIECES:
        return sample  # only its pieces can be asked
    try:
        metadata = fields.metadata_of(sample.members, selection.encoding)
    except DataError:
        return sample  # the decoder rejects it
    reason = _why_left_out(where, metadata)
    return sample.drop(reason.code, reason.detail) if reason else sample


def _why_left_out(where: Expression, metadata: Any) -> DataError | None:
    """Return the reason for which this JSON alone leaves its sample out, if it does."""
    try:
        if where(metadata, None) is False:
            return DataError("not_chosen", "by its metadata")
    except DataError as error:
        return error
    return None


def measure_and_choose(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """A sample with several recordings is kept if each of them passes."""
    where = None if selection.where is None else Expression(selection.where)

    def change(sample: Sample) -> None:
        sample.levels = {field: levels_of(clip.wave) for field, clip in sample.clips.items()}
        if where is None:
            return
        for field, clip in sample.clips.items():
            captions = captions_of(sample.parsed, selection.caption_fields, recording_name(field))
            speed = chars_per_second(main_caption(captions), clip.seconds)
            measures = {**sample.levels[field], "seconds": clip.seconds, "chars_per_second": speed}
            if not where(sample.parsed.get(fields.json_field(sample.parsed)), measures):
                raise DataError("not_chosen", _described(field, measures, where.measures))

    return each_sample(events, change)


def _described(field: str, measures: Mapping[str, Any], names: Iterable[str]) -> str:
    shown = ", ".join(f"{name} {measures[name]:g}" for name in sorted(names))
    return f"{field} has {shown}" if shown else "by its metadata"


def _decibels(amplitude: float) -> float:
    return round(20 * math.log10(max(amplitude, _FLOOR)), 2) + 0.0
