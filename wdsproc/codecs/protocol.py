"""The one interface between the models and the rest of wdsproc."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

_MAX_INT16_CODEBOOK = 1 << 15


def choose_code_dtype(dtype: str, codebook_size: int | None) -> str:
    """Return `dtype`, or int32 if it is int16 and too small for the codes of this codebook."""
    if dtype == "int16" and codebook_size and codebook_size > _MAX_INT16_CODEBOOK:
        return "int32"
    return dtype


@dataclass(frozen=True)
class StreamInfo:
    """What a codec writes, and everything that decides its values. It becomes part of the recipe.

    Attributes:
        name: Replaces the audio extension, so that `KEY.flac` gives `KEY.<name>.npy`.
        sample_rate: The rate in Hz at which the codec takes its clips.
        frame_rate: The frames that the codec makes of a second of sound.
        dtype: The type of the array. int16 becomes int32 where the codebook has more than 32,768 entries.
        axes: The names of the array's axes. One of them must be "frames".
        codebook_size: The entries of each codebook, or None if the array does not hold codes.
        semantic_codebooks: How many of the first codebooks were trained to hold what is said.
        min_samples: A clip with fewer samples at `sample_rate` is rejected.
        weights_sha256: The hash of the file that holds the model's tensors.
        settings: Whatever else decides the values, as plain JSON values.
        max_samples: A clip with more samples at `sample_rate` is rejected. None sets no limit.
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
        object.__setattr__(self, "dtype", choose_code_dtype(self.dtype, self.codebook_size))


class Codec(Protocol):
    """A model that turns clips into arrays, such as codes or features.

    A codec is called from one thread at a time, unless it has the attribute `thread_safe = True`.
    """

    info: StreamInfo

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Return one array for each clip, with the axes `info.axes`, such as `[codebooks, frames]`.

        Each clip is mono float32 `[samples]` at `info.sample_rate`, on the codec's device. A clip's result
        must not depend on the other clips.
        """
        ...
