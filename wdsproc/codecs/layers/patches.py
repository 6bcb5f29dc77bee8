"""Statistics over each whole waveform, for all clips of a window at once."""

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.packed import PackedClips, in_blocks

PATCH_BLOCK = 256


class Patches:
    """Each run of `taps` samples, `stride` apart, as `values`: `[blocks, PATCH_BLOCK, taps]`.

    A block belongs to one clip, `clip_of_block`, whose last patch is repeated to fill it.
    """

    def __init__(self, clips: PackedClips, taps: int, stride: int) -> None:
        device = clips.whole.device
        self.counts = (np.array(clips.lengths) - taps) // stride + 1
        self.blocks = -(-self.counts // PATCH_BLOCK)
        clip, place = in_blocks(self.counts, PATCH_BLOCK)
        table = np.stack([clip, clips.starts[clip] + place * stride, self.counts[clip] - place - 1])
        self.clip_of_block, first, last = upload(table, device)
        rows = torch.arange(PATCH_BLOCK, device=device)
        self.values = clips.whole.unfold(0, taps, 1)[first[:, None] + stride * rows.minimum(last[:, None])]
        self._filler = (rows > last[:, None])[:, :, None]

    def moments(self) -> tuple[Tensor, Tensor]:
        """Each clip's mean `[clips, taps]` and covariance `[clips, taps, taps]`, in float64."""
        blocks, counts = upload(np.stack([self.blocks, self.counts]), self.values.device)

        def average(sums: Tensor) -> Tensor:
            # `unsafe` leaves out a check of the lengths, for which the host would wait.
            return torch.segment_reduce(sums.flatten(1), "sum", lengths=blocks, unsafe=True) / counts[:, None]

        x = self.values.double().masked_fill_(self._filler, 0)
        mean = average(x.sum(1))
        x.sub_(mean[self.clip_of_block, None]).masked_fill_(self._filler, 0)
        return mean, average(x.mT @ x).unflatten(1, (x.shape[2], -1))


def normalized(clips: PackedClips, eps: float) -> PackedClips:
    """Each waveform with a mean of 0 and a variance of 1."""
    mean, variance = Patches(clips, 1, 1).moments()
    both = torch.cat([mean, (variance[:, 0] + eps).rsqrt()], 1).float()
    lengths = upload(np.array(clips.lengths), both.device)
    shift, scale = both.repeat_interleave(lengths, 0, output_size=len(clips.whole)).T
    return PackedClips((clips.whole - shift) * scale, clips.lengths)
