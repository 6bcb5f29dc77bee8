"""Clips in memory to the tokens that a job would give them, and back to sound."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wdsproc.audio.recordings import Decoded, clip_of, decode_audio
from wdsproc.codecs.encoder import Encoder, Wave, require_fit
from wdsproc.codecs.protocol import Codec
from wdsproc.codecs.reference import decoded_rate, decoded_sound
from wdsproc.codecs.registry import find_codec, load_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.notices import notice

_ARRAYS = (np.ndarray, torch.Tensor)


class AudioTokenizer:
    """One codec, for serving a model that was trained on a job's tokens.

        tokenizer = AudioTokenizer(name, codebooks=16)
        codes = tokenizer.encode("prompt.wav")
        soundfile.write("again.wav", tokenizer.decode(codes), tokenizer.sample_rate)

    `settings` are fields of `CodecSettings`.
    """

    def __init__(self, codec: str | CodecSettings = CodecSettings(), **settings: Any) -> None:
        given = CodecSettings(codec) if isinstance(codec, str) else codec
        if unknown := settings.keys() - vars(given).keys():
            raise UsageError(f"AudioTokenizer has no setting {min(unknown)!r}: see CodecSettings")
        self._encoder = Encoder([replace(given, **settings)])
        (self.info,) = self._encoder.infos
        self.sample_rate = decoded_rate(self._encoder.codecs[0])
        """Of the sound that `decode` gives."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a spawned worker gets, loads the model anew."""
        return AudioTokenizer, tuple(self._encoder.settings)

    def encode(self, audio: Any, rate: int | Sequence[int] | None = None) -> Any:
        """A file's path or bytes, an array, or an `(array, rate)` pair, to the array that a job stores.

        A list gives a list. `rate` is that of the arrays: one for all, or one for each item.
        """
        many = isinstance(audio, (list, tuple)) and not _is_pair(audio)
        items = list(audio) if many else [audio]
        rates = list(rate) if isinstance(rate, (list, tuple)) else [rate] * len(items)
        if _is_pair(audio) and rate not in (None, audio[1]):
            raise UsageError(f"the clip has two rates, {audio[1]} and {rate}")
        if len(rates) != len(items):
            raise UsageError(f"there are {len(items)} clips, but {len(rates)} rates")
        arrays = [array for window in self._windows(items, rates, many) for array in self._encoder(window)[0]]
        return arrays if many else arrays[0]

    def decode(self, codes: Any) -> Any:
        """`[codebooks, frames]` to mono float32 at `sample_rate`. A list of such arrays gives a list."""
        if isinstance(codes, (list, tuple)) and all(getattr(each, "ndim", 0) == 2 for each in codes):
            return [self.decode(each) for each in codes]
        decoder = self._decoder
        return decoded_sound(decoder, self._checked(codes), self._encoder.device)

    def _windows(self, items: list[Any], rates: list[Any], many: bool) -> Iterator[list[Wave]]:
        window: list[Wave] = []
        seconds = 0.0
        for number, (item, rate) in enumerate(zip(items, rates, strict=True)):
            is_path = isinstance(item, (str, os.PathLike))
            name = os.fspath(item) if is_path else f"clip {number}" if many else "the clip"
            try:
                clip, _, doubts = _decoded(item, rate, name)
            except DataError as error:
                raise DataError(error.code, f"{name}: {error.detail}") from error
            for _, detail in doubts:
                notice(f"{name}: {detail}")
            require_fit(self.info, clip, name)
            assert clip.wave is not None
            window.append((clip.wave, clip.rate))
            seconds += clip.seconds
            if seconds >= self._encoder.window_seconds or number == len(items) - 1:
                yield window
                window, seconds = [], 0.0

    @cached_property
    def _decoder(self) -> Codec:
        """The publisher's model, which is not loaded for those who only encode."""
        (settings,), (codec,) = self._encoder.settings, self._encoder.codecs
        if not getattr(codec, "decode", None) and not find_codec(settings.name).features:
            codec = load_codec(replace(settings, engine="reference", kernels="auto", precision="fp32"))
        if not getattr(codec, "decode", None):
            raise UsageError(f"{self.info.name} has no decoder: it cannot be turned back into sound")
        return codec

    def _checked(self, codes: Any) -> np.ndarray:
        try:
            array = _to_numpy(codes)
        except ValueError as error:
            raise UsageError("the codebooks are not all of one length") from error
        books, size = self.info.settings.get("codebooks"), self.info.codebook_size
        if array.ndim == 1 and books == 1:
            array = array[None]
        if array.ndim != 2 or books not in (None, len(array)) or not array.size:
            raise UsageError(
                f"{self.info.name} decodes [{books or 'codebooks'}, frames], not {list(array.shape)}"
            )
        if array.dtype.kind not in "iu":
            raise UsageError(f"codes are integers, not {array.dtype}")
        if size and (outside := array[(array < 0) | (array >= size)]).size:
            raise UsageError(f"the code {outside[0]} is outside {self.info.name}'s codebook of {size}")
        return array


def _is_pair(item: Any) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) == 2
        and isinstance(item[0], _ARRAYS)
        and isinstance(item[1], Real)
    )


def _to_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).numpy(force=True)


def _decoded(item: Any, rate: Any, name: str) -> Decoded:
    if isinstance(item, (str, os.PathLike)):
        try:
            item = Path(item).read_bytes()
        except (OSError, ValueError) as error:
            raise UsageError(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from error
    if isinstance(item, (bytes, bytearray, memoryview)):
        return decode_audio(bytes(item))
    if _is_pair(item):
        item, rate = item
    if not isinstance(item, _ARRAYS):
        raise UsageError(f"{name} is a {type(item).__name__}, not a path, bytes, or a numpy or torch array")
    if not isinstance(rate, Real) or not float(rate).is_integer() or float(rate) < 2:
        raise UsageError(f"{name} is an array, so it needs its rate as a whole number of Hz, not {rate!r}")
    return clip_of(_by_sample(_to_numpy(item), name), int(float(rate)))


def _by_sample(array: np.ndarray, name: str) -> np.ndarray:
    """A copy as `[samples, channels]`."""
    if array.dtype.kind != "f" and (array.dtype.kind, array.itemsize) != ("i", 2):
        raise UsageError(f"{name} holds {array.dtype}, whose full scale is not known: pass floats or int16")
    if array.ndim == 1 or (array.ndim == 2 and array.size <= 1):
        return array.reshape(-1, 1).copy()
    channels = [axis for axis, length in enumerate(array.shape) if length <= 2]
    if array.ndim != 2 or len(channels) != 1:
        raise UsageError(
            f"{name} has the ambiguous shape {list(array.shape)}: pass [samples], mono or stereo as "
            "[channels, samples] or [samples, channels], and several clips as a list"
        )
    return np.moveaxis(array, channels[0], 1).copy()
