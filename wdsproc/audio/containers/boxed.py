"""MP4, Matroska and WavPack: where their boxes end. FFmpeg reads a cut one short, or only logs it."""

from wdsproc.audio.containers.parts import AudioPart
from wdsproc.core.errors import DataError

_NEEDED_BOXES = (b"moov", b"mdat", b"moof", b"sidx")
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# A segment's children, and a cluster's.
_IDS = "114d9b74 1549a966 1654ae6b 1f43b675 1c53bb6b 1941a469 1043a770 1254c367 5854 a0 a3 a7 ab af bf e7 ec"
_ELEMENTS = tuple(map(bytes.fromhex, _IDS.split()))


def mp4_part(data: bytes, start: int) -> AudioPart:
    at = start
    while at + 8 <= len(data):
        size, kind = int.from_bytes(data[at : at + 4], "big"), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16], "big")
        elif not size and kind == b"mdat":
            size = len(data) - at
        ours = kind in _NEEDED_BOXES or (kind.isalnum() and at + size <= len(data))
        if size < 8 or not ours or (kind == b"ftyp" and at > start):
            break
        at += size
    return _up_to(data, start, at, "MP4")


def matroska_part(data: bytes, start: int) -> AudioPart:
    """Down to each block, as FFmpeg passes over damage. A recorder leaves the outer sizes unknown."""
    at = owed = start
    end = len(data) + 1  # of the segment, if it states one
    while at < end and (at == start or data.startswith((_SEGMENT, *_ELEMENTS), at)):
        size_at = at + 9 - data[at].bit_length()
        width = 9 - data[size_at].bit_length() if size_at < len(data) else 1
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[size_at : size_at + width], "big") & unknown
        kind, content = data[at:size_at], size_at + width
        if size != unknown:
            owed, end = max(owed, content + size), content + size if kind == _SEGMENT else end
        at = content if kind in (_SEGMENT, _CLUSTER) or size == unknown else content + size
    if at < owed <= len(data):
        raise DataError("undecodable_audio", f"the WebM is damaged at byte {at}")
    return _up_to(data, start, max(at, owed), "WebM", closed=at == end)


def wavpack_part(data: bytes, start: int) -> AudioPart:
    """Up to a block that begins at sample 0 again."""
    at, begun = start, False
    while data.startswith(b"wvpk", at):
        size, first, samples = (int.from_bytes(data[at + n : at + n + 4], "little") for n in (4, 16, 20))
        if begun and samples and not first:
            break
        at, begun = at + 8 + size, begun or first > 0
    return _up_to(data, start, at, "WavPack")


def _up_to(data: bytes, start: int, end: int, name: str, closed: bool = True) -> AudioPart:
    if end > len(data):
        raise DataError("truncated_audio", f"the {name} declares {end} bytes but holds {len(data)}")
    return AudioPart(data[start:end], end, closed, needs_ffmpeg=True)
