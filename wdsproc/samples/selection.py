"""Which samples and fields a job takes. All of this is part of the recipe."""

from dataclasses import dataclass

from wdsproc.core.errors import UsageError
from wdsproc.core.text import require_encoding
from wdsproc.samples.expression import Expression

_CAPTION_FIELDS = (
    "text",
    "caption",
    "sentence",
    "transcript",
    "txt",
    "transcription",
    "text_normalized",
    "normalized_text",
    "text_tn",
    "raw_transcription",
    "text_original",
)
CUTS = ("vad",)
_PIECE_SECONDS = 30.0


@dataclass(frozen=True)
class Selection:
    """`audio_fields=None` takes every member with an audio extension.

    Each of `caption_fields` is a key of the sample's JSON or else a member's field; the first that
    holds text is used. The length limits apply to each recording, in seconds of the source.
    `encoding` is that of text which is not UTF-8. `where` is a condition that a sample must meet.
    `cut="vad"` cuts recordings that are longer than `max_seconds` (then 30 by default) at their pauses.
    """

    audio_fields: tuple[str, ...] | None = None
    caption_fields: tuple[str, ...] = _CAPTION_FIELDS
    clip: bool = True
    keep_audio: bool = False
    min_seconds: float | None = None
    max_seconds: float | None = None
    encoding: str | None = None
    where: str | None = None
    cut: str | None = None

    def __post_init__(self) -> None:
        for name in ("audio_fields", "caption_fields"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"{name} must be a tuple of names, not one string")
        if self.audio_fields is not None and not any(name.strip(". ") for name in self.audio_fields):
            raise UsageError("--audio-fields names no field: leave it out to encode every recording")
        require_encoding(self.encoding)
        if self.where is not None and "repeated_sound" in Expression(self.where).measures:
            raise UsageError("repeated_sound is known only once all is tokenized: give it to export or load")
        if self.cut not in (None, *CUTS):
            raise UsageError(f"--cut must be one of {', '.join(CUTS)}")
        if self.cut and self.max_seconds is None:
            object.__setattr__(self, "max_seconds", _PIECE_SECONDS)
        if self.cut and (self.keep_audio or not (self.max_seconds or 0) >= 0.1):
            raise UsageError(
                "--cut needs a --max-seconds of 0.1 or more, and pieces have no file to --keep-audio"
            )
        for flag, seconds in (("--min-seconds", self.min_seconds), ("--max-seconds", self.max_seconds)):
            if seconds is not None and not 0 <= seconds < float("inf"):
                raise UsageError(f"{flag} must be a number of seconds, not {seconds}")
        if self.max_seconds is not None and (self.min_seconds or 0) > self.max_seconds:
            raise UsageError("--min-seconds is above --max-seconds, so every sample would be left out")
