"""What each container's module gives."""

from typing import NamedTuple

Doubt = tuple[str, str]
"""A warning's code and detail."""


class AudioPart(NamedTuple):
    """One of the files that a recording is joined from, mended so that a decoder reads all of it."""

    data: bytes
    end: int  # in the recording's bytes
    closed: bool  # it marks its own end, so that a few bytes after that are hardly its sound
    doubts: tuple[Doubt, ...] = ()
    needs_ffmpeg: bool = False  # libsndfile would read it short
    seconds: float = 0.0  # where we have counted them
    wrapped: bool = False  # `data` is the content of a container, with a layout of its own


def unread(start: int, end: int, what: str = "may be sound") -> Doubt:
    return "unread_audio", f"its bytes {start:,} to {end:,} {what}, and go unread"
