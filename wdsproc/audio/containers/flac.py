"""Reading a FLAC's header, and finding the end of its last frame.

A FLAC is "fLaC", metadata blocks, and then frames of sound. The first block is always STREAMINFO.
Numbers are big-endian.

    Start of the file
    Offset  Size  Content
    0       4     "fLaC"
    4       1     As in every block: whether it is the last (1 bit), and its type (7 bits, 0 for STREAMINFO)
    5       3     As in every block: the size of its content, here 34
    8       2     Fewest samples in a frame
    10      2     Most samples in a frame
    12      6     Fewest and most bytes in a frame
    18      8     Rate (20 bits), channels - 1 (3), bits a sample - 1 (5), and samples (36, 0 if unknown)
    26      16    MD5 of the decoded sound, or zeros

    Frame
    Offset  Size  Content
    0       2     Sync code: FF F8 if all frames but the last have as many samples, and FF F9 otherwise
    2       1     Codes for the number of samples (4 bits) and the rate (4)
    3       1     Codes for the channels (4 bits) and the depth, which is the bits a sample (3); a spare bit
    4       1+    After FF F8, the frame's number, coded as UTF-8 codes a character
    ...           The rest of the header, the sound, and a CRC-16 of the whole frame
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from wdsproc.audio.containers.flac_crc import find_crc_ends, has_valid_crc
from wdsproc.audio.containers.parts import AudioPart, is_placeholder
from wdsproc.audio.decoders import DecoderError, check_flac_frames
from wdsproc.core.errors import DataError

FLAC_MAGIC = b"fLaC"

_BLOCK_HEADER_BYTES = 4
_IS_LAST_BLOCK = 0x80
_BLOCK_TYPE_MASK = 0x7F

# These offsets count from the start of the file.
_FIRST_BLOCK_AT = 4
_STREAMINFO_SIZE_AT = 5
_STREAMINFO_AT = 8
_MAX_FRAME_SAMPLES_AT = 10
_FORMAT_AT = 18
_SAMPLES_AT = 21  # The count begins in the low half of this byte.
_MD5_AT = 26
_STREAMINFO_END = 42
_STREAMINFO_SIZE = b"\0\0\x22"

# These pick the fields out of the 64 bits at `_FORMAT_AT`.
_RATE_SHIFT = 44
_CHANNELS_SHIFT = 41
_CHANNELS_MASK = 0b111
_BITS_SHIFT = 36
_BITS_MASK = 0b11111
_SAMPLES_MASK = (1 << 36) - 1

# These offsets count from the start of a frame.
_CODES_AT = 2
_DEPTH_CODE_AT = 3
_FRAME_NUMBER_AT = 4
_RATE_AND_DEPTH_MASK = 0x0F0F  # This applies to the two bytes at `_CODES_AT`.
_RATE_CODE_MASK = 0x0F  # This applies to the first of the two bytes alone.
_DEPTH_CODE_MASK = 0x0E  # This applies to the second alone.
_FIXED_SIZE_SYNC = b"\xff\xf8"
_VARIABLE_SIZE_SYNC = b"\xff\xf9"
_SYNC_BYTES = 2
_RATE_BY_CODE = (None, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)

_MAX_FRAME_SAMPLES = 65535
_MAX_FRAME_OVERHEAD_BYTES = 64
# A sync code or a right CRC can occur by chance inside the sound, so this many of each are tried.
_MAX_TRIES = 32


@dataclass(frozen=True)
class FlacInfo:
    """What a FLAC's STREAMINFO block states.

    Attributes:
        bits: The bits in one sample of one channel.
        samples: The samples in each channel, or 0 if the header does not know them.
        md5: The MD5 of the decoded sound, or None if the encoder wrote none.
        max_frame_samples: The most samples in one frame.
    """

    rate: int
    channels: int
    bits: int
    samples: int
    md5: bytes | None
    max_frame_samples: int


def read_flac_info(data: bytes, start: int = 0) -> FlacInfo:
    """Parse the STREAMINFO block of the FLAC at `start`. Raises DataError if the block is cut or missing."""
    header = data[start : start + _STREAMINFO_END]
    if len(header) < _STREAMINFO_END or header[_FIRST_BLOCK_AT] & _BLOCK_TYPE_MASK:
        raise DataError("undecodable_audio", "the FLAC's STREAMINFO block is cut or missing")
    packed = int.from_bytes(header[_FORMAT_AT:_MD5_AT], "big")
    channels = ((packed >> _CHANNELS_SHIFT) & _CHANNELS_MASK) + 1
    bits = ((packed >> _BITS_SHIFT) & _BITS_MASK) + 1
    samples = packed & _SAMPLES_MASK
    md5 = header[_MD5_AT:]
    has_md5 = any(md5)
    sample_bytes = (bits + 7) // 8
    # An encoder that reads a piped WAV copies that file's placeholder as its own length.
    if not has_md5 and is_placeholder(samples * channels * sample_bytes):
        samples = 0
    return FlacInfo(
        rate=packed >> _RATE_SHIFT,
        channels=channels,
        bits=bits,
        samples=samples,
        md5=md5 if has_md5 else None,
        max_frame_samples=int.from_bytes(header[_MAX_FRAME_SAMPLES_AT : _MAX_FRAME_SAMPLES_AT + 2], "big"),
    )


def restate_flac_length(data: bytes, samples: int) -> bytes:
    """Return the FLAC with another count of samples in its header.

    A decoder may stop at that count. With a count of 0, it reads every frame there is.
    """
    previous_field = data[_SAMPLES_AT] & 0xF0
    packed = (previous_field << 32) | samples
    count = packed.to_bytes(_MD5_AT - _SAMPLES_AT, "big")
    return b"".join([data[:_SAMPLES_AT], count, memoryview(data)[_MD5_AT:]])


def read_flac(data: bytes, start: int) -> AudioPart:
    """Return the FLAC at `start`, up to the end of its last frame.

    Whatever follows is cut off, because PyAV 17 refuses it, and PyAV 18 passes over it even if it is sound.
    """
    info = read_flac_info(data, start)
    first_frame = _find_first_frame(data, start)
    end = _find_next_flac(data, first_frame)
    # At worst a frame is not compressed, and a channel that holds a difference takes one more bit a sample.
    frame_samples = info.max_frame_samples or _MAX_FRAME_SAMPLES
    max_frame_bytes = _MAX_FRAME_OVERHEAD_BYTES + frame_samples * info.channels * (info.bits + 1) // 8

    last_frame = _find_frame_ending_at(data, first_frame, end, max_frame_bytes)
    # An MD5 is taken at one depth, so in a file that has one, a change of depth is damage.
    if last_frame is not None and not info.md5 and _depths_differ(data, first_frame, last_frame):
        raise DataError("unsupported_audio", "its bits a sample change")
    # Zeros after a frame leave its CRC right, so they may be padding although a last frame was found.
    if last_frame is None or data.endswith(bytes(3), 0, end):
        streaminfo = data[start + _STREAMINFO_AT : start + _STREAMINFO_END]
        end = _find_end_by_decoding(
            data, streaminfo, first_frame=first_frame, end=end, max_frame_bytes=max_frame_bytes
        )
    return AudioPart(
        data=data[start:end],
        end=end,
        marks_own_end=bool(info.samples or info.md5),
        seconds=info.samples / info.rate if info.rate else 0.0,
        ends_as_stated=last_frame is not None and _is_stated_last_frame(data, last_frame, info),
    )


def _find_first_frame(data: bytes, start: int) -> int:
    """Return the offset at which the metadata blocks end."""
    position = start + _FIRST_BLOCK_AT
    while position < len(data):
        is_last = data[position] & _IS_LAST_BLOCK
        size = int.from_bytes(data[position + 1 : position + _BLOCK_HEADER_BYTES], "big")
        position += _BLOCK_HEADER_BYTES + size
        if is_last:
            break
    return min(position, len(data))


def _find_next_flac(data: bytes, position: int) -> int:
    """Return the offset of the next FLAC's header after `position`, or the end of the data."""
    while True:
        position = data.find(FLAC_MAGIC, position + 1)
        if position < 0:
            return len(data)
        if data.startswith(_STREAMINFO_SIZE, position + _STREAMINFO_SIZE_AT):
            return position


