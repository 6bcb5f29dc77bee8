"""A convolution and the 1 × 1 convolution after it as one kernel, so that nothing between them is stored.

This is the design `paired_products`. Such a pair is a SEANet block that is too wide for walk.py, or all of a
dense Snake unit after its first Snake.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import WeightAndBias
from wdsproc.codecs.kernels.triton.activations import elu, snake, upload_alphas
from wdsproc.codecs.kernels.triton.arithmetic import load_weights, scale_and_split
from wdsproc.codecs.kernels.triton.conv_parts import (
    SplitLayer,
    convolve_block,
    find_row_offsets,
    multiply_split,
    unscale_and_bias,
)
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.kernels.triton.rows import Rows, count_output_rows, find_alignment, require_rows

MAX_HIDDEN = 128  # One program must hold all the first convolution's outputs.
_MAX_COLUMNS = 64


class ProductPair:
    """Two convolutions and a skip connection, on the kernel `paired_products`.

    Without `between`, it computes SEANet's `elu(second(elu(first(elu(x)))) + shortcut(skip))`. With the
    alphas `between`, it computes a Snake unit's `after(second(between(first(x))) + skip)`. Both `shortcut`
    and the Snake `after` are optional.
    """

    def __init__(
        self,
        launcher: Launcher,
        exact: bool,
        first: WeightAndBias,
        second: WeightAndBias,
        *,
        shortcut: WeightAndBias | None = None,
        dilation: int = 1,
        between: Tensor | None = None,
        after: Tensor | None = None,
    ) -> None:
        self.launcher = launcher
        self.exact = exact
        self.dilation = dilation
        self.hidden, self.channels, self.taps = first[0].shape
        self.reach = (self.taps - 1) * dilation + 1
        self.padded_hidden = fit_side(self.hidden, MAX_HIDDEN)
        self.columns = fit_side(self.channels, _MAX_COLUMNS)
        self.depth = fit_side(self.channels, launcher.sizes.depth)
        device = launcher.device
        self.first = SplitLayer.from_weight(*first, self.padded_hidden, self.depth, device)
        self.second = SplitLayer.from_weight(*second, self.columns, self.padded_hidden, device)
        self.shortcut: SplitLayer | None = None
        if shortcut:
            self.shortcut = SplitLayer.from_weight(*shortcut, self.columns, self.depth, device)
        self.between = upload_alphas(between, device)
        self.after = upload_alphas(after, device)

    def __call__(self, x: Rows, skip: Rows) -> Tensor:
        """Map `[rows + reach - 1, channels]` and a `[rows, channels]` skip to `[rows, channels]`."""
        base = require_rows(x.base, self.channels)
        rows = count_output_rows(x, self.reach, add=skip)
        out = base.new_empty(rows, self.channels)
        sizes = self.launcher.sizes
        block_rows = sizes.choose_side(rows, sizes.fused_rows)
        self.launcher.launch(
            paired_products,
            (triton.cdiv(rows, block_rows),),
            base,
            x.table,
            require_rows(skip.base, self.channels),
            skip.table,
            self.first,
            self.second,
            self.shortcut,
            self.between,
            self.after,
            out,
            rows,
            self.dilation,
            self.taps,
            CHANNELS=self.channels,
            HIDDEN=self.hidden,
            GATHER=x.table is not None,
            GATHER_ADD=skip.table is not None,
            ALIGNMENT=find_alignment(x, skip),
            EXACT=self.exact,
            ROWS=block_rows,
            PADDED_HIDDEN=self.padded_hidden,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=4,
            num_stages=2 if x.table is None else 3,
            maxnreg=ALL_REGISTERS,
        )
        return out


@triton.jit(
    do_not_specialize=["rows", "dilation", "taps"], do_not_specialize_on_alignment=["table", "add_table"]
)
def paired_products(
    x: tl.tensor,  # `[input rows, CHANNELS]`
    table: tl.tensor,
    add: tl.tensor,  # the `[rows, CHANNELS]` skip
    add_table: tl.tensor,
    first: SplitLayer,  # from `CHANNELS` to `HIDDEN`, with `taps` taps
    second: SplitLayer,  # from `HIDDEN` to `CHANNELS`
    shortcut: SplitLayer | None,  # from `CHANNELS` to `CHANNELS`
    between: tl.tensor | None,  # `[2, HIDDEN]`
    after: tl.tensor | None,  # `[2, CHANNELS]`
    out: tl.tensor,  # `[rows, CHANNELS]`
    rows: int,
    dilation: int,
    taps: int,
    CHANNELS: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATHER: tl.constexpr,
    GATHER_ADD: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute a `ProductPair`. One program makes all channels of `ROWS` output rows.

    It keeps the first convolution's result in registers, and makes `COLUMNS` outputs of the second at a time.
    """
    unclamped_row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # `[ROWS]`
    row = tl.minimum(unclamped_row, rows - 1)
    hidden_channel = tl.arange(0, PADDED_HIDDEN)[None, :]
    hidden = convolve_block(  # `[ROWS, PADDED_HIDDEN]`
        x=x, table=table, clip_bounds=None, weights=first.halves, row=row, rows=rows,
        stride=1, dilation=dilation, taps=taps, tap_terms=CHANNELS, channels=CHANNELS,
        GATHER=GATHER, BOUNDED=False, ELU_FIRST=between is None, ALIGNMENT=ALIGNMENT, EXACT=EXACT,
        ROWS=ROWS, COLUMNS=PADDED_HIDDEN, DEPTH=DEPTH,
    )  # fmt: skip
    hidden = unscale_and_bias(hidden, first, hidden_channel, hidden_channel < HIDDEN)
    if between is None:
        hidden = elu(hidden)
    else:
        hidden = snake(hidden, between + hidden_channel, HIDDEN, hidden_channel < HIDDEN)
    split_hidden = scale_and_split(hidden, 1)

    for column_block in tl.range((CHANNELS + COLUMNS - 1) // COLUMNS, num_stages=1, disable_licm=True):
        column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
        column_mask = column < CHANNELS
        # The `[ROWS, COLUMNS]` total begins as the skip connection.
        if shortcut is None:
            offset = find_row_offsets(add_table, row, CHANNELS, GATHER_ADD, ALIGNMENT)
            total = tl.load(add + offset[:, None] + column, column_mask, 0.0)
        else:
            shortcut_size: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH * 2 * COLUMNS * DEPTH
            shortcut_weights = shortcut.halves + column_block * shortcut_size
            total = convolve_block(
                x=add, table=add_table, clip_bounds=None, weights=shortcut_weights, row=row, rows=rows,
                stride=1, dilation=1, taps=1, tap_terms=CHANNELS, channels=CHANNELS,
                GATHER=GATHER_ADD, BOUNDED=False, ELU_FIRST=False, ALIGNMENT=ALIGNMENT, EXACT=EXACT,
                ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH,
            )  # fmt: skip
            total = unscale_and_bias(total, shortcut, column, column_mask)
        second_block = second.halves + column_block * (2 * COLUMNS * PADDED_HIDDEN)
        second_weights = load_weights(second_block, COLUMNS, PADDED_HIDDEN)
        second_product = multiply_split(split_hidden, second_weights, EXACT)
        total += unscale_and_bias(second_product, second, column, column_mask)
        if between is None:
            total = elu(total)
        if after is not None:
            total = snake(total, after + column, CHANNELS, column_mask)
        destination = out + row.to(tl.int64)[:, None] * CHANNELS + column
        tl.store(destination, total, column_mask & (unclamped_row < rows)[:, None])
