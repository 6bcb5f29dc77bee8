"""The sound of many clips in one array, and their tokens in one array.

A rank's process serves many loader workers. It keeps up because it handles these arrays whole.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np


class Waves(NamedTuple):
    """Mono clips that lie end to end in one array.

    Attributes:
        samples: The sound of all clips, in float32 `[sum(lengths)]`.
        lengths: The number of samples of each clip.
        rates: The sample rate of each clip.
    """

    samples: np.ndarray
    lengths: list[int]
    rates: list[int]

    @classmethod
    def from_clips(cls, clips: Sequence[tuple[np.ndarray, int]]) -> "Waves":
        """Join the clips, each of which is given as its samples and their rate."""
        return cls(
            samples=concatenate_waves([wave for wave, _ in clips]),
            lengths=[len(wave) for wave, _ in clips],
            rates=[rate for _, rate in clips],
        )


class PackedTokens(NamedTuple):
    """One codec's tokens for several clips, which lie end to end in one array.

    Attributes:
        whole: The tokens of all clips, such as `[codebooks, sum(frames)]`.
        frames: The number of frames of each clip.
        axis: The axis of `whole` that is time.
    """

    whole: np.ndarray
    frames: list[int]
    axis: int

    @classmethod
    def concatenate(cls, parts: Sequence["PackedTokens"]) -> "PackedTokens":
        """Put the clips of all parts in one array."""
        axis = parts[0].axis
        return cls(
            whole=np.concatenate([part.whole for part in parts], axis),
            frames=[count for part in parts for count in part.frames],
            axis=axis,
        )

    def split(self, clip_counts: Sequence[int]) -> list["PackedTokens"]:
        """Cut the tokens into parts with these numbers of clips. Nothing is copied."""
        frames_by_part = [self.frames[start:stop] for start, stop in _to_spans(clip_counts)]
        arrays = self._cut([sum(frames) for frames in frames_by_part])
        parts = []
        for array, frames in zip(arrays, frames_by_part, strict=True):
            parts.append(PackedTokens(whole=array, frames=frames, axis=self.axis))
        return parts

    def split_by_clip(self) -> list[np.ndarray]:
        """Return a view of each clip's tokens."""
        return self._cut(self.frames)

    def _cut(self, lengths: Sequence[int]) -> list[np.ndarray]:
        """Return consecutive views of `whole`, with these numbers of frames."""
        earlier_axes = (slice(None),) * (self.axis % self.whole.ndim)
        return [self.whole[(*earlier_axes, slice(start, stop))] for start, stop in _to_spans(lengths)]


def concatenate_waves(waves: Sequence[np.ndarray]) -> np.ndarray:
    """Join waves of shape `[samples]`. A single wave is not copied, as it may last for hours."""
    if len(waves) == 1:
        return waves[0]
    if not waves:
        return np.empty(0, np.float32)
    return np.concatenate(waves)


def _to_spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and stop of each of these lengths, when they are laid end to end."""
    return list(pairwise(accumulate(lengths, initial=0)))
