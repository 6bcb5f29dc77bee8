"""Naming the member that a recording becomes, without decoding the recording."""

import re

from wdsproc.core.errors import DataError
from wdsproc.corpus.files import extension_of
from wdsproc.samples import fields

# A file of each type begins with these bytes. The first match wins, so Opus comes before plain Ogg.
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
# fairseq's tables often name arrays of filter banks in place of sound.
RECORDING_EXTENSIONS = fields.AUDIO | {"npy"}


def sniff_extension(data: bytes) -> str | None:
    """Return the extension that a file's first bytes call for, or None if they are not known."""
    for extension, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return extension
    return None


def recording_extension(name: str, data: bytes) -> str:
    """Return the extension in a recording's name, or else the one that its first bytes call for.

    Raise DataError if the recording is empty, or if neither extension is that of a recording.
    """
    if not data:
        raise DataError("empty_audio", f"{name} has no bytes")
    extension: str | None = extension_of(name)
    if extension not in RECORDING_EXTENSIONS:
        extension = sniff_extension(data)
    if extension is None or extension not in RECORDING_EXTENSIONS:
        raise DataError("bad_row", f"{name} is not in a known audio format")
    return extension


def make_field(column: str, extension: str) -> str:
    """Return a member's field: `enA.audio.wav` for the column `enA.audio`, or just `wav` for no column.

    Slashes are replaced, because a column's name must not add folders to the member's name.
    """
    characters = (char if char.isprintable() and char not in "/\\" else "_" for char in column)
    stem = "".join(characters).strip(".")
    return f"{stem}.{extension}" if stem else extension
