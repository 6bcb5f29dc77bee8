"""The bytes around a sound that are surely not sound: tags, padding and text."""

import re
import struct

_LEADING = re.compile(
    rb"(ID3[\2-\4].{2}[\0-\x7f]{4})|(APETAGEX.{24})|TAG.{125}(?=\Z|ID3|\xff|OggS|fLaC)|LYRICSBEGIN.{0,99999}?"
    rb"LYRICS(?:200|END)|\0+",
    re.DOTALL,
)
_PLAIN = rb"[\0\t\n\r -~]*"
_TEXT = re.compile(rb"%s(?:[\xc2-\xf4][\x80-\xbf]{1,3}%s)*|\xff*" % (_PLAIN, _PLAIN))  # in UTF-8
_APE_HAS_HEADER, _APE_IS_HEADER = 1 << 31, 1 << 29


def after_tags(data: bytes, at: int = 0) -> int:
    """Past the end, if a tag states more than there is."""
    while found := _LEADING.match(data, at):
        at = found.end()
        if head := found[1]:
            at += sum(byte << 7 * (3 - n) for n, byte in enumerate(head[6:])) + 10 * (head[5] >> 4 & 1)
        elif head := found[2]:
            size, _, flags = struct.unpack_from("<3I", head, 12)
            at += size if flags & _APE_IS_HEADER else 0
    return at


def before_tags(data: bytes, start: int, end: int) -> int:
    """Where the tags begin that close `data[start:end]`."""
    while True:
        tail = data[max(start, end - 227) : end]
        if tail[-128:-125] == b"TAG":
            size = 128
        elif len(tail) == 227 and tail.startswith(b"TAG+"):
            size = 227
        elif tail[-32:-24] == b"APETAGEX":
            size, _, flags = struct.unpack("<3I", tail[-20:-8])
            size += 32 * bool(flags & _APE_HAS_HEADER)
        elif tail.endswith(b"LYRICS200") and tail[-15:-9].isdigit():
            size = 15 + int(tail[-15:-9])
        elif (at := data.rfind(b"ID3", start, end)) >= 0 and after_tags(data, at) == end:
            size = end - at
        else:
            return end
        if not 0 < size <= end - start:
            return end
        end -= size


def is_filler(data: bytes, start: int, end: int) -> bool:
    start = after_tags(data, start)
    return start >= end or bool(_TEXT.fullmatch(data, start, before_tags(data, start, end)))
