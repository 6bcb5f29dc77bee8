"""The records that the reader of every container returns, and what those readers share."""

from typing import NamedTuple

# A program that writes to a pipe cannot go back to mend its header, so it states a size near one of these.
_PLACEHOLDER_SIZES = (2_000_000_000, 0x7F000000, 1 << 31, 4_000_000_000, 1 << 32)
_PLACEHOLDER_TOLERANCE = 1 << 17


class AudioWarning(NamedTuple):
    """A doubt about a recording that can still be decoded. `code` is a problem code."""

    code: str
    detail: str


class AudioPart(NamedTuple):
    """One of the files that a recording is joined from, mended so that a decoder reads all of it.

    Most recordings are a single part. `cat a.mp3 b.mp3` makes a recording of two.

    Attributes:
        data: The bytes to give to a decoder.
        end: The offset in the recording's bytes at which this file ends.
        marks_own_end: The file states where it ends, so a few bytes after that are hardly its sound.
        warnings: What is doubtful about this file.
        needs_ffmpeg: libsndfile would read the file short, or not at all.
        seconds: A lower bound on the sound's length, or 0 if the reader has not counted it.
        is_wrapped: `data` is the content of a container, such as the MP3 in a WAV, and is yet to be parsed.
        ends_as_stated: The file is a FLAC whose last frame is the one that its header leads us to expect.
    """

    data: bytes
    end: int
    marks_own_end: bool
    warnings: tuple[AudioWarning, ...] = ()
    needs_ffmpeg: bool = False
    seconds: float = 0.0
    is_wrapped: bool = False
    ends_as_stated: bool = False


def unread_bytes_warning(start: int, end: int, description: str = "may be sound") -> AudioWarning:
    return AudioWarning("unread_audio", f"its bytes {start:,} to {end:,} {description}, and go unread")


def is_placeholder(size: int) -> bool:
    """Tell whether a stated size of sound, in bytes, is one that stands for "unknown"."""
    return any(abs(size - placeholder) < _PLACEHOLDER_TOLERANCE for placeholder in _PLACEHOLDER_SIZES)
