"""The measures of a sample's sound, and the stages that apply `--where`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions
from wdsproc.samples.events import WITH_FIELD, Begin, Dropped, End, Event, Sample, each_sample
from wdsproc.samples.expression import Expression
from wdsproc.samples.selection import Selection

_FULL_SCALE = 0.999
_FLOOR = 1e-10  # digital silence is at -200 dB
_ROW = 4096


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


def chars_per_second(captions: Sequence[str], seconds: float) -> float:
    """Of the first caption, without the spaces at its ends."""
    return round(len(captions[0].strip()) / seconds, 2) if captions else 0.0


def choose_by_metadata(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Leave out, before anything is decoded, the samples and pieces that no measure could save."""
    if selection.where is None:
        yield from events
        return
    where, present = Expression(selection.where), Counter[str]()

    def may_pass(metadata: Any) -> bool:
        present.update(where.present(metadata))
        return where(metadata, None) is not False

    for event in events:
        if isinstance(event, Begin):
            present.clear()
        elif isinstance(event, End):
            event.tallies.update({WITH_FIELD + name: present[name] for name in sorted(where.fields)})
        elif isinstance(event, Sample) and event.pieces:
            verdicts = [(piece, may_pass(piece.described())) for piece in event.pieces]
            event.pieces = [piece for piece, passes in verdicts if passes]
            for piece in (piece for piece, passes in verdicts if not passes):
                yield Dropped(Problem("not_chosen", "by its metadata", piece.key, event.offset))
            if not event.pieces:
                continue
        elif isinstance(event, Sample) and selection.cut and where.fields & {"recording", "start", "end"}:
            present.update(where.fields)  # only its pieces can be asked
        elif isinstance(event, Sample):
            try:
                if not may_pass(fields.metadata_of(event.members, selection.encoding)):
                    event = event.drop("not_chosen", "by its metadata")
            except DataError:
                pass  # the decoder rejects it
        yield event


def measure_and_choose(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """A sample with several recordings is kept if each of them passes."""
    where = None if selection.where is None else Expression(selection.where)

    def change(sample: Sample) -> None:
        sample.levels = {field: levels_of(clip.wave) for field, clip in sample.clips.items()}
        if where is None:
            return
        captions = find_captions(sample.parsed, selection.caption_fields)
        for field, clip in sample.clips.items():
            speed = chars_per_second(captions, clip.seconds)
            measures = {**sample.levels[field], "seconds": clip.seconds, "chars_per_second": speed}
            if not where(sample.parsed.get(fields.json_field(sample.parsed)), measures):
                raise DataError("not_chosen", _described(field, measures, where.measures))

    return each_sample(events, change)


def _described(field: str, measures: Mapping[str, Any], names: Iterable[str]) -> str:
    shown = ", ".join(f"{name} {measures[name]:g}" for name in sorted(names))
    return f"{field} has {shown}" if shown else "by its metadata"


def _decibels(amplitude: float) -> float:
    return round(20 * math.log10(max(amplitude, _FLOOR)), 2) + 0.0
