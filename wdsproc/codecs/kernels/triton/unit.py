"""SNAC's unit as one kernel: a Snake, a depthwise convolution, a Snake, a 1 × 1 convolution and the skip.

This is the design `depthwise_units`.

A strand is a series of outputs that lie `dilation` apart, and so share their inputs. One thread makes a
strand of a channel, and works out the Snake once for each of those inputs, rather than once for each tap. The
strands are then laid one below the other, as the rows of a product.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import SnakeUnit
from wdsproc.codecs.kernels.triton.activations import snake, upload_alphas
from wdsproc.codecs.kernels.triton.arithmetic import load_weights, scale_and_split
from wdsproc.codecs.kernels.triton.conv_parts import (
    SplitLayer,
    Tensors,
    find_row_offsets,
    multiply_split,
    unscale_and_bias,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.kernels.triton.rows import (
    Rows,
    RowsLayer,
    count_output_rows,
    find_alignment,
    require_rows,
)

_MAX_COLUMNS = 128
MAX_CHANNELS = 3 * _MAX_COLUMNS  # Each block of columns filters all channels again.
_MAX_DEPTH = 32
_STRAND_ROWS = tl.constexpr(8)
_LOG2_STRAND_ROWS = tl.constexpr(3)


class DepthwiseUnit(RowsLayer):
    """A `SnakeUnit` that `is_depthwise`, on the kernel `depthwise_unit`."""

    def __init__(self, launcher: Launcher, exact: bool, unit: SnakeUnit) -> None:
        self.launcher = launcher
        self.exact = exact
        self.dilation = unit.dilation
        self.reach = unit.reach
        weight, bias = unit.wide
        self.channels, _, self.taps = weight.shape
        self.columns = fit_side(self.channels, _MAX_COLUMNS)
        # A depth that divides the channels wastes no Snake.
        self.depth = launcher.sizes.choose_channel_side(self.channels, _MAX_DEPTH)
        device = launcher.device
        self.mix = SplitLayer.from_weight(*unit.mix, self.columns, self.depth, device)
        self.before = upload_alphas(unit.before, device)
        self.filters = weight[:, 0].T.to(device).contiguous()
        self.filter_biases = bias.to(device).contiguous()
        self.between = upload_alphas(unit.between, device)
        self.after = upload_alphas(unit.after, device)

    def forward_rows(self, x: Rows) -> Tensor:
        """Map `[rows + reach - 1, channels]` to `[rows, channels]`."""
        base = require_rows(x.base, self.channels)
        rows = count_output_rows(x, self.reach)
        out = base.new_empty(rows, self.channels)
        sizes = self.launcher.sizes
        strand_rows = _STRAND_ROWS.value
        strands = triton.cdiv(rows, self.dilation * strand_rows) * self.dilation
        block_strands = sizes.choose_side(strands * strand_rows, sizes.fused_rows) // strand_rows
        self.launcher.launch(
            depthwise_unit,
            (triton.cdiv(strands, block_strands) * triton.cdiv(self.channels, self.columns),),
            base,
            x.table,
            self.before,
            self.filters,
            self.filter_biases,
            self.between,
            self.after,
            self.mix,
            out,
            rows,
            self.dilation,
            CHANNELS=self.channels,
            TAPS=self.taps,
            GATHER=x.table is not None,
            ALIGNMENT=find_alignment(x),
            EXACT=self.exact,
            STRANDS=block_strands,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=4,
            num_stages=1,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit
def _find_first_rows(strand: tl.tensor, dilation: int) -> tl.tensor:
    """Return each strand's first row. Each `dilation` strands interleave, and cover one stretch of rows."""
    return strand // dilation * dilation * _STRAND_ROWS + strand % dilation


