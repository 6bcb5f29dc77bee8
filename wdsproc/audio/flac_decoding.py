"""Decoding a FLAC, and checking the sound against the length and the MD5 in its header.

dr_flac      is tried first on a short, plain file, because it is the fastest.
FFmpeg       takes every other file, and any that dr_flac failed on. It streams, and says what is wrong.
libsndfile   is the last resort, because it stops at a stated length that is too low, and turns a lost
             frame into silence.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from wdsproc.audio.containers.flac import FlacInfo, read_flac_info, restate_flac_length
from wdsproc.audio.containers.parts import AudioPart
from wdsproc.audio.decoders import (
    DecoderError,
    SoundBlocks,
    decode_with_dr_flac,
    decode_with_ffmpeg,
    decode_with_libsndfile,
)
from wdsproc.audio.mixing import Mixer, check_shape
from wdsproc.core.errors import DataError

_MAX_VALUES_AT_ONCE = 1 << 23


def decode_flac(parts: list[AudioPart], new_mixer: Callable[[], Mixer]) -> Mixer:
    """Decode the parts of a FLAC, and return the mixer that took their sound. Raises DataError.

    Each decoder that is tried gets a fresh mixer from `new_mixer`.
    """
    infos = [read_flac_info(part.data) for part in parts]
    for info in infos:
        check_shape(info.rate, info.channels)

    if len(parts) == 1 and _suits_dr_flac(parts[0], infos[0]):
        with suppress(DecoderError, DataError):
            return _mix_with_dr_flac(parts[0], infos[0], new_mixer())
    try:
        return _mix_with_ffmpeg(parts, infos, new_mixer())
    except DecoderError as error:
        # An MD5 can prove that the file is whole, and that FFmpeg only tripped over an odd block size.
        if all(info.md5 for info in infos):
            with suppress(DecoderError, DataError):
                return _mix_with_libsndfile(parts, infos, new_mixer())
        raise DataError("undecodable_audio", f"FFmpeg says: {error}") from error


def _suits_dr_flac(part: AudioPart, info: FlacInfo) -> bool:
    """Tell whether the sound is short enough for one block, and an MD5 can vouch for the result."""
    is_short = info.samples * info.channels <= _MAX_VALUES_AT_ONCE
    return part.ends_as_stated and is_short and info.md5 is not None and info.bits in (16, 24)


def _mix_with_dr_flac(part: AudioPart, info: FlacInfo, mixer: Mixer) -> Mixer:
    # dr_flac stops at the stated length, so one more sample is stated to let any further sound show.
    data = restate_flac_length(part.data, info.samples + 1)
    mixer.add_all(_verify_blocks(decode_with_dr_flac(data, info.bits), info))
    return mixer


def _mix_with_ffmpeg(parts: list[AudioPart], infos: list[FlacInfo], mixer: Mixer) -> Mixer:
    """Decode every frame of each part, whatever length its header states, and check the sound."""
    for part, info in zip(parts, infos, strict=True):
        blocks = decode_with_ffmpeg(
            restate_flac_length(part.data, 0),
            check_length=None if info.samples else mixer.check_stated_length,
            refuse_gaps=not info.md5,  # An MD5 would show a gap by itself.
        )
        mixer.add_all(_verify_blocks(blocks, info))
    return mixer


def _mix_with_libsndfile(parts: list[AudioPart], infos: list[FlacInfo], mixer: Mixer) -> Mixer:
    for part, info in zip(parts, infos, strict=True):
        mixer.add_all(_verify_blocks(decode_with_libsndfile(part.data, dtype="int32"), info))
    return mixer


def _verify_blocks(blocks: SoundBlocks, info: FlacInfo) -> SoundBlocks:
    """Pass the blocks on, and after the last one raise DataError unless they fit the length and the MD5."""
    digest = hashlib.md5(usedforsecurity=False)
    samples = 0
    for rate, block in blocks:
        if info.md5:
            digest.update(_to_hashed_bytes(block, info.bits))
        samples += len(block)
        yield rate, block
    if info.samples and samples != info.samples:
        raise DataError("flac_length_mismatch", f"it declares {info.samples} samples but holds {samples}")
    if info.md5 and digest.digest() != info.md5:
        raise DataError("flac_md5_mismatch", "the decoded sound does not match the MD5 in its header")


def _to_hashed_bytes(block: np.ndarray, bits: int) -> memoryview:
    """Return a `[samples, channels]` block in the form that FLAC hashes.

    That form is interleaved and little-endian, with each value in as many bytes as its bits need.
    """
    spare_bits = 8 * block.itemsize - bits
    if block.dtype.kind != "i" or spare_bits < 0:
        raise DecoderError("its frames do not match its header")
    if spare_bits:  # The decoders align each value to the top bit.
        block = block >> spare_bits
    values = np.ascontiguousarray(block, f"<i{block.itemsize}")
    value_bytes = (bits + 7) // 8
    if value_bytes == values.itemsize:
        return values.data
    # This view has just the low bytes of each value, such as 3 of its 4, and the copy closes the gaps.
    low_bytes = np.ndarray(values.size, f"V{value_bytes}", values.data, strides=(values.itemsize,))
    return low_bytes.copy().view(np.uint8).data
