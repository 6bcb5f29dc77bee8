"""Recognising the bytes around a sound that are surely not sound: tags, padding and text.

Taggers put these before or after a file of any format:

    Tag        Form
    ID3v1      "TAG" and 125 more bytes
    Enhanced   "TAG+" and 223 more bytes, just before an ID3v1 tag
    ID3v2      A header, the content, and perhaps a footer as long as the header
    APE        Perhaps a header, the content, and a footer
    Lyrics3    "LYRICSBEGIN", the text, and either "LYRICSEND" or the size in 6 digits and "LYRICS200"

    ID3v2 header                              APE header or footer, little-endian
    Offset  Size  Content                     Offset  Size  Content
    0       3     "ID3"                       0       8     "APETAGEX"
    3       2     Version                     8       4     Version
    5       1     Flags                       12      4     Size of the content and the footer
    6       4     Size of the content,        16      4     Number of items
                  in 7 bits a byte            20      4     Flags
                                              24      8     Reserved
"""

import re
import struct

_ID3V1_BYTES = 128
_ENHANCED_BYTES = 227

_ID3V2_FLAGS_AT = 5
_ID3V2_SIZE_AT = 6
_ID3V2_HAS_FOOTER = 0x10
_ID3V2_FOOTER_BYTES = 10

_APE_HEADER_BYTES = 32
_APE_SIZE_AND_FLAGS = struct.Struct("<12xI4xI8x")
_APE_HAS_HEADER = 1 << 31
_APE_IS_HEADER = 1 << 29

_LYRICS_FOOTER_BYTES = 15
_LYRICS_SIZE_DIGITS = slice(-_LYRICS_FOOTER_BYTES, -len(b"LYRICS200"))

_TAG_OR_ZEROS = re.compile(
    rb"(?P<id3v2>ID3[\2-\4].{2}[\0-\x7f]{4})"
    rb"|(?P<ape>APETAGEX.{24})"
    # Three letters are weak evidence of ID3v1, so the end of the data or something known must follow.
    rb"|TAG.{125}(?=\Z|ID3|\xff|OggS|fLaC)"
    rb"|LYRICSBEGIN.{0,99999}?LYRICS(?:200|END)"
    rb"|\0+",
    re.DOTALL,
)
_ASCII_OR_ZEROS = rb"[\0\t\n\r -~]*"
_UTF8_CHARACTER = rb"[\xc2-\xf4][\x80-\xbf]{1,3}"
_TEXT_OR_PADDING = re.compile(rb"%s(?:%s%s)*|\xff*" % (_ASCII_OR_ZEROS, _UTF8_CHARACTER, _ASCII_OR_ZEROS))


def skip_tags(data: bytes, position: int = 0) -> int:
    """Return the offset of the first byte from `position` on that is in no tag and is not zero.

    The result lies past the end of `data` if a tag states more bytes than there are.
    """
    while True:
        match = _TAG_OR_ZEROS.match(data, position)
        if not match:
            return position
        position = match.end()
        if match["id3v2"]:
            position += _id3v2_size_after_header(match["id3v2"])
        elif match["ape"]:
            size, flags = _APE_SIZE_AND_FLAGS.unpack(match["ape"])
            if flags & _APE_IS_HEADER:
                position += size


def find_trailing_tags(data: bytes, start: int, end: int) -> int:
    """Return the offset at which the tags that close `data[start:end]` begin, or `end` if there are none."""
    while True:
        size = _size_of_last_tag(data, start, end)
        if not 0 < size <= end - start:
            return end
        end -= size


def is_filler(data: bytes, start: int, end: int) -> bool:
    """Tell whether `data[start:end]` holds nothing but tags, padding and UTF-8 text."""
    start = skip_tags(data, start)
    if start >= end:
        return True
    end = find_trailing_tags(data, start, end)
    return _TEXT_OR_PADDING.fullmatch(data, start, end) is not None


def _id3v2_size_after_header(header: bytes) -> int:
    size = 0
    for byte in header[_ID3V2_SIZE_AT:]:
        size = (size << 7) | byte
    if header[_ID3V2_FLAGS_AT] & _ID3V2_HAS_FOOTER:
        size += _ID3V2_FOOTER_BYTES
    return size


def _size_of_last_tag(data: bytes, start: int, end: int) -> int:
    """Return the stated size of the tag with which `data[start:end]` ends, or 0 if it ends with no tag."""
    tail = data[max(start, end - _ENHANCED_BYTES) : end]
    if len(tail) >= _ID3V1_BYTES and tail.startswith(b"TAG", -_ID3V1_BYTES):
        return _ID3V1_BYTES
    if len(tail) == _ENHANCED_BYTES and tail.startswith(b"TAG+"):
        return _ENHANCED_BYTES
    if len(tail) >= _APE_HEADER_BYTES and tail.startswith(b"APETAGEX", -_APE_HEADER_BYTES):
        size, flags = _APE_SIZE_AND_FLAGS.unpack(tail[-_APE_HEADER_BYTES:])
        if flags & _APE_HAS_HEADER:
            size += _APE_HEADER_BYTES
        return size
    if tail.endswith(b"LYRICS200") and tail[_LYRICS_SIZE_DIGITS].isdigit():
        return int(tail[_LYRICS_SIZE_DIGITS]) + _LYRICS_FOOTER_BYTES
    # An ID3v2 tag need not have a footer, so it can be found only by its header.
    id3v2_start = data.rfind(b"ID3", start, end)
    if id3v2_start >= 0 and skip_tags(data, id3v2_start) == end:
        return end - id3v2_start
    return 0
