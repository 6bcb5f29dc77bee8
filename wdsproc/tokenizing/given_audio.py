"""Turning what a caller gives `AudioTokenizer` into clips: a path, a file's bytes, or an array and a rate."""

import os
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from wdsproc.audio.recordings import DecodedAudio, decode_audio, mix_array
from wdsproc.core.errors import UsageError

_ARRAY_TYPES = (np.ndarray, torch.Tensor)
_MAX_CHANNELS = 2


def is_array_with_rate(audio: Any) -> bool:
    """Tell whether this is an `(array, rate)` pair, and not a tuple of clips."""
    if not isinstance(audio, tuple) or len(audio) != 2:
        return False
    array, rate = audio
    return isinstance(array, _ARRAY_TYPES) and isinstance(rate, Real)


def to_numpy(values: Any) -> np.ndarray:
    """Convert to a numpy array. A tensor of floats becomes float32, as numpy has no bfloat16."""
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if values.is_floating_point():
        values = values.float()
    return values.numpy(force=True)


def decode_given(audio: Any, rate: Any, name: str) -> DecodedAudio:
    """Decode or mix one recording as a job would. `rate` is for an array, and `name` is for messages."""
    if isinstance(audio, (str, os.PathLike)):
        try:
            audio = Path(audio).read_bytes()
        except (OSError, ValueError) as error:
            raise UsageError(f"{name} cannot be read: {getattr(error, 'strerror', error)}") from error
    if isinstance(audio, (bytes, bytearray, memoryview)):
        return decode_audio(bytes(audio))
    if is_array_with_rate(audio):
        audio, rate = audio
    if not isinstance(audio, _ARRAY_TYPES):
        raise UsageError(f"{name} is a {type(audio).__name__}, not a path, bytes, or a numpy or torch array")
    if not isinstance(rate, Real) or not float(rate).is_integer() or float(rate) < 2:
        raise UsageError(f"{name} is an array, so it needs its rate as a whole number of Hz, not {rate!r}")
    return mix_array(_copy_channels_last(to_numpy(audio), name), int(float(rate)))


def _copy_channels_last(array: np.ndarray, name: str) -> np.ndarray:
    """Return a copy as `[samples, channels]`. Of two axes, the one of length 1 or 2 holds the channels."""
    is_float = array.dtype.kind == "f"
    is_int16 = array.dtype.kind == "i" and array.itemsize == 2
    if not is_float and not is_int16:
        raise UsageError(f"{name} holds {array.dtype}, whose full scale is not known: pass floats or int16")
    if array.ndim == 1 or (array.ndim == 2 and array.size <= 1):
        return array.reshape(-1, 1).copy()
    channel_axes = [axis for axis, length in enumerate(array.shape) if length <= _MAX_CHANNELS]
    if array.ndim != 2 or len(channel_axes) != 1:
        raise UsageError(
            f"{name} has the ambiguous shape {list(array.shape)}: pass [samples], mono or stereo as "
            "[channels, samples] or [samples, channels], and several clips as a list"
        )
    return np.moveaxis(array, channel_axes[0], 1).copy()
