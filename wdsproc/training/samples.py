"""Turn a stored sample into what a trainer has asked for: streams, codebooks, a crop and a caption."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError, require_whole
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples import fields
from wdsproc.samples.captions import (
    CLIP_FIELD,
    CONTEXT_LENGTH,
    END_TOKEN,
    find_captions,
    find_recording_captions,
    main_caption,
    make_clip_ids,
    without_texts_of_others,
)
from wdsproc.training.settings import Codebooks, SampleSettings

_RESERVED_NAMES = ("json", "text", "__key__", "__url__")
_NPY_SUFFIX_LENGTH = len(".npy")
_TENSOR_KINDS = "biufc"  # A tensor can hold these kinds of numpy's types. Other arrays become lists.
# CLIP's tokenizer gives this for an empty string: its start and end tokens, and padding.
_EMPTY_CLIP_IDS = np.array([END_TOKEN - 1, END_TOKEN] + [0] * (CONTEXT_LENGTH - 2))


@dataclass(frozen=True)
class StreamChoice:
    """A stream that is read, and what is wanted of it.

    Attributes:
        name: The name of its array in a sample.
        recording: What its field has before the codec's name. The streams of one recording are cropped alike.
        codebooks: The numbers of the codebooks to keep, or None for all.
    """

    stream: Stream
    name: str
    recording: str
    codebooks: list[int] | None

    @property
    def codebook_count(self) -> int | None:
        """The number of codebooks after the choice, or None if nothing says how many there are."""
        stored_count = self.stream.recipe.codebooks if self.stream.recipe else None
        if self.codebooks and stored_count != 1:
            return len(self.codebooks)
        return stored_count


class SampleBuilder:
    """Builds the samples of a reader that has no template.

    Attributes:
        choices: The choice for each stream that is read, by its field.
        padded_axes: The axis on which a batch is padded, for each array whose length varies.
    """

    def __init__(
        self, streams: Sequence[Stream], unread_fields: set[str], has_clip: bool, content: SampleSettings
    ) -> None:
        self._content = content
        self._unread_fields = unread_fields
        self._has_clip = has_clip
        self.choices = {stream.field: _make_stream_choice(stream, content) for stream in streams}

        # A reader of one recording out of several gets that recording's own captions.
        recordings = {stream.recording for stream in streams}
        self._only_recording = recordings.pop() if len(recordings) == 1 else ""

        if isinstance(content.codebooks, Mapping):
            for name in content.codebooks:
                if not any(stream.is_named([name]) for stream in streams):
                    raise UsageError(f"codebooks names {name!r}, which is not a stream that is being read")
        self.padded_axes = {choice.name: choice.stream.frame_axis for choice in self.choices.values()}
        if self._has_clip and content.caption == "all":
            self.padded_axes["clip"] = 0

    def build(
        self,
        stored: StoredSample,
        url: str,
        caption_fields: Sequence[str],
        crop_draw: float,
        caption_draw: float,
    ) -> dict[str, Any]:
        """Return the sample, with arrays that are still read-only views. The draws are random and below 1."""
        documents = stored.documents(caption_fields)
        sample: dict[str, Any] = {
            "__key__": stored.key,
            "__url__": url,
            "json": documents.get(fields.json_field(documents), {}),
        }
        present_choices = []
        for field, member in stored.members.items():
            choice = self.choices.get(field)
            if choice:
                sample[choice.name] = self._keep_codebooks(
                    choice.stream.array(stored), choice, stored.key, url
                )
                present_choices.append(choice)
            elif fields.extension(field) != "npy":
                sample[field] = documents.get(field, member)
            elif field not in self._unread_fields:
                array = stored.array(field)
                sample[_name_array(field)] = array if array.dtype.kind in _TENSOR_KINDS else array.tolist()

        if self._content.crop_frames:
            for recording in {choice.recording for choice in present_choices}:
                choices = [choice for choice in present_choices if choice.recording == recording]
                self._crop(sample, choices, self._content.crop_frames, crop_draw)

        texts = without_texts_of_others(documents, stored.members, self._only_recording)
        captions = find_recording_captions(texts, caption_fields, self._only_recording)
        if self._has_clip and self._only_recording:
            stored_captions = find_captions(documents, caption_fields)
            sample["clip"] = _find_clip_ids(captions, stored_captions, sample["clip"])
        self._choose_caption(sample, captions, caption_draw)
        return sample

    def _keep_codebooks(self, array: np.ndarray, choice: StreamChoice, key: str, url: str) -> np.ndarray:
        axis = choice.stream.codebook_axis
        if choice.codebooks is None or axis is None or array.ndim < 2:
            return array
        available = array.shape[axis]
        if available == 1 and not isinstance(self._content.codebooks, Mapping) and len(self.choices) > 1:
            return array  # These are units beside a codec, and the choice is meant for the codec.
        _require_codebooks(choice.codebooks, available, f"{choice.name} of {key} in {url}")
        return array.take(choice.codebooks, axis)

    def _crop(
        self, sample: dict[str, Any], choices: list[StreamChoice], max_frames: int, draw: float
    ) -> None:
        """Cut the same stretch of time from each stream of one recording, in place.

        `max_frames` counts frames of the fastest stream. The stretch begins at a frame of the slowest.
        """
        # An array may have frames alone, although its stream has a further axis.
        axes = [max(choice.stream.frame_axis, -sample[choice.name].ndim) for choice in choices]
        lengths = [sample[choice.name].shape[axis] for choice, axis in zip(choices, axes, strict=True)]
        surplus_frames = max(lengths) - max_frames
        if surplus_frames <= 0:
            return

        # Packed codes state no rate. But a recording's streams last equally long, so lengths can stand in.
        rates = [choice.stream.frame_rate or length for choice, length in zip(choices, lengths, strict=True)]
        slowest = min(rate for rate in rates if rate)
        fastest = max(rates)
        slowest_start = 0
        if self._content.crop == "random":
            possible_starts = int(surplus_frames * slowest / fastest) + 1
            slowest_start = int(draw * possible_starts)

        for choice, axis, rate in zip(choices, axes, rates, strict=True):
            array = sample[choice.name]
            start = round(slowest_start * rate / slowest)
            stop = start + math.ceil(max_frames * rate / fastest)
            earlier_axes = (slice(None),) * (axis % array.ndim)
            sample[choice.name] = array[(*earlier_axes, slice(start, stop))]

    def _choose_caption(self, sample: dict[str, Any], captions: list[str], draw: float) -> None:
        """Set the sample's `text`, and keep only that caption's row of `clip`."""
        wanted = self._content.caption
        if wanted == "all":
            sample["text"] = captions
            return
        if not captions:
            sample["text"] = ""
            if self._has_clip:
                sample["clip"] = _EMPTY_CLIP_IDS
            return

        if wanted == "random":
            not_blank = [number for number, text in enumerate(captions) if text.strip()]
            number = not_blank[int(draw * len(not_blank))]
        else:
            number = min(wanted, len(captions) - 1)
        if not captions[number].strip():
            number = captions.index(main_caption(captions))
        sample["text"] = captions[number]
        if self._has_clip:
            clip_ids = sample[_name_array(CLIP_FIELD)]
            sample["clip"] = clip_ids[number] if len(clip_ids) else _EMPTY_CLIP_IDS


def _find_clip_ids(wanted: list[str], stored: list[str], stored_ids: np.ndarray) -> np.ndarray:
    """Return the CLIP ids `[captions, 77]` of the wanted captions, from the stored ones if they are there."""
    if wanted == stored:
        return stored_ids
    if len(stored) == len(stored_ids) and set(wanted) <= set(stored):
        return stored_ids[[stored.index(text) for text in wanted]]
    ids, _ = make_clip_ids(wanted)
    return ids


def _name_array(field: str) -> str:
    """Return an array's name in a sample: its field without `.npy`, unless that name is reserved."""
    name = field[:-_NPY_SUFFIX_LENGTH]
    return field if name in _RESERVED_NAMES else name


