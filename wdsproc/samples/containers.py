"""What an audio file declares about itself. Decoders read cut files short without a word."""

import struct
import zlib
from dataclasses import dataclass

from wdsproc.core.errors import DataError

_UNSET_SIZES = (0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)  # what writers to a pipe leave behind
_MP3_RATES = (44100, 48000, 32000)
_MP3_KBPS = {
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class FlacInfo:
    rate: int
    channels: int
    bits: int
    samples: int  # 0 if unknown
    md5: bytes | None


def without_id3(data: bytes) -> bytes:
    start = 0
    while data[start : start + 3] == b"ID3" and len(data) >= start + 10:
        size = sum((byte & 0x7F) << (7 * (3 - n)) for n, byte in enumerate(data[start + 6 : start + 10]))
        start += 10 + size + (10 if data[start + 5] & 0x10 else 0)
    body = data[start:].lstrip(b"\0") if start else data
    if body.startswith(b"fLaC") and body[-128:].startswith(b"TAG"):  # an ID3v1 tag, which libFLAC trips on
        return body[:-128]
    return body


def flac_info(data: bytes) -> FlacInfo | None:
    if not data.startswith(b"fLaC"):
        return None
    if len(data) < 42 or data[4] & 0x7F:
        raise DataError("undecodable_audio", "the FLAC's STREAMINFO block is cut or missing")
    packed, md5 = int.from_bytes(data[18:26], "big"), data[26:42]
    rate, channels, bits = packed >> 44, (packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1
    return FlacInfo(rate, channels, bits, packed & (1 << 36) - 1, md5 if any(md5) else None)


def flac_without_length(data: bytes) -> bytes:
    """With the sample count set to unknown, a decoder reads every frame that there is."""
    return b"".join([data[:21], bytes([data[21] & 0xF0, 0, 0, 0, 0]), memoryview(data)[26:]])


def checked(data: bytes) -> bytes:
    """Raise if the container is cut. Returns it, with the length filled in for a piped WAV."""
    if data[:4] in (b"RIFF", b"RF64") and data[8:12] == b"WAVE":
        return _checked_wav(data)
    if data.startswith(b"OggS"):
        _check_ogg(data)
    elif _mp3_frame_size(data[:4]):
        _check_mp3(data)
    elif (
        data.startswith(b"FORM")
        and len(data) + 1 < 8 + int.from_bytes(data[4:8], "big") < _UNSET_SIZES[1] >> 1
    ):
        raise DataError("truncated_audio", "the AIFF is shorter than it declares")
    elif data[4:8] == b"ftyp":
        _check_mp4(data)
    elif data.startswith(b"\x1a\x45\xdf\xa3"):
        _check_matroska(data)
    return data


def _checked_wav(data: bytes) -> bytes:
    position, long_size = 12, None
    while position + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, position)
        position += 8
        if kind == b"ds64":
            long_size = int.from_bytes(data[position + 8 : position + 16], "little")
        if kind != b"data":
            position += size + size % 2
            continue
        present = len(data) - position
        if size == 0xFFFFFFFF and long_size:
            size = long_size
        elif size > present and any(0 <= unset - size < 4096 for unset in _UNSET_SIZES):
            return data
        elif size == 0 and int.from_bytes(data[4:8], "little") + 8 != len(data):
            length = struct.pack("<I", min(present, 0xFFFFFFFF))
            return b"".join(
                [data[:4], b"\xff" * 4, data[8 : position - 4], length, memoryview(data)[position:]]
            )
        if size > present:
            raise DataError("truncated_audio", f"the WAV declares {size} bytes of sound but holds {present}")
        return data
    raise DataError("truncated_audio", "the WAV ends before its sound begins")


def _check_ogg(data: bytes) -> None:
    position = 0
    next_page: dict[int, int] = {}  # of each stream that has not ended
    while data[position : position + 4] == b"OggS" and position + 27 <= len(data):
        flags, _, stream, number, stated, segments = struct.unpack_from("<BqIIIB", data, position + 5)
        end = position + 27 + segments + sum(data[position + 27 : position + 27 + segments])
        if end > len(data):
            raise DataError("truncated_audio", f"the Ogg page at byte {position} is cut")
        if _ogg_checksum(data[position : position + 22] + bytes(4) + data[position + 26 : end]) != stated:
            raise DataError("undecodable_audio", f"the Ogg page at byte {position} fails its checksum")
        if next_page.pop(stream, number) != number:
            raise DataError("truncated_audio", f"an Ogg page is missing before byte {position}")
        if not flags & 4:
            next_page[stream] = number + 1
        position = end
    if next_page or not position:
        raise DataError("truncated_audio", f"the Ogg stream stops at byte {position}, before its last page")


def _ogg_checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order and no inversions."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)


def _mp3_frame_size(header: bytes) -> int:
    """0 unless this begins a frame of layer II or III with a stated bit rate."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return 0
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    speed, rate = header[2] >> 4, header[2] >> 2 & 3
    if version == 1 or layer not in (2, 3) or speed in (0, 15) or rate == 3:
        return 0
    hertz = _MP3_RATES[rate] >> {3: 0, 2: 1, 0: 2}[version]
    samples = 576 if layer == 3 and version != 3 else 1152
    return samples * 125 * _MP3_KBPS[version == 3, layer][speed - 1] // hertz + (header[2] >> 1 & 1)


def mp3_without_count(data: bytes) -> bool:
    """libsndfile guesses the length of such a file from its first frame, and stops there."""
    return bool(_mp3_frame_size(data[:4])) and _mp3_declared_frames(data) is None


def _mp3_declared_frames(data: bytes) -> int | None:
    at = max(data.find(b"Xing", 4, 44), data.find(b"Info", 4, 44))
    if at < 0 or len(data) < at + 12 or not data[at + 7] & 1:
        return None
    return int.from_bytes(data[at + 8 : at + 12], "big") or None


def _check_mp3(data: bytes) -> None:
    position = frames = 0
    while size := _mp3_frame_size(data[position : position + 4]):
        position, frames = position + size, frames + 1
    if position > len(data) or data[position:][:4] in (b"\xff", data[:2], data[:2] + data[-1:]):
        raise DataError("truncated_audio", "the MP3 ends inside a frame")
    declared = _mp3_declared_frames(data)
    if declared is not None and frames < declared:
        raise DataError("truncated_audio", f"the MP3 declares {declared} frames but holds {frames - 1}")


def _check_mp4(data: bytes) -> None:
    position = 0
    while position + 8 <= len(data):
        size = int.from_bytes(data[position : position + 4], "big")
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16], "big")
        if size < 8 or not data[position + 4 : position + 8].isalnum():
            return
        position += size
    if position > len(data):
        raise DataError("truncated_audio", f"the MP4 declares {position} bytes but holds {len(data)}")


def _check_matroska(data: bytes) -> None:
    position = 0
    for _ in ("header", "segment"):
        width = 9 - data[position + 4].bit_length() if position + 4 < len(data) else 9
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[position + 4 : position + 4 + width], "big") & unknown
        if width > 8 or size == unknown:
            return
        position += 4 + width + size
    if position > len(data):
        raise DataError("truncated_audio", f"the WebM declares {position} bytes but holds {len(data)}")
