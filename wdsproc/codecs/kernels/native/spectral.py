"""A grouped convolution with many taps, computed as products of spectra."""

from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCKS_PER_BATCH = 32


class SpectralConv:
    """A `GroupedConv` by the overlap-save method, which for HuBERT's 128 taps multiplies a thirtieth as much.

    A block of `2 * taps` input rows gives `taps + 1` outputs. No block spans two clips.
    """

    def __init__(self, weight: Tensor, bias: Tensor, groups: int) -> None:
        self.bias = bias
        self.taps = weight.shape[2]
        # The conjugate turns the product of spectra into a correlation, which is what conv1d computes.
        spectra = torch.fft.rfft(weight, 2 * self.taps).conj()  # `[width, in, bins]`
        spectra = spectra.unflatten(0, (groups, -1))  # `[groups, out, in, bins]`
        self.spectra = spectra.permute(3, 0, 2, 1).contiguous().resolve_conj()  # `[bins, groups, in, out]`

    def __call__(self, clips: Sequence[Tensor]) -> Tensor:
        """Convolve each `[rows, width]` clip, and return the `[all rows, width]` outputs end to end."""
        taps = self.taps
        block_outputs = taps + 1
        block_starts = []  # Each block has a clip, and the row of that clip at which its outputs begin.
        for clip in clips:
            for first_output in range(0, len(clip), block_outputs):
                block_starts.append((clip, first_output))

        outputs = []
        for first_block in range(0, len(block_starts), _BLOCKS_PER_BATCH):
            batch = block_starts[first_block : first_block + _BLOCKS_PER_BATCH]
            blocks = self.bias.new_zeros(len(batch), 2 * taps, len(self.bias))
            for block, (clip, first_output) in zip(blocks, batch, strict=True):
                first_input = first_output - taps // 2  # This is negative within the left padding.
                rows = clip[max(first_input, 0) : first_input + 2 * taps]
                left_padding = max(-first_input, 0)
                block[left_padding : left_padding + len(rows)] = rows
            for block, (clip, first_output) in zip(self._convolve_circularly(blocks), batch, strict=True):
                count = min(block_outputs, len(clip) - first_output)
                outputs.append(block[:count] + self.bias)
        return torch.cat(outputs)

    def _convolve_circularly(self, blocks: Tensor) -> Tensor:
        """Convolve `[blocks, rows, width]` into the same shape, as if each block's rows formed a ring."""
        groups = self.spectra.shape[1]
        spectra = torch.fft.rfft(blocks, dim=1).unflatten(2, (groups, -1))  # `[blocks, bins, groups, in]`
        products = spectra.permute(1, 2, 0, 3).contiguous() @ self.spectra  # `[bins, groups, blocks, out]`
        return torch.fft.irfft(products.permute(2, 0, 1, 3).flatten(2), dim=1)
