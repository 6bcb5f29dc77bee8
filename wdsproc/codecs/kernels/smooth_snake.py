"""The anti-aliased Snake with torch's operations, and the weights that all its implementations take.

A Snake makes overtones, which would fold back at the signal's own rate. So this one, called a smooth Snake
for short, doubles the rate, applies the Snake, and halves the rate again. Both filters have 12 taps, and each
repeats the first and the last row of its own input as padding.

At the doubled rate, the two rows that lie between the input rows `p` and `p + 1` are called pair `p`. Both
are made of the input rows `p - 2` to `p + 3`. Output row `r` is made of the pairs `r - 3` to `r + 2`:

    input     r-5   r-4   r-3   r-2   r-1    r    r+1   r+2   r+3   r+4   r+5
    pairs                    o o   o o   o o   o o   o o   o o
    output                                   r
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.devices import upload
from wdsproc.codecs.packed import cut_into_blocks

FILTER_TAPS = 12
SIDE_ROWS = 5
"""An output row depends on so many input rows on either side of it."""
_PAIR_TAPS = FILTER_TAPS // 2

SmoothSnake = Callable[[Tensor, np.ndarray], Tensor]
"""An anti-aliased Snake, called as `(x, spans)`, that maps `[rows, channels]` to the same shape.

`spans` is `[clips, 2]`, with the first row of each clip and the row after its last. The clips are in order,
and at least 6 rows apart. Each is filtered as if it were alone, and all other rows come out as zeros.
"""


class SmoothSnakeWeights(NamedTuple):
    """The weights of an anti-aliased Snake, whose Snake is `x + gain * sin(frequency * x)²`."""

    factors: Tensor  # `[2, channels]`: the frequencies, and then the gains
    lowpass: np.ndarray  # float32 `[FILTER_TAPS]`

    def list_filters(self) -> np.ndarray:
        """Return `[4, 6]`: the taps that make a pair's first and second row, and the taps that read them."""
        # Doubling the rate is a transposed convolution, so its taps run backwards. It also halves the level.
        down = self.lowpass.reshape(_PAIR_TAPS, 2).T
        up = 2 * down[:, ::-1]
        return np.ascontiguousarray(np.concatenate([up, down]), np.float32)


class TorchSmoothSnake:
    """A `SmoothSnake` that filters all rows at once, and copies each clip's ends into the gaps beside it."""

    def __init__(self, weights: SmoothSnakeWeights, to_device: Callable[[Tensor], Tensor]) -> None:
        self.frequency, self.gain = to_device(weights.factors)
        self.up_first, self.up_second, _, _ = weights.list_filters().tolist()
        self.down = weights.lowpass.tolist()

    def __call__(self, x: Tensor, spans: np.ndarray) -> Tensor:
        rows = len(x)
        x = pad(x, (0, 0, SIDE_ROWS, SIDE_ROWS))
        _repeat_ends(x, spans + SIDE_ROWS, count=_PAIR_TAPS // 2)

        pair_count = rows + SIDE_ROWS  # The first is pair -3.
        shifted = [x[tap : tap + pair_count] for tap in range(_PAIR_TAPS)]
        pairs = torch.stack([_weigh(shifted, self.up_first), _weigh(shifted, self.up_second)], 1)
        doubled = pairs.flatten(0, 1)  # `[2 * pair_count, channels]`
        doubled.addcmul_((doubled * self.frequency).sin_().square_(), self.gain)
        _repeat_ends(doubled, 2 * spans + SIDE_ROWS, count=SIDE_ROWS)

        out = _weigh([doubled[tap : tap + 2 * rows - 1 : 2] for tap in range(FILTER_TAPS)], self.down)
        clear_gaps(out, spans)
        return out


def require_spans(spans: np.ndarray, rows: int) -> None:
    """Raise ValueError unless `[clips, 2]` spans lie in order within `rows`, as a kernel trusts them."""
    bounds = np.concatenate([[0], spans.ravel(), [rows]])
    if spans.shape[1:] != (2,) or (np.diff(bounds) < 0).any():
        raise ValueError(f"expected [clips, 2] spans in order within {rows} rows, got {spans.tolist()}")


def clear_gaps(x: Tensor, spans: np.ndarray) -> None:
    """Write zeros into the rows of `[rows, channels]` that lie in none of the `[clips, 2]` spans."""
    gap_starts = np.append(0, spans[:, 1])
    gap_stops = np.append(spans[:, 0], len(x))
    gap_of_row, row_in_gap = cut_into_blocks(gap_stops - gap_starts, 1)
    if len(gap_of_row):
        x.index_fill_(0, upload(gap_starts[gap_of_row] + row_in_gap, x.device), 0)


def _repeat_ends(x: Tensor, spans: np.ndarray, count: int) -> None:
    """Copy each span's first row of `[rows, channels]` into `count` rows before it, and its last after it."""
    if not len(spans):
        return
    ends = spans - [0, 1]  # `[clips, 2]`
    outwards = np.outer([-1, 1], np.arange(1, count + 1))  # `[2, count]`
    targets = (ends[:, :, None] + outwards).ravel()
    device_sources, device_targets = upload(np.stack([ends.repeat(count), targets]), x.device)
    x.index_copy_(0, device_targets, x.index_select(0, device_sources))


def _weigh(terms: list[Tensor], weights: list[float]) -> Tensor:
    """Return the weighted sum of tensors of one shape."""
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total.add_(term, alpha=weight)
    return total
