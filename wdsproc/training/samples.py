"""A stored sample to what a trainer asked for: streams, codebooks, a crop and a caption."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.folder.members import StoredSample
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import (
    CLIP_FIELD,
    CONTEXT_LENGTH,
    END_TOKEN,
    captions_of,
    clip_rows,
    find_captions,
    main_caption,
)
from wdsproc.training.settings import Codebooks, SampleSettings, require_whole

_RESERVED = ("json", "text", "__key__", "__url__")
# What CLIP's tokenizer gives for an empty string: its start and end tokens.
_NO_CAPTION = np.array([END_TOKEN - 1, END_TOKEN] + [0] * (CONTEXT_LENGTH - 2))


@dataclass(frozen=True)
class Reading:
    """How to read one stream."""

    stream: Stream
    name: str
    recording: str
    codebooks: list[int] | None

    @property
    def codebook_count(self) -> int | None:
        stated = self.stream.facts.codebooks if self.stream.facts else None
        return len(self.codebooks) if self.codebooks and stated != 1 else stated


class Sampler:
    def __init__(
        self, recipe: Recipe, streams: Sequence[Stream], left_out: set[str], content: SampleSettings
    ) -> None:
        self.content, self.left_out = content, left_out
        self.has_clip = bool(recipe.clip)
        self.streams = {stream.field: _reading(stream, content) for stream in streams}
        # A reader of one recording out of several gets that recording's own captions.
        recordings = {stream.recording for stream in streams}
        self.recording = recordings.pop() if len(recordings) == 1 else ""
        if isinstance(content.codebooks, Mapping):
            for name in content.codebooks:
                if not any(stream.is_named([name]) for stream in streams):
                    raise UsageError(f"codebooks names {name!r}, which is not a stream that is being read")
        self.padded_axes = {each.name: each.stream.frame_axis for each in self.streams.values()}
        if self.has_clip and content.caption == "all":
            self.padded_axes["clip"] = 0

    def __call__(
        self, stored: StoredSample, url: str, captions: Sequence[str], draws: Sequence[float]
    ) -> dict[str, Any]:
        """Arrays are still read-only views. `draws` are two random numbers below 1."""
        key, parsed = stored.key, stored.documents(captions)
        sample: dict[str, Any] = {
            "__key__": key,
            "__url__": url,
            "json": parsed.get(fields.json_field(parsed), {}),
        }
        tokens = []
        for field, member in stored.members.items():
            if reading := self.streams.get(field):
                sample[reading.name] = self._codebooks(reading.stream.array(stored), reading, key, url)
                tokens.append(reading)
            elif fields.extension(field) != "npy":
                sample[field] = parsed.get(field, member)
            elif field not in self.left_out:
                array = stored.array(field)
                sample[_name(field)] = array if array.dtype.kind in "biufc" else array.tolist()
        if self.content.crop_frames:
            for recording in {stream.recording for stream in tokens}:
                self._crop(sample, [stream for stream in tokens if stream.recording == recording], draws[0])
        texts = captions_of(parsed, captions, self.recording)
        if self.has_clip and self.recording:
            sample["clip"] = _clip_ids(texts, find_captions(parsed, captions), sample["clip"])
        self._choose_caption(sample, texts, draws[1])
        return sample

    def _codebooks(self, array: np.ndarray, reading: Reading, key: str, url: str) -> np.ndarray:
        axis = reading.stream.codebook_axis
        if reading.codebooks is None or axis is None or array.ndim < 2:
            return array
        available = array.shape[axis]
        if available == 1 and not isinstance(self.content.codebooks, Mapping) and len(self.streams) > 1:
            return array  # units beside a codec: the choice is meant for the codec
        _require_codebooks(reading.codebooks, available, f"{reading.name} of {key} in {url}")
        return array.take(reading.codebooks, axis)

    def _crop(self, sample: dict[str, Any], readings: list[Reading], draw: float) -> None:
        """The same stretch of time from each stream of one recording, from a frame of the slowest."""
        most = self.content.crop_frames or 0
        axes = [max(each.stream.frame_axis, -sample[each.name].ndim) for each in readings]
        lengths = [sample[each.name].shape[axis] for each, axis in zip(readings, axes, strict=True)]
        if max(lengths) <= most:
            return
        # Packed codes state no rate, but all of a recording's streams last equally long.
        rates = [each.stream.frame_rate or n for each, n in zip(readings, lengths, strict=True)]
        slowest, fastest = min(rate for rate in rates if rate), max(rates)
        starts = int((max(lengths) - most) * slowest / fastest) + 1
        start = int(draw * starts) if self.content.crop == "random" else 0
        for reading, axis, rate in zip(readings, axes, rates, strict=True):
            first, array = round(start * rate / slowest), sample[reading.name]
            window = slice(first, first + math.ceil(most * rate / fastest))
            sample[reading.name] = array[(slice(None),) * (axis % array.ndim) + (window,)]

    def _choose_caption(self, sample: dict[str, Any], captions: list[str], draw: float) -> None:
        wanted = self.content.caption
        if wanted == "all":
            sample["text"] = captions
            return
        if not captions:
            sample["text"] = ""
            if self.has_clip:
                sample["clip"] = _NO_CAPTION
            return
        if wanted == "random":
            filled = [number for number, text in enumerate(captions) if text.strip()]
            number = filled[int(draw * len(filled))]
        else:
            number = min(wanted, len(captions) - 1)
        if not captions[number].strip():
            number = captions.index(main_caption(captions))
        sample["text"] = captions[number]
        if self.has_clip:
            ids = sample[_name(CLIP_FIELD)]
            sample["clip"] = ids[number] if len(ids) else _NO_CAPTION


def _clip_ids(wanted: list[str], stored: list[str], stored_ids: np.ndarray) -> np.ndarray:
    """Return the CLIP ids `[captions, 77]` of the wanted captions, from the stored ones if they are there."""
    if wanted == stored:
        return stored_ids
    if len(stored) == len(stored_ids) and set(wanted) <= set(stored):
        return stored_ids[[stored.index(text) for text in wanted]]
    ids, _ = clip_rows(wanted)
    return ids


def _name(field: str) -> str:
    return field if field[:-4] in _RESERVED else field[:-4]


def _reading(stream: Stream, content: SampleSettings) -> Reading:
    bare, asked = stream.field.removesuffix(".npy"), content.codebooks
    if isinstance(asked, Mapping):
        asked = asked.get(bare, asked.get(fields.extension(bare)))
    codebooks = None if asked is None or stream.codebook_axis is None else _numbers(asked)
    if codebooks and stream.facts and (available := stream.facts.codebooks or 0) > 1:
        _require_codebooks(codebooks, available, bare)
    return Reading(stream, _name(stream.field), fields.stem(bare), codebooks)


def _numbers(codebooks: Codebooks) -> list[int]:
    if isinstance(codebooks, Integral | str) or not hasattr(codebooks, "__len__"):
        require_whole("codebooks", codebooks, 1)
        return list(range(codebooks))  # type: ignore[arg-type]
    numbers = list(codebooks)  # type: ignore[arg-type]
    if not numbers:
        raise UsageError("codebooks is empty: name at least one, or leave it out for all")
    for number in numbers:
        require_whole("each of codebooks", number, 0)
    return numbers


def _require_codebooks(numbers: list[int], available: int, what: str) -> None:
    if max(numbers) >= available:
        raise UsageError(f"codebooks asks for number {max(numbers)}, but {what} has 0 to {available - 1}")
