"""Reading an Ogg file: checking its pages, and putting their end flags and granule positions right.

Joined Ogg files are called a chain, and each of them a link. A link has one stream, or several whose pages
are interleaved. The first pages of all its streams come before any other page. `ogg_pages.py` parses a page.
"""

import struct
from dataclasses import dataclass, field
from functools import lru_cache

from wdsproc.audio.containers.ogg_pages import (
    FLAGS_AT,
    FULL_SEGMENT_BYTES,
    GRANULE_AT,
    IS_FIRST_PAGE,
    IS_LAST_PAGE,
    LACING_AT,
    PAGE_HEADER,
    PAGE_MAGIC,
    SEGMENT_COUNT_AT,
    compute_checksum,
    read_content,
    read_granule,
    read_lacing,
    replace_field,
)
from wdsproc.audio.containers.parts import AudioPart, AudioWarning, unread_bytes_warning
from wdsproc.audio.containers.tags import is_filler
from wdsproc.core.errors import DataError

# A link begins with the magic, the version, and the flag of a first page.
_LINK_START = b"OggS\0\2"
_CUT_MAGICS = (b"O", b"Og", b"Ogg")

_VORBIS_HEADER_PACKETS = 3
# The low half of this byte of Vorbis's first packet is the log2 of the samples in a short block.
_VORBIS_BLOCK_SIZES_AT = 28
# The last granule position may trim one long packet, which lasts as long as this many short ones.
_VORBIS_MAX_TRIMMED_PACKETS = 16

# Opus counts its samples at 48 kHz, whatever the sound's own rate.
_OPUS_HEADER_PACKETS = 2
_OPUS_MAX_PACKET_SAMPLES = 5760
_OPUS_FRAME_SAMPLES_BY_CONFIG = (
    *(480, 960, 1920, 2880) * 3,  # SILK
    *(480, 960) * 2,  # Hybrid
    *(120, 240, 480, 960) * 4,  # CELT
)


@dataclass
class _Link:
    """The checked pages of one link.

    Attributes:
        end: The offset at which the last page ends.
        next_magic_at: The offset of the first "OggS" after `end`, or -1 if there is none.
        indexes_by_stream: For each stream's serial number, the indexes of its pages in `pages`.
        begins_midway: A stream's sound begins later than its headers lead one to expect.
    """

    end: int
    next_magic_at: int = -1
    pages: list[bytes] = field(default_factory=list)
    indexes_by_stream: dict[int, list[int]] = field(default_factory=dict)
    warnings: list[AudioWarning] = field(default_factory=list)
    begins_midway: bool = False


def read_ogg(data: bytes, start: int) -> AudioPart:
    """Return the link at `start`, mended so that a decoder reads every page of it."""
    link = _collect_pages(data, start)
    last_pages = [link.pages[indexes[-1]] for indexes in link.indexes_by_stream.values()]
    has_end_flags = all(page[FLAGS_AT] & IS_LAST_PAGE for page in last_pages)
    if not has_end_flags:
        _require_clean_stop(data, link)
        detail = f"the Ogg stream stops at byte {link.end:,} without its end flag"
        link.warnings.append(AudioWarning("unsure_end", detail))
    _mend_end_flags(link)

    # libsndfile reads only one of several interleaved streams, and only as far as the last page says.
    pages = link.pages
    needs_ffmpeg = len(link.indexes_by_stream) > 1 or link.begins_midway or _vorbis_understates_length(pages)
    if not needs_ffmpeg and read_content(pages[0]).startswith(b"OpusHead"):
        pages = _mend_opus_granules(pages)
    return AudioPart(
        data=b"".join(pages),
        end=link.end,
        marks_own_end=has_end_flags,
        warnings=tuple(link.warnings),
        needs_ffmpeg=needs_ffmpeg,
    )


def _collect_pages(data: bytes, start: int) -> _Link:
    """Gather the pages of the link at `start`. Raises DataError if a page is cut, damaged or missing."""
    link = _Link(end=start)
    pages = link.pages
    next_numbers: dict[int, int] = {}  # This has the page number that is due in each stream.
    while True:
        page_start = data.find(PAGE_MAGIC, link.end)
        link.next_magic_at = page_start
        if page_start < 0:
            return link
        is_adjacent = page_start == link.end
        lacing_start = page_start + LACING_AT
        if lacing_start > len(data):
            if is_adjacent:
                raise DataError("truncated_audio", f"the Ogg page at byte {page_start} is cut")
            return link
        flags, _, stream, number, stated_checksum, segments = PAGE_HEADER.unpack_from(data, page_start)

        # A new stream belongs to this link only while the link has nothing but first pages.
        if pages and (flags & IS_FIRST_PAGE or stream not in next_numbers):
            opens_new_stream = flags & IS_FIRST_PAGE and stream not in next_numbers
            if not (opens_new_stream and is_adjacent and pages[-1][FLAGS_AT] & IS_FIRST_PAGE):
                return link

        content_start = lacing_start + segments
        page_end = content_start + sum(data[lacing_start:content_start])
        if page_end > len(data):
            raise DataError("truncated_audio", f"the Ogg page at byte {page_start} is cut")
        page = data[page_start:page_end]
        if compute_checksum(page) != stated_checksum:
            raise DataError("undecodable_audio", f"the Ogg page at byte {page_start} fails its checksum")

        due_number = next_numbers.get(stream, number)
        if number != due_number:
            # A listener who tunes in to a broadcast gets the headers, and then the pages from that moment on.
            if not is_adjacent or number <= due_number + 1 or _has_sound(pages):
                raise DataError("truncated_audio", f"an Ogg page is missing before byte {page_start}")
            link.warnings.append(
                AudioWarning("unsure_end", f"the Ogg stream's sound begins at page {number:,}")
            )
            link.begins_midway = True
        if not is_adjacent and not is_filler(data, link.end, page_start):
            link.warnings.append(unread_bytes_warning(link.end, page_start))

        link.indexes_by_stream.setdefault(stream, []).append(len(pages))
        pages.append(page)
        next_numbers[stream] = number + 1
        link.end = page_end


