"""A recording as the files that it is joined from, and a warning for all else that may be sound."""

import re
from collections.abc import Callable
from typing import NamedTuple

from wdsproc.audio.containers import boxed, sized
from wdsproc.audio.containers.flac import flac_part
from wdsproc.audio.containers.mpeg import continues_earlier_frames, find_frames, mpeg_part
from wdsproc.audio.containers.ogg import ogg_part
from wdsproc.audio.containers.parts import AudioPart, Doubt, unread
from wdsproc.audio.containers.tags import after_tags, before_tags, is_filler
from wdsproc.audio.decoders import format_of
from wdsproc.core.errors import DataError

_PartAt = Callable[[bytes, int], AudioPart]
_SEARCHED_BYTES = 1 << 20
_STRAY_BYTES = 1024  # fewer, outside a file that marks its own bounds, are hardly a lost recording
_MAX_PADDING_IN_WAV = 4096
_NO_DECODER = {
    b"#!SILK": "SILK",
    b"\2#!SILK": "SILK",
    b"ADIF": "AAC in ADIF",
    b"MThd": "MIDI",
    b"OFR ": "OptimFROG",
}
_HAVE_PARTS = "aac aiff au caf flac matroska mov mp3 nistsphere ogg w64 wav wv".split()  # noqa: SIM905


class Parts(NamedTuple):
    parts: list[AudioPart]
    doubts: list[Doubt]


def _opaque_part(data: bytes, start: int) -> AudioPart:
    """Of a format that only a decoder understands: up to another that begins as it does."""
    magic = _OPAQUE.match(data, start)
    following = data.find(magic[0], magic.end()) if magic else -1
    end = before_tags(data, start, following if following > 0 else len(data))
    return AudioPart(data[start:end], end, False)


_OPAQUE = re.compile(  # AMR, WMA, Monkey's Audio, TTA, and MP3 at a free bit rate
    rb"#!AMR(?:-WB)?\n|0&\xb2u\x8ef\xcf\x11\xa6\xd9|MAC [\0-\xff][\x0e-\x10]|TTA1\x01\0"
    rb"|\xff[\xe2-\xfb][\0-\x0b][\0-\xff]\0{9,32}(?:Xing|Info)"
)
_MAGIC: dict[bytes, _PartAt] = {
    rb"fLaC": flac_part,
    rb"(?:RIF[FX]|RF64|BW64)....WAVE|FORM....AIF[FC]|riff\.\x91\xcf\x11|caff\0\x01": sized.chunked_part,
    rb"OggS\0": ogg_part,
    rb"\0\0..ftyp": boxed.mp4_part,
    rb"\x1a\x45\xdf\xa3": boxed.matroska_part,
    rb"wvpk": boxed.wavpack_part,
    rb"\.snd\0\0": sized.au_part,
    rb"NIST_1A\s": sized.sphere_part,
    _OPAQUE.pattern: _opaque_part,
}
_ANY_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic in _MAGIC), re.DOTALL)
_READERS = list(_MAGIC.values())
# Their header states the length, and every player stops there.
_NOT_JOINED = (sized.chunked_part, sized.au_part, sized.sphere_part)


def parts_of(data: bytes, wrapped: bool = False) -> Parts:
    """Raises DataError if a container is cut or damaged. What is in no known one is one part."""
    start = after_tags(data)
    if name := next((name for magic, name in _NO_DECODER.items() if data.startswith(magic, start)), None):
        raise DataError("unsupported_audio", f"it is {name}, for which there is no decoder")
    at, read = _next_file(data, 0, first=True) or (_unknown_start(data), _opaque_part)
    doubts = _stray(data, 0, at, _STRAY_BYTES)
    if read is mpeg_part and at > _unknown_start(data) and continues_earlier_frames(data, at):
        doubts.append(("unsure_end", f"its first frame, at byte {at:,}, is from the middle of a stream"))
    parts = []
    while True:
        part = mpeg_part(data, at, wrapped) if read is mpeg_part else read(data, at)
        inner = parts_of(part.data, wrapped=True) if part.wrapped and not wrapped else Parts([part], [])
        parts += inner.parts
        doubts += [*part.doubts, *inner.doubts]
        most = _STRAY_BYTES if part.closed else 3
        at, other = (part.end < len(data) and _next_file(data, part.end)) or (len(data), None)
        if other is not read or read in _NOT_JOINED or not part.data:
            if wrapped and len(data) - part.end > _MAX_PADDING_IN_WAV and not other:
                raise DataError("undecodable_audio", f"its frames stop {len(data) - part.end} bytes early")
            joined = [unread(at, len(data), "hold further sound")] if other else []
            return Parts(parts, doubts + _stray(data, part.end, at, most) + joined)
        doubts += _stray(data, part.end, at, most)


def _next_file(data: bytes, after: int, first: bool = False) -> tuple[int, _PartAt] | None:
    start = after_tags(data, after)
    # An MP4 begins with zeros, which pass for padding.
    if found := _ANY_MAGIC.search(data, max(after, start - 3), start + 16):
        return found.start(), _READERS[(found.lastindex or 0) - 1]
    if find_frames(data, start, start + 2) == start:
        return start, mpeg_part
    if first and format_of(data[_unknown_start(data) :]) not in (None, *_HAVE_PARTS):
        return None  # such as an AVI with MP3 in it
    start = start if start <= len(data) else after  # a tag overstates its size
    found = _ANY_MAGIC.search(data, start, start + _SEARCHED_BYTES)
    frames = find_frames(data, start, found.start() if found else start + _SEARCHED_BYTES)
    if frames is not None:
        return frames, mpeg_part
    return found and (found.start(), _READERS[(found.lastindex or 0) - 1])


def _unknown_start(data: bytes) -> int:
    """Zeros may be the start of a format that we do not know."""
    return 0 if data.startswith(b"\0") else after_tags(data)


def _stray(data: bytes, start: int, end: int, most: int) -> list[Doubt]:
    if end - start <= most or is_filler(data, start, end):
        return []
    start = after_tags(data, start)
    return [unread(start, end)] if before_tags(data, start, end) - start > most else []
