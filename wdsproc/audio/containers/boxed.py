"""Reading MP4, Matroska and WavPack, which are rows of boxes that each state their own size.

FFmpeg reads a cut file of these formats short, or only logs the fault. So each reader steps from box to box,
and checks that the last box is all there.

    MP4 box, big-endian                                WavPack block, little-endian
    Offset  Size  Content                              Offset  Size  Content
    0       4     Size of the whole box, or 1 if it    0       4     "wvpk"
                  is at offset 8, or 0 for "to the     4       4     Size of the rest of the block
                  end of the file"                     16      4     Number of its first sample
    4       4     Type, such as "mdat" for the sound   20      4     Number of samples in it
    8       8     The size in 64 bits, if needed

Matroska, and WebM with it, calls its boxes elements. An element is an id, a size and the content. The id and
the size each show their own width by the place of their first set bit:

    1xxxxxxx is one byte wide, 01xxxxxx xxxxxxxx is two, and so on. A size whose every x is 1 is unknown.

    header element | segment ( tracks | cluster ( block | block | ... ) | cluster ( ... ) | ... )
"""

from wdsproc.audio.containers.parts import AudioPart
from wdsproc.core.errors import DataError

_MP4_TYPE_AT = 4
_MP4_HEADER_BYTES = 8
_MP4_LONG_HEADER_BYTES = 16
_MP4_SIZE_IS_LONG = 1
_MP4_SIZE_IS_TO_END = 0
# A decoder needs these boxes, so one that runs past the end of the data shows that the file is cut.
_MP4_NEEDED_BOXES = (b"moov", b"mdat", b"moof", b"sidx")

_SEGMENT = b"\x18\x53\x80\x67"
_CLUSTER = b"\x1f\x43\xb6\x75"
_KNOWN_ELEMENTS = (
    _SEGMENT,
    # These are the children of a segment.
    _CLUSTER,
    b"\x11\x4d\x9b\x74",  # SeekHead
    b"\x15\x49\xa9\x66",  # Info
    b"\x16\x54\xae\x6b",  # Tracks
    b"\x1c\x53\xbb\x6b",  # Cues
    b"\x19\x41\xa4\x69",  # Attachments
    b"\x10\x43\xa7\x70",  # Chapters
    b"\x12\x54\xc3\x67",  # Tags
    # These are the children of a cluster.
    b"\x58\x54",  # SilentTracks
    b"\xa0",  # BlockGroup
    b"\xa3",  # SimpleBlock
    b"\xa7",  # Position
    b"\xab",  # PrevSize
    b"\xaf",  # EncryptedBlock
    b"\xe7",  # Timestamp
    # These can be children of either.
    b"\xbf",  # CRC-32
    b"\xec",  # Void
)
# The width in bytes of an id or a size, by its first byte.
_WIDTH_BY_FIRST_BYTE = [9 - byte.bit_length() for byte in range(256)]

_WAVPACK_SIZE_AT = 4
_WAVPACK_FIRST_SAMPLE_AT = 16
_WAVPACK_SAMPLES_AT = 20
_WAVPACK_UNCOUNTED_BYTES = 8


def read_mp4(data: bytes, start: int) -> AudioPart:
    """Return the MP4 at `start`, up to the next MP4 or the first bytes that are no box."""
    position = start
    while position + _MP4_HEADER_BYTES <= len(data):
        size = int.from_bytes(data[position : position + _MP4_TYPE_AT], "big")
        box_type = data[position + _MP4_TYPE_AT : position + _MP4_HEADER_BYTES]
        if size == _MP4_SIZE_IS_LONG:
            size = int.from_bytes(
                data[position + _MP4_HEADER_BYTES : position + _MP4_LONG_HEADER_BYTES], "big"
            )
        elif size == _MP4_SIZE_IS_TO_END and box_type == b"mdat":
            size = len(data) - position
        is_box = box_type in _MP4_NEEDED_BOXES or (box_type.isalnum() and position + size <= len(data))
        begins_next_file = box_type == b"ftyp" and position > start
        if size < _MP4_HEADER_BYTES or not is_box or begins_next_file:
            break
        position += size
    return _whole_part(data, start, position, "MP4")


def read_matroska(data: bytes, start: int) -> AudioPart:
    """Return the Matroska or WebM file at `start`.

    The walk goes down to each block, because FFmpeg passes over damage, and because a live recorder leaves
    the sizes of the segment and its clusters unknown.
    """
    position = start
    promised_end = start  # This is the furthest end that any element has stated.
    segment_end = len(data) + 1  # This lies past the data unless the segment states its size.
    while position < segment_end and (position == start or data.startswith(_KNOWN_ELEMENTS, position)):
        size_at = position + _WIDTH_BY_FIRST_BYTE[data[position]]
        element_id = data[position:size_at]
        size_width = _WIDTH_BY_FIRST_BYTE[data[size_at]] if size_at < len(data) else 1
        content_start = size_at + size_width
        size_mask = (1 << (7 * size_width)) - 1
        size = int.from_bytes(data[size_at:content_start], "big") & size_mask
        if size == size_mask:  # The size is unknown, so only the children can show where the element ends.
            position = content_start
            continue
        content_end = content_start + size
        promised_end = max(promised_end, content_end)
        if element_id == _SEGMENT:
            segment_end = content_end
        position = content_start if element_id in (_SEGMENT, _CLUSTER) else content_end
    if position < promised_end <= len(data):
        raise DataError("undecodable_audio", f"the WebM is damaged at byte {position}")
    end = max(position, promised_end)
    return _whole_part(data, start, end, "WebM", marks_own_end=position == segment_end)


def read_wavpack(data: bytes, start: int) -> AudioPart:
    """Return the WavPack file at `start`, up to a block that begins at sample 0 again."""
    position = start
    is_past_sample_zero = False
    while data.startswith(b"wvpk", position):
        size = _read_uint32(data, position + _WAVPACK_SIZE_AT)
        first_sample = _read_uint32(data, position + _WAVPACK_FIRST_SAMPLE_AT)
        samples = _read_uint32(data, position + _WAVPACK_SAMPLES_AT)
        if first_sample > 0:
            is_past_sample_zero = True
        elif is_past_sample_zero and samples > 0:
            break
        position += _WAVPACK_UNCOUNTED_BYTES + size
    return _whole_part(data, start, position, "WavPack")


def _read_uint32(data: bytes, position: int) -> int:
    return int.from_bytes(data[position : position + 4], "little")


def _whole_part(data: bytes, start: int, end: int, format_name: str, marks_own_end: bool = True) -> AudioPart:
    """Return `data[start:end]` as a part. Raises DataError if the data stops before `end`."""
    if end > len(data):
        raise DataError("truncated_audio", f"the {format_name} declares {end} bytes but holds {len(data)}")
    return AudioPart(data[start:end], end, marks_own_end=marks_own_end, needs_ffmpeg=True)
