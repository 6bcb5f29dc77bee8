"""A quantizer's search, without storing a score for each entry of the codebook.

This is the design `best_scores`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.triton.conv_parts import SplitLayer, convolve_block, unscale_and_bias
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.kernels.triton.rows import require_rows


class BestScore:
    """A linear layer, `[entries, channels]`, that returns only the index of each row's largest output.

    Of equal outputs, the first counts. The kernel `best_in_blocks` finds the best entry in each block of
    entries, and torch then picks the best block.
    """

    def __init__(self, launcher: Launcher, exact: bool, weight: Tensor, bias: Tensor | None) -> None:
        self.launcher = launcher
        self.exact = exact
        self.entries, self.channels = weight.shape
        self.columns = fit_side(self.entries, launcher.sizes.columns)
        self.depth = fit_side(self.channels, launcher.sizes.depth)
        self.layer = SplitLayer.from_weight(
            weight[:, :, None], bias, columns=self.columns, depth=self.depth, device=launcher.device
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Map `[rows, channels]` to int64 `[rows]` codes."""
        rows = len(x)
        column_blocks = triton.cdiv(self.entries, self.columns)
        scores = x.new_empty(rows, column_blocks)
        codes = x.new_empty(rows, column_blocks, dtype=torch.int64)
        sizes = self.launcher.sizes
        max_rows = min(sizes.fused_rows, tl.TRITON_MAX_TENSOR_NUMEL // self.columns)
        block_rows = sizes.choose_side(rows, max_rows)
        self.launcher.launch(
            best_in_blocks,
            (triton.cdiv(rows, block_rows) * column_blocks,),
            require_rows(x, self.channels),
            self.layer,
            scores,
            codes,
            rows,
            self.channels,
            self.entries,
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=4,
            num_stages=2,
            maxnreg=ALL_REGISTERS,
        )
        best_block = scores.argmax(1, keepdim=True)  # `[rows, 1]`
        return codes.gather(1, best_block)[:, 0]


@triton.jit(do_not_specialize=["rows"])
def best_in_blocks(
    x: tl.tensor,  # `[rows, channels]`
    layer: SplitLayer,  # from `channels` to `entries`
    scores: tl.tensor,  # the `[rows, column blocks]` output
    codes: tl.tensor,  # the `[rows, column blocks]` output
    rows: int,
    channels: int,
    entries: int,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Store the best score in each block of entries, and that entry's index.

    One program scores `ROWS` rows against `COLUMNS` entries.
    """
    column_blocks = tl.cdiv(entries, COLUMNS)
    column_block = tl.program_id(0) % column_blocks
    unclamped_row = tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)  # `[ROWS]`
    row = tl.minimum(unclamped_row, rows - 1)
    weights = layer.halves + column_block * tl.cdiv(channels, DEPTH) * (2 * COLUMNS * DEPTH)
    total = convolve_block(  # `[ROWS, COLUMNS]`
        x=x, table=None, clip_bounds=None, weights=weights, row=row, rows=rows,
        stride=1, dilation=1, taps=1, tap_terms=channels, channels=channels,
        GATHER=False, BOUNDED=False, ELU_FIRST=False, ALIGNMENT=4, EXACT=EXACT,
        ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH,
    )  # fmt: skip
    entry = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    entry_mask = entry < entries
    total = unscale_and_bias(total, layer, entry, entry_mask)
    total = tl.where(entry_mask, total, float("-inf"))
    best_score = tl.max(total, 1)  # `[ROWS]`
    # Scores that are NaN equal nothing, and must still give a code that the codebook has.
    best_entries = tl.where(total == best_score[:, None], entry, entries - 1)
    code = tl.min(best_entries, 1)  # `[ROWS]`
    offset = row.to(tl.int64) * column_blocks + column_block
    tl.store(scores + offset, best_score, unclamped_row < rows)
    tl.store(codes + offset, tl.minimum(code, entries - 1), unclamped_row < rows)
