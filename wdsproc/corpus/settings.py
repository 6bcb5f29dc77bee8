"""How a corpus is read and cut into shards. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsproc.core.errors import UsageError

SPEAKER_SOURCES = ("folder",)
_DEFAULT_SAMPLES = 1000
_DEFAULT_BYTES = 10**9


@dataclass(frozen=True)
class ShardSize:
    """A shard ends at whichever limit it reaches first."""

    samples: int | None
    bytes: int | None

    def holds(self, samples: int, size: int) -> bool:
        return samples <= (self.samples or samples) and size <= (self.bytes or size)


@dataclass(frozen=True)
class CorpusSettings:
    """The flags of the same names, which `pack` and `tokenize` take for a corpus."""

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
        for name in ("columns", "audio_columns", "drop_columns"):
            names = getattr(self, name)
            object.__setattr__(self, name, (names,) if isinstance(names, str) else tuple(names))
        if any(limit is not None and limit < 1 for limit in (self.shard_samples, self.shard_bytes)):
            raise UsageError("--shard-samples and --shard-bytes must be 1 or more")
        if self.speaker_from not in (None, *SPEAKER_SOURCES):
            raise UsageError(f"--speaker-from must be one of {', '.join(SPEAKER_SOURCES)}")
        named = [name for name in self.columns if name != "-"]
        if len(set(named)) < len(named):
            raise UsageError(f"--columns {','.join(self.columns)} names a column twice")

    @property
    def shard_size(self) -> ShardSize:
        if self.shard_samples or self.shard_bytes:
            return ShardSize(self.shard_samples, self.shard_bytes)
        return ShardSize(_DEFAULT_SAMPLES, _DEFAULT_BYTES)
