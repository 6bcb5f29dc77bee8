"""The settings for reading a corpus and cutting it into shards. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsproc.core.errors import UsageError

SPEAKER_SOURCES = ("folder",)
_DEFAULT_SHARD_SAMPLES = 1000
_DEFAULT_SHARD_BYTES = 10**9


@dataclass(frozen=True)
class ShardSize:
    """The limits of one shard, which ends at whichever it reaches first. None stands for no limit."""

    samples: int | None
    bytes: int | None

    def holds(self, samples: int, size: int) -> bool:
        """Tell whether a shard may have this many samples and this many bytes."""
        if self.samples and samples > self.samples:
            return False
        return not self.bytes or size <= self.bytes


@dataclass(frozen=True)
class CorpusSettings:
    """How `pack` and `tokenize` read a corpus. Each attribute is the flag of the same name.

    Attributes:
        kind: The layout. By default it is recognized from the files.
        subset: The subset of GigaSpeech, or of a dataset on the Hub.
        columns: The names of a table's columns in order, in place of any header. `-` skips a column.
        audio_columns: The columns that hold or name recordings, if they are not found by their names.
        drop_columns: Patterns for the columns and JSON keys that must not be stored.
        speaker_from: With "folder", each recording's speaker is the name of its folder.
        run_commands: Whether to run the commands in a `wav.scp` that are not understood.
        shard_samples: The most samples in one shard.
        shard_bytes: The most bytes in one shard. With neither limit, a shard has 1000 samples or 1 GB.
    """

    kind: str | None = None
    subset: str | None = None
    columns: Sequence[str] = ()
    audio_columns: Sequence[str] = ()
    drop_columns: Sequence[str] = ()
    speaker_from: str | None = None
    run_commands: bool = False
    shard_samples: int | None = None
    shard_bytes: int | None = None

    def __post_init__(self) -> None:
        # A caller may give one name or any sequence of names. Tuples make equal settings compare equal.
        for attribute in ("columns", "audio_columns", "drop_columns"):
            names = getattr(self, attribute)
            if isinstance(names, str):
                names = [names]
            object.__setattr__(self, attribute, tuple(names))
        if any(limit is not None and limit < 1 for limit in (self.shard_samples, self.shard_bytes)):
            raise UsageError("--shard-samples and --shard-bytes must be 1 or more")
        if self.speaker_from not in (None, *SPEAKER_SOURCES):
            raise UsageError(f"--speaker-from must be one of {', '.join(SPEAKER_SOURCES)}")
        kept_columns = [name for name in self.columns if name != "-"]
        if len(set(kept_columns)) < len(kept_columns):
            raise UsageError(f"--columns {','.join(self.columns)} names a column twice")

    @property
    def shard_size(self) -> ShardSize:
        if self.shard_samples or self.shard_bytes:
            return ShardSize(samples=self.shard_samples, bytes=self.shard_bytes)
        return ShardSize(samples=_DEFAULT_SHARD_SAMPLES, bytes=_DEFAULT_SHARD_BYTES)
