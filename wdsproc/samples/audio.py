"""Decoding a recording to mono, and making sure that it is all there. Content decides, not the name."""

import hashlib
import io
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import soundfile

from wdsproc.core import limits
from wdsproc.core.errors import DataError
from wdsproc.samples import containers
from wdsproc.samples.containers import FlacInfo
from wdsproc.samples.decoders import (
    DecoderError,
    SoundBlocks,
    check_limits,
    flac_at_once,
    with_ffmpeg,
    with_libsndfile,
)
from wdsproc.samples.tape import Tape
from wdsproc.tar.events import Clip

_VALUES_AT_ONCE = 1 << 23
_ROUNDING_SECONDS = 0.5


class Decoded(NamedTuple):
    clip: Clip
    checksummed: bool  # its own checksums vouch for every sample
    unusual: str | None  # why plain soundfile would not read it


def decode_audio(data: bytes, keep: bool | Tape = True) -> Decoded:
    """Raises DataError. The clip has no wave if `keep` is False, or a tape that takes the sound."""
    if not data:
        raise DataError("empty_audio", "it has no bytes")
    body = containers.without_tags(data)
    if flac := containers.flac_info(body):
        return _decode_flac(body, flac, keep)
    walked = containers.walk_mp3(body)
    mended = containers.checked(body, walked)
    unusual = None if mended is body else "soundfile reads a WAV without a length as empty"
    try:
        if frames := containers.uncounted_mp3(body, walked):
            clip = _gather(with_ffmpeg(frames), keep)
        elif containers.is_chained_ogg(body):
            clip, unusual = _gather(with_ffmpeg(body), keep), "soundfile reads only the first of its streams"
        else:
            clip = _gather(with_libsndfile(mended), keep)
    except DecoderError as first:
        try:
            clip, unusual = _gather(with_ffmpeg(mended), keep), f"soundfile says: {first}"
        except DecoderError as second:
            raise DataError("undecodable_audio", f"{first} (FFmpeg: {second})") from second
    return Decoded(_not_empty(clip), body.startswith(b"OggS"), unusual)


def clip_of(block: np.ndarray, rate: int) -> Clip:
    """`[samples, channels]` as if it had been decoded. Raises DataError."""
    return _not_empty(_gather([(rate, block)], True))


def stated_shape(data: bytes) -> tuple[int, int, int] | None:
    """Samples, rate and channels, where a header states them exactly."""
    with suppress(soundfile.SoundFileError):
        info = soundfile.info(io.BytesIO(data))
        if info.format != "MP3" and 0 < info.frames < 1 << 62:
            return info.frames, info.samplerate, info.channels
    return None


def outlasts(data: bytes, seconds: float | None) -> bool:
    """Whether the recording is longer than rounding can explain."""
    shape = stated_shape(data) if seconds else None
    return bool(shape and shape[0] / shape[1] > (seconds or 0) + _ROUNDING_SECONDS)


def _decode_flac(data: bytes, info: FlacInfo, keep: bool | Tape) -> Decoded:
    check_limits(info.rate, info.channels, info.samples, isinstance(keep, Tape))
    if clip := _small_sound_flac(data, info, keep):
        return Decoded(clip, True, None)
    unusual = None if info.samples else "soundfile cannot read a FLAC without a length"
    if info.bits not in (8, 16, 24):
        unusual = f"soundfile cannot read {info.bits}-bit FLAC"
    try:
        # Not libsndfile, which stops at a stated length that is too low and makes a lost frame silence.
        clip = _verified(with_ffmpeg(containers.flac_without_length(data), gapless=not info.md5), info, keep)
    except DecoderError as error:
        if info.md5:  # which can prove that FFmpeg only tripped over junk behind the last frame
            with suppress(DecoderError, DataError):
                return Decoded(
                    _not_empty(_verified(with_libsndfile(data, "int32"), info, keep)), True, unusual
                )
        raise DataError("undecodable_audio", f"FFmpeg says: {error}") from error
    return Decoded(_not_empty(clip), info.md5 is not None, unusual)


