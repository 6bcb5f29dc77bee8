"""Storing an array of samples from a parquet cell as a WAV file."""

import struct
from typing import Any

import numpy as np

from wdsproc.core.errors import DataError

_RATE_LIMIT = 1 << 22
_MAX_CHANNELS = 64
_INT16_LIMIT = 1 << 15
_FORMAT_PCM = 1
_FORMAT_FLOAT = 3
_FORMAT_CHUNK_BYTES = 16
_HEADER_BYTES_AFTER_SIZE = 36


def array_to_wav(array: Any, rate: Any) -> bytes:
    """Return a WAV with the samples unscaled: floats as float32, and integers as 16 bits.

    `array` is `[samples]`, `[channels, samples]` or `[samples, channels]`. The shorter axis is taken for the
    channels. Raise DataError if the array and the rate are no recording.
    """
    try:
        wave = np.array(array, ndmin=2)
        rate = int(rate)
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError("bad_row", f"its samples and rate are not numbers of one shape: {error}") from error
    has_usable_shape = wave.ndim == 2 and wave.size > 0 and min(wave.shape) <= _MAX_CHANNELS
    if not has_usable_shape or wave.dtype.kind not in "if" or not 0 < rate < _RATE_LIMIT:
        raise DataError("bad_row", f"{wave.dtype} {list(wave.shape)} at {rate} Hz is no recording")
    if wave.shape[0] <= wave.shape[1]:
        wave = wave.T  # A WAV holds `[samples, channels]`.

    if wave.dtype.kind == "f":
        return _write_wav(wave.astype("<f4"), rate, _FORMAT_FLOAT)
    if wave.min() < -_INT16_LIMIT or wave.max() >= _INT16_LIMIT:
        raise DataError("bad_row", "its samples are integers of over 16 bits, whose full scale is not stated")
    return _write_wav(wave.astype("<i2"), rate, _FORMAT_PCM)


def _write_wav(wave: np.ndarray, rate: int, format_tag: int) -> bytes:
    """Put a header before `[samples, channels]`. libsndfile would add the time of day to a WAV of floats."""
    data = wave.tobytes()
    channels = wave.shape[1]
    bytes_per_frame = channels * wave.itemsize
    header = struct.pack(
        "<4sI8sIHHIIHH4sI",
        b"RIFF",
        _HEADER_BYTES_AFTER_SIZE + len(data),
        b"WAVEfmt ",
        _FORMAT_CHUNK_BYTES,
        format_tag,
        channels,
        rate,
        rate * bytes_per_frame,
        bytes_per_frame,
        8 * wave.itemsize,
        b"data",
        len(data),
    )
    return header + data
