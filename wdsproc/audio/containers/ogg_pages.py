"""The pages of an Ogg file: reading and replacing their fields, and their checksum.

    Offset  Size  Content, little-endian
    0       4     "OggS"
    4       1     Version, always 0
    5       1     Flags: 2 on the first page of a stream, and 4 on its last
    6       8     Granule position: the samples up to the last packet that ends on this page, or -1
    14      4     Serial number of the stream
    18      4     Number of the page in its stream
    22      4     Checksum of the page, taken with zeros in this field
    26      1     Number of segments, n
    27      n     Lacing: the size of each segment
    27 + n  ...   Content: the segments

A packet, which is what a codec decodes, is a row of segments, and can go on over pages. A segment of 255
bytes says that its packet goes on, and a shorter one ends the packet.
"""

import struct
import zlib

PAGE_MAGIC = b"OggS"
# This unpacks to the flags, granule position, serial number, page number, checksum and number of segments.
PAGE_HEADER = struct.Struct("<5xBqIIIB")
FLAGS_AT = 5
GRANULE_AT = 6
_CHECKSUM_AT = 22
SEGMENT_COUNT_AT = 26
LACING_AT = 27

IS_FIRST_PAGE = 2
IS_LAST_PAGE = 4
FULL_SEGMENT_BYTES = 255

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def read_granule(page: bytes) -> int:
    return struct.unpack_from("<q", page, GRANULE_AT)[0]


def read_lacing(page: bytes) -> bytes:
    return page[LACING_AT : LACING_AT + page[SEGMENT_COUNT_AT]]


def read_content(page: bytes) -> bytes:
    return page[LACING_AT + page[SEGMENT_COUNT_AT] :]


def replace_field(page: bytes, offset: int, value: bytes) -> bytes:
    """Return the page with `value` at that offset, and with a checksum to match."""
    if page.startswith(value, offset):
        return page
    page = page[:offset] + value + page[offset + len(value) :]
    return page[:_CHECKSUM_AT] + struct.pack("<I", compute_checksum(page)) + page[SEGMENT_COUNT_AT:]


def compute_checksum(page: bytes) -> int:
    """Return the checksum that the page should state.

    Ogg's CRC is zlib's, but with the bits in the other order, and without zlib's first and last inversion.
    """
    blanked = page[:_CHECKSUM_AT] + bytes(4) + page[SEGMENT_COUNT_AT:]
    reversed_crc = zlib.crc32(blanked.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{reversed_crc:032b}"[::-1], 2)