def _small_sound_flac(data: bytes, info: FlacInfo, keep: bool | Tape) -> Clip | None:
    """The usual case, quickly. Any doubt is left to the decoder that streams, which says what is wrong."""
    if not info.md5 or not info.samples or info.bits not in (16, 24) or len(data) > _VALUES_AT_ONCE:
        return None
    frames = containers.flac_frames(data)
    if not info.block_samples or _may_hold_more(
        frames, _VALUES_AT_ONCE // info.channels // info.block_samples
    ):
        return None
    try:
        return _verified(flac_at_once(data[8:42], frames), info, keep)
    except (DecoderError, DataError):
        return None


def _may_hold_more(frames: memoryview, most: int) -> bool:
    """Each frame begins with a sync code, which bounds the sound whatever length the header states."""
    codes = np.frombuffer(frames, np.uint8)
    starts = codes[:-1] == 0xFF
    return bool(np.count_nonzero(starts) > most and np.count_nonzero(codes[1:][starts] >> 1 == 0x7C) > most)


def _verified(blocks: SoundBlocks, info: FlacInfo, keep: bool | Tape) -> Clip:
    digest = hashlib.md5(usedforsecurity=False)

    def hashed() -> SoundBlocks:
        for rate, block in blocks:
            if info.md5:
                digest.update(_as_flac_hashes_it(block, info.bits))
            yield rate, block

    clip = _gather(hashed(), keep)
    if info.samples and clip.samples != info.samples:
        raise DataError(
            "flac_length_mismatch", f"it declares {info.samples} samples but holds {clip.samples}"
        )
    if info.md5 and digest.digest() != info.md5:
        raise DataError("flac_md5_mismatch", "the decoded sound does not match the MD5 in its header")
    return clip


def _as_flac_hashes_it(block: np.ndarray, bits: int) -> memoryview:
    """Interleaved little-endian samples of as many bytes as their bits need."""
    if block.dtype.kind != "i" or 8 * block.itemsize < bits:
        raise DecoderError("its frames do not match its header")
    shift, width = 8 * block.itemsize - bits, -(-bits // 8)
    values = np.ascontiguousarray(block >> shift if shift else block, f"<i{block.itemsize}")
    if width == block.itemsize:
        return values.data
    low_bytes = np.ndarray(values.size, f"V{width}", values.data, strides=(block.itemsize,))
    return low_bytes.copy().view(np.uint8).data


def _gather(blocks: Iterable[tuple[int, np.ndarray]], keep: bool | Tape) -> Clip:
    pieces = []
    if isinstance(keep, Tape):
        keep.rewind()
    samples = channels = first_rate = 0
    for rate, block in blocks:
        if first_rate and rate != first_rate:
            raise DataError("undecodable_audio", f"its rate changes from {first_rate} to {rate} Hz")
        first_rate, channels, samples = rate, block.shape[1], samples + len(block)
        check_limits(rate, channels, samples, isinstance(keep, Tape))
        if block.dtype.kind == "f" and block.size and not _within(block, limits.AMPLITUDE):
            raise DataError(
                "non_finite_audio", f"it holds NaN, infinity or values above {limits.AMPLITUDE:g}"
            )
        if isinstance(keep, Tape):
            keep.record(block, _mono)
        elif keep:
            pieces.append(_mono(block))
    wave = None if not pieces else pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return Clip(wave, samples, first_rate, channels)


def _within(block: np.ndarray, peak: float) -> bool:
    """False for NaN too. It needs no array of magnitudes."""
    return -peak <= float(block.min()) and float(block.max()) <= peak


def _mono(block: np.ndarray) -> np.ndarray:
    if block.shape[1] == 1 and block.dtype == np.float32 and block.flags.carray:
        return block[:, 0]
    wave = block[:, 0].astype(np.float32)
    for channel in range(1, block.shape[1]):
        wave += block[:, channel].astype(np.float32, copy=False)
    if block.shape[1] > 1:
        wave /= block.shape[1]
    if block.dtype.kind == "i":
        wave *= 2.0 ** (1 - 8 * block.itemsize)
    return wave


def _not_empty(clip: Clip) -> Clip:
    if not clip.samples:
        raise DataError("empty_audio", "it holds no samples")
    return clip
