"""A narrow SEANet block as one kernel, which reads each value once, activates it once and writes it once.

These are the designs `narrow_blocks` and `first_stage`.

Triton cannot shift a block of rows against itself, so the taps cannot share their rows within a block.
Here each row of a program's block is a strand that walks along its own stretch of the input, one row a step.
What an input row adds to the next two outputs is carried along as two partial sums:

    step          -2        -1        0         1
    input row      0         1        2         3
    output 0     tap 0  +  tap 1  +  tap 2
    output 1               tap 0  +  tap 1  +  tap 2

The first block takes patches of the waveform, with the first convolution inside it. That block can go on to
the strided convolution after it, and then nothing as large as the block's own output is ever stored.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import SeanetBlock, WeightAndBias
from wdsproc.codecs.kernels.triton.activations import elu
from wdsproc.codecs.kernels.triton.arithmetic import load_weights, scale_and_split
from wdsproc.codecs.kernels.triton.conv_parts import (
    SplitLayer,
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

MAX_CHANNELS = 64  # The partial sums of more channels do not fit into registers.
TAPS = 3
_MAX_COLUMNS = 64


class WalkedBlock(RowsLayer):
    """A `SeanetBlock` on the kernel `walk`.

    With `down`, a convolution of `2 * stride` taps follows the block, as `Kernels.seanet_stage` describes.
    """

    def __init__(
        self,
        launcher: Launcher,
        exact: bool,
        block: SeanetBlock,
        down: WeightAndBias | None = None,
        stride: int = 1,
    ) -> None:
        self.launcher = launcher
        self.stride = stride
        hidden, channels, _ = block.narrow[0].shape
        if block.first is None:
            first = None
            self.inputs = channels
        else:
            first = (block.first[:, :, None], None)
            self.inputs = block.first.shape[1]
        if down:
            self.width = len(down[0])
            self.reach = TAPS + 2 * stride - 1
        else:
            self.width = channels
            self.reach = TAPS
        padded_inputs = fit_side(self.inputs, MAX_CHANNELS)
        padded_channels = fit_side(channels, MAX_CHANNELS)
        padded_hidden = fit_side(hidden, MAX_CHANNELS)
        self.columns = fit_side(self.width, _MAX_COLUMNS)

        def split(layer: WeightAndBias | None, columns: int, depth: int) -> SplitLayer | None:
            if layer is None:
                return None
            return SplitLayer.from_weight(*layer, columns, depth, launcher.device)

        self.first = split(first, columns=padded_channels, depth=padded_inputs)
        self.narrow = split(block.narrow, columns=padded_hidden, depth=padded_channels)
        self.widen = split(block.widen, columns=padded_channels, depth=padded_hidden)
        # To work the first convolution out again for the skip takes fewer registers than to keep its result.
        self.shortcut = split(block.shortcut or first, columns=padded_channels, depth=padded_inputs)
        self.down = split(down, columns=self.columns, depth=padded_channels)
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

    def forward_rows(self, x: Rows) -> Tensor:
        """Map `[input rows, inputs]` to `[rows, width]`."""
        base = require_rows(x.base, self.inputs)
        rows = count_output_rows(x, self.reach, self.stride)
        out = base.new_empty(rows, self.width)
        sizes = self.launcher.sizes
        strands = triton.cdiv(rows, sizes.strand_rows)
        max_strands = sizes.fused_rows if self.down is None else sizes.stage_strands
        block_strands = sizes.choose_side(strands, max_strands)
        self.launcher.launch(
            walk,
            (triton.cdiv(strands, block_strands) * triton.cdiv(self.width, self.columns),),
            base,
            x.table,
            self.first,
            self.narrow,
            self.widen,
            self.shortcut,
            self.down,
            out,
            x.length,
            rows,
            **self.constants,
            GATHER=x.table is not None,
            ALIGNMENT=find_alignment(x),
            STRANDS=block_strands,
            STRAND_ROWS=sizes.strand_rows,
            num_warps=4 if max_strands <= 64 else 8,
            num_stages=sizes.walk_stages,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit
def _store_strand_row(
    out: tl.tensor,
    values: tl.tensor,
    first_row: tl.tensor,
    row_in_strand: int,
    column: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
) -> None:
    """Store `[STRANDS, COLUMNS]` values as one row of each strand. A negative row is not stored."""
    row = (first_row + row_in_strand)[:, None]  # `[STRANDS, 1]`
    destination = out + row.to(tl.int64) * WIDTH + column
    mask = (row_in_strand >= 0) & (row < rows) & (column < WIDTH)
    tl.store(destination, values, mask)


@triton.jit(do_not_specialize=["input_rows", "rows"], do_not_specialize_on_alignment=["table"])
def walk(
    x: tl.tensor,  # `[input_rows, INPUTS]`
    table: tl.tensor,
    first: SplitLayer | None,  # from `INPUTS` to `CHANNELS`
    narrow: SplitLayer,  # from `CHANNELS` to `HIDDEN`, with 3 taps
    widen: SplitLayer,  # from `HIDDEN` to `CHANNELS`
    shortcut: SplitLayer | None,  # from `INPUTS` to `CHANNELS`
    down: SplitLayer | None,  # from `CHANNELS` to `WIDTH`, with `2 * STRIDE` taps
    out: tl.tensor,  # `[rows, WIDTH]`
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
    """Compute a SEANet block. One program makes `COLUMNS` columns of `STRANDS * STRAND_ROWS` output rows.

    Each strand makes `STRAND_ROWS` consecutive rows. Its first two steps only fill the partial sums. A size
    that is `PADDED` has been rounded up to the side of a block.
    """
    column_blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    column_block = tl.program_id(0) % column_blocks
    strand = tl.program_id(0) // column_blocks * STRANDS + tl.arange(0, STRANDS)  # `[STRANDS]`
    first_row = strand * STRAND_ROWS
    input_channel = tl.arange(0, PADDED_INPUTS)[None, :]
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    hidden_channel = tl.arange(0, PADDED_HIDDEN)[None, :]
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`

    # Each of these is the two halves of an `[in, out]` matrix, which are loaded once for all steps.
    tap_size: tl.constexpr = 2 * PADDED_HIDDEN * PADDED_CHANNELS
    tap_0 = load_weights(narrow.halves, PADDED_HIDDEN, PADDED_CHANNELS)
    tap_1 = load_weights(narrow.halves + tap_size, PADDED_HIDDEN, PADDED_CHANNELS)
    tap_2 = load_weights(narrow.halves + 2 * tap_size, PADDED_HIDDEN, PADDED_CHANNELS)
    widen_weights = load_weights(widen.halves, PADDED_CHANNELS, PADDED_HIDDEN)
    if first is not None:
        first_weights = load_weights(first.halves, PADDED_CHANNELS, PADDED_INPUTS)
    if shortcut is not None:
        shortcut_weights = load_weights(shortcut.halves, PADDED_CHANNELS, PADDED_INPUTS)

    sum_of_one_tap = tl.zeros([STRANDS, PADDED_HIDDEN], tl.float32)
    sum_of_two_taps = tl.zeros([STRANDS, PADDED_HIDDEN], tl.float32)
    # With `down`, a row of `out` takes the block's outputs of two strides, so two rows are under way at once.
    this_row_sum = tl.zeros([STRANDS, COLUMNS], tl.float32)
    next_row_sum = tl.zeros([STRANDS, COLUMNS], tl.float32)
    steps: tl.constexpr = STRAND_ROWS if down is None else (STRAND_ROWS + 1) * STRIDE
    # What the compiler would hoist out of the loop would cost more registers than there are.
    for step in tl.range(-2, steps, disable_licm=True):
        # This step finishes the block's output at `position`, by reading the input row of its last tap.
        position = first_row * STRIDE + step  # `[STRANDS]`
        newest_row = tl.minimum(position + 2, input_rows - 1)
        offset = find_row_offsets(table, newest_row, INPUTS, GATHER, ALIGNMENT)
        y = tl.load(x + offset[:, None] + input_channel, input_channel < INPUTS, 0.0)
        if first is not None:
            y = multiply_split(scale_and_split(y, 1), first_weights, EXACT)
            y = unscale_and_bias(y, first, channel, channel < CHANNELS)
        split_y = scale_and_split(elu(y), 1)  # `[STRANDS, PADDED_CHANNELS]`
        hidden = sum_of_two_taps + multiply_split(split_y, tap_2, EXACT)  # `[STRANDS, PADDED_HIDDEN]`
        sum_of_two_taps = sum_of_one_tap + multiply_split(split_y, tap_1, EXACT)
        sum_of_one_tap = multiply_split(split_y, tap_0, EXACT)
        hidden = elu(unscale_and_bias(hidden, narrow, hidden_channel, hidden_channel < HIDDEN))
        widened = multiply_split(scale_and_split(hidden, 1), widen_weights, EXACT)
        widened = unscale_and_bias(widened, widen, channel, channel < CHANNELS)

        skip_row = tl.minimum(tl.maximum(position + CENTRE, 0), input_rows - 1)
        skip_offset = find_row_offsets(table, skip_row, INPUTS, GATHER, ALIGNMENT)
        skip = tl.load(x + skip_offset[:, None] + input_channel, input_channel < INPUTS, 0.0)
        if shortcut is not None:
            skip = multiply_split(scale_and_split(skip, 1), shortcut_weights, EXACT)
            skip = unscale_and_bias(skip, shortcut, channel, channel < CHANNELS)
        block_output = elu(widened + skip)  # `[STRANDS, PADDED_CHANNELS]`

        if down is None:
            _store_strand_row(out, block_output, first_row, step, column, rows, WIDTH)
        else:
            # A patch ends with a 1, so a 0 there marks padding, which `down` must see as zeros too.
            in_clip = tl.load(x + skip_offset + INPUTS - 1) != 0  # `[STRANDS]`
            split_output = scale_and_split(tl.where(in_clip[:, None], block_output, 0.0), 1)
            # This output is tap `phase` of the next row of `out`, and tap `phase + STRIDE` of this row.
            phase = (step + 2 * STRIDE) % STRIDE
            down_tap_size: tl.constexpr = 2 * COLUMNS * PADDED_CHANNELS
            down_tap = down.halves + (column_block * 2 * STRIDE + phase) * down_tap_size
            early_weights = load_weights(down_tap, COLUMNS, PADDED_CHANNELS)
            next_row_sum += multiply_split(split_output, early_weights, EXACT)
            late_weights = load_weights(down_tap + STRIDE * down_tap_size, COLUMNS, PADDED_CHANNELS)
            this_row_sum += multiply_split(split_output, late_weights, EXACT)
            if phase == STRIDE - 1:
                finished = unscale_and_bias(this_row_sum, down, column, column < WIDTH)
                row_in_strand = (step + 1) // STRIDE - 2
                _store_strand_row(out, finished, first_row, row_in_strand, column, rows, WIDTH)
                this_row_sum = next_row_sum
                next_row_sum = tl.zeros([STRANDS, COLUMNS], tl.float32)
