"""Ogg: one link of a chain, with its pages checked and its end flags and positions put right."""

import struct
import zlib
from functools import lru_cache

from wdsproc.audio.containers.parts import AudioPart, Doubt, unread
from wdsproc.audio.containers.tags import is_filler
from wdsproc.core.errors import DataError

_HEAD = struct.Struct("<5xBqIIIB")
_FIRST, _LAST = 2, 4
_MAX_TRIMMED_PACKETS = 16  # short ones, which make up one long
_LONGEST_OPUS_PACKET = 5760
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def ogg_part(data: bytes, start: int) -> AudioPart:
    pages: list[bytes] = []
    places: dict[int, list[int]] = {}  # among the pages, by stream
    due: dict[int, int] = {}
    doubts: list[Doubt] = []
    end, tuned_in = start, False
    while (at := data.find(b"OggS", end)) >= 0:
        if at + _HEAD.size > len(data):
            if at == end:
                raise DataError("truncated_audio", f"the Ogg page at byte {at} is cut")
            break
        flags, _, stream, number, stated, segments = _HEAD.unpack_from(data, at)
        opens = not pages or (flags & _FIRST and at == end and pages[-1][5] & _FIRST and stream not in due)
        if not opens and (flags & _FIRST or stream not in due):
            break
        stop = at + _HEAD.size + segments + sum(data[at + _HEAD.size : at + _HEAD.size + segments])
        if stop > len(data):
            raise DataError("truncated_audio", f"the Ogg page at byte {at} is cut")
        if _checksum(page := data[at:stop]) != stated:
            raise DataError("undecodable_audio", f"the Ogg page at byte {at} fails its checksum")
        if (
            at == end
            and number > due.get(stream, number) + 1
            and not any(_position(each) > 0 for each in pages)
        ):
            # A listener who tunes in gets the headers, and then the pages from that moment on.
            doubts.append(("unsure_end", f"the Ogg stream's sound begins at page {number:,}"))
            due[stream], tuned_in = number, True
        if due.get(stream, number) != number:
            raise DataError("truncated_audio", f"an Ogg page is missing before byte {at}")
        if at > end and not is_filler(data, end, at):
            doubts.append(unread(end, at))
        places.setdefault(stream, []).append(len(pages))
        pages.append(page)
        due[stream], end = number + 1, stop
    closed = all(pages[own[-1]][5] & _LAST for own in places.values())
    if not closed:
        after = len(data) if at < 0 else at
        if _lacing(pages[-1]).endswith(b"\xff") or data[end : end + 4] in (b"O", b"Og", b"Ogg"):
            raise DataError("truncated_audio", f"the Ogg stream stops at byte {end}, inside a packet or page")
        if not is_filler(data, end, after) or (at >= 0 and not data.startswith(b"OggS\0\2", at)):
            raise DataError("undecodable_audio", f"the Ogg page at byte {end} is damaged")
        doubts.append(("unsure_end", f"the Ogg stream stops at byte {end:,} without its end flag"))
    for own in places.values():
        for place in own:
            flags = pages[place][5] & ~_LAST | _LAST * (place == own[-1])
            pages[place] = _with(pages[place], 5, bytes([flags]))
    # libsndfile reads one of several streams that run side by side, and only as far as the last page says.
    needs_ffmpeg = len(places) > 1 or tuned_in or _understates_vorbis(pages)
    if not needs_ffmpeg and _content(pages[0]).startswith(b"OpusHead"):
        pages = _with_true_positions(pages)
    return AudioPart(b"".join(pages), end, closed, tuple(doubts), needs_ffmpeg)


def _content(page: bytes) -> bytes:
    return page[_HEAD.size + page[26] :]


def _lacing(page: bytes) -> bytes:
    """The sizes of its segments. One under 255 ends a packet."""
    return page[_HEAD.size : _HEAD.size + page[26]]


def _position(page: bytes) -> int:
    return _HEAD.unpack_from(page)[1]


def _understates_vorbis(pages: list[bytes]) -> bool:
    """Whether it ends before an earlier page does, or before its packets would if all were short."""
    head = _content(pages[0])
    if not head.startswith(b"\1vorbis") or len(head) < 29:
        return False
    packets = sum(page[26] - _lacing(page).count(255) for page in pages)
    least = (packets - 3 - _MAX_TRIMMED_PACKETS) * (1 << (head[28] & 15)) // 2
    return _position(pages[-1]) < max(least, *map(_position, pages))


def _with_true_positions(pages: list[bytes]) -> list[bytes]:
    """Of Opus, if they trim more than a packet. Some writers count at the sound's own rate, not at 48 kHz."""
    positions, total, packets, begins = [], 0, 0, True
    for page in pages:
        at, ended = _HEAD.size + page[26], -1
        for size in _lacing(page):
            if begins:
                samples = (
                    _opus_samples(page[at : at + min(size, 2)]) if packets > 1 else 0
                )  # past the headers
            at, begins = at + size, size < 255
            if begins:
                total = ended = total + samples
                packets += 1
        positions.append(ended)
    if _position(pages[-1]) >= total - _LONGEST_OPUS_PACKET:
        return pages
    return [_with(page, 6, struct.pack("<q", each)) for page, each in zip(pages, positions, strict=True)]


@lru_cache(maxsize=4096)
def _opus_samples(head: bytes) -> int:
    """At 48 kHz, of the packet that begins so (RFC 6716, 3.1)."""
    if not head:
        return 0
    config, code = head[0] >> 3, head[0] & 3
    sizes = (480, 960, 1920, 2880) if config < 12 else (480, 960) * 2 if config < 16 else (120, 240, 480, 960)
    return sizes[config & 3] * (1, 2, 2, head[-1] & 63)[code]


def _with(page: bytes, at: int, field: bytes) -> bytes:
    if page.startswith(field, at):
        return page
    page = page[:at] + field + page[at + len(field) :]
    return page[:22] + struct.pack("<I", _checksum(page)) + page[26:]


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order and no inversions."""
    blank = page[:22] + bytes(4) + page[26:]
    mirrored = zlib.crc32(blank.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)
