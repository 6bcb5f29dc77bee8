"""Decoding a recording to mono, and making sure that it is all there.

The bytes decide the format, and the file's name is never asked. `decode_audio` has `containers/` divide the
bytes into parts, has a decoder turn each part into blocks, and has a `Mixer` turn the blocks into one clip.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from wdsproc.audio.containers.flac import FLAC_MAGIC, read_flac_info
from wdsproc.audio.containers.mpeg_frames import is_mpeg_audio
from wdsproc.audio.containers.ogg_pages import PAGE_MAGIC
from wdsproc.audio.containers.parsing import find_parts
from wdsproc.audio.containers.parts import AudioPart, AudioWarning
from wdsproc.audio.decoders import (
    DecoderError,
    SoundShape,
    decode_with_ffmpeg,
    decode_with_libsndfile,
    read_shape_with_libsndfile,
)
from wdsproc.audio.destinations import Destination, Memory, Nowhere
from wdsproc.audio.flac_decoding import decode_flac
from wdsproc.audio.mixing import LengthLimit, Mixer, max_seconds_in_memory
from wdsproc.core.errors import DataError
from wdsproc.samples.events import Clip

# A table may have rounded a recording's length by this much.
_ROUNDING_SECONDS = 0.5
# Two decoders may differ by this much on the length of one file.
_DECODER_TOLERANCE_SECONDS = 0.1
_FLAC_DEPTHS_OF_SOUNDFILE = (8, 16, 24)
_CODES_OF_MISSED_SOUND = ("unread_audio", "unsure_end")


class DecodedAudio(NamedTuple):
    """A decoded recording. `checksummed` says that the file's own checksums vouch for every sample."""

    clip: Clip
    checksummed: bool
    warnings: list[AudioWarning]


class _Attempt(NamedTuple):
    """The outcome of decoding every part of a recording.

    Attributes:
        mixer: The mixer that took the sound.
        warnings: The decoder's own warnings.
        fell_back: FFmpeg was given every part, because libsndfile failed or could take none of them.
    """

    mixer: Mixer
    warnings: list[AudioWarning]
    fell_back: bool = False


def decode_audio(
    data: bytes, into: Destination | None = None, max_seconds: float | None = None
) -> DecodedAudio:
    """Decode a recording, by default into memory. Raises DataError, at once if it is well past `max_seconds`.

    If the sound goes `Nowhere`, the file is being checked. The warnings then also say which other readers
    would fail on it.
    """
    if not data:
        raise DataError("empty_audio", "it has no bytes")
    destination = into or Memory()
    limit = LengthLimit(in_memory=isinstance(destination, Memory), max_seconds=max_seconds)
    new_mixer = partial(Mixer, destination, limit)

    parts, warnings = find_parts(data)
    stated_seconds = sum(part.seconds for part in parts)
    if parts[0].data.startswith(FLAC_MAGIC):
        limit.check(stated_seconds, read_flac_info(parts[0].data).rate, stated=True)
        has_checksums = all(read_flac_info(part.data).md5 for part in parts)
        attempt = _Attempt(decode_flac(parts, new_mixer), warnings=[])
    else:
        limit.check(stated_seconds, rate=0, stated=True)  # The rate is not known yet.
        has_checksums = all(part.data.startswith(PAGE_MAGIC) and part.marks_own_end for part in parts)
        attempt = _decode_with_fallback(parts, new_mixer)
    clip = attempt.mixer.make_clip()

    warnings += attempt.warnings
    if isinstance(destination, Nowhere):
        warnings += _warn_for_other_readers(data, parts[0], clip, attempt.fell_back)
    checksummed = has_checksums and not _may_have_missed_sound(warnings)
    warnings += attempt.mixer.level_warnings()
    return DecodedAudio(clip=clip, checksummed=checksummed, warnings=warnings)


def mix_array(block: np.ndarray, rate: int) -> DecodedAudio:
    """Check and mix a `[samples, channels]` array as if it had been decoded. Raises DataError."""
    mixer = Mixer(Memory(), LengthLimit())
    mixer.add(rate, block)
    return DecodedAudio(clip=mixer.make_clip(), checksummed=False, warnings=mixer.level_warnings())


