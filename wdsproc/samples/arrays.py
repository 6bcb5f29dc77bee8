"""The sound of many clips in one array, and their tokens in one array.

A rank's process serves many loader workers. It keeps up because it copies and encodes these whole.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Waves(NamedTuple):
    """Mono clips, end to end in the float32 array `samples`. Each has its length and its sample rate."""

    samples: np.ndarray
    lengths: list[int]
    rates: list[int]

    @classmethod
    def of(cls, clips: Sequence[tuple[np.ndarray, int]]) -> "Waves":
        """Join the clips, each of which is given as its samples and their rate."""
        return cls(
            samples=end_to_end([wave for wave, _ in clips]),
            lengths=[len(wave) for wave, _ in clips],
            rates=[rate for _, rate in clips],
        )


class PackedTokens(NamedTuple):
    """One codec's output. Clip `i` has the next `frames[i]` entries of `whole` along `axis`."""

    whole: np.ndarray
    frames: list[int]
    axis: int

    @classmethod
    def joined(cls, parts: Sequence["PackedTokens"]) -> "PackedTokens":
        """Put the clips of all parts in one array."""
        axis = parts[0].axis
        return cls(
            whole=np.concatenate([part.whole for part in parts], axis),
            frames=[count for part in parts for count in part.frames],
            axis=axis,
        )

    def split(self, clip_counts: Sequence[int]) -> list["PackedTokens"]:
        """Cut it into parts with these numbers of clips. Nothing is copied."""
        frames = [self.frames[start:stop] for start, stop in _spans(clip_counts)]
        arrays = self._cut([sum(counts) for counts in frames])
        return [PackedTokens(array, counts, self.axis) for array, counts in zip(arrays, frames, strict=True)]

    def of_each_clip(self) -> list[np.ndarray]:
        """Return a view of each clip's tokens."""
        return self._cut(self.frames)

    def _cut(self, lengths: Sequence[int]) -> list[np.ndarray]:
        earlier_axes = (slice(None),) * (self.axis % self.whole.ndim)
        return [self.whole[(*earlier_axes, slice(start, stop))] for start, stop in _spans(lengths)]


def end_to_end(waves: Sequence[np.ndarray]) -> np.ndarray:
    """Join the waves. A single one is not copied, as it may last for hours."""
    if len(waves) == 1:
        return waves[0]
    return np.concatenate(waves) if waves else np.empty(0, np.float32)


def _spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(lengths, initial=0)))
