"""The measures of a sample's sound, and the two stages that apply `--where`.

`choose_by_metadata` runs before decoding, and leaves out what the JSON alone rules out. `measure_and_choose`
runs after decoding, and settles the rest with the measures.
"""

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
from wdsproc.samples.captions import find_recording_captions, main_caption, recording_name
from wdsproc.samples.events import (
    WITH_FIELD,
    DroppedSample,
    Event,
    Sample,
    ShardBegin,
    ShardEnd,
    apply_to_samples,
)
from wdsproc.samples.expression import CAPTION, KEY, Expression
from wdsproc.samples.selection import Selection

_FULL_SCALE = 0.999
_MIN_AMPLITUDE = 1e-10  # This puts digital silence at -200 dB.
_SAMPLES_PER_SUM = 4096
# A piece's JSON gets these fields when the piece is cut.
_FIELDS_OF_PIECES = frozenset({"recording", "start", "end"})


def measure_levels(wave: np.ndarray) -> dict[str, Any]:
    """Return what the index records of a clip's decoded sound, which is float32 `[samples]`.

    That is its peak and RMS levels, the share of its samples that are clipped, and a hash of the sound.
    """
    peak = max(float(wave.max()), -float(wave.min()))

    # Short rows are summed in float32, which is fast, and their sums in float64, which keeps the precision.
    rows_end = len(wave) - len(wave) % _SAMPLES_PER_SUM
    rows = wave[:rows_end].reshape(-1, _SAMPLES_PER_SUM)
    rest = wave[rows_end:]
    row_energies = np.einsum("ij,ij->i", rows, rows)
    energy = float(row_energies.sum(dtype=np.float64)) + float(rest @ rest)

    clipped_count = 0
    if peak >= _FULL_SCALE:
        clipped_count = int(np.count_nonzero(wave >= _FULL_SCALE) + np.count_nonzero(wave <= -_FULL_SCALE))
    return {
        "peak_db": _to_decibels(peak),
        "rms_db": _to_decibels(math.sqrt(energy / len(wave))),
        "clipped": float(f"{clipped_count / len(wave):.3g}"),  # Three significant digits are kept.
        "xxh3": xxhash.xxh3_64_hexdigest(np.ascontiguousarray(wave).data),
    }


def chars_per_second(caption: str, seconds: float) -> float:
    """Measure how fast the caption is spoken, without the spaces at its ends."""
    return round(len(caption.strip()) / seconds, 2)


def find_present_fields(sample: Sample, where: Expression, selection: Selection) -> list[str]:
    """Return the names of the condition's fields that the sample has, once for each of its pieces.

    Raise DataError if the sample's JSON does not parse.
    """
    if sample.pieces:
        return [name for piece in sample.pieces for name in where.find_present_fields(piece.to_metadata())]
    metadata = fields.parse_metadata(sample.members, selection.encoding)
    names = set(where.find_present_fields(metadata))
    if selection.cut:
        names |= where.fields & _FIELDS_OF_PIECES
    return list(names)


def choose_by_metadata(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Leave out, before anything is decoded, the samples and pieces that no measure could save.

    This also tallies how many samples have each field of the condition, which shows up a misspelled field.
    """
    if selection.where is None:
        yield from events
        return
    where = Expression(selection.where)
    field_counts: Counter[str] = Counter()
    for event in events:
        if isinstance(event, ShardBegin):
            field_counts.clear()
        elif isinstance(event, ShardEnd):
            for name in sorted(where.fields):
                event.tallies[WITH_FIELD + name] = field_counts[name]
        if not isinstance(event, Sample):
            yield event
            continue
        with suppress(DataError):  # The decoder rejects a JSON that does not parse.
            field_counts.update(find_present_fields(event, where, selection))
        if event.pieces:
            yield from _choose_pieces(event, where)
        else:
            yield _choose_whole(event, where, selection)


def _choose_pieces(recording: Sample, where: Expression) -> Iterator[Event]:
    """Yield a `DroppedSample` for each piece that is ruled out, and the recording if it has any left."""
    kept = []
    for piece in recording.pieces:
        reason = _find_reason_to_drop(where, piece.to_metadata(), facts={KEY: piece.key})
        if reason:
            yield DroppedSample(Problem(reason.code, reason.detail, key=piece.key, offset=recording.offset))
        else:
            kept.append(piece)
    recording.pieces = kept
    if kept:
        yield recording


def _choose_whole(sample: Sample, where: Expression, selection: Selection) -> Event:
    """Return the sample, or a `DroppedSample` in its place if its JSON rules it out."""
    if selection.cut and where.fields & _FIELDS_OF_PIECES:
        return sample  # Only its pieces will have these fields.
    try:
        metadata = fields.parse_metadata(sample.members, selection.encoding)
    except DataError:
        return sample  # The decoder rejects it.
    facts = {}
    if not selection.cut:  # Otherwise the keys that count are those of its pieces.
        facts[KEY] = sample.key
    reason = _find_reason_to_drop(where, metadata, facts)
    if reason:
        return sample.drop(reason.code, reason.detail)
    return sample


def _find_reason_to_drop(where: Expression, metadata: Any, facts: Mapping[str, Any]) -> DataError | None:
    """Return the reason for which this JSON or this key leaves its sample out, if it does."""
    try:
        if where(metadata, facts) is False:
            return DataError("not_chosen", "by its metadata")
    except DataError as error:
        return error
    return None


def measure_and_choose(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Record the levels of each clip, and leave out the samples that fail the condition.

    A sample with several recordings is kept only if each of them passes.
    """
    where = None
    if selection.where is not None:
        where = Expression(selection.where)

    def measure_sample(sample: Sample) -> None:
        sample.levels = {field: measure_levels(clip.wave) for field, clip in sample.clips.items()}
        if where is None:
            return
        metadata = sample.parsed.get(fields.json_field(sample.parsed))
        for field, clip in sample.clips.items():
            captions = find_recording_captions(sample.parsed, selection.caption_fields, recording_name(field))
            caption = main_caption(captions)
            speed = chars_per_second(caption, clip.seconds)
            measures = {**sample.levels[field], "seconds": clip.seconds, "chars_per_second": speed}
            if not where(metadata, measures | {KEY: sample.key, CAPTION: caption}):
                raise DataError("not_chosen", _explain_choice(field, measures, where.measures))

    return apply_to_samples(events, measure_sample)


def _explain_choice(field: str, measures: Mapping[str, Any], used_names: Iterable[str]) -> str:
    """Say why a recording was left out, with the values of the measures that the condition uses."""
    values = ", ".join(f"{name} {measures[name]:g}" for name in sorted(used_names))
    if not values:
        return "by its metadata"
    return f"{field} has {values}"


def _to_decibels(amplitude: float) -> float:
    decibels = 20 * math.log10(max(amplitude, _MIN_AMPLITUDE))
    return round(decibels, 2) + 0.0  # Adding zero turns -0.0 into 0.0.
