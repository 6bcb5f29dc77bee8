"""Reading WAV, AIFF, Wave64, CAF, AU and SPHERE: a header that states a size, and then unmarked sound.

Nothing in the sound shows where it ends, so the work is to decide whether the stated size can be believed.
`chunks.py` has the headers of the first four formats.

    AU, big-endian                            NIST SPHERE, in lines of text
    Offset  Size  Content                     Offset  Size  Content
    0       4     ".snd"                      0       8     "NIST_1A" and a line break
    4       4     Offset of the sound         8       8     Size of the header in digits, and a line break
    8       4     Size of the sound           16      ...   Lines such as "sample_count -i 48000"
    12      ...   Encoding, rate, channels
"""

import math
import re

from wdsproc.audio.containers import chunks
from wdsproc.audio.containers.chunks import ChunkFormat
from wdsproc.audio.containers.parts import AudioPart, AudioWarning, is_placeholder
from wdsproc.audio.containers.tags import find_trailing_tags
from wdsproc.core.errors import DataError

_MAGIC_BYTES = 4
# A size may be too high by the bytes of a plain WAV header, which some writers count as sound.
_MAX_OVERSTATED_BYTES = 44
# A stated size of a terabyte or more is a placeholder in a 64-bit field.
_MIN_ABSURD_SIZE = 1 << 40

# The "fmt " chunk of a WAV begins with a tag for its codec. These stand for MP2 and MP3.
_MPEG_CODEC_TAGS = (b"\x50\0", b"\x55\0")
# An RF64 states this for its sound, and has the true size at `_DS64_SOUND_SIZE_AT` of its "ds64" chunk.
_SIZE_IS_IN_DS64 = 0xFFFFFFFF
_DS64_SOUND_SIZE_AT = 8

_AU_SOUND_START = slice(4, 8)
_AU_SOUND_SIZE = slice(8, 12)
_AU_UNKNOWN_SIZE = b"\xff" * 4

_SPHERE_HEADER_SIZE = slice(8, 15)
_SPHERE_USUAL_HEADER_BYTES = 1024
_SPHERE_INTEGER_FIELD = re.compile(rb"(\w{1,20}) -i (\d{1,12})\s")
_SPHERE_SIZE_FACTORS = (b"sample_count", b"channel_count", b"sample_n_bytes")


def read_chunked(data: bytes, start: int) -> AudioPart:
    """Return the WAV, AIFF, Wave64 or CAF at `start`, with the true size of its sound in its header."""
    data = data[start:]
    chunk_format = chunks.FORMAT_BY_MAGIC[data[:_MAGIC_BYTES]]
    sound_start, earlier_chunks = chunks.find_sound_chunk(data, chunk_format)
    fmt_start = earlier_chunks.get(b"fmt ")

    stated_bytes = chunks.read_stated_size(data, chunk_format, sound_start)
    if stated_bytes == _SIZE_IS_IN_DS64 and b"ds64" in earlier_chunks:
        size_at = earlier_chunks[b"ds64"] + _DS64_SOUND_SIZE_AT
        stated_bytes = int.from_bytes(data[size_at : size_at + 8], "little")
    is_unset = _is_size_unset(data, chunk_format, sound_start, stated_bytes)
    sound_bytes, warnings = _measure_sound(
        data, chunk_format.name, sound_start, stated_bytes=None if is_unset else stated_bytes
    )
    sound_end = sound_start + sound_bytes
    file_end = chunks.skip_soundless_chunks(data, chunk_format, sound_end)

    if fmt_start is not None and data.startswith(_MPEG_CODEC_TAGS, fmt_start):
        frames = data[sound_start:sound_end]
        return AudioPart(frames, start + file_end, marks_own_end=False, warnings=warnings, is_wrapped=True)

    # In a Wave64, libsndfile takes all that follows the sound for more sound. The other formats keep their
    # later chunks, because the one that describes the sound can come last.
    kept_end = sound_end if chunk_format is chunks.WAVE64 else file_end
    mended = data[:kept_end]
    if sound_bytes != stated_bytes:
        mended = chunks.restate_sizes(mended, chunk_format, sound_start, sound_bytes)
    # Sound at an odd offset shows that an earlier chunk lacks its padding, which stops the decoders.
    if chunk_format is chunks.WAV and sound_start % 2 and fmt_start is not None:
        mended = _drop_chunks_before_sound(mended, fmt_start, sound_start)
    return AudioPart(mended, start + file_end, marks_own_end=False, warnings=warnings)


