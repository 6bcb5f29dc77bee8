"""Dividing a recording's bytes into the files that it is joined from, with a warning for all other sound.

    tags | first file | tags | second file, of the same format | tags | file of another format
           part 0              part 1                                   unread, with a warning

`find_parts` finds each file by its magic, the bytes with which its format begins, and calls that format's
reader. The reader says where the file ends, and the search goes on from there.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from wdsproc.audio.containers.boxed import read_matroska, read_mp4, read_wavpack
from wdsproc.audio.containers.flac import read_flac
from wdsproc.audio.containers.mpeg import find_frames, read_mpeg
from wdsproc.audio.containers.mpeg_frames import continues_earlier_frames
from wdsproc.audio.containers.ogg import read_ogg
from wdsproc.audio.containers.parts import AudioPart, AudioWarning, unread_bytes_warning
from wdsproc.audio.containers.sized import read_au, read_chunked, read_sphere
from wdsproc.audio.containers.tags import find_trailing_tags, is_filler, skip_tags
from wdsproc.audio.decoders import probe_format
from wdsproc.core.errors import DataError

_Reader = Callable[[bytes, int], AudioPart]
"""A function that takes a recording's bytes and an offset, and returns the file that begins there."""

# A file is looked for in its usual place first, which is within this many bytes of the tags before it.
_USUAL_MAGIC_BYTES = 16
_MAX_SEARCHED_BYTES = 1 << 20
# An MP4 begins with up to this many zeros, which `skip_tags` takes for padding.
_MP4_LEADING_ZEROS = 3
# So few unknown bytes, outside a file that marks its own bounds, are hardly a lost recording.
_MAX_STRAY_BYTES = 1024
# After a file that does not mark its end, all but a very few bytes may be more of its sound.
_MAX_STRAY_BYTES_AFTER_OPEN_END = 3
_MAX_PADDING_IN_WAV = 4096

_FORMATS_WITHOUT_DECODER = {
    b"#!SILK": "SILK",
    b"\2#!SILK": "SILK",
    b"ADIF": "AAC in ADIF",
    b"MThd": "MIDI",
    b"OFR ": "OptimFROG",
}
# These are FFmpeg's names for the formats that have a reader in this package.
_PARSED_FORMATS = "aac aiff au caf flac matroska mov mp3 nistsphere ogg w64 wav wv".split()  # noqa: SIM905
# An opaque format is one whose magic is known here, but whose content only a decoder understands.
_OPAQUE_MAGIC = re.compile(
    rb"#!AMR(?:-WB)?\n"  # AMR
    rb"|0&\xb2u\x8ef\xcf\x11\xa6\xd9"  # WMA
    rb"|MAC [\0-\xff][\x0e-\x10]"  # Monkey's Audio
    rb"|TTA1\x01\0"  # TTA
    rb"|\xff[\xe2-\xfb][\0-\x0b][\0-\xff]\0{9,32}(?:Xing|Info)"  # MP3 at a free bit rate
)


class ParsedRecording(NamedTuple):
    """The files that a recording is joined from, in order, and the warnings about all of its bytes."""

    parts: list[AudioPart]
    warnings: list[AudioWarning]


def _read_opaque(data: bytes, start: int) -> AudioPart:
    """Return a file of an opaque or unknown format. It ends where another begins with the same magic."""
    end = len(data)
    magic = _OPAQUE_MAGIC.match(data, start)
    if magic:
        next_start = data.find(magic[0], magic.end())
        if next_start > 0:
            end = next_start
    end = find_trailing_tags(data, start, end)
    return AudioPart(data[start:end], end, marks_own_end=False)


# MPEG audio has no magic, so `find_frames` looks for it instead. No pattern may have a capturing group.
_READER_BY_MAGIC: dict[bytes, _Reader] = {
    rb"fLaC": read_flac,
    rb"(?:RIF[FX]|RF64|BW64)....WAVE|FORM....AIF[FC]|riff\.\x91\xcf\x11|caff\0\x01": read_chunked,
    rb"OggS\0": read_ogg,
    rb"\0\0..ftyp": read_mp4,
    rb"\x1a\x45\xdf\xa3": read_matroska,
    rb"wvpk": read_wavpack,
    rb"\.snd\0\0": read_au,
    rb"NIST_1A\s": read_sphere,
    _OPAQUE_MAGIC.pattern: _read_opaque,
}
_ANY_MAGIC = re.compile(b"|".join(b"(%s)" % magic for magic in _READER_BY_MAGIC), re.DOTALL)
_READER_BY_GROUP: dict[int | None, _Reader] = dict(enumerate(_READER_BY_MAGIC.values(), start=1))
# The header of these formats states the length, and every player stops there, so a second file is not read.
_NEVER_JOINED = (read_chunked, read_au, read_sphere)


