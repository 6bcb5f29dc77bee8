"""The anti-aliased Snake in one kernel, so that nothing is stored at the doubled rate.

`../smooth_snake.py` explains the pairs. A strand is a stretch of one clip's rows. It is walked pair by pair,
so that each pair is worked out once and added to the six output rows that it belongs to.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.smooth_snake import SmoothSnakeWeights, clear_gaps, require_spans
from wdsproc.codecs.kernels.triton.activations import snake
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher
from wdsproc.codecs.kernels.triton.rows import require_rows
from wdsproc.codecs.packed import ceil_div

_MAX_COLUMNS = 64


class WalkedSmoothSnake:
    """A `SmoothSnake` on the kernel `smooth_snake`."""

    def __init__(self, launcher: Launcher, weights: SmoothSnakeWeights) -> None:
        self.launcher = launcher
        self.channels = weights.factors.shape[1]
        self.factors = weights.factors.to(launcher.device).contiguous()
        self.filters = torch.from_numpy(weights.list_filters()).to(launcher.device)
        # Without tensor cores, a block may be narrower than their shortest side.
        side = launcher.sizes.choose_channel_side(self.channels, _MAX_COLUMNS)
        self.columns = min(side, triton.next_power_of_2(self.channels))

    def __call__(self, x: Tensor, spans: np.ndarray) -> Tensor:
        x = require_rows(x, self.channels)
        require_spans(spans, len(x))
        out = torch.empty_like(x)
        clear_gaps(out, spans)
        sizes = self.launcher.sizes
        strand_counts = ceil_div(spans[:, 1] - spans[:, 0], sizes.strand_rows)
        strands = int(strand_counts.sum())
        if not strands:
            return out

        # The host describes only the clips, and the device works out the clip of each strand.
        strand_stops = np.cumsum(strand_counts)
        first_strands = strand_stops - strand_counts
        clip_table = upload(np.stack([*spans.T, first_strands, strand_stops]), x.device)
        strand_numbers = torch.arange(strands, device=x.device)
        clip_of_strand = torch.searchsorted(clip_table[3], strand_numbers, right=True)
        block_strands = sizes.choose_side(strands, sizes.values // 2 // self.columns)
        self.launcher.launch(
            smooth_snake,
            (triton.cdiv(strands, block_strands) * triton.cdiv(self.channels, self.columns),),
            x,
            clip_table,
            clip_of_strand,
            self.factors,
            self.filters,
            out,
            len(spans),
            strands,
            self.channels,
            STRAND_ROWS=sizes.strand_rows,
            STRANDS=block_strands,
            COLUMNS=self.columns,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit(do_not_specialize=["clips", "strands"])
def smooth_snake(
    x: tl.tensor,  # `[rows, channels]`
    clip_table: tl.tensor,  # `[4, clips]`: a clip's first row and its stop, and the same for its strands
    clip_of_strand: tl.tensor,  # `[strands]`
    factors: tl.tensor,  # `[2, channels]`
    filters: tl.tensor,  # `[4, 6]`, from `SmoothSnakeWeights.list_filters`
    out: tl.tensor,  # `[rows, channels]`
    clips: int,
    strands: int,
    channels: int,
    STRAND_ROWS: tl.constexpr,
    STRANDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute a `SmoothSnake` but its gaps. One program walks `STRANDS` strands of `COLUMNS` channels."""
    column_blocks = tl.cdiv(channels, COLUMNS)
    strand = (tl.program_id(0) // column_blocks * STRANDS + tl.arange(0, STRANDS))[:, None]  # `[STRANDS, 1]`
    column = (tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    column_mask = column < channels
    mask = column_mask & (strand < strands)

    clip = tl.load(clip_of_strand + tl.minimum(strand, strands - 1))
    clip_start = tl.load(clip_table + clip)
    # From here on, rows are counted from the start of their clip.
    last_row = (tl.load(clip_table + clips + clip) - clip_start - 1).to(tl.int32)
    first_row = (strand - tl.load(clip_table + 2 * clips + clip)).to(tl.int32) * STRAND_ROWS
    x += clip_start * channels + column
    out += clip_start * channels + column

    # `sum_N` belongs to the output row that has had N of its six pairs.
    sum_1 = tl.zeros([STRANDS, COLUMNS], tl.float32)
    sum_2 = sum_1
    sum_3 = sum_1
    sum_4 = sum_1
    sum_5 = sum_1
    for step in range(STRAND_ROWS + 5):
        pair = tl.minimum(tl.maximum(first_row + step - 3, -1), last_row)
        first = tl.zeros([STRANDS, COLUMNS], tl.float32)
        second = first
        for tap in tl.static_range(6):
            input_row = tl.minimum(tl.maximum(pair + (tap - 2), 0), last_row)
            values = tl.load(x + input_row.to(tl.int64) * channels, mask, 0.0)
            first += values * tl.load(filters + tap)
            second += values * tl.load(filters + (6 + tap))
        # At the doubled rate, a clip begins with the second row of pair -1, and ends with a first row.
        first = tl.where(pair < 0, second, first)
        second = tl.where(pair == last_row, first, second)
        first = snake(first, factors + column, channels, column_mask)
        second = snake(second, factors + column, channels, column_mask)

        finished = sum_5 + first * tl.load(filters + 17) + second * tl.load(filters + 23)
        sum_5 = sum_4 + first * tl.load(filters + 16) + second * tl.load(filters + 22)
        sum_4 = sum_3 + first * tl.load(filters + 15) + second * tl.load(filters + 21)
        sum_3 = sum_2 + first * tl.load(filters + 14) + second * tl.load(filters + 20)
        sum_2 = sum_1 + first * tl.load(filters + 13) + second * tl.load(filters + 19)
        sum_1 = first * tl.load(filters + 12) + second * tl.load(filters + 18)
        row = first_row + step - 5
        tl.store(out + row.to(tl.int64) * channels, finished, mask & (row >= first_row) & (row <= last_row))
