"""Statistics over each whole waveform, worked out for all clips of a window in a few calls."""

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.packed import PackedClips, ceil_div, cut_into_blocks

PATCHES_PER_BLOCK = 256


class Patches:
    """The patches that a convolution sees in clips of `[samples]`: `taps` samples, every `stride` samples.

    The patches are stored in blocks of equal size, so that one batched call serves clips of any lengths.
    Each block belongs to one clip, whose last patch is repeated to fill its last block. With blocks of 4:

        clip 0: | 0 1 2 3 | 4 5 5 5 |    clip 1: | 0 1 2 2 |

    Attributes:
        values: `[blocks, PATCHES_PER_BLOCK, taps]`, the samples of each patch.
        clip_of_block: `[blocks]`, the clip to which each block belongs.
        patch_counts: `[clips]`, the patches of each clip, without the repeated ones.
        block_counts: `[clips]`, the blocks of each clip.
    """

    def __init__(self, clips: PackedClips, taps: int, stride: int) -> None:
        device = clips.whole.device
        self.patch_counts = (np.array(clips.lengths) - taps) // stride + 1
        self.block_counts = ceil_div(self.patch_counts, PATCHES_PER_BLOCK)

        # For each block: its clip, its first sample, and how many more patches its clip has after its first.
        block_clips, first_patches = cut_into_blocks(self.patch_counts, PATCHES_PER_BLOCK)
        block_table = np.stack(
            [
                block_clips,
                clips.starts[block_clips] + first_patches * stride,
                self.patch_counts[block_clips] - first_patches - 1,
            ]
        )
        self.clip_of_block, first_samples, last_rows = upload(block_table, device)

        rows = torch.arange(PATCHES_PER_BLOCK, device=device)
        patch_at_sample = clips.whole.unfold(0, taps, 1)  # This is a view, `[samples - taps + 1, taps]`.
        self.values = patch_at_sample[first_samples[:, None] + stride * rows.minimum(last_rows[:, None])]
        self._is_repeated = (rows > last_rows[:, None])[:, :, None]  # [blocks, PATCHES_PER_BLOCK, 1]

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Return each clip's float64 mean patch, `[clips, taps]`, and covariance, `[clips, taps, taps]`."""
        count_table = np.stack([self.block_counts, self.patch_counts])
        block_counts, patch_counts = upload(count_table, self.values.device)

        def average_by_clip(block_sums: Tensor) -> Tensor:
            """Turn sums over each block, `[blocks, ...]`, into means over each clip, `[clips, values]`."""
            # `unsafe` leaves out a check of the lengths, for which the host would wait.
            clip_sums = torch.segment_reduce(block_sums.flatten(1), "sum", lengths=block_counts, unsafe=True)
            return clip_sums / patch_counts[:, None]

        x = self.values.double().masked_fill_(self._is_repeated, 0)
        mean = average_by_clip(x.sum(1))
        x.sub_(mean[self.clip_of_block, None]).masked_fill_(self._is_repeated, 0)
        taps = x.shape[2]
        covariance = average_by_clip(x.mT @ x).unflatten(1, (taps, -1))
        return mean, covariance


def normalize_clips(clips: PackedClips, eps: float) -> PackedClips:
    """Give each clip of `[samples]` a mean of 0 and a variance of 1. `eps` is added to its variance first."""
    mean, covariance = Patches(clips, taps=1, stride=1).compute_moments()
    variance = covariance[:, 0]
    shift_and_scale = torch.cat([mean, (variance + eps).rsqrt()], 1).float()  # [clips, 2]
    lengths = upload(np.array(clips.lengths), shift_and_scale.device)
    shift, scale = shift_and_scale.repeat_interleave(lengths, 0, output_size=len(clips.whole)).T
    return PackedClips((clips.whole - shift) * scale, clips.lengths)
