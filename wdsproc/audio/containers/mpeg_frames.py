"""The frame headers of MPEG audio (MP3 and MP2) and of AAC in ADTS.

Each frame begins with a header, from which its size follows, and the next frame comes right after it.

    MPEG header, 4 bytes
    Byte  Bit fields
    0     Sync code, all ones (8)
    1     Sync code, all ones (3), version (2), layer (2), "has no CRC" (1)
    2     Bit rate code (4), rate code (2), "has a byte of padding" (1), private (1)
    3     Channels and flags (8)

    ADTS header, 7 bytes
    Byte  Bit fields
    0     Sync code, all ones (8)
    1     Sync code, all ones (4), version (1), layer, always 0 (2), "has no CRC" (1)
    2     Profile (2), rate code (4), private (1), channels (1)
    3-5   Channels and flags (6), size of the frame in bytes (13), buffer fullness (5)
    6     Buffer fullness (6), blocks of 1024 samples - 1 (2)

An MP3 may begin with a frame that holds a Xing header in place of sound:

    Offset  Size  Content, big-endian
    0       4     "Xing" or "Info"
    4       4     Flags, which say which of the fields below are there
    8       4     Number of frames in the file
    12      4     Number of bytes in the file
"""

import struct
from functools import lru_cache
from typing import NamedTuple

MPEG_HEADER_BYTES = 4
_ADTS_HEADER_BYTES = 7
_CRC_BYTES = 2

# These masks and values apply to byte 1.
_MPEG_SYNC = 0xE0
_ADTS_SYNC_AND_LAYER_MASK = 0xF6
_ADTS_SYNC_AND_LAYER = 0xF0
_LAYER_MASK = 0b110
_LAYER_2 = 0b100
_LAYER_3 = 0b010
_HAS_NO_CRC = 0b1

_MPEG_1 = 3
_MPEG_2 = 2
_MPEG_2_5 = 0
_RATES_BY_VERSION = {
    _MPEG_1: (44100, 48000, 32000),
    _MPEG_2: (22050, 24000, 16000),
    _MPEG_2_5: (11025, 12000, 8000),
}
# These tables begin at bit rate code 1. Code 0 stands for a free bit rate, and code 15 is forbidden.
_MPEG_1_KBPS_BY_LAYER = {
    _LAYER_3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    _LAYER_2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
}
_LOW_RATE_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BYTES_IN_A_KILOBIT = 125
_FRAME_SAMPLES = 1152
_LOW_RATE_LAYER_3_FRAME_SAMPLES = 576

_ADTS_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_ADTS_SIZE_SHIFT = 5
_ADTS_SIZE_MASK = 0x1FFF
_ADTS_BLOCK_SAMPLES = 1024

# Where a Xing header lies in its frame depends on the version and the channels, so its name is searched for.
_XING_SEARCHED_BYTES = 44
_XING_FIELDS = struct.Struct(">4xIII")
_XING_HAS_FRAMES = 1
_XING_HAS_BYTES = 2

_NO_FRAME = (0, 0.0)


class FrameRun(NamedTuple):
    """Frames that follow one another without a gap. `end` lies past the data if the last frame is cut."""

    frames: int
    end: int
    seconds: float


class XingHeader(NamedTuple):
    """The frames and the bytes that an MP3 declares. Each is 0 if it is not declared."""

    frames: int
    size: int


def walk_frames(data: bytes, start: int, max_frames: int = 0) -> FrameRun:
    """Follow the frames from `start` on, until a header is invalid. A `max_frames` of 0 sets no limit."""
    if is_adts(data[start : start + 2]):
        measure_frame = _measure_adts_frame
        header_bytes = _ADTS_HEADER_BYTES
    else:
        measure_frame = _measure_mpeg_frame
        header_bytes = MPEG_HEADER_BYTES
    position = start
    frames = 0
    seconds = 0.0
    while not max_frames or frames < max_frames:
        frame_bytes, frame_seconds = measure_frame(data[position : position + header_bytes])
        if not frame_bytes:
            break
        position += frame_bytes
        frames += 1
        seconds += frame_seconds
    return FrameRun(frames, position, seconds)