def narrow_to_wanted_codebooks(stream: Stream, content: SampleSettings) -> Stream:
    """Return the stream without the codebooks after the last that is wanted, in which folders may differ."""
    codebooks = _make_stream_choice(stream, content).codebooks
    if codebooks is None:
        return stream
    return stream.keep_codebooks(int(max(codebooks)) + 1)


def _make_stream_choice(stream: Stream, content: SampleSettings) -> StreamChoice:
    """Work out which codebooks are wanted of a stream, and check that against its recipe."""
    full_name = stream.field.removesuffix(".npy")
    wanted = content.codebooks
    if isinstance(wanted, Mapping):  # A key such as `en.mimi` comes before one such as `mimi`.
        wanted = wanted.get(full_name, wanted.get(fields.extension(full_name)))

    codebooks = None
    if wanted is not None and stream.codebook_axis is not None:
        codebooks = _list_codebooks(wanted)
    if codebooks and stream.recipe:
        available = stream.recipe.codebooks or 0
        if available > 1:
            _require_codebooks(codebooks, available, full_name)
    return StreamChoice(
        stream=stream, name=_name_array(stream.field), recording=fields.stem(full_name), codebooks=codebooks
    )


def _list_codebooks(codebooks: Codebooks) -> list[int]:
    """Return the numbers of the codebooks, whether they are given as a count or listed."""
    is_count = isinstance(codebooks, Integral | str) or not hasattr(codebooks, "__len__")
    if is_count:
        require_whole("codebooks", codebooks, minimum=1)
        return list(range(codebooks))  # type: ignore[arg-type]
    numbers: list[int] = list(codebooks)  # type: ignore[arg-type]
    if not numbers:
        raise UsageError("codebooks is empty: name at least one, or leave it out for all")
    for number in numbers:
        require_whole("each of codebooks", number, minimum=0)
    return numbers


def _require_codebooks(numbers: list[int], available: int, owner: str) -> None:
    if max(numbers) >= available:
        raise UsageError(f"codebooks asks for number {max(numbers)}, but {owner} has 0 to {available - 1}")
