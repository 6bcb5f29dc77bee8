"""SNAC's unit as one kernel: a Snake, a depthwise convolution, a Snake, a 1 × 1 convolution and the skip.

A strand is a run of outputs that lie `dilation` apart, and so share their inputs. One thread makes a strand
of a channel, and works out the Snake once for each of those inputs, rather than once for each tap. The
strands are then laid one below the other, as the rows of a product.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import SnakeUnit, snake_factors
from wdsproc.codecs.kernels.triton.arithmetic import load_weights, scaled_halves, snake
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, aligned_rows, checked_rows, output_rows
from wdsproc.codecs.kernels.triton.sums import SplitLayer, Tensors, biased, row_starts, times

_COLUMNS = 128
MAX_CHANNELS = 3 * _COLUMNS  # each block of columns filters all channels again
_STRAND_ROWS = tl.constexpr(8)
_HALVINGS = tl.constexpr(3)  # of a strand's rows, down to one


class DepthwiseUnit(RowsKernel):
    """A `SnakeUnit` that `is_depthwise`."""

    def __init__(self, launch: Launcher, exact: bool, unit: SnakeUnit) -> None:
        self.launch = launch
        self.exact = exact
        self.dilation = unit.dilation
        self.reach = unit.reach
        self.channels, _, self.taps = unit.wide[0].shape
        self.columns = fitted(self.channels, _COLUMNS)
        # A depth that divides the channels wastes no Snake.
        self.depth = fitted(self.channels if launch.blocks.shrink else self.channels & -self.channels, 32)
        self.mix = SplitLayer.of(*unit.mix, self.columns, self.depth, launch.device)
        parts = (
            snake_factors(unit.before),
            unit.wide[0][:, 0].T,
            unit.wide[1],
            snake_factors(unit.between),
            None if unit.after is None else snake_factors(unit.after),
        )
        self.parts = [None if part is None else part.to(launch.device).contiguous() for part in parts]

    def on_rows(self, x: Rows) -> Tensor:
        source = checked_rows(x.base, self.channels)
        rows = output_rows(x, self.reach)
        out = source.new_empty(rows, self.channels)
        all_strands = triton.cdiv(rows, self.dilation * _STRAND_ROWS.value) * self.dilation
        block_rows = self.launch.blocks.for_count(
            all_strands * _STRAND_ROWS.value, self.launch.blocks.fused_rows
        )
        strands = block_rows // _STRAND_ROWS.value
        self.launch(
            depthwise_unit,
            (triton.cdiv(all_strands, strands) * triton.cdiv(self.channels, self.columns),),
            *(source, x.table, *self.parts, self.mix, out, rows, self.dilation),
            CHANNELS=self.channels,
            TAPS=self.taps,
            GATHER=x.table is not None,
            ALIGNMENT=4 if aligned_rows(x) else 1,
            EXACT=self.exact,
            STRANDS=strands,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=4,
            num_stages=1,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit
def _first_rows(strand: tl.tensor, dilation: int) -> tl.tensor:
    """Each `dilation` strands interleave, and together cover one stretch of rows."""
    return strand // dilation * dilation * _STRAND_ROWS + strand % dilation


@triton.jit
def _stacked(outputs: "Tensors", STRANDS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Turn a `[STRANDS, DEPTH]` for each place in a strand into `[STRANDS * places, DEPTH]`."""
    for level in tl.static_range(_HALVINGS):
        pairs: "Tensors" = ()  # noqa: UP037
        for place in tl.static_range(_STRAND_ROWS >> (level + 1)):
            pairs += (tl.join(outputs[place], outputs[place + (_STRAND_ROWS >> (level + 1))]),)
        outputs = pairs
    by_strand = tl.reshape(outputs[0], [STRANDS, DEPTH, _STRAND_ROWS])
    return tl.reshape(tl.permute(by_strand, [0, 2, 1]), [STRANDS * _STRAND_ROWS, DEPTH])


@triton.jit(do_not_specialize=["rows", "dilation"], do_not_specialize_on_alignment=["table"])
def depthwise_unit(
    x: tl.tensor,
    table: tl.tensor,
    before: tl.tensor,
    filters: tl.tensor,
    filter_biases: tl.tensor,
    between: tl.tensor,
    after: tl.tensor | None,
    mix: SplitLayer,
    out: tl.tensor,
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
    """`filters` is `[TAPS, CHANNELS]`. Programs that share rows are neighbours, for the cache's sake."""
    column_blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    depth_blocks: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH
    column_block = tl.program_id(0) % column_blocks
    first_strand = tl.program_id(0) // column_blocks * STRANDS
    first_row = _first_rows(first_strand + tl.arange(0, STRANDS), dilation)
    last_input = rows - 1 + (TAPS - 1) * dilation

    total = tl.zeros([STRANDS * _STRAND_ROWS, COLUMNS], tl.float32)
    for block in range(depth_blocks):
        channel = (block * DEPTH + tl.arange(0, DEPTH))[None, :]
        live = channel < CHANNELS
        inputs: "Tensors" = ()  # noqa: UP037
        for place in tl.static_range(_STRAND_ROWS + TAPS - 1):
            source = tl.minimum(first_row + place * dilation, last_input)
            start = row_starts(table, source, CHANNELS, GATHER, ALIGNMENT)
            values = tl.load(x + start[:, None] + channel, live, 0.0)
            inputs += (snake(values, before + channel, CHANNELS, live),)
        outputs: "Tensors" = ()  # noqa: UP037
        for place in tl.static_range(_STRAND_ROWS):
            filtered = tl.broadcast_to(tl.load(filter_biases + channel, live, 0.0), [STRANDS, DEPTH])
            for tap in tl.static_range(TAPS):
                filtered += inputs[place + tap] * tl.load(filters + tap * CHANNELS + channel, live, 0.0)
            outputs += (snake(filtered, between + channel, CHANNELS, live),)
        weights = mix.halves + (column_block * depth_blocks + block) * (2 * COLUMNS * DEPTH)
        inner = scaled_halves(_stacked(outputs, STRANDS, DEPTH), 1)
        total += times(inner, load_weights(weights, COLUMNS, DEPTH), EXACT)

    within = tl.arange(0, STRANDS * _STRAND_ROWS)
    wanted = _first_rows(first_strand + within // _STRAND_ROWS, dilation) + within % _STRAND_ROWS * dilation
    row = tl.minimum(wanted, rows - 1)
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = column < CHANNELS
    start = row_starts(table, row + TAPS // 2 * dilation, CHANNELS, GATHER, ALIGNMENT)
    total = biased(total, mix, column, live) + tl.load(x + start[:, None] + column, live, 0.0)
    if after is not None:
        total = snake(total, after + column, CHANNELS, live)
    tl.store(out + row.to(tl.int64)[:, None] * CHANNELS + column, total, live & (wanted < rows)[:, None])
