"""Finite scalar quantization (FSQ), which rounds each of a few values and reads them as one code's digits."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MARGIN = 1e-3  # The range is so much wider than the levels, so that the outer levels can be reached.


class ScalarQuantizer:
    """A quantizer whose digit `i` has `levels[i]` values. The first digit has the lowest place value."""

    def __init__(self, levels: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(levels)
        half_range = (counts - 1).float() * (1 + _MARGIN) / 2
        offset = (counts % 2 == 0).float() / 2  # An even number of levels has one more below 0 than above.
        self.half_range = half_range.to(device)
        self.offset = offset.to(device)
        self.shift = (offset / half_range).atanh().to(device)
        self.levels_below_zero = (counts // 2).to(device)
        self.place_values = (counts.cumprod(0) // counts).to(device)

    def __call__(self, x: Tensor) -> Tensor:
        """Map `[frames, digits]` to int32 `[frames]`."""
        # The publishers' models bound the values twice, and were trained so.
        bounded = self._bound(self._bound(x.float()))
        digits = bounded.round().long() + self.levels_below_zero
        return (digits * self.place_values).sum(1).int()

    def _bound(self, x: Tensor) -> Tensor:
        """Squeeze `[frames, digits]` into the range of the levels, so that 0 stays 0."""
        return (x + self.shift).tanh() * self.half_range - self.offset