def read_au(data: bytes, start: int) -> AudioPart:
    """Return the AU file at `start`, cut off after its sound, with a header that says to read to the end."""
    data = data[start:]
    sound_start = int.from_bytes(data[_AU_SOUND_START], "big")
    stated_bytes = int.from_bytes(data[_AU_SOUND_SIZE], "big")
    sound_bytes, warnings = _measure_sound(data, "AU", sound_start, stated_bytes or None)
    sound_end = sound_start + sound_bytes
    mended = data[: _AU_SOUND_SIZE.start] + _AU_UNKNOWN_SIZE + data[_AU_SOUND_SIZE.stop : sound_end]
    return AudioPart(mended, start + sound_end, marks_own_end=False, warnings=warnings)


def read_sphere(data: bytes, start: int) -> AudioPart:
    """Return the SPHERE file at `start`, cut off after its sound."""
    data = data[start:]
    sound_start = _SPHERE_USUAL_HEADER_BYTES
    if data[_SPHERE_HEADER_SIZE].strip().isdigit():
        sound_start = int(data[_SPHERE_HEADER_SIZE])
    header = data[:sound_start]
    if b"embedded" in header:  # The sound is compressed, so its size does not follow from the header.
        return AudioPart(data, start + len(data), marks_own_end=False)
    numbers = dict(_SPHERE_INTEGER_FIELD.findall(header))
    stated_bytes = math.prod(int(numbers.get(name, 0)) for name in _SPHERE_SIZE_FACTORS)
    sound_bytes, warnings = _measure_sound(data, "SPHERE", sound_start, stated_bytes or None)
    sound_end = sound_start + sound_bytes
    return AudioPart(data[:sound_end], start + sound_end, marks_own_end=False, warnings=warnings)


def _is_size_unset(data: bytes, chunk_format: ChunkFormat, sound_start: int, stated_bytes: int) -> bool:
    """Tell whether the writer never filled in the size: it states no sound, yet more than chunks follows."""
    if stated_bytes < 0:
        return True
    if stated_bytes > chunk_format.preamble_bytes:
        return False
    return chunks.skip_soundless_chunks(data, chunk_format, sound_start + stated_bytes) < len(data)


def _measure_sound(
    data: bytes, format_name: str, sound_start: int, stated_bytes: int | None
) -> tuple[int, tuple[AudioWarning, ...]]:
    """Return the true size of the sound in bytes, and a warning if the header states slightly more.

    `stated_bytes` is None if the header states no size. Raises DataError if the sound is cut.
    """
    if sound_start > len(data):
        raise DataError("truncated_audio", f"the {format_name} ends before its sound begins")
    if stated_bytes is not None and stated_bytes <= len(data) - sound_start:
        return stated_bytes, ()

    sound_end = _find_unstated_end(data, sound_start)
    present_bytes = sound_end - sound_start
    if stated_bytes is None or stated_bytes >= _MIN_ABSURD_SIZE or is_placeholder(stated_bytes):
        return present_bytes, ()
    # Some writers count a byte of padding, or the file's header with or without its first name and size.
    if stated_bytes in (present_bytes + 1, sound_end - chunks.WAV.header.size, sound_end):
        return present_bytes, ()
    detail = f"the {format_name} declares {stated_bytes} bytes of sound but holds {present_bytes}"
    if stated_bytes > present_bytes + _MAX_OVERSTATED_BYTES:
        raise DataError("truncated_audio", detail)
    return present_bytes, (AudioWarning("unsure_end", detail),)


def _find_unstated_end(data: bytes, sound_start: int) -> int:
    """Return where the sound ends if its size is no guide: before any "LIST" chunk, tags or next file."""
    end = find_trailing_tags(data, sound_start, _find_next_header(data, sound_start))
    list_start = data.rfind(b"LIST", sound_start, end)
    if list_start > 0:
        # Sound can hold those four bytes by chance, so whole chunks must lead from there exactly to the end.
        chunk_bytes = chunks.skip_soundless_chunks(data[list_start:end], chunks.WAV, 0, may_be_cut=())
        if list_start + chunk_bytes == end:
            return list_start
    return end


def _find_next_header(data: bytes, position: int) -> int:
    """Return the offset after `position` at which a file begins as this one does, or the end of the data.

    Sound can hold the magic by chance, so one of the header's next two 4-byte fields must match as well.
    """
    magic = data[:_MAGIC_BYTES]
    second_field = data[4:8]
    third_field = data[8:12]
    while True:
        position = data.find(magic, position + 1)
        if position < 0:
            return len(data)
        if data.startswith(second_field, position + 4) or data.startswith(third_field, position + 8):
            return position


def _drop_chunks_before_sound(wav: bytes, fmt_start: int, sound_start: int) -> bytes:
    """Return a WAV that has nothing but its "fmt " chunk before its sound chunk."""
    header_bytes = chunks.WAV.header.size
    sound_header_start = sound_start - header_bytes
    fmt_end = min(fmt_start + chunks.read_stated_size(wav, chunks.WAV, fmt_start), sound_header_start)
    return (
        wav[: chunks.WAV.first_chunk_at] + wav[fmt_start - header_bytes : fmt_end] + wav[sound_header_start:]
    )
