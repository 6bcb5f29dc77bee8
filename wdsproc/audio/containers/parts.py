"""What each container's module gives."""

from typing import NamedTuple

Doubt = tuple[str, str]
"""A warning's code and detail."""
_PLACEHOLDERS = (2_000_000_000, 0x7F000000, 1 << 31, 4_000_000_000, 1 << 32)
_NEAR = 1 << 17


class AudioPart(NamedTuple):
    """One of the files that a recording is joined from, mended so that a decoder reads all of it."""

    data: bytes
    end: int  # in the recording's bytes
    closed: bool  # it marks its own end, so that a few bytes after that are hardly its sound
    doubts: tuple[Doubt, ...] = ()
    needs_ffmpeg: bool = False  # libsndfile would read it short
    seconds: float = 0.0  # at least, where we have counted them
    wrapped: bool = False  # `data` is the content of a container, with a layout of its own
    is_regular: bool = False  # a FLAC whose last frame is the one that its header leads us to expect


def unread(start: int, end: int, what: str = "may be sound") -> Doubt:
    return "unread_audio", f"its bytes {start:,} to {end:,} {what}, and go unread"


def is_placeholder(size: int) -> bool:
    """Whether these bytes of sound are what a writer to a pipe states, as it cannot go back to mend them."""
    return any(abs(size - each) < _NEAR for each in _PLACEHOLDERS)
