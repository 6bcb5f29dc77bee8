"""Turning clips in memory into the tokens that a job would give them, and tokens back into sound."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from wdsproc.codecs.encoder import Encoder, Wave, require_valid_length
from wdsproc.codecs.protocol import Codec
from wdsproc.codecs.reference import decode_to_sound, decoded_rate, no_decoder_error
from wdsproc.codecs.registry import find_codec, load_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.notices import notice
from wdsproc.samples.events import Clip
from wdsproc.tokenizing.given_audio import decode_given, is_array_with_rate, to_numpy


class AudioTokenizer:
    """One codec, for serving a model that was trained on a job's tokens.

        tokenizer = AudioTokenizer(name, codebooks=16)
        codes = tokenizer.encode("prompt.wav")
        soundfile.write("again.wav", tokenizer.decode(codes), tokenizer.sample_rate)

    `settings` are fields of `CodecSettings`.

    Attributes:
        info: The description of the codec's tokens.
        sample_rate: The rate of the sound that `decode` gives.
    """

    def __init__(self, codec: str | CodecSettings = CodecSettings(), **settings: Any) -> None:
        codec_settings = CodecSettings(codec) if isinstance(codec, str) else codec
        unknown_names = settings.keys() - vars(codec_settings).keys()
        if unknown_names:
            raise UsageError(f"AudioTokenizer has no setting {min(unknown_names)!r}: see CodecSettings")
        self._encoder = Encoder([replace(codec_settings, **settings)], check_weights=True)
        (self.info,) = self._encoder.infos
        self.sample_rate = decoded_rate(self._encoder.codecs[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings. A copy, such as a spawned worker gets, loads the model anew."""
        return AudioTokenizer, tuple(self._encoder.settings)

    def encode(self, audio: Any, rate: int | Sequence[int] | None = None) -> Any:
        """Return the array that a job would store for `audio`. Codes are `[codebooks, frames]`.

        `audio` is a file's path or bytes, an array, or an `(array, rate)` pair. A list of those gives a list.
        `rate` is the sample rate of arrays: one for all, or one for each item.
        """
        is_list = isinstance(audio, (list, tuple)) and not is_array_with_rate(audio)
        items = list(audio) if is_list else [audio]
        rates = list(rate) if isinstance(rate, (list, tuple)) else [rate] * len(items)
        if is_array_with_rate(audio) and rate not in (None, audio[1]):
            raise UsageError(f"the clip has two rates, {audio[1]} and {rate}")
        if len(rates) != len(items):
            raise UsageError(f"there are {len(items)} clips, but {len(rates)} rates")
        arrays = []
        for window in self._decode_windows(items, rates, is_list):
            (window_arrays,) = self._encoder(window)  # The encoder gives a list for each codec.
            arrays += window_arrays
        return arrays if is_list else arrays[0]

    def decode(self, codes: Any) -> Any:
        """Turn codes `[codebooks, frames]` into mono float32 `[samples]` at `sample_rate`.

        A list of such arrays gives a list.
        """
        if isinstance(codes, (list, tuple)) and all(getattr(item, "ndim", 0) == 2 for item in codes):
            return [self.decode(item) for item in codes]
        decoder = self._decoder  # A codec without a decoder is refused before the codes are looked at.
        return decode_to_sound(decoder, self._check_codes(codes), self._encoder.device)

    def _decode_windows(self, items: list[Any], rates: list[Any], is_list: bool) -> Iterator[list[Wave]]:
        """Decode the items, and yield their waves a window at a time, which bounds the memory."""
        window: list[Wave] = []
        seconds = 0.0
        for number, (item, rate) in enumerate(zip(items, rates, strict=True)):
            if isinstance(item, (str, os.PathLike)):
                name = os.fspath(item)
            elif is_list:
                name = f"clip {number}"
            else:
                name = "the clip"
            clip = self._decode_clip(item, rate, name)
            window.append((clip.wave, clip.rate))
            seconds += clip.seconds
            if seconds >= self._encoder.window_seconds or number == len(items) - 1:
                yield window
                window = []
                seconds = 0.0

    def _decode_clip(self, item: Any, rate: Any, name: str) -> Clip:
        """Decode one item, and refuse it if the codec cannot take it. Errors and warnings have its `name`."""
        try:
            decoded = decode_given(item, rate, name)
        except DataError as error:
            raise DataError(error.code, f"{name}: {error.detail}") from error
        for _, detail in decoded.warnings:
            notice(f"{name}: {detail}")
        require_valid_length(self.info, decoded.clip, name)
        assert decoded.clip.wave is not None
        return decoded.clip

    @cached_property
    def _decoder(self) -> Codec:
        """Return a codec that can decode. If that takes the publisher's model, it is loaded only now."""
        (settings,) = self._encoder.settings
        (codec,) = self._encoder.codecs
        if not getattr(codec, "decode", None) and find_codec(settings.name).has_decoder:
            codec = load_codec(replace(settings, engine="reference", kernels="auto", precision="fp32"))
        if not getattr(codec, "decode", None):
            raise no_decoder_error(self.info.name)
        return codec

    def _check_codes(self, codes: Any) -> np.ndarray:
        """Return the codes as integers `[codebooks, frames]`, or refuse them if they do not fit."""
        try:
            array = to_numpy(codes)
        except ValueError as error:
            raise UsageError("the codebooks are not all of one length") from error
        codebooks = self.info.settings.get("codebooks")
        if array.ndim == 1 and codebooks == 1:
            array = array[None]
        if array.ndim != 2 or codebooks not in (None, len(array)) or not array.size:
            raise UsageError(
                f"{self.info.name} decodes [{codebooks or 'codebooks'}, frames], not {list(array.shape)}"
            )
        if array.dtype.kind not in "iu":
            raise UsageError(f"codes are integers, not {array.dtype}")
        size = self.info.codebook_size
        if size:
            outside = array[(array < 0) | (array >= size)]
            if outside.size:
                raise UsageError(f"the code {outside[0]} is outside {self.info.name}'s codebook of {size}")
        return array
