"""Decoding a recording to mono, and making sure that it is all there. Content decides, not the name."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from wdsproc.audio.containers.flac import FlacInfo, flac_info, flac_with_length
from wdsproc.audio.containers.layout import parts_of
from wdsproc.audio.containers.mpeg import is_mpeg_audio
from wdsproc.audio.containers.parts import AudioPart, Doubt
from wdsproc.audio.decoders import (
    DecoderError,
    SoundBlocks,
    soundfile_shape,
    with_dr_flac,
    with_ffmpeg,
    with_libsndfile,
)
from wdsproc.audio.destinations import Destination, Memory, Nowhere
from wdsproc.audio.mixing import LengthLimit, Mixer, check_shape, seconds_in_memory
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

_VALUES_AT_ONCE = 1 << 23
_ROUNDING_SECONDS = 0.5


class Decoded(NamedTuple):
    clip: Clip
    checksummed: bool  # its own checksums vouch for every sample
    doubts: list[Doubt]


class _Attempt(NamedTuple):
    """What one way of decoding has made of a recording."""

    mixer: Mixer
    doubts: list[Doubt]
    used_ffmpeg: bool = False


def decode_audio(data: bytes, into: Destination | None = None, max_seconds: float | None = None) -> Decoded:
    """Decode a recording, by default into memory. Raises DataError, at once if it is well past `max_seconds`.

    If the sound goes `Nowhere`, the file is being checked. The doubts then tell what else might not read it.
    """
    if not data:
        raise DataError("empty_audio", "it has no bytes")
    destination = into or Memory()
    limit = LengthLimit(in_memory=isinstance(destination, Memory), max_seconds=max_seconds)
    new_mixer = partial(Mixer, destination, limit)
    parts, doubts = parts_of(data)
    stated_seconds = sum(part.seconds for part in parts)
    if parts[0].data.startswith(b"fLaC"):
        limit.check(stated_seconds, flac_info(parts[0].data).rate, stated=True)
        checksummed = all(flac_info(part.data).md5 for part in parts)
        attempt = _Attempt(_decode_flac(parts, new_mixer), doubts=[])
    else:
        limit.check(stated_seconds, rate=0, stated=True)
        checksummed = all(part.data.startswith(b"OggS") and part.closed for part in parts)
        attempt = _decode(parts, new_mixer)
    clip = attempt.mixer.clip()
    doubts += attempt.doubts
    if isinstance(destination, Nowhere):
        doubts += _for_other_readers(data, parts, clip, attempt.used_ffmpeg)
    return Decoded(clip, checksummed and not _may_be_more(doubts), doubts + attempt.mixer.doubts())


def _may_be_more(doubts: list[Doubt]) -> bool:
    return any(code in ("unread_audio", "unsure_end") for code, _ in doubts)


def clip_of(block: np.ndarray, rate: int) -> Decoded:
    """Treat a `[samples, channels]` array as if it had been decoded. Raises DataError."""
    mixer = Mixer(Memory(), LengthLimit())
    mixer.add(rate, block)
    return Decoded(mixer.clip(), False, mixer.doubts())


def stated_shape(data: bytes) -> tuple[int, int, int] | None:
    """Return the samples, rate and channels, if a header states them exactly."""
    with suppress(DataError, DecoderError):
        part, *more = parts_of(data).parts
        samples, rate, channels = (0, 0, 0) if more or part.needs_ffmpeg else soundfile_shape(part.data)
        if samples:
            return samples, rate, channels
    return None


def outlasts(data: bytes, seconds: float | None) -> bool:
    """Tell whether the recording is longer than `seconds`, by more than rounding can explain."""
    shape = stated_shape(data) if seconds else None
    return bool(shape and shape[0] / shape[1] > (seconds or 0) + _ROUNDING_SECONDS)


def _decode(parts: list[AudioPart], new_mixer: Callable[[], Mixer]) -> _Attempt:
    """Decode with libsndfile, or with FFmpeg if that fails."""

    def attempt(use_ffmpeg: bool) -> _Attempt:
        mixer = new_mixer()
        doubts: list[Doubt] = []
        for part in parts:
            if use_ffmpeg or part.needs_ffmpeg:
                _pour(with_ffmpeg(part.data, mixer.expect, doubts), mixer)
            else:
                _pour(with_libsndfile(part.data, mixer.expect), mixer)
        return _Attempt(mixer, doubts, used_ffmpeg=use_ffmpeg)

    first = ""
    if not all(part.needs_ffmpeg for part in parts):
        try:
            return attempt(use_ffmpeg=False)
        except DecoderError as error:
            first = f"libsndfile says: {error} "
        except DataError as error:  # libsndfile gives each link of Opus its own rate, and FFmpeg does not
            if error.code != "unsupported_audio":
                raise
    try:
        return attempt(use_ffmpeg=True)
    except DecoderError as error:
        code = "unsupported_audio" if error.unsupported else "undecodable_audio"
        raise DataError(code, f"{first}FFmpeg says: {error}") from error


def _pour(blocks: Iterable[tuple[int, np.ndarray]], mixer: Mixer) -> None:
    for rate, block in blocks:
        mixer.add(rate, block)


def _for_other_readers(data: bytes, parts: list[AudioPart], clip: Clip, used_ffmpeg: bool) -> list[Doubt]:
    """Warn if plain soundfile, or `tokenize` without `--cut`, would not read what we have read."""
    doubts, fault = [], None
    if clip.seconds > (most := seconds_in_memory(clip.rate)):
        doubts.append(
            ("needs_cut", f"it is {clip.seconds / 3600:.1f} h long; the limit is {most / 3600:.1f} h")
        )
    if parts[0].data.startswith(b"fLaC") and not flac_info(parts[0].data).samples:
        fault = "soundfile cannot read a FLAC without a length"
    elif parts[0].data.startswith(b"fLaC") and (bits := flac_info(parts[0].data).bits) not in (8, 16, 24):
        fault = f"soundfile cannot read {bits}-bit FLAC"
    elif (used_ffmpeg or parts[0].data != data) and not is_mpeg_audio(parts[0].data):
        try:
            samples, rate, _ = soundfile_shape(data)
            if samples is not None and samples / rate < clip.seconds - 0.1:
                fault = f"soundfile reads only {samples / rate:.1f} of its {clip.seconds:.1f} s"
        except DecoderError as error:
            fault = f"soundfile says: {error}"
    return doubts + ([("needs_wdsproc_decoder", fault)] if fault else [])


def _decode_flac(parts: list[AudioPart], new_mixer: Callable[[], Mixer]) -> Mixer:
    """Decode a FLAC, and check it against the length and the MD5 in its header.

    libsndfile is the last resort, as it stops at a stated length that is too low, and makes a lost frame
    silence.
    """
    infos = [flac_info(part.data) for part in parts]
    for info in infos:
        check_shape(info.rate, info.channels)
    if len(parts) == 1 and _can_go_at_once(parts[0], infos[0]):
        # The usual case, quickly. Any doubt is left to the decoder that streams, which says what is wrong.
        with suppress(DecoderError, DataError):
            mixer = new_mixer()
            one_too_long = flac_with_length(
                parts[0].data, infos[0].samples + 1
            )  # so that further sound shows
            _pour(_verified(with_dr_flac(one_too_long, infos[0].bits), infos[0]), mixer)
            return mixer
    mixer = new_mixer()
    try:
        for part, info in zip(parts, infos, strict=True):
            expect = None if info.samples else mixer.expect
            _pour(
                _verified(with_ffmpeg(flac_with_length(part.data, 0), expect, gapless=not info.md5), info),
                mixer,
            )
    except DecoderError as error:
        if all(info.md5 for info in infos):  # which can prove that FFmpeg only tripped over an odd block size
            with suppress(DecoderError, DataError):
                mixer = new_mixer()
                for part, info in zip(parts, infos, strict=True):
                    _pour(_verified(with_libsndfile(part.data, dtype="int32"), info), mixer)
                return mixer
        raise DataError("undecodable_audio", f"FFmpeg says: {error}") from error
    return mixer


def _can_go_at_once(part: AudioPart, info: FlacInfo) -> bool:
    """Tell whether the sound is short enough for one block, and an MD5 can vouch for the result."""
    is_short = info.samples * info.channels <= _VALUES_AT_ONCE
    return part.is_regular and is_short and info.md5 is not None and info.bits in (16, 24)


def _verified(blocks: SoundBlocks, info: FlacInfo) -> SoundBlocks:
    digest, samples = hashlib.md5(usedforsecurity=False), 0
    for rate, block in blocks:
        if info.md5:
            digest.update(_as_flac_hashes_it(block, info.bits))
        samples += len(block)
        yield rate, block
    if info.samples and samples != info.samples:
        raise DataError("flac_length_mismatch", f"it declares {info.samples} samples but holds {samples}")
    if info.md5 and digest.digest() != info.md5:
        raise DataError("flac_md5_mismatch", "the decoded sound does not match the MD5 in its header")


def _as_flac_hashes_it(block: np.ndarray, bits: int) -> memoryview:
    """Return the samples interleaved and little-endian, each in as many bytes as its bits need."""
    if block.dtype.kind != "i" or 8 * block.itemsize < bits:
        raise DecoderError("its frames do not match its header")
    shift, width = 8 * block.itemsize - bits, -(-bits // 8)
    values = np.ascontiguousarray(block >> shift if shift else block, f"<i{block.itemsize}")
    if width == block.itemsize:
        return values.data
    low_bytes = np.ndarray(values.size, f"V{width}", values.data, strides=(block.itemsize,))
    return low_bytes.copy().view(np.uint8).data
