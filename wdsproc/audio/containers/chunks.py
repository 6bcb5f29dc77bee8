"""Walking the chunks of WAV, AIFF, Wave64 and CAF files.

Such a file is a short header and then chunks. A chunk is a name, a size, the content, and perhaps padding.

    Format  Header of the file                 Header of a chunk                   Padded to  Sound is in
    WAV     "RIFF", size (4), "WAVE"           Name (4), size (4, little-endian)   2          "data"
    AIFF    "FORM", size (4), "AIFF"           Name (4), size (4, big-endian)      2          "SSND"
    Wave64  "riff" (16), size (8), kind (16)   Name (16), size (8, little-endian)  8          "data"
    CAF     "caff", version and flags (4)      Name (4), size (8, big-endian)      1          "data"

A WAV that begins with "RIFX" is big-endian. One that begins with "RF64" or "BW64" keeps 64-bit sizes in a
chunk named "ds64". Wave64's names are GUIDs, whose first 4 bytes are enough to tell them apart.
"""

import re
import struct
from collections.abc import Container, Iterator
from typing import NamedTuple

from wdsproc.core.errors import DataError

_TAG_CHUNKS = (b"LIST", b"id3 ", b"ID3 ")
_CHUNK_NAME = re.compile(rb"[A-Za-z_(][ -~]{3}")


class ChunkFormat(NamedTuple):
    """How one format lays out its chunks.

    Attributes:
        name: The format's name in messages.
        first_chunk_at: The offset of the first chunk in the file.
        header: The layout of a chunk's header, which unpacks to its name and its size.
        size_field: The layout of that size alone, which is the last field of the header.
        alignment: Each chunk begins at a multiple of this many bytes.
        sound_chunk: The name of the chunk that holds the sound.
        counted_header_bytes: The bytes of a chunk's header that its size includes.
        preamble_bytes: The bytes of the sound chunk's content that come before the sound.
    """

    name: str
    first_chunk_at: int
    header: struct.Struct
    size_field: struct.Struct
    alignment: int
    sound_chunk: bytes = b"data"
    counted_header_bytes: int = 0
    preamble_bytes: int = 0


class Chunk(NamedTuple):
    """A chunk's name, and the offsets at which its content begins and is stated to end."""

    name: bytes
    start: int
    end: int


WAV = ChunkFormat(
    name="WAV", first_chunk_at=12, header=struct.Struct("<4sI"), size_field=struct.Struct("<I"), alignment=2
)
BIG_ENDIAN_WAV = WAV._replace(header=struct.Struct(">4sI"), size_field=struct.Struct(">I"))
AIFF = BIG_ENDIAN_WAV._replace(name="AIFF", sound_chunk=b"SSND", preamble_bytes=8)
WAVE64 = ChunkFormat(
    name="Wave64",
    first_chunk_at=40,
    header=struct.Struct("<4s12xQ"),
    size_field=struct.Struct("<Q"),
    alignment=8,
    counted_header_bytes=24,
)
CAF = ChunkFormat(
    name="CAF",
    first_chunk_at=8,
    header=struct.Struct(">4sQ"),
    size_field=struct.Struct(">Q"),
    alignment=1,
    preamble_bytes=4,
)
FORMAT_BY_MAGIC = {
    b"RIFF": WAV,
    b"RF64": WAV,
    b"BW64": WAV,
    b"RIFX": BIG_ENDIAN_WAV,
    b"FORM": AIFF,
    b"riff": WAVE64,
    b"caff": CAF,
}


def find_sound_chunk(data: bytes, chunk_format: ChunkFormat) -> tuple[int, dict[bytes, int]]:
    """Return the offset of the sound chunk's content, and that of each earlier chunk's content by name.

    Raises DataError if the file has no sound chunk.
    """
    earlier_chunks: dict[bytes, int] = {}
    for chunk in _walk_chunks(data, chunk_format, chunk_format.first_chunk_at):
        if chunk.name == chunk_format.sound_chunk:
            return chunk.start, earlier_chunks
        earlier_chunks[chunk.name] = chunk.start
    # A chunk with a wrong size leads the walk astray. The decoders then search by name, and so does this.
    header_start = data.find(chunk_format.sound_chunk, chunk_format.first_chunk_at)
    content_start = header_start + chunk_format.header.size
    if header_start < 0 or content_start > len(data):
        raise DataError("truncated_audio", f"the {chunk_format.name} ends before its sound begins")
    return content_start, earlier_chunks


def skip_soundless_chunks(
    data: bytes, chunk_format: ChunkFormat, position: int, may_be_cut: Container[bytes] = _TAG_CHUNKS
) -> int:
    """Return the end of the chunks from `position` on that neither hold sound nor begin another file.

    A chunk that runs past the end of the data counts only if `may_be_cut` has its name.
    """
    for chunk in _walk_chunks(data, chunk_format, position):
        if chunk.name == chunk_format.sound_chunk or chunk.name in FORMAT_BY_MAGIC:
            break
        if chunk.end > len(data) and chunk.name not in may_be_cut:
            break
        position = min(chunk.end, len(data))
    return position


def read_stated_size(data: bytes, chunk_format: ChunkFormat, content_start: int) -> int:
    """Return the size that a chunk's header states for its content. A bad Wave64's can be negative."""
    (size,) = chunk_format.size_field.unpack_from(data, content_start - chunk_format.size_field.size)
    return size - chunk_format.counted_header_bytes


def restate_sizes(data: bytes, chunk_format: ChunkFormat, sound_start: int, sound_bytes: int) -> bytes:
    """Return the file with its true size, and that of its sound chunk, in its headers."""
    size_field = chunk_format.size_field
    max_size = (1 << (8 * size_field.size)) - 1
    headers = bytearray(data[:sound_start])
    chunk_size = sound_bytes + chunk_format.counted_header_bytes
    size_field.pack_into(headers, sound_start - size_field.size, min(chunk_size, max_size))
    if chunk_format is not CAF:
        # In the other formats the whole file is itself a chunk.
        file_size = len(data) - chunk_format.header.size + chunk_format.counted_header_bytes
        size_field.pack_into(headers, chunk_format.header.size - size_field.size, min(file_size, max_size))
    if chunk_format is WAV:
        # An RF64 becomes a plain WAV, or the sizes in its "ds64" chunk would count in place of these.
        headers[:] = b"RIFF" + headers[len(b"RIFF") :].replace(b"ds64", b"JUNK", 1)
    return b"".join([headers, memoryview(data)[sound_start:]])


def _walk_chunks(data: bytes, chunk_format: ChunkFormat, position: int) -> Iterator[Chunk]:
    """Yield the chunks from `position` on, until the bytes no longer look like a chunk's header."""
    while position < len(data):
        aligned = position + (-position % chunk_format.alignment)
        # Some writers leave out the padding, and then later chunks are not aligned, with or without theirs.
        for header_start in (aligned, position, position + 1):
            if _CHUNK_NAME.match(data, header_start):
                break
        else:
            return
        content_start = header_start + chunk_format.header.size
        if content_start > len(data):
            return
        name, size = chunk_format.header.unpack_from(data, header_start)
        position = content_start + max(size - chunk_format.counted_header_bytes, 0)
        yield Chunk(name, content_start, position)