def _find_syncs_backwards(data: bytes, first_frame: int, start: int, end: int) -> Iterator[int]:
    """Yield each offset in `data[start:end]` that has the first frame's sync code, from the last one back."""
    sync = _VARIABLE_SIZE_SYNC if data.startswith(_VARIABLE_SIZE_SYNC, first_frame) else _FIXED_SIZE_SYNC
    position = data.rfind(sync, start, end)
    while position >= 0:
        yield position
        position = data.rfind(sync, start, position)


def _find_frame_ending_at(data: bytes, first_frame: int, end: int, max_frame_bytes: int) -> int | None:
    """Return the offset of a frame whose CRC says that it ends exactly at `end`, or None."""
    earliest = max(first_frame, end - max_frame_bytes)
    for frame in islice(_find_syncs_backwards(data, first_frame, earliest, end), _MAX_TRIES):
        if has_valid_crc(data[frame:end]):
            return frame
    return None


def _find_end_by_decoding(
    data: bytes, streaminfo: bytes, first_frame: int, end: int, max_frame_bytes: int
) -> int:
    """Return the end of the last frame that decodes. Raises DataError if a broken frame follows that one.

    If no frame near the end decodes, this returns `end`, and leaves the decoder to say what is wrong.
    """
    first_codes = _rate_and_depth_codes(data, first_frame)
    syncs = _find_syncs_backwards(data, first_frame, first_frame, end)
    candidates = (sync for sync in syncs if _rate_and_depth_codes(data, sync) == first_codes)
    for frame in islice(candidates, _MAX_TRIES):
        crc_ends = find_crc_ends(data, frame, min(frame + max_frame_bytes, end))
        for frame_end in islice(crc_ends, _MAX_TRIES):
            try:
                check_flac_frames(streaminfo, memoryview(data)[frame:frame_end])
            except DecoderError:
                continue
            # Bytes that begin as the first frame does are a further frame, and not a tag or padding.
            following = data[frame_end : min(frame_end + _SYNC_BYTES, end)]
            if following and data.startswith(following, first_frame):
                detail = f"the FLAC's frame at byte {frame_end} is cut or damaged"
                raise DataError("undecodable_audio", detail)
            return frame_end
    return end


