"""The plain kernel for convolutions and linear layers, with gather, bias, residual and activations fused."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Activation, snake_factors
from wdsproc.codecs.kernels.triton.arithmetic import ACTIVATIONS, activated, snake, split_weights
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, aligned_rows, checked_rows, output_rows
from wdsproc.codecs.kernels.triton.sums import HEADROOM, convolved, row_starts

_SHORT = 512


class Product(RowsKernel):
    """A `Conv`. With `groups`, `weight` is `[out, in / groups, taps]`. With `alpha`, Snake comes last."""

    group = 1

    def __init__(
        self,
        launch: Launcher,
        exact: bool,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        groups: int = 1,
        dilation: int = 1,
        alpha: Tensor | None = None,
    ) -> None:
        self.dilation = dilation
        self.alphas = None if alpha is None else snake_factors(alpha).to(launch.device)
        self.launch, self.exact, self.stride, self.groups = launch, exact, stride, groups
        self.activation = ACTIVATIONS[activation]
        self.width, self.channels = len(weight), groups * weight.shape[1]
        self.span = (weight.shape[2] - 1) * dilation + 1
        if self.channels == 1:  # a waveform's taps lie side by side, as one row of channels does
            weight = weight.transpose(1, 2)
        _, self.terms, self.taps = weight.shape
        self.columns = fitted(self.width // groups, launch.blocks.columns)
        self.depth = fitted(self.terms, launch.blocks.depth)
        weight = weight.to(launch.device).unflatten(0, (groups, -1))
        self.weights, scales = split_weights(weight, self.columns, self.depth)
        self.scales = scales / HEADROOM.value
        steps = self.taps * triton.cdiv(self.terms, self.depth)
        # A short sum mostly waits for memory, and smaller blocks let several share a multiprocessor.
        short = steps * self.columns <= _SHORT
        self.warps, self.stages = (4, min(steps, 2)) if short else (8, launch.blocks.stages)
        self.rows = min(launch.blocks.rows * self.warps // 8, tl.TRITON_MAX_TENSOR_NUMEL // self.columns)
        self.biases = torch.zeros_like(self.scales) if bias is None else bias.to(launch.device).contiguous()

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self.on_rows(Rows(x), None if add is None else Rows(add))

    def on_rows(
        self,
        x: Rows,
        add: Rows | None = None,
        *,
        elu_first: bool = False,
        bounds: Tensor | None = None,
        affine: tuple[Tensor, Tensor] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """With `[2, rows]` `bounds`, the taps are centred and see only the rows from the first to before the
        second. `affine` holds `[blocks, out]` scales and biases for as many equal blocks of rows."""
        source = checked_rows(x.base, self.channels)
        if bounds is None:
            rows = output_rows(x, self.span, self.stride, add)
        else:  # centred taps give a row for each row
            rows = output_rows(x, span=1, add=add)
        out = source.new_empty(rows, self.width) if out is None else out
        scales, biases, affine_rows = self.scales, self.biases, 1 << 30
        block_rows = self.launch.blocks.for_count(rows, self.rows)
        if affine:
            scales, biases, affine_rows = affine[0] * scales, affine[1].contiguous(), rows // len(affine[0])
            block_rows = math.gcd(block_rows, affine_rows)
        column_blocks = self.groups * self.weights.shape[1]
        self.launch(
            product,
            (triton.cdiv(rows, block_rows) * column_blocks,),
            *(source, x.table, bounds, self.weights, scales, biases, self.alphas),
            *((checked_rows(add.base, self.width), add.table) if add else (None, None)),
            *(out, rows, self.stride, self.dilation, self.taps, self.terms, self.channels),
            *(self.groups, self.width // self.groups, affine_rows),
            GATHER=x.table is not None,
            BOUNDED=bounds is not None,
            ELU_FIRST=elu_first,
            ADD=add is not None,
            GATHER_ADD=add is not None and add.table is not None,
            ACTIVATION=self.activation,
            SNAKE=self.alphas is not None,
            ALIGNMENT=4 if aligned_rows(x) and aligned_rows(add or x) else 1,
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=self.warps,
            maxnreg=ALL_REGISTERS if self.stages == 1 else None,
            # Triton shares the stages between a table's load and the load that it leads to.
            num_stages=self.stages if x.table is None else 2 * self.stages - 1,
        )
        return out


@triton.jit(
    do_not_specialize=["rows", "stride", "dilation", "taps", "groups", "affine_rows"],
    do_not_specialize_on_alignment=["table", "add_table"],
)
def product(
    x: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    alphas: tl.tensor,
    add: tl.tensor,
    add_table: tl.tensor,
    out: tl.tensor,
    rows: int,
    stride: int,
    dilation: int,
    taps: int,
    terms: int,
    channels: int,
    groups: int,
    width: int,
    affine_rows: int,
    GATHER: tl.constexpr,
    BOUNDED: tl.constexpr,
    ELU_FIRST: tl.constexpr,
    ADD: tl.constexpr,
    GATHER_ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SNAKE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A group makes `width` columns from `terms` channels of each tap.

    Programs that share rows are neighbours, so that they find those in the cache.
    """
    group_blocks, depth_blocks = tl.cdiv(width, COLUMNS), tl.cdiv(terms, DEPTH)
    column_block = tl.program_id(0) % (groups * group_blocks)
    first_row = tl.program_id(0) // (groups * group_blocks) * ROWS
    group = column_block // group_blocks
    # Rows past the end repeat the last one, so that no load needs a mask for them.
    row = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1)
    x += group * terms
    weights += column_block.to(tl.int64) * taps * depth_blocks * (2 * COLUMNS * DEPTH)
    total = convolved(
        x, table, bounds, weights, row, rows, stride, dilation, taps, terms, channels,
        GATHER, BOUNDED, ELU_FIRST, ALIGNMENT, EXACT, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip

    within = (column_block % group_blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    column, wanted = group * width + within, within < width
    affine = first_row // affine_rows * groups * width + column
    total = total * tl.load(scales + affine, wanted, 0.0) + tl.load(biases + affine, wanted, 0.0)
    if ADD:
        start = row_starts(add_table, row, groups * width, GATHER_ADD, ALIGNMENT)
        total += tl.load(add + start[:, None] + column, wanted, 0.0)
    total = activated(total, ACTIVATION)
    if SNAKE:
        total = snake(total, alphas + column, groups * width, wanted)
    # Offsets from the block's own corner have 32 bits, which spares registers.
    out, down = out + first_row.to(tl.int64) * groups * width, tl.arange(0, ROWS)[:, None]
    tl.store(out + down * groups * width + column, total, wanted & (down < rows - first_row))
