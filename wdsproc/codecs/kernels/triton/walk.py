"""A narrow SEANet block as one kernel, which reads each value once, activates it once and writes it once.

Triton cannot shift a block of rows against itself, so the taps cannot share their rows within a block.
Here each row of a block is a strand that walks along its own stretch of the input, one row a step.
What a row adds to the next two outputs is carried along as two partial sums.

The first block takes patches of the waveform, with the first convolution inside it. It can go on to the
strided convolution after it, and then nothing as large as its own output is ever stored.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Affine, SeanetBlock
from wdsproc.codecs.kernels.triton.arithmetic import elu, load_weights, scaled_halves
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, aligned_rows, checked_rows, output_rows
from wdsproc.codecs.kernels.triton.sums import SplitLayer, biased, row_starts, times

MAX_WALKED = 64  # channels; the partial sums of more do not fit into registers
TAPS = 3
_DOWN_COLUMNS = 64


class WalkedBlock(RowsKernel):
    """A `SeanetBlock`. With `down`, a convolution of `2 * stride` taps follows it, as in `seanet_stage`."""

    def __init__(
        self, launch: Launcher, exact: bool, block: SeanetBlock, down: Affine | None = None, stride: int = 1
    ) -> None:
        self.launch = launch
        self.stride = stride
        hidden, channels, _ = block.narrow[0].shape
        self.inputs = channels if block.first is None else block.first.shape[1]
        self.width = len(down[0]) if down else channels
        self.taps = TAPS + 2 * stride - 1 if down else TAPS
        padded_inputs = fitted(self.inputs, MAX_WALKED)
        padded_channels = fitted(channels, MAX_WALKED)
        padded_hidden = fitted(hidden, MAX_WALKED)
        self.columns = fitted(self.width, _DOWN_COLUMNS)

        def split(layer: Affine | None, columns: int, depth: int) -> SplitLayer | None:
            return SplitLayer.of(*layer, columns, depth, launch.device) if layer else None

        first = None if block.first is None else (block.first[:, :, None], None)
        self.layers = (
            split(first, padded_channels, padded_inputs),
            split(block.narrow, padded_hidden, padded_channels),
            split(block.widen, padded_channels, padded_hidden),
            # To work the first convolution out again takes fewer registers than to keep its result.
            split(block.shortcut or first, padded_channels, padded_inputs),
            split(down, self.columns, padded_channels),
        )
        self.constants = {
            "INPUTS": self.inputs,
            "CHANNELS": channels,
            "HIDDEN": hidden,
            "WIDTH": self.width,
            "PADDED_INPUTS": padded_inputs,
            "PADDED_CHANNELS": padded_channels,
            "PADDED_HIDDEN": padded_hidden,
            "COLUMNS": self.columns,
            "CENTRE": block.centre,
            "STRIDE": stride,
            "EXACT": exact,
        }

    def on_rows(self, x: Rows) -> Tensor:
        source = checked_rows(x.base, self.inputs)
        rows = output_rows(x, self.taps, self.stride)
        out = source.new_empty(rows, self.width)
        blocks = self.launch.blocks
        all_strands = triton.cdiv(rows, blocks.strand_rows)
        max_strands = blocks.fused_rows if self.taps == TAPS else blocks.stage_strands
        strands = blocks.for_count(all_strands, max_strands)
        self.launch(
            walk,
            (triton.cdiv(all_strands, strands) * triton.cdiv(self.width, self.columns),),
            *(source, x.table, *self.layers, out, x.length, rows),
            **self.constants,
            GATHER=x.table is not None,
            ALIGNMENT=4 if aligned_rows(x) else 1,
            STRANDS=strands,
            STRAND_ROWS=blocks.strand_rows,
            num_warps=4 if max_strands <= 64 else 8,
            num_stages=blocks.walk_stages,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit
def _store(
    out: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    done: int,
    column: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
) -> None:
    """Store each strand's next row, of which it has `done` so many. Before its first there is none."""
    row = (first_row + done)[:, None]
    tl.store(out + row.to(tl.int64) * WIDTH + column, values, (done >= 0) & (row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["input_rows", "rows"], do_not_specialize_on_alignment=["table"])
def walk(
    x: tl.tensor,
    table: tl.tensor,
    first: SplitLayer | None,
    narrow: SplitLayer,
    widen: SplitLayer,
    shortcut: SplitLayer | None,
    down: SplitLayer | None,
    out: tl.tensor,
    input_rows: int,
    rows: int,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    PADDED_HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    CENTRE: tl.constexpr,
    STRIDE: tl.constexpr,
    EXACT: tl.constexpr,
    GATHER: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    STRANDS: tl.constexpr,
    STRAND_ROWS: tl.constexpr,
) -> None:
    """Each strand makes `STRAND_ROWS` rows of `out`. Its first two steps only fill the partial sums."""
    column_blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    column_block = tl.program_id(0) % column_blocks
    first_row = (tl.program_id(0) // column_blocks * STRANDS + tl.arange(0, STRANDS)) * STRAND_ROWS
    given = tl.arange(0, PADDED_INPUTS)[None, :]
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    unit = tl.arange(0, PADDED_HIDDEN)[None, :]
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    tap_size: tl.constexpr = 2 * PADDED_HIDDEN * PADDED_CHANNELS
    tap_0 = load_weights(narrow.halves, PADDED_HIDDEN, PADDED_CHANNELS)
    tap_1 = load_weights(narrow.halves + tap_size, PADDED_HIDDEN, PADDED_CHANNELS)
    tap_2 = load_weights(narrow.halves + 2 * tap_size, PADDED_HIDDEN, PADDED_CHANNELS)
    widening = load_weights(widen.halves, PADDED_CHANNELS, PADDED_HIDDEN)
    if first is not None:
        from_patch = load_weights(first.halves, PADDED_CHANNELS, PADDED_INPUTS)
    if shortcut is not None:
        passing = load_weights(shortcut.halves, PADDED_CHANNELS, PADDED_INPUTS)

    one_tap = tl.zeros([STRANDS, PADDED_HIDDEN], tl.float32)
    two_taps = tl.zeros([STRANDS, PADDED_HIDDEN], tl.float32)
    this_row = tl.zeros([STRANDS, COLUMNS], tl.float32)
    next_row = tl.zeros([STRANDS, COLUMNS], tl.float32)
    # With `down`, a row of `out` takes the block's outputs of two strides.
    steps: tl.constexpr = STRAND_ROWS if down is None else (STRAND_ROWS + 1) * STRIDE
    # What the compiler would take out of the loop would cost more registers than there are.
    for step in tl.range(-2, steps, disable_licm=True):
        place = first_row * STRIDE + step
        start = row_starts(table, tl.minimum(place + 2, input_rows - 1), INPUTS, GATHER, ALIGNMENT)
        y = tl.load(x + start[:, None] + given, given < INPUTS, 0.0)
        if first is not None:
            y = biased(times(scaled_halves(y, 1), from_patch, EXACT), first, channel, channel < CHANNELS)
        activated = scaled_halves(elu(y), 1)
        inner = two_taps + times(activated, tap_2, EXACT)
        two_taps = one_tap + times(activated, tap_1, EXACT)
        one_tap = times(activated, tap_0, EXACT)
        inner = elu(biased(inner, narrow, unit, unit < HIDDEN))
        total = biased(times(scaled_halves(inner, 1), widening, EXACT), widen, channel, channel < CHANNELS)

        centre = tl.minimum(tl.maximum(place + CENTRE, 0), input_rows - 1)
        start = row_starts(table, centre, INPUTS, GATHER, ALIGNMENT)
        skip = tl.load(x + start[:, None] + given, given < INPUTS, 0.0)
        if shortcut is not None:
            skip = biased(
                times(scaled_halves(skip, 1), passing, EXACT), shortcut, channel, channel < CHANNELS
            )
        total = elu(total + skip)

        if down is None:
            _store(out, total, first_row, step, column, rows, WIDTH)
        else:
            # A patch ends with a 1, so a 0 there marks padding, which `down` must see as zeros too.
            in_a_clip = tl.load(x + start + INPUTS - 1) != 0
            made = scaled_halves(tl.where(in_a_clip[:, None], total, 0.0), 1)
            phase = (step + 2 * STRIDE) % STRIDE
            down_size: tl.constexpr = 2 * COLUMNS * PADDED_CHANNELS
            weights = down.halves + (column_block * 2 * STRIDE + phase) * down_size
            next_row += times(made, load_weights(weights, COLUMNS, PADDED_CHANNELS), EXACT)
            this_row += times(
                made, load_weights(weights + STRIDE * down_size, COLUMNS, PADDED_CHANNELS), EXACT
            )
            if phase == STRIDE - 1:
                finished = biased(this_row, down, column, column < WIDTH)
                _store(out, finished, first_row, (step + 1) // STRIDE - 2, column, rows, WIDTH)
                this_row = next_row
                next_row = tl.zeros([STRANDS, COLUMNS], tl.float32)
