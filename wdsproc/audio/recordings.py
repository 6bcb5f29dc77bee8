"""Decoding a recording to mono, and making sure that it is all there. Content decides, not the name."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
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
from wdsproc.audio.mixing import Longest, Mixer, check_shape, seconds_in_memory
from wdsproc.audio.tape import Tape
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

_VALUES_AT_ONCE = 1 << 23
_ROUNDING_SECONDS = 0.5


class Decoded(NamedTuple):
    clip: Clip
    checksummed: bool  # its own checksums vouch for every sample
    doubts: list[Doubt]


def decode_audio(data: bytes, keep: bool | Tape = True, max_seconds: float | None = None) -> Decoded:
    """Raises DataError, and decodes no further once it is well past `max_seconds`.

    The clip has no wave if `keep` is a tape, which takes the sound. With `keep` False the file is only
    checked, and the doubts include what else might not read it.
    """
    if not data:
        raise DataError("empty_audio", "it has no bytes")
    parts, doubts = parts_of(data)
    longest, is_flac = Longest(keep is True, max_seconds), parts[0].data.startswith(b"fLaC")
    rate = flac_info(parts[0].data).rate if is_flac else 0
    longest.check(sum(part.seconds for part in parts), rate, stated=True)
    if is_flac:
        checksummed = all(flac_info(part.data).md5 for part in parts)
        mixer, by_ffmpeg = _decode_flac(parts, keep, longest), False
    else:
        checksummed = all(part.data.startswith(b"OggS") and part.closed for part in parts)
        mixer, by_ffmpeg = _decode(parts, keep, longest, doubts)
    clip = mixer.clip()
    if keep is False:
        doubts += _for_other_readers(data, parts, clip, by_ffmpeg)
    return Decoded(clip, checksummed and not _may_be_more(doubts), doubts + mixer.doubts())


def _may_be_more(doubts: list[Doubt]) -> bool:
    return any(code in ("unread_audio", "unsure_end") for code, _ in doubts)


def clip_of(block: np.ndarray, rate: int) -> Decoded:
    """`[samples, channels]` as if it had been decoded. Raises DataError."""
    mixer = Mixer(True, Longest())
    mixer.add(rate, block)
    return Decoded(mixer.clip(), False, mixer.doubts())


def stated_shape(data: bytes) -> tuple[int, int, int] | None:
    """Samples, rate and channels, where a header states them exactly."""
    with suppress(DataError, DecoderError):
        part, *more = parts_of(data).parts
        samples, rate, channels = (0, 0, 0) if more or part.needs_ffmpeg else soundfile_shape(part.data)
        if samples:
            return samples, rate, channels
    return None


def outlasts(data: bytes, seconds: float | None) -> bool:
    """Whether the recording is longer than rounding can explain."""
    shape = stated_shape(data) if seconds else None
    return bool(shape and shape[0] / shape[1] > (seconds or 0) + _ROUNDING_SECONDS)


def _decode(
    parts: list[AudioPart], keep: bool | Tape, longest: Longest, doubts: list[Doubt]
) -> tuple[Mixer, bool]:
    """By libsndfile where it can, and whether it could not."""

    def attempt(by_ffmpeg: bool) -> Mixer:
        mixer, found = Mixer(keep, longest), list[Doubt]()
        for part in parts:
            if by_ffmpeg or part.needs_ffmpeg:
                _pour(with_ffmpeg(part.data, mixer.expect, found), mixer)
            else:
                _pour(with_libsndfile(part.data, mixer.expect), mixer)
        doubts.extend(found)
        return mixer

    first = ""
    if not all(part.needs_ffmpeg for part in parts):
        try:
            return attempt(False), False
        except DecoderError as error:
            first = f"libsndfile says: {error} "
        except DataError as error:  # libsndfile gives each link of Opus its own rate, and FFmpeg does not
            if error.code != "unsupported_audio":
                raise
    try:
        return attempt(True), True
    except DecoderError as error:
        code = "unsupported_audio" if error.unsupported else "undecodable_audio"
        raise DataError(code, f"{first}FFmpeg says: {error}") from error


def _pour(blocks: Iterable[tuple[int, np.ndarray]], mixer: Mixer) -> None:
    for rate, block in blocks:
        mixer.add(rate, block)


def _for_other_readers(data: bytes, parts: list[AudioPart], clip: Clip, by_ffmpeg: bool) -> list[Doubt]:
    """Where plain soundfile, or `tokenize` without `--cut`, would not read what we have."""
    doubts, fault = [], None
    if clip.seconds > (most := seconds_in_memory(clip.rate)):
        doubts.append(
            ("needs_cut", f"it is {clip.seconds / 3600:.1f} h long; the limit is {most / 3600:.1f} h")
        )
    if parts[0].data.startswith(b"fLaC") and not flac_info(parts[0].data).samples:
        fault = "soundfile cannot read a FLAC without a length"
    elif parts[0].data.startswith(b"fLaC") and (bits := flac_info(parts[0].data).bits) not in (8, 16, 24):
        fault = f"soundfile cannot read {bits}-bit FLAC"
    elif (by_ffmpeg or parts[0].data != data) and not is_mpeg_audio(parts[0].data):
        try:
            samples, rate, _ = soundfile_shape(data)
            if samples is not None and samples / rate < clip.seconds - 0.1:
                fault = f"soundfile reads only {samples / rate:.1f} of its {clip.seconds:.1f} s"
        except DecoderError as error:
            fault = f"soundfile says: {error}"
    return doubts + ([("needs_wdsproc_decoder", fault)] if fault else [])


def _decode_flac(parts: list[AudioPart], keep: bool | Tape, longest: Longest) -> Mixer:
    """Not by libsndfile, which stops at a stated length that is too low and makes a lost frame silence."""
    infos = [flac_info(part.data) for part in parts]
    for info in infos:
        check_shape(info.rate, info.channels)
    if len(parts) == 1 and _can_go_at_once(parts[0], infos[0]):
        # The usual case, quickly. Any doubt is left to the decoder that streams, which says what is wrong.
        with suppress(DecoderError, DataError):
            mixer = Mixer(keep, longest)
            one_too_long = flac_with_length(
                parts[0].data, infos[0].samples + 1
            )  # so that further sound shows
            _pour(_verified(with_dr_flac(one_too_long, infos[0].bits), infos[0]), mixer)
            return mixer
    mixer = Mixer(keep, longest)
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
                mixer = Mixer(keep, longest)
                for part, info in zip(parts, infos, strict=True):
                    _pour(_verified(with_libsndfile(part.data, dtype="int32"), info), mixer)
                return mixer
        raise DataError("undecodable_audio", f"FFmpeg says: {error}") from error
    return mixer


def _can_go_at_once(part: AudioPart, info: FlacInfo) -> bool:
    """Whether the sound is short enough for one block, and an MD5 can vouch for the result."""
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
    """Interleaved little-endian samples of as many bytes as their bits need."""
    if block.dtype.kind != "i" or 8 * block.itemsize < bits:
        raise DecoderError("its frames do not match its header")
    shift, width = 8 * block.itemsize - bits, -(-bits // 8)
    values = np.ascontiguousarray(block >> shift if shift else block, f"<i{block.itemsize}")
    if width == block.itemsize:
        return values.data
    low_bytes = np.ndarray(values.size, f"V{width}", values.data, strides=(block.itemsize,))
    return low_bytes.copy().view(np.uint8).data
