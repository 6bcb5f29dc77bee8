"""Many clips in one tensor, so that a device needs one call for all of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class PackedClips(Sequence[Tensor]):
    """Clip `i` is the `lengths[i]` entries of `whole` from `starts[i]` on, along `axis`."""

    def __init__(self, whole: Tensor, lengths: Sequence[int], axis: int = 0) -> None:
        self.whole, self.lengths, self.axis = whole, list(lengths), axis
        self.starts = np.cumsum([0, *self.lengths])

    @classmethod
    def of(cls, clips: Sequence[Tensor]) -> "PackedClips":
        return clips if isinstance(clips, PackedClips) else cls(join(clips), lengths_of(clips))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.whole.split(self.lengths, self.axis))

    def __getitem__(self, index: Any) -> Any:
        """A slice may have no step."""
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1].whole
        lengths = self.lengths[index]
        whole = self.whole.narrow(self.axis, int(self.starts[chosen.start]), sum(lengths))
        return PackedClips(whole, lengths, self.axis)


def lengths_of(clips: Sequence[Tensor]) -> list[int]:
    return clips.lengths if isinstance(clips, PackedClips) else [len(clip) for clip in clips]


def join(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), axis)


def in_blocks(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut each clip into blocks of `size`. For each block: its clip, and where in that clip it begins."""
    counts = -(-lengths // size)
    clip = np.repeat(np.arange(len(lengths)), counts)
    return clip, (np.arange(len(clip)) - (np.cumsum(counts) - counts)[clip]) * size