@triton.jit
def _stack_strands(outputs: "Tensors", STRANDS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Turn one `[STRANDS, DEPTH]` block for each row of a strand into `[STRANDS * _STRAND_ROWS, DEPTH]`."""
    # `tl.join` stacks only two blocks, along a new last axis. So each level halves the number of blocks.
    for level in tl.static_range(_LOG2_STRAND_ROWS):
        pairs: "Tensors" = ()  # noqa: UP037
        for index in tl.static_range(_STRAND_ROWS >> (level + 1)):
            pairs += (tl.join(outputs[index], outputs[index + (_STRAND_ROWS >> (level + 1))]),)
        outputs = pairs
    rows_last = tl.reshape(outputs[0], [STRANDS, DEPTH, _STRAND_ROWS])
    depth_last = tl.permute(rows_last, [0, 2, 1])
    return tl.reshape(depth_last, [STRANDS * _STRAND_ROWS, DEPTH])


@triton.jit(do_not_specialize=["rows", "dilation"], do_not_specialize_on_alignment=["table"])
def depthwise_unit(
    x: tl.tensor,  # `[input rows, CHANNELS]`
    table: tl.tensor,
    before: tl.tensor,  # `[2, CHANNELS]`
    filters: tl.tensor,  # `[TAPS, CHANNELS]`
    filter_biases: tl.tensor,  # `[CHANNELS]`
    between: tl.tensor,  # `[2, CHANNELS]`
    after: tl.tensor | None,  # `[2, CHANNELS]`
    mix: SplitLayer,  # from `CHANNELS` to `CHANNELS`
    out: tl.tensor,  # `[rows, CHANNELS]`
    rows: int,
    dilation: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    STRANDS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute a depthwise Snake unit. One program makes `COLUMNS` columns of all rows of `STRANDS` strands.

    Programs that share rows are neighbours in the grid, so that they find those rows in the cache.
    """
    column_blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    depth_blocks: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH
    column_block = tl.program_id(0) % column_blocks
    first_strand = tl.program_id(0) // column_blocks * STRANDS
    first_row = _find_first_rows(first_strand + tl.arange(0, STRANDS), dilation)  # `[STRANDS]`
    last_input_row = rows - 1 + (TAPS - 1) * dilation

    # Each turn filters `DEPTH` channels, and adds their share of the 1 × 1 convolution to the total.
    total = tl.zeros([STRANDS * _STRAND_ROWS, COLUMNS], tl.float32)
    for depth_block in range(depth_blocks):
        channel = (depth_block * DEPTH + tl.arange(0, DEPTH))[None, :]  # `[1, DEPTH]`
        channel_mask = channel < CHANNELS
        # Both tuples hold a `[STRANDS, DEPTH]` block for each position along the strands.
        inputs: "Tensors" = ()  # noqa: UP037
        for position in tl.static_range(_STRAND_ROWS + TAPS - 1):
            input_row = tl.minimum(first_row + position * dilation, last_input_row)
            offset = find_row_offsets(table, input_row, CHANNELS, GATHER, ALIGNMENT)
            values = tl.load(x + offset[:, None] + channel, channel_mask, 0.0)
            inputs += (snake(values, before + channel, CHANNELS, channel_mask),)
        outputs: "Tensors" = ()  # noqa: UP037
        for position in tl.static_range(_STRAND_ROWS):
            bias = tl.load(filter_biases + channel, channel_mask, 0.0)
            filtered = tl.broadcast_to(bias, [STRANDS, DEPTH])
            for tap in tl.static_range(TAPS):
                tap_weight = tl.load(filters + tap * CHANNELS + channel, channel_mask, 0.0)
                filtered += inputs[position + tap] * tap_weight
            outputs += (snake(filtered, between + channel, CHANNELS, channel_mask),)
        mix_block = mix.halves + (column_block * depth_blocks + depth_block) * (2 * COLUMNS * DEPTH)
        split_hidden = scale_and_split(_stack_strands(outputs, STRANDS, DEPTH), 1)
        total += multiply_split(split_hidden, load_weights(mix_block, COLUMNS, DEPTH), EXACT)

    row_in_block = tl.arange(0, STRANDS * _STRAND_ROWS)
    strand_start = _find_first_rows(first_strand + row_in_block // _STRAND_ROWS, dilation)
    unclamped_row = strand_start + row_in_block % _STRAND_ROWS * dilation  # `[STRANDS * _STRAND_ROWS]`
    row = tl.minimum(unclamped_row, rows - 1)
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    column_mask = column < CHANNELS
    skip_offset = find_row_offsets(table, row + TAPS // 2 * dilation, CHANNELS, GATHER, ALIGNMENT)
    total = unscale_and_bias(total, mix, column, column_mask)
    total += tl.load(x + skip_offset[:, None] + column, column_mask, 0.0)
    if after is not None:
        total = snake(total, after + column, CHANNELS, column_mask)
    destination = out + row.to(tl.int64)[:, None] * CHANNELS + column
    tl.store(destination, total, column_mask & (unclamped_row < rows)[:, None])
