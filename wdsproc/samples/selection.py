"""The settings that say which samples and fields a job takes. All of them are part of the recipe."""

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
CHANNELS = ("mix", "each")
_DEFAULT_PIECE_SECONDS = 30.0
_MIN_PIECE_SECONDS = 0.1


@dataclass(frozen=True)
class Selection:
    """Which samples and fields a job takes, and how it reads them.

    Attributes:
        audio_fields: The fields of the recordings to encode. None takes every member with an audio extension.
        caption_fields: Where to look for a caption. Each is a key of the sample's JSON, or else a member's
            field. The first that holds text is used.
        clip: Whether to add the captions' CLIP ids, as `clip.npy`.
        keep_audio: Whether the output keeps the recordings beside their tokens.
        min_seconds: The least length of each recording, in seconds of the source.
        max_seconds: The greatest length of each recording, in seconds of the source.
        encoding: The encoding of text that is not UTF-8.
        where: A condition that a sample must meet.
        cut: With `"vad"`, recordings longer than `max_seconds` (then 30 by default) are cut at their pauses.
        channels: With `"mix"`, a recording's channels are averaged. With `"each"`, each is encoded alone.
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
    channels: str = "mix"

    def __post_init__(self) -> None:
        for name in ("audio_fields", "caption_fields"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"{name} must be a tuple of names, not one string")
        if self.audio_fields is not None and not any(name.strip(". ") for name in self.audio_fields):
            raise UsageError("--audio-fields names no field: leave it out to encode every recording")
        require_encoding(self.encoding)
        if self.where is not None and "repeated_sound" in Expression(self.where).measures:
            raise UsageError("repeated_sound is known only once all is tokenized: give it to export or load")
        if self.channels not in CHANNELS:
            raise UsageError(f"--channels must be one of {', '.join(CHANNELS)}")
        self._settle_cut()
        self._check_lengths()

    @property
    def channels_apart(self) -> bool:
        """Tell whether each channel of a recording becomes a clip of its own."""
        return self.channels == "each"

    def _settle_cut(self) -> None:
        """Check `cut` against the other settings, and give `max_seconds` its default for cutting."""
        if self.cut is None:
            return
        if self.cut not in CUTS:
            raise UsageError(f"--cut must be one of {', '.join(CUTS)}")
        max_seconds = self.max_seconds
        if max_seconds is None:
            max_seconds = _DEFAULT_PIECE_SECONDS
            object.__setattr__(self, "max_seconds", max_seconds)  # A frozen dataclass refuses assignment.
        is_long_enough = max_seconds >= _MIN_PIECE_SECONDS  # This is false for NaN too.
        if self.keep_audio or not is_long_enough:
            raise UsageError(
                "--cut needs a --max-seconds of 0.1 or more, and pieces have no file to --keep-audio"
            )

    def _check_lengths(self) -> None:
        for flag, seconds in (("--min-seconds", self.min_seconds), ("--max-seconds", self.max_seconds)):
            if seconds is not None and not 0 <= seconds < float("inf"):
                raise UsageError(f"{flag} must be a number of seconds, not {seconds}")
        if self.min_seconds is None or self.max_seconds is None:
            return
        if self.min_seconds > self.max_seconds:
            raise UsageError("--min-seconds is above --max-seconds, so every sample would be left out")
