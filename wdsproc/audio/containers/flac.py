"""FLAC: its STREAMINFO, and the end of its last frame."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice

from wdsproc.audio.containers.parts import AudioPart, is_placeholder
from wdsproc.audio.decoders import DecoderError, check_flac_frames
from wdsproc.core.errors import DataError

_MAX_TRIES = 32
_RATE_CODES = (None, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)


@dataclass(frozen=True)
class FlacInfo:
    rate: int
    channels: int
    bits: int
    samples: int  # 0 if unknown
    md5: bytes | None
    block_samples: int  # the most in a frame


def flac_info(data: bytes, start: int = 0) -> FlacInfo:
    head = data[start : start + 42]
    if len(head) < 42 or head[4] & 0x7F:
        raise DataError("undecodable_audio", "the FLAC's STREAMINFO block is cut or missing")
    packed, md5 = int.from_bytes(head[18:26], "big"), head[26:]
    rate, channels, bits = packed >> 44, (packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1
    samples, block_samples = packed & (1 << 36) - 1, int.from_bytes(head[10:12], "big")
    if not any(md5) and is_placeholder(samples * channels * -(-bits // 8)):  # copied from a piped WAV
        samples = 0
    return FlacInfo(rate, channels, bits, samples, md5 if any(md5) else None, block_samples)


def first_flac_frame(data: bytes, start: int = 0) -> int:
    """Where the metadata blocks end."""
    position, last = start + 4, False
    while not last and position < len(data):
        last = data[position] > 127
        position += 4 + int.from_bytes(data[position + 1 : position + 4], "big")
    return min(position, len(data))


def flac_with_length(data: bytes, samples: int) -> bytes:
    """Restate the count of samples, at which a decoder may stop. With 0, it reads every frame there is."""
    stated = (data[21] & 0xF0) << 32 | samples
    return b"".join([data[:21], stated.to_bytes(5, "big"), memoryview(data)[26:]])


def flac_part(data: bytes, start: int) -> AudioPart:
    """Up to its last frame. PyAV 17 refuses what follows, and 18 passes over it even if it is sound."""
    info, first = flac_info(data, start), first_flac_frame(data, start)
    end = first
    while (end := data.find(b"fLaC", end + 1)) > 0 and not data.startswith(b"\0\0\x22", end + 5):
        pass
    end = len(data) if end < 0 else end
    longest = 64 + (info.block_samples or 65535) * info.channels * (info.bits + 1) // 8
    near = islice(_syncs(data, first, max(first, end - longest), end), _MAX_TRIES)
    last = next((at for at in near if _has_its_crc(data[at:end])), None)
    # With an MD5, which takes one depth, that is damage.
    if last and not info.md5 and len({_depth(data, first), _depth(data, last)} - {0}) > 1:
        raise DataError("unsupported_audio", "its bits a sample change")
    if last is None or data.endswith(bytes(3), 0, end):
        end = _end_of_frames(data, data[start + 8 : start + 42], first, end, longest)
    seconds = info.samples / info.rate if info.rate else 0.0
    is_regular = last is not None and _is_final_frame(data, last, info)
    return AudioPart(
        data[start:end], end, bool(info.samples or info.md5), seconds=seconds, is_regular=is_regular
    )


def _is_final_frame(data: bytes, frame: int, info: FlacInfo) -> bool:
    """Whether the frame has the stated rate, and the number that the last one has if all are of one size."""
    if not info.samples or not info.block_samples or info.rate not in _RATE_CODES:
        return False
    number = (info.samples - 1) // info.block_samples
    return (
        number <= sys.maxunicode
        and data.startswith(b"\xff\xf8", frame)
        and data.startswith(chr(number).encode(errors="surrogatepass"), frame + 4)  # as FLAC codes it
        and data[frame + 2] & 0x0F == _RATE_CODES.index(info.rate)
    )


def _depth(data: bytes, frame: int) -> int:
    return int.from_bytes(data[frame + 3 : frame + 4], "big") & 14


def _syncs(data: bytes, first: int, start: int, end: int) -> Iterator[int]:
    """Where a frame may begin, from the end backwards."""
    sync = b"\xff\xf9" if data.startswith(b"\xff\xf9", first) else b"\xff\xf8"
    while (end := data.rfind(sync, start, end)) >= 0:
        yield end


def _end_of_frames(data: bytes, streaminfo: bytes, first: int, end: int, longest: int) -> int:
    """Of the last one that decodes. With none near the end, the decoder is left to say what is wrong."""

    def kind(at: int) -> int:  # its rate and depth
        return int.from_bytes(data[at + 2 : at + 4], "big") & 0x0F0F

    alike = (at for at in _syncs(data, first, first, end) if kind(at) == kind(first))
    for at in islice(alike, _MAX_TRIES):
        for stop in islice(_crc_ends(data, at, min(at + longest, end)), _MAX_TRIES):
            with suppress(DecoderError):
                check_flac_frames(streaminfo, memoryview(data)[at:stop])
                if stop < end and data.startswith(data[stop : min(stop + 2, end)], first):
                    raise DataError("undecodable_audio", f"the FLAC's frame at byte {stop} is cut or damaged")
                return stop
    return end


def _has_its_crc(frame: bytes) -> bool:
    """Whether FLAC's polynomial, (x + 1)(x^15 + x + 1), divides it. A loop over bytes takes 30 times as long.

    For a power of two k, x^15k leaves the same remainder as x^k + 1.
    """
    value = int.from_bytes(frame, "big")
    if value.bit_count() % 2:
        return False
    while (bits := value.bit_length()) > 15:
        k = 1 << ((bits - 1) // 15).bit_length() - 1
        high = value >> 15 * k
        value ^= high << 15 * k ^ high << k ^ high
    return not value


def _crc_ends(data: bytes, start: int, end: int) -> Iterator[int]:
    """Each place up to which the bytes from `start` have a right CRC-16."""
    crc, table = 0, _crc_table()
    for at, byte in enumerate(data[start:end], start + 1):
        crc = (crc & 0xFF) << 8 ^ table[crc >> 8 ^ byte]
        if not crc:
            yield at


@cache
def _crc_table() -> list[int]:
    table = [byte << 8 for byte in range(256)]
    for _ in range(8):
        table = [crc << 1 ^ (0x18005 if crc >> 15 else 0) for crc in table]
    return table
