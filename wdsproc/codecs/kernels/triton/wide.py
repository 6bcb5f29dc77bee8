"""A wide product whose input is scaled and split once, in a pass of its own.

This is the design `wide_products`.

The plain kernel splits a row again for each tap and for each block of columns, and that takes most of its
instructions. Here both operands go from memory to the tensor cores untouched. Each row still has a scale of
its own, so no input can overflow and no row depends on another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Activation
from wdsproc.codecs.kernels.triton.activations import ACTIVATION_CODES, activate, snake, upload_alphas
from wdsproc.codecs.kernels.triton.arithmetic import load_weights, scale_and_split
from wdsproc.codecs.kernels.triton.conv_parts import (
    SplitLayer,
    find_row_offsets,
    multiply_split,
    unscale_and_bias,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher
from wdsproc.codecs.kernels.triton.rows import (
    Rows,
    RowsLayer,
    count_output_rows,
    find_alignment,
    require_rows,
    unpack_optional_rows,
)

_COLUMNS = 128
_MAX_DEPTH = 64
_MAX_CHANNELS = 4096  # One program splits a whole row.
_MIN_USES = 1536  # The extra pass pays only if each input value is multiplied so many times.


def is_wide(weight: Tensor, stride: int) -> bool:
    """Tell whether an `[out, in, taps]` weight fills whole blocks, and uses each input often enough."""
    width, channels, taps = weight.shape
    fills_blocks = width % _COLUMNS == 0 and channels % _MAX_DEPTH == 0 and channels <= _MAX_CHANNELS
    return fills_blocks and width * taps >= _MIN_USES * stride


class WideProduct(RowsLayer):
    """A `Conv` for a weight that `is_wide`, on the kernels `split_rows` and `wide_product`.

    With the alphas `before` or `after`, a Snake comes first or last.
    """

    group = 1

    def __init__(
        self,
        launcher: Launcher,
        exact: bool,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        dilation: int = 1,
        before: Tensor | None = None,
        after: Tensor | None = None,
    ) -> None:
        self.launcher = launcher
        self.exact = exact
        self.stride = stride
        self.dilation = dilation
        self.activation = ACTIVATION_CODES[activation]
        self.width, self.channels, self.taps = weight.shape
        self.reach = (self.taps - 1) * dilation + 1
        self.depth = min(_MAX_DEPTH, launcher.sizes.depth)
        self.layer = SplitLayer.from_weight(weight, bias, _COLUMNS, self.depth, launcher.device)
        self.before = upload_alphas(before, launcher.device)
        self.after = upload_alphas(after, launcher.device)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        if add is None:
            return self.forward_rows(Rows(x))
        return self.forward_rows(Rows(x), Rows(add))

    def forward_rows(self, x: Rows, add: Rows | None = None) -> Tensor:
        """Return `activation(conv(x) + add)`, where `add` is `[rows, width]` like the result."""
        rows = count_output_rows(x, self.reach, self.stride, add)
        halves, unscales = self._split(x)
        out = unscales.new_empty(rows, self.width)
        sizes = self.launcher.sizes
        max_rows = min(sizes.rows, tl.TRITON_MAX_TENSOR_NUMEL // _COLUMNS)
        block_rows = sizes.choose_side(rows, max_rows)
        add_base, add_table = unpack_optional_rows(add, self.width)
        self.launcher.launch(
            wide_product,
            (triton.cdiv(rows, block_rows) * self.width // _COLUMNS,),
            halves,
            unscales,
            self.layer,
            self.after,
            add_base,
            add_table,
            out,
            rows,
            self.stride,
            self.dilation,
            self.taps,
            self.channels,
            self.width,
            ACTIVATION=self.activation,
            ALIGNMENT=find_alignment(add),
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=_COLUMNS,
            DEPTH=self.depth,
            num_warps=8,
            num_stages=sizes.stages,
            maxnreg=ALL_REGISTERS,
        )
        return out

    def _split(self, x: Rows) -> tuple[Tensor, Tensor]:
        """Return the float16 `[rows, 2, channels]` halves, and the `[rows]` factors that undo the scales."""
        base = require_rows(x.base, self.channels)
        halves = base.new_empty(x.length, 2, self.channels, dtype=torch.float16)
        unscales = base.new_empty(x.length)
        sizes = self.launcher.sizes
        padded_channels = triton.next_power_of_2(self.channels)
        max_rows = max(sizes.values, _MAX_CHANNELS) // padded_channels
        block_rows = sizes.choose_side(x.length, max_rows)
        self.launcher.launch(
            split_rows,
            (triton.cdiv(x.length, block_rows),),
            base,
            x.table,
            self.before,
            halves,
            unscales,
            x.length,
            self.channels,
            ALIGNMENT=find_alignment(x),
            ROWS=block_rows,
            PADDED_CHANNELS=padded_channels,
            num_warps=8,
        )
        return halves, unscales


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["table"])
def split_rows(
    x: tl.tensor,  # `[rows, channels]`
    table: tl.tensor | None,
    before: tl.tensor | None,  # `[2, channels]`
    halves: tl.tensor,  # the `[rows, 2, channels]` output
    unscales: tl.tensor,  # the `[rows]` output
    rows: int,
    channels: int,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
) -> None:
    """Scale and split the input, after an optional Snake. One program takes all channels of `ROWS` rows."""
    unclamped_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # `[ROWS]`
    row = tl.minimum(unclamped_row, rows - 1)
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    channel_mask = channel < channels
    offset = find_row_offsets(table, row, channels, table is not None, ALIGNMENT)
    values = tl.load(x + offset[:, None] + channel, channel_mask, 0.0)  # `[ROWS, PADDED_CHANNELS]`
    if before is not None:
        values = snake(values, before + channel, channels, channel_mask)
    high, low, unscale = scale_and_split(values, 1)
    halves += row.to(tl.int64)[:, None] * 2 * channels + channel
    row_mask = unclamped_row < rows
    mask = channel_mask & row_mask[:, None]
    tl.store(halves, high, mask)
    tl.store(halves + channels, low, mask)
    tl.store(unscales + row, unscale, row_mask)


@triton.jit(
    do_not_specialize=["rows", "stride", "dilation", "taps"], do_not_specialize_on_alignment=["add_table"]
)
def wide_product(
    halves: tl.tensor,  # `[input rows, 2, channels]`
    unscales: tl.tensor,  # `[input rows]`
    layer: SplitLayer,
    after: tl.tensor | None,  # `[2, width]`
    add: tl.tensor | None,  # `[rows, width]`
    add_table: tl.tensor | None,
    out: tl.tensor,  # `[rows, width]`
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
    """Convolve what `split_rows` has stored. One program makes a `[ROWS, COLUMNS]` block of the output.

    Offsets count from the block's first row, because 32 bits take fewer registers and instructions.
    """
    weight_block_size: tl.constexpr = 2 * COLUMNS * DEPTH
    column_block = tl.program_id(0) % (width // COLUMNS)
    first_row = tl.program_id(0) // (width // COLUMNS) * ROWS
    row_in_block = tl.minimum(tl.arange(0, ROWS), rows - 1 - first_row)  # `[ROWS]`
    depth_blocks = channels // DEPTH
    halves += first_row.to(tl.int64) * stride * 2 * channels
    unscales += first_row * stride
    row_offsets = (row_in_block * stride * 2 * channels)[:, None]
    offsets = row_offsets + tl.arange(0, DEPTH)[None, :]  # `[ROWS, DEPTH]`
    weights = layer.halves + column_block.to(tl.int64) * taps * depth_blocks * weight_block_size

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    # One loop runs over the taps, and within each tap over its blocks of `DEPTH` channels.
    for step in range(taps * depth_blocks):
        tap_row = step // depth_blocks * dilation
        corner = halves + (tap_row * 2 * channels + step % depth_blocks * DEPTH)
        high = tl.load(corner + offsets)  # `[ROWS, DEPTH]`
        low = tl.load(corner + channels + offsets)
        unscale = tl.load(unscales + tap_row + row_in_block * stride)  # `[ROWS]`
        step_weights = load_weights(weights + step * weight_block_size, COLUMNS, DEPTH)
        total += multiply_split((high, low, unscale), step_weights, EXACT)

    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    total = unscale_and_bias(total, layer, column, column < width)
    if add is not None:
        offset = find_row_offsets(
            add_table, first_row + row_in_block, width, add_table is not None, ALIGNMENT
        )
        total += tl.load(add + offset[:, None] + column)
    total = activate(total, ACTIVATION)
    if after is not None:
        total = snake(total, after + column, width, column < width)
    out += first_row.to(tl.int64) * width
    destination = out + row_in_block[:, None] * width + column
    row_mask = tl.arange(0, ROWS) < rows - first_row
    tl.store(destination, total, row_mask[:, None])