def _rate_and_depth_codes(data: bytes, frame: int) -> int:
    return int.from_bytes(data[frame + _CODES_AT : frame + _FRAME_NUMBER_AT], "big") & _RATE_AND_DEPTH_MASK


def _depths_differ(data: bytes, frame: int, other_frame: int) -> bool:
    """Tell whether two frames state different depths. A code of 0 states none, and refers to STREAMINFO."""
    depth = _depth_code(data, frame)
    other_depth = _depth_code(data, other_frame)
    return depth != 0 and other_depth != 0 and depth != other_depth


def _depth_code(data: bytes, frame: int) -> int:
    # A slice gives 0 for a frame that is cut before this byte.
    return int.from_bytes(data[frame + _DEPTH_CODE_AT : frame + _FRAME_NUMBER_AT], "big") & _DEPTH_CODE_MASK


def _is_stated_last_frame(data: bytes, frame: int, info: FlacInfo) -> bool:
    """Tell whether a frame has the stated rate, and the number that the last of equally long frames has."""
    if not info.samples or not info.max_frame_samples or info.rate not in _RATE_BY_CODE:
        return False
    last_number = (info.samples - 1) // info.max_frame_samples
    if last_number > sys.maxunicode:
        return False
    coded_number = chr(last_number).encode(errors="surrogatepass")
    return (
        data.startswith(_FIXED_SIZE_SYNC, frame)
        and data.startswith(coded_number, frame + _FRAME_NUMBER_AT)
        and (data[frame + _CODES_AT] & _RATE_CODE_MASK) == _RATE_BY_CODE.index(info.rate)
    )