def is_mpeg_audio(data: bytes) -> bool:
    """Tell whether the data begins with the header of an MP3 or MP2 frame."""
    frame_bytes, _ = _measure_mpeg_frame(data[:MPEG_HEADER_BYTES])
    return frame_bytes > 0


def is_adts(header: bytes) -> bool:
    """Tell whether the first two bytes are those of an ADTS frame."""
    if len(header) < 2:
        return False
    return header[0] == 0xFF and (header[1] & _ADTS_SYNC_AND_LAYER_MASK) == _ADTS_SYNC_AND_LAYER


def read_xing_header(data: bytes, frame: int) -> XingHeader:
    """Return what the Xing header in the frame at this offset declares, or zeros if there is none."""
    search_start = frame + MPEG_HEADER_BYTES
    search_end = frame + _XING_SEARCHED_BYTES
    xing_at = max(data.find(b"Xing", search_start, search_end), data.find(b"Info", search_start, search_end))
    if xing_at < 0 or xing_at + _XING_FIELDS.size > len(data):
        return XingHeader(frames=0, size=0)
    flags, frames, size = _XING_FIELDS.unpack_from(data, xing_at)
    if not flags & _XING_HAS_FRAMES:
        return XingHeader(frames=0, size=0)
    return XingHeader(frames=frames, size=size if flags & _XING_HAS_BYTES else 0)


def continues_earlier_frames(data: bytes, frame: int) -> bool | None:
    """Tell whether the frame at this offset needs earlier frames. Return None if its codec does not show it.

    Most frames of layer III keep their first bits in the frames before them, and state how far back those
    bits begin right after their header and its CRC. The first frame of a file states 0.
    """
    flags = data[frame + 1]
    if (flags & _LAYER_MASK) != _LAYER_3:
        return None
    distance_at = frame + MPEG_HEADER_BYTES
    if not flags & _HAS_NO_CRC:
        distance_at += _CRC_BYTES
    return distance_at < len(data) and data[distance_at] != 0


@lru_cache(maxsize=4096)  # A file has a frame for every 26 ms, but few different headers.
def _measure_mpeg_frame(header: bytes) -> tuple[int, float]:
    """Return a frame's bytes and seconds, or zeros unless it is of layer II or III with a stated bit rate."""
    if len(header) < MPEG_HEADER_BYTES or header[0] != 0xFF or (header[1] & _MPEG_SYNC) != _MPEG_SYNC:
        return _NO_FRAME
    version = (header[1] >> 3) & 0b11
    layer = header[1] & _LAYER_MASK
    bit_rate_code = header[2] >> 4
    rate_code = (header[2] >> 2) & 0b11
    padding_bytes = (header[2] >> 1) & 0b1
    if version not in _RATES_BY_VERSION or layer not in (_LAYER_2, _LAYER_3):
        return _NO_FRAME
    rates = _RATES_BY_VERSION[version]
    if bit_rate_code in (0, 15) or rate_code >= len(rates):
        return _NO_FRAME

    rate = rates[rate_code]
    if version == _MPEG_1:
        kbps = _MPEG_1_KBPS_BY_LAYER[layer][bit_rate_code - 1]
        samples = _FRAME_SAMPLES
    else:
        kbps = _LOW_RATE_KBPS[bit_rate_code - 1]
        samples = _LOW_RATE_LAYER_3_FRAME_SAMPLES if layer == _LAYER_3 else _FRAME_SAMPLES
    frame_bytes = samples * _BYTES_IN_A_KILOBIT * kbps // rate + padding_bytes
    return frame_bytes, samples / rate


def _measure_adts_frame(header: bytes) -> tuple[int, float]:
    """Return a frame's bytes and seconds, or zeros if this is no valid ADTS header."""
    if len(header) < _ADTS_HEADER_BYTES or not is_adts(header):
        return _NO_FRAME
    rate_code = (header[2] >> 2) & 0b1111
    frame_bytes = (int.from_bytes(header[3:6], "big") >> _ADTS_SIZE_SHIFT) & _ADTS_SIZE_MASK
    if rate_code >= len(_ADTS_RATES) or frame_bytes <= _ADTS_HEADER_BYTES:
        return _NO_FRAME
    blocks = (header[6] & 0b11) + 1
    return frame_bytes, _ADTS_BLOCK_SAMPLES * blocks / _ADTS_RATES[rate_code]