def find_parts(data: bytes, is_wrapped: bool = False) -> ParsedRecording:
    """Divide a recording into its files. Bytes that are in no known container make up one part.

    Pass `is_wrapped` for bytes that were the content of a WAV or a Wave64.
    Raises DataError if a container is cut or damaged.
    """
    _refuse_format_without_decoder(data)
    start, reader = _find_next_file(data, 0, is_first=True) or (_start_of_unknown_format(data), _read_opaque)
    warnings = _warn_of_stray_bytes(data, 0, start, _MAX_STRAY_BYTES)
    if reader is read_mpeg:
        warnings += _warn_of_lost_first_frames(data, start)

    parts: list[AudioPart] = []
    while True:
        part = read_mpeg(data, start, is_wrapped) if reader is read_mpeg else reader(data, start)
        warnings += part.warnings
        if part.is_wrapped and not is_wrapped:
            content = find_parts(part.data, is_wrapped=True)
            parts += content.parts
            warnings += content.warnings
        else:
            parts.append(part)

        next_file = None
        if part.end < len(data):
            next_file = _find_next_file(data, part.end)
        start, next_reader = next_file or (len(data), None)
        max_stray_bytes = _MAX_STRAY_BYTES if part.marks_own_end else _MAX_STRAY_BYTES_AFTER_OPEN_END
        warnings += _warn_of_stray_bytes(data, part.end, start, max_stray_bytes)
        if next_reader is not reader or reader in _NEVER_JOINED or not part.data:
            break

    if next_file:
        warnings.append(unread_bytes_warning(start, len(data), "hold further sound"))
    elif is_wrapped and len(data) - part.end > _MAX_PADDING_IN_WAV:
        raise DataError("undecodable_audio", f"its frames stop {len(data) - part.end} bytes early")
    return ParsedRecording(parts, warnings)


def _refuse_format_without_decoder(data: bytes) -> None:
    start = skip_tags(data)
    for magic, name in _FORMATS_WITHOUT_DECODER.items():
        if data.startswith(magic, start):
            raise DataError("unsupported_audio", f"it is {name}, for which there is no decoder")


def _find_next_file(data: bytes, position: int, is_first: bool = False) -> tuple[int, _Reader] | None:
    """Return the offset and the reader of the first file from `position` on, or None if there is none."""
    # A file usually begins right after the tags.
    start = skip_tags(data, position)
    magic = _ANY_MAGIC.search(data, max(position, start - _MP4_LEADING_ZEROS), start + _USUAL_MAGIC_BYTES)
    if magic:
        return magic.start(), _READER_BY_GROUP[magic.lastindex]
    if find_frames(data, start, start + 2) == start:  # A frame's sync code lies in its first 2 bytes.
        return start, read_mpeg

    # A container that only a decoder knows, such as an AVI with MP3 in it, must reach the decoder whole.
    if is_first:
        format_name = probe_format(data[_start_of_unknown_format(data) :])
        if format_name is not None and format_name not in _PARSED_FORMATS:
            return None

    # Search past the unknown bytes, and take whichever comes first of a magic and MPEG frames.
    if start > len(data):  # A tag overstates its size.
        start = position
    search_end = start + _MAX_SEARCHED_BYTES
    magic = _ANY_MAGIC.search(data, start, search_end)
    if magic:
        search_end = magic.start()
    frames_start = find_frames(data, start, search_end)
    if frames_start is not None:
        return frames_start, read_mpeg
    if magic:
        return magic.start(), _READER_BY_GROUP[magic.lastindex]
    return None


def _start_of_unknown_format(data: bytes) -> int:
    """Return the offset after the leading tags. Leading zeros stay, as a format may begin with zeros."""
    if data.startswith(b"\0"):
        return 0
    return skip_tags(data)


def _warn_of_lost_first_frames(data: bytes, start: int) -> list[AudioWarning]:
    """Return a warning if unknown bytes come before the first MP3 frame, and it depends on an earlier one."""
    if start > _start_of_unknown_format(data) and continues_earlier_frames(data, start):
        detail = f"its first frame, at byte {start:,}, is from the middle of a stream"
        return [AudioWarning("unsure_end", detail)]
    return []


def _warn_of_stray_bytes(data: bytes, start: int, end: int, max_bytes: int) -> list[AudioWarning]:
    """Return a warning if `data[start:end]`, which is in no file, has over `max_bytes` that may be sound."""
    if end - start <= max_bytes or is_filler(data, start, end):
        return []
    start = skip_tags(data, start)
    if find_trailing_tags(data, start, end) - start > max_bytes:
        return [unread_bytes_warning(start, end)]
    return []
