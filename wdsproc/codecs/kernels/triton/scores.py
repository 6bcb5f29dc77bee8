"""A quantizer's search, without storing a score for each entry of the codebook."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import checked_rows
from wdsproc.codecs.kernels.triton.sums import SplitLayer, biased, convolved


class BestScore:
    """Gives the number of the largest output of a linear layer. Of equal ones it is the first."""

    def __init__(self, launch: Launcher, exact: bool, weight: Tensor, bias: Tensor | None) -> None:
        self.launch = launch
        self.exact = exact
        self.entries, self.channels = weight.shape
        self.columns = fitted(self.entries, launch.blocks.columns)
        self.depth = fitted(self.channels, launch.blocks.depth)
        self.layer = SplitLayer.of(weight[:, :, None], bias, self.columns, self.depth, launch.device)

    def __call__(self, x: Tensor) -> Tensor:
        """`[rows, channels]` to int64 `[rows]`."""
        rows = len(x)
        column_blocks = triton.cdiv(self.entries, self.columns)
        scores = x.new_empty(rows, column_blocks)
        codes = x.new_empty(rows, column_blocks, dtype=torch.int64)
        max_rows = min(self.launch.blocks.fused_rows, tl.TRITON_MAX_TENSOR_NUMEL // self.columns)
        block_rows = self.launch.blocks.for_count(rows, max_rows)
        self.launch(
            best_in_blocks,
            (triton.cdiv(rows, block_rows) * column_blocks,),
            *(checked_rows(x, self.channels), self.layer, scores, codes, rows, self.channels, self.entries),
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=4,
            num_stages=2,
            maxnreg=ALL_REGISTERS,
        )
        return codes.gather(1, scores.argmax(1, keepdim=True))[:, 0]


@triton.jit(do_not_specialize=["rows"])
def best_in_blocks(
    x: tl.tensor,
    layer: SplitLayer,
    scores: tl.tensor,
    codes: tl.tensor,
    rows: int,
    channels: int,
    entries: int,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Store the best score in each block of `COLUMNS` entries, and that entry's number."""
    column_blocks = tl.cdiv(entries, COLUMNS)
    column_block = tl.program_id(0) % column_blocks
    wanted = tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(wanted, rows - 1)
    weights = layer.halves + column_block * tl.cdiv(channels, DEPTH) * (2 * COLUMNS * DEPTH)
    total = convolved(
        x, None, None, weights, row, rows,
        stride=1, dilation=1, taps=1, terms=channels, channels=channels,
        GATHER=False, BOUNDED=False, ELU_FIRST=False, ALIGNMENT=4, EXACT=EXACT,
        ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH,
    )  # fmt: skip
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.where(column < entries, biased(total, layer, column, column < entries), float("-inf"))
    best = tl.max(total, 1)
    # Scores that are NaN equal nothing, and must still give a code that the codebook has.
    code = tl.min(tl.where(total == best[:, None], column, entries - 1), 1)
    place = row.to(tl.int64) * column_blocks + column_block
    tl.store(scores + place, best, wanted < rows)
    tl.store(codes + place, tl.minimum(code, entries - 1), wanted < rows)
