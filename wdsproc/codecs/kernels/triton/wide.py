"""A wide product whose input is scaled and split once, in a pass of its own.

The plain kernel splits a row again for each tap and for each block of columns, and that takes most of its
instructions. Here both operands go from memory to the tensor cores untouched. Each row still has a scale of
its own, so no input can overflow and none depends on another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Activation, snake_factors
from wdsproc.codecs.kernels.triton.arithmetic import (
    ACTIVATIONS,
    activated,
    load_weights,
    scaled_halves,
    snake,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, aligned_rows, checked_rows, output_rows
from wdsproc.codecs.kernels.triton.sums import SplitLayer, biased, row_starts, times

_COLUMNS = 128
_DEPTH = 64
_MAX_CHANNELS = 4096  # one program splits a whole row
_LEAST_USES = 1536  # of an input value, for the pass over it to pay


def is_wide(weight: Tensor, stride: int) -> bool:
    """Tell whether an `[out, in, taps]` weight fills whole blocks, and uses each input often enough."""
    width, channels, taps = weight.shape
    fills_blocks = width % _COLUMNS == 0 and channels % _DEPTH == 0 and channels <= _MAX_CHANNELS
    return fills_blocks and width * taps >= _LEAST_USES * stride


class WideProduct(RowsKernel):
    """A `Conv` for a weight that `is_wide`. With `before` or `alpha`, a Snake comes first or last."""

    group = 1

    def __init__(
        self,
        launch: Launcher,
        exact: bool,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        dilation: int = 1,
        alpha: Tensor | None = None,
        before: Tensor | None = None,
    ) -> None:
        self.launch = launch
        self.exact = exact
        self.stride = stride
        self.dilation = dilation
        self.activation = ACTIVATIONS[activation]
        self.width, self.channels, self.taps = weight.shape
        self.depth = min(_DEPTH, launch.blocks.depth)
        self.layer = SplitLayer.of(weight, bias, _COLUMNS, self.depth, launch.device)
        self.before = None if before is None else snake_factors(before).to(launch.device)
        self.alphas = None if alpha is None else snake_factors(alpha).to(launch.device)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self.on_rows(Rows(x), None if add is None else Rows(add))

    def on_rows(self, x: Rows, add: Rows | None = None) -> Tensor:
        rows = output_rows(x, (self.taps - 1) * self.dilation + 1, self.stride, add)
        halves, undo = self._split(x)
        out = undo.new_empty(rows, self.width)
        blocks = self.launch.blocks
        block_rows = blocks.for_count(rows, min(blocks.rows, tl.TRITON_MAX_TENSOR_NUMEL // _COLUMNS))
        self.launch(
            wide_product,
            (triton.cdiv(rows, block_rows) * self.width // _COLUMNS,),
            *(halves, undo, self.layer, self.alphas),
            *((checked_rows(add.base, self.width), add.table) if add else (None, None)),
            *(out, rows, self.stride, self.dilation, self.taps, self.channels, self.width),
            ACTIVATION=self.activation,
            ALIGNMENT=4 if add is None or aligned_rows(add) else 1,
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=_COLUMNS,
            DEPTH=self.depth,
            num_warps=8,
            num_stages=blocks.stages,
            maxnreg=ALL_REGISTERS,
        )
        return out

    def _split(self, x: Rows) -> tuple[Tensor, Tensor]:
        """Return the float16 `[rows, 2, channels]` halves, and the factors that undo the rows' scales."""
        source = checked_rows(x.base, self.channels)
        halves = source.new_empty(x.length, 2, self.channels, dtype=torch.float16)
        undo = source.new_empty(x.length)
        padded = triton.next_power_of_2(self.channels)
        max_rows = max(self.launch.blocks.values, _MAX_CHANNELS) // padded
        block_rows = self.launch.blocks.for_count(x.length, max_rows)
        self.launch(
            split_rows,
            (triton.cdiv(x.length, block_rows),),
            *(source, x.table, self.before, halves, undo, x.length, self.channels),
            ALIGNMENT=4 if aligned_rows(x) else 1,
            ROWS=block_rows,
            PADDED_CHANNELS=padded,
            num_warps=8,
        )
        return halves, undo


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["table"])
def split_rows(
    x: tl.tensor,
    table: tl.tensor | None,
    before: tl.tensor | None,
    halves: tl.tensor,
    undo: tl.tensor,
    rows: int,
    channels: int,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
) -> None:
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(wanted, rows - 1)
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    live = channel < channels
    start = row_starts(table, row, channels, table is not None, ALIGNMENT)
    values = tl.load(x + start[:, None] + channel, live, 0.0)
    if before is not None:
        values = snake(values, before + channel, channels, live)
    high, low, factors = scaled_halves(values, 1)
    halves += row.to(tl.int64)[:, None] * 2 * channels + channel
    tl.store(halves, high, live & (wanted < rows)[:, None])
    tl.store(halves + channels, low, live & (wanted < rows)[:, None])
    tl.store(undo + row, factors, wanted < rows)


@triton.jit(
    do_not_specialize=["rows", "stride", "dilation", "taps"], do_not_specialize_on_alignment=["add_table"]
)
def wide_product(
    halves: tl.tensor,
    undo: tl.tensor,
    layer: SplitLayer,
    alphas: tl.tensor | None,
    add: tl.tensor | None,
    add_table: tl.tensor | None,
    out: tl.tensor,
    rows: int,
    stride: int,
    dilation: int,
    taps: int,
    channels: int,
    width: int,
    ACTIVATION: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Offsets count from the block's first row, as 32 bits take fewer registers and instructions."""
    block_size: tl.constexpr = 2 * COLUMNS * DEPTH
    column_block = tl.program_id(0) % (width // COLUMNS)
    first_row = tl.program_id(0) // (width // COLUMNS) * ROWS
    down = tl.minimum(tl.arange(0, ROWS), rows - 1 - first_row)
    depth_blocks = channels // DEPTH
    halves += first_row.to(tl.int64) * stride * 2 * channels
    undo += first_row * stride
    places = (down * stride * 2 * channels)[:, None] + tl.arange(0, DEPTH)[None, :]
    weights = layer.halves + column_block.to(tl.int64) * taps * depth_blocks * block_size

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(taps * depth_blocks):
        shift = step // depth_blocks * dilation
        corner = halves + (shift * 2 * channels + step % depth_blocks * DEPTH)
        split = (
            tl.load(corner + places),
            tl.load(corner + channels + places),
            tl.load(undo + shift + down * stride),
        )
        total += times(split, load_weights(weights + step * block_size, COLUMNS, DEPTH), EXACT)

    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = biased(total, layer, column, column < width)
    if add is not None:
        start = row_starts(add_table, first_row + down, width, add_table is not None, ALIGNMENT)
        total += tl.load(add + start[:, None] + column)
    total = activated(total, ACTIVATION)
    if alphas is not None:
        total = snake(total, alphas + column, width, column < width)
    out += first_row.to(tl.int64) * width
    tl.store(out + down[:, None] * width + column, total, (tl.arange(0, ROWS) < rows - first_row)[:, None])