def _has_sound(pages: list[bytes]) -> bool:
    return any(read_granule(page) > 0 for page in pages)


def _require_clean_stop(data: bytes, link: _Link) -> None:
    """Raise DataError unless a link without an end flag stops between packets, with no damage after it."""
    end = link.end
    stops_in_packet = read_lacing(link.pages[-1]).endswith(bytes([FULL_SEGMENT_BYTES]))
    stops_in_page = data[end : end + len(PAGE_MAGIC)] in _CUT_MAGICS
    if stops_in_packet or stops_in_page:
        raise DataError("truncated_audio", f"the Ogg stream stops at byte {end}, inside a packet or page")
    # Only filler may follow, up to the end of the data or the start of another link.
    if link.next_magic_at < 0:
        is_clean = is_filler(data, end, len(data))
    else:
        is_clean = is_filler(data, end, link.next_magic_at) and data.startswith(
            _LINK_START, link.next_magic_at
        )
    if not is_clean:
        raise DataError("undecodable_audio", f"the Ogg page at byte {end} is damaged")


def _mend_end_flags(link: _Link) -> None:
    """Set the end flag on the last page of each stream and on no other, as a decoder stops at that flag."""
    pages = link.pages
    for indexes in link.indexes_by_stream.values():
        for index in indexes:
            flags = pages[index][FLAGS_AT] & ~IS_LAST_PAGE
            if index == indexes[-1]:
                flags |= IS_LAST_PAGE
            pages[index] = replace_field(pages[index], FLAGS_AT, bytes([flags]))


def _vorbis_understates_length(pages: list[bytes]) -> bool:
    """Tell whether the stream is Vorbis, and its last granule position is surely too low.

    It is too low if an earlier page's is higher, or if the packets would last longer even if all were short.
    """
    header = read_content(pages[0])
    if not header.startswith(b"\1vorbis") or len(header) <= _VORBIS_BLOCK_SIZES_AT:
        return False
    packets = sum(page[SEGMENT_COUNT_AT] - read_lacing(page).count(FULL_SEGMENT_BYTES) for page in pages)
    audible_packets = packets - _VORBIS_HEADER_PACKETS - _VORBIS_MAX_TRIMMED_PACKETS
    short_block_samples = 1 << (header[_VORBIS_BLOCK_SIZES_AT] & 0x0F)
    min_samples = audible_packets * short_block_samples // 2  # Blocks overlap by half.
    return read_granule(pages[-1]) < max(min_samples, *map(read_granule, pages))


def _mend_opus_granules(pages: list[bytes]) -> list[bytes]:
    """Return the pages with their true granule positions, if the stated ones would trim more than a packet.

    Some writers count samples at the sound's own rate, and not at 48 kHz.
    """
    granules = []
    total_samples = 0
    packets = 0
    packet_samples = 0
    is_between_packets = True
    for page in pages:
        granule = -1  # This stays if no packet ends on the page.
        position = LACING_AT + page[SEGMENT_COUNT_AT]
        for segment_bytes in read_lacing(page):
            if is_between_packets and packets >= _OPUS_HEADER_PACKETS:
                packet_samples = _count_opus_samples(page[position : position + min(segment_bytes, 2)])
            position += segment_bytes
            is_between_packets = segment_bytes < FULL_SEGMENT_BYTES
            if is_between_packets:
                packets += 1
                total_samples += packet_samples
                granule = total_samples
        granules.append(granule)
    if read_granule(pages[-1]) >= total_samples - _OPUS_MAX_PACKET_SAMPLES:
        return pages
    return [
        replace_field(page, GRANULE_AT, struct.pack("<q", granule))
        for page, granule in zip(pages, granules, strict=True)
    ]


@lru_cache(maxsize=4096)
def _count_opus_samples(first_bytes: bytes) -> int:
    """Return the samples in an Opus packet, from its first two bytes (RFC 6716, section 3.1).

    Byte 0 is the configuration (5 bits), a stereo flag (1) and a code (2). Code 0 stands for one frame, and
    codes 1 and 2 for two frames. With code 3, the low 6 bits of byte 1 count the frames.
    """
    if not first_bytes:
        return 0
    config = first_bytes[0] >> 3
    code = first_bytes[0] & 0b11
    if code == 0:
        frames = 1
    elif code in (1, 2):
        frames = 2
    else:
        frames = first_bytes[-1] & 0b111111
    return frames * _OPUS_FRAME_SAMPLES_BY_CONFIG[config]
