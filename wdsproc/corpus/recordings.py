"""Naming a recording's member without decoding it, and taking one out of a zip."""

import re
import zipfile
import zlib
from bisect import bisect_right

from wdsproc.core.errors import DataError, first_line
from wdsproc.corpus.content import read_file
from wdsproc.corpus.files import file_type
from wdsproc.samples import fields

_SIGNATURES = {
    "wav": rb"(RIFF|RIFX|RF64).{4}WAVE",
    "flac": rb"fLaC",
    "opus": rb"OggS.{24}OpusHead",
    "ogg": rb"OggS",
    "aiff": rb"FORM.{4}AIF",
    "m4a": rb".{4}ftyp",
    "webm": rb"\x1a\x45\xdf\xa3",
    "sph": rb"NIST_1A",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"ID3|\xff[\xe2-\xff]",
    "npy": rb"\x93NUMPY",
    "png": rb"\x89PNG",
    "jpg": rb"\xff\xd8\xff",
}
RECORDINGS = fields.AUDIO | {"npy"}  # fairseq's tables often name filter banks in place of sound


def sniff(data: bytes) -> str | None:
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def recording_extension(name: str, data: bytes) -> str:
    """The name's own, if it is a recording's; else the one that the first bytes call for."""
    if not data:
        raise DataError("empty_audio", f"{name} has no bytes")
    kind = file_type(name) if file_type(name) in RECORDINGS else sniff(data)
    if kind is None or kind not in RECORDINGS:
        raise DataError("bad_row", f"{name} is not in a known audio format")
    return kind


def field_for(column: str, kind: str) -> str:
    """`enA.audio` and `wav` give `enA.audio.wav`. A name must not add folders to the member's."""
    stem = "".join(char if char.isprintable() and char not in "/\\" else "_" for char in column).strip(".")
    return f"{stem}.{kind}" if stem else kind


class Zips:
    """Reads `file.zip:offset:length`. Each zip's own directory shows whether the numbers are right."""

    def __init__(self) -> None:
        self._directories: dict[str, list[tuple[int, int, int, bool, str]]] = {}

    def read(self, path: str, offset: int, length: int) -> tuple[str, bytes]:
        """The member's name and bytes."""
        entry, members = f"{path}:{offset}:{length}", self._directory(path)
        position = bisect_right(members, (offset,))
        if not position:
            raise DataError("bad_row", f"{entry} lies before the zip's first member")
        _, size, checksum, stored, name = members[position - 1]
        if not stored:
            raise DataError("bad_row", f"{entry}: {name} is compressed; make the zip with `zip -0`")
        if size != length:
            raise DataError("bad_row", f"{entry} is not a member: the one there, {name}, has {size} bytes")
        data = read_file(path, offset, length)
        if zlib.crc32(data) != checksum:
            raise DataError("bad_row", f"{entry} fails the checksum of {name}: wrong offset, or damaged zip")
        return name, data

    def _directory(self, path: str) -> list[tuple[int, int, int, bool, str]]:
        if path not in self._directories:
            try:
                with zipfile.ZipFile(path) as archive:
                    self._directories[path] = sorted(
                        (
                            m.header_offset,
                            m.file_size,
                            m.CRC,
                            m.compress_type == zipfile.ZIP_STORED,
                            m.filename,
                        )
                        for m in archive.infolist()
                    )
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                raise DataError("bad_row", f"cannot read {path} as a zip: {first_line(error)}") from error
        return self._directories[path]
