"""MP3, MP2 and AAC's ADTS: runs of frames, which nothing but their own headers delimits."""

import re
import struct
from functools import lru_cache

from wdsproc.audio.containers.parts import AudioPart, Doubt, unread
from wdsproc.audio.containers.tags import after_tags, before_tags, is_filler
from wdsproc.core.errors import DataError

_SYNC = re.compile(rb"\xff(?=[\xe2-\xfd])")
_RATES = (44100, 48000, 32000)
_ADTS_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_SLOW_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_KBPS = {
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
}
_SURE_FRAMES = 5  # in a row, which no other bytes give by chance
_MAX_TRIMMED_FRAMES = 5  # the Xing header's, and the delay and padding that it states
_NONE = (0, 0.0)


def find_frames(data: bytes, start: int, end: int) -> int | None:
    """Where the first run begins. One that is short counts only if it begins at `start`, or ends the file."""
    for found in _SYNC.finditer(data, start, end):
        frames, stop, _ = _walk(data, at := found.start(), _SURE_FRAMES)
        like_flac = data[at + 1] in b"\xf8\xf9"  # whose frames can come without a header
        if (
            (frames > like_flac and at == start)
            or frames == _SURE_FRAMES
            or (frames > 1 and stop == len(data))
        ):
            return at
    return None


def mpeg_part(data: bytes, start: int, wrapped: bool = False) -> AudioPart:
    """Its runs without what lies between them, up to the next file that has a Xing header of its own.

    If it is `wrapped` in a WAV, that vouches for its end, even inside a frame.
    """
    declared, size = _declared(data, start)
    frames, end, seconds = _walk(data, start, declared and declared + 1)  # the header has a frame too
    runs, doubts, at = [(start, end)], list[Doubt](), None
    while end < len(data) and (at := find_frames(data, after_tags(data, end), len(data))) is not None:
        other_codec = _is_adts(data[at : at + 2]) != _is_adts(data[start : start + 2])
        if other_codec or _declared(data, at)[0] or (at > end and 0 < declared <= frames):
            break
        if at > end and not declared and not (is_filler(data, end, at) and any(data[end:at])):
            if continues_earlier_frames(data, at) is not False:
                raise DataError("undecodable_audio", f"its frames are damaged from byte {end} to {at}")
            doubts.append(unread(end, at, "lie between frames"))
        more, end, length = _walk(data, at)
        frames, seconds = frames + more, seconds + length
        if at > runs[-1][1] and frames > declared + 1 > 1:  # these are another file's
            raise DataError("truncated_audio", f"the MP3 is cut before byte {at}, and other frames follow")
        runs.append((at, end))
        at = None
    if wrapped and end > len(data):
        first, end = runs.pop()[0], len(data)
        runs.append((first, _walk(data, first, _walk(data, first)[0] - 1)[1]))
    elif at is None and end != len(data):
        in_a_header = frames != declared + 1 and len(data) - end < 4 and data[end : end + 1] == b"\xff"
        if (in_a_header and not wrapped) or end > before_tags(data, start, len(data)):
            raise DataError("truncated_audio", "it ends inside a frame")
    whole = b"".join(data[first:last] for first, last in runs)
    # Encoders differ on whether the frame that holds the count is counted.
    if frames < declared or (frames == declared and len(whole) < size):
        raise DataError("truncated_audio", f"the MP3 declares {declared} frames but holds {frames - 1}")
    counted = 0 < declared >= frames - 1  # or libsndfile would guess the length, and stop there
    seconds *= max(frames - _MAX_TRIMMED_FRAMES * bool(declared), 0) / frames
    return AudioPart(whole, end, counted, tuple(doubts), not counted, seconds)


def _walk(data: bytes, at: int, most: int = 0) -> tuple[int, int, float]:
    """How many frames follow one another, where they end, and their seconds."""
    frames, seconds = 0, 0.0
    frame, width = (_adts_frame, 7) if _is_adts(data[at : at + 2]) else (_mpeg_frame, 4)
    while not 0 < most == frames:
        size, length = frame(data[at : at + width])
        if not size:
            break
        frames, at, seconds = frames + 1, at + size, seconds + length
    return frames, at, seconds


@lru_cache(maxsize=4096)  # a file has a frame for every 26 ms, and few kinds of header
def _mpeg_frame(header: bytes) -> tuple[int, float]:
    """Its bytes and seconds, if this begins a frame of layer II or III with a stated bit rate."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return _NONE
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    speed, rate = header[2] >> 4, header[2] >> 2 & 3
    if version == 1 or layer not in (2, 3) or speed in (0, 15) or rate == 3:
        return _NONE
    hertz = _RATES[rate] >> {3: 0, 2: 1, 0: 2}[version]
    samples = 576 if layer == 3 and version != 3 else 1152
    kbps = (_KBPS[layer] if version == 3 else _SLOW_KBPS)[speed - 1]
    return samples * 125 * kbps // hertz + (header[2] >> 1 & 1), samples / hertz


def _is_adts(header: bytes) -> bool:
    return len(header) > 1 and header[0] == 0xFF and header[1] & 0xF6 == 0xF0


def _adts_frame(header: bytes) -> tuple[int, float]:
    if len(header) < 7 or not _is_adts(header) or (rate := header[2] >> 2 & 15) >= len(_ADTS_RATES):
        return _NONE
    size = int.from_bytes(header[3:6], "big") >> 5 & 0x1FFF
    return (size, 1024 * (1 + (header[6] & 3)) / _ADTS_RATES[rate]) if size > 7 else _NONE


def _declared(data: bytes, start: int) -> tuple[int, int]:
    """The frames and bytes in the Xing header of the frame at `start`, or zeros."""
    at = max(data.find(b"Xing", start + 4, start + 44), data.find(b"Info", start + 4, start + 44))
    if at < 0 or len(data) < at + 16 or not data[at + 7] & 1:
        return 0, 0
    frames, size = struct.unpack_from(">II", data, at + 8)
    return frames, size if data[at + 7] & 2 else 0


def continues_earlier_frames(data: bytes, at: int) -> bool | None:
    """Most frames of layer III keep their first bits in those before them. Other frames do not tell."""
    side = at + (4 if data[at + 1] & 1 else 6)
    return any(data[side : side + 1]) if data[at + 1] & 6 == 2 else None


def is_mpeg_audio(data: bytes) -> bool:
    return bool(_mpeg_frame(data[:4])[0])