def read_stated_shape(data: bytes) -> SoundShape | None:
    """Return the recording's samples, rate and channels without decoding, if a header states them exactly."""
    try:
        parts = find_parts(data).parts
        if len(parts) > 1 or parts[0].needs_ffmpeg:
            return None
        shape = read_shape_with_libsndfile(parts[0].data)
    except (DataError, DecoderError):
        return None
    if shape is None or not shape.samples:
        return None
    return shape


def is_longer_than(data: bytes, seconds: float | None) -> bool:
    """Tell whether the header shows the recording to be longer than `seconds`, by more than rounding."""
    if not seconds:
        return False
    shape = read_stated_shape(data)
    return shape is not None and shape.samples / shape.rate > seconds + _ROUNDING_SECONDS


def _may_have_missed_sound(warnings: list[AudioWarning]) -> bool:
    return any(warning.code in _CODES_OF_MISSED_SOUND for warning in warnings)


def _decode_with_fallback(parts: list[AudioPart], new_mixer: Callable[[], Mixer]) -> _Attempt:
    """Decode with libsndfile, or with FFmpeg if that fails. Raises DataError if both fail."""
    first_failure = ""
    if not all(part.needs_ffmpeg for part in parts):
        try:
            return _decode_parts(parts, new_mixer(), force_ffmpeg=False)
        except DecoderError as error:
            first_failure = f"libsndfile says: {error} "
        except DataError as error:
            # libsndfile gives each link of a chain of Opus its own rate, while FFmpeg gives all the same.
            if error.code != "unsupported_audio":
                raise
    try:
        return _decode_parts(parts, new_mixer(), force_ffmpeg=True)
    except DecoderError as error:
        code = "unsupported_audio" if error.unsupported else "undecodable_audio"
        raise DataError(code, f"{first_failure}FFmpeg says: {error}") from error


def _decode_parts(parts: list[AudioPart], mixer: Mixer, force_ffmpeg: bool) -> _Attempt:
    """Decode each part into the mixer, with libsndfile unless FFmpeg is forced or the part needs it."""
    warnings: list[AudioWarning] = []
    for part in parts:
        if force_ffmpeg or part.needs_ffmpeg:
            blocks = decode_with_ffmpeg(part.data, mixer.check_stated_length, warnings)
        else:
            blocks = decode_with_libsndfile(part.data, mixer.check_stated_length)
        mixer.add_all(blocks)
    return _Attempt(mixer, warnings, fell_back=force_ffmpeg)


def _warn_for_other_readers(
    data: bytes, first_part: AudioPart, clip: Clip, fell_back: bool
) -> list[AudioWarning]:
    """Warn if `tokenize` without `--cut`, or plain soundfile, would not read the sound that was just read."""
    warnings = []
    max_seconds = max_seconds_in_memory(clip.rate)
    if clip.seconds > max_seconds:
        detail = f"it is {clip.seconds / 3600:.1f} h long; the limit is {max_seconds / 3600:.1f} h"
        warnings.append(AudioWarning("needs_cut", detail))
    failure = _explain_soundfile_failure(data, first_part, clip, fell_back)
    if failure:
        warnings.append(AudioWarning("needs_wdsproc_decoder", failure))
    return warnings


def _explain_soundfile_failure(data: bytes, first_part: AudioPart, clip: Clip, fell_back: bool) -> str | None:
    """Say why soundfile would not read all of the file as it stands, or return None if no reason is known."""
    if first_part.data.startswith(FLAC_MAGIC):
        info = read_flac_info(first_part.data)
        if not info.samples:
            return "soundfile cannot read a FLAC without a length"
        if info.bits not in _FLAC_DEPTHS_OF_SOUNDFILE:
            return f"soundfile cannot read {info.bits}-bit FLAC"
    if not fell_back and first_part.data == data:  # The file needed neither mending nor the fallback.
        return None
    if is_mpeg_audio(first_part.data):  # libsndfile only estimates the length of MPEG audio.
        return None
    try:
        shape = read_shape_with_libsndfile(data)
    except DecoderError as error:
        return f"soundfile says: {error}"
    if shape is not None:
        readable_seconds = shape.samples / shape.rate
        if readable_seconds < clip.seconds - _DECODER_TOLERANCE_SECONDS:
            return f"soundfile reads only {readable_seconds:.1f} of its {clip.seconds:.1f} s"
    return None
