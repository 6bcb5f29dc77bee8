"""Many clips end to end in one tensor, so that a device needs one call for all of them."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

_Counts = TypeVar("_Counts", int, np.ndarray)


class PackedClips(Sequence[Tensor]):
    """A sequence of clips that are views of one tensor, with no padding between them.

    Attributes:
        whole: All clips, joined along `axis`. Sound is `[samples]`, activations are `[rows, channels]`, and
            codes are `[codebooks, frames]` with `axis=1`.
        lengths: The length of each clip along `axis`.
        starts: `[clips + 1]`, where each clip begins in `whole`, and then where the last clip ends.
    """

    def __init__(self, whole: Tensor, lengths: Sequence[int], axis: int = 0) -> None:
        self.whole = whole
        self.lengths = list(lengths)
        self.axis = axis
        self.starts = np.cumsum([0, *self.lengths])

    @classmethod
    def of(cls, clips: Sequence[Tensor]) -> "PackedClips":
        """Pack the clips along their first axis. Clips that are packed already are not copied."""
        if isinstance(clips, PackedClips):
            return clips
        return cls(join_tensors(clips), lengths_of(clips))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.whole.split(self.lengths, self.axis))

    def __getitem__(self, index: Any) -> Any:
        """Return one clip as a tensor, or a slice of the clips as `PackedClips`. A slice must not step."""
        selected = range(len(self))[index]  # A range resolves negative indices and open ends.
        if isinstance(selected, int):
            return self[selected : selected + 1].whole
        lengths = self.lengths[index]
        whole = self.whole.narrow(self.axis, int(self.starts[selected.start]), sum(lengths))
        return PackedClips(whole, lengths, self.axis)


def lengths_of(clips: Sequence[Tensor]) -> list[int]:
    """Return the length of each clip, without making a view of each if they are packed."""
    if isinstance(clips, PackedClips):
        return clips.lengths
    return [len(clip) for clip in clips]


def join_tensors(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenate the tensors along `axis`. Unlike `torch.cat`, this does not copy a single tensor."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(list(pieces), axis)


def cut_into_blocks(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut clips with these `[clips]` lengths into blocks of `size` rows. A clip's last block may be short.

    Return two arrays of `[blocks]`: the clip of each block, and the row of that clip at which the block
    begins. For example, the lengths `[5, 2]` and the size 2 give `[0, 0, 0, 1]` and `[0, 2, 4, 0]`.
    """
    block_counts = ceil_div(lengths, size)
    first_block_of_clip = np.cumsum(block_counts) - block_counts
    clip_of_block = np.repeat(np.arange(len(lengths)), block_counts)
    index_in_clip = np.arange(len(clip_of_block)) - first_block_of_clip[clip_of_block]
    return clip_of_block, index_in_clip * size


def ceil_div(dividend: _Counts, divisor: int) -> _Counts:
    """Divide a whole number, or an array of them, and round up."""
    return -(-dividend // divisor)


def round_up(count: _Counts, multiple: int) -> _Counts:
    """Round a whole number, or an array of them, up to the next multiple of `multiple`."""
    return ceil_div(count, multiple) * multiple
