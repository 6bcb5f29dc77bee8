"""The settings of the training reader. `wdsproc.load` describes each setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from wdsproc.core.errors import UsageError, require_whole

Codebooks = int | Sequence[int]
"""How many of the first codebooks to keep, or which, counted from 0."""
Caption = int | Literal["random", "all"]
"""Which of a sample's captions is its `text`."""


@dataclass(frozen=True)
class OrderSettings:
    """The settings that decide which samples a rank gets, and when. A saved position holds them by name."""

    shuffle: bool
    seed: int
    interleave: int
    batch_size: int | None
    batch_frames: int | None
    equal_batches: bool
    crop_frames: int | None
    world_size: int

    def __post_init__(self) -> None:
        require_whole("seed", self.seed, minimum=0)
        require_whole("interleave", self.interleave, minimum=1)
        for name in ("batch_size", "batch_frames", "crop_frames"):
            value = getattr(self, name)
            if value is not None:
                require_whole(name, value, minimum=1)

    @property
    def batched(self) -> bool:
        return bool(self.batch_size or self.batch_frames)


@dataclass(frozen=True)
class SampleSettings:
    """The settings that decide what is in a sample."""

    streams: Sequence[str] | None
    codebooks: Codebooks | Mapping[str, Codebooks] | None
    caption: Caption
    crop_frames: int | None
    crop: Literal["random", "start"]

    def __post_init__(self) -> None:
        is_caption_number = type(self.caption) is int and self.caption >= 0
        if self.caption not in ("random", "all") and not is_caption_number:
            raise UsageError(f"caption must be a number from 0, 'random' or 'all', not {self.caption!r}")
        if self.crop not in ("random", "start"):
            raise UsageError(
                f"crop must be 'random' or 'start', not {self.crop!r}; crop_frames is the length"
            )
        if self.streams is not None and not self.streams:
            raise UsageError("streams is empty: name at least one, or leave it out for all")
