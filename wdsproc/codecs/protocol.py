"""The one interface between models and the rest of wdsproc."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


def code_type(dtype: str, codebook_size: int | None) -> str:
    return "int32" if dtype == "int16" and (codebook_size or 0) > 1 << 15 else dtype


@dataclass(frozen=True)
class StreamInfo:
    """What a codec writes, and all that decides its values. It becomes part of the recipe.

    `name` replaces the audio extension: `KEY.flac` gives `KEY.<name>.npy`. Clips with fewer than
    `min_samples` samples at `sample_rate`, or more than `max_samples`, are rejected. `settings` must be plain
    JSON values. int16 becomes int32 where the codebook has more than 32,768 entries.
    """

    name: str
    sample_rate: int
    frame_rate: float
    dtype: str = "int16"
    axes: tuple[str, ...] = ("codebooks", "frames")
    codebook_size: int | None = None
    semantic_codebooks: int = 0
    min_samples: int = 1
    weights_sha256: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    max_samples: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", code_type(self.dtype, self.codebook_size))


class Codec(Protocol):
    """One with `thread_safe = True` may be called from several threads at once."""

    info: StreamInfo

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Mono float32 `[samples]` clips, on the codec's device, to one array for each.

        A clip's result must not depend on the other clips.
        """
        ...
