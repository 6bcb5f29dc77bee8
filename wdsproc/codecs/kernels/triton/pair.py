"""A convolution and the 1 × 1 convolution after it as one kernel, so that nothing between them is stored.

That is a SEANet block which is too wide to walk along, or a dense Snake unit but for its first Snake.
"""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Affine, snake_factors
from wdsproc.codecs.kernels.triton.arithmetic import elu, load_weights, scaled_halves, snake
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import Rows, aligned_rows, checked_rows, output_rows
from wdsproc.codecs.kernels.triton.sums import SplitLayer, biased, convolved, row_starts, times

MAX_HIDDEN = 128  # one program must hold all the first convolution's outputs
_COLUMNS = 64


class ProductPair:
    """Computes `last(second(middle(first(x))) + shortcut(skip))`.

    Without `between`, the input and both activations are ELU's. With it, `middle` is a Snake with those
    alphas, and `last` is one with `after`, if that is given.
    """

    def __init__(
        self,
        launch: Launcher,
        exact: bool,
        first: Affine,
        second: Affine,
        *,
        shortcut: Affine | None = None,
        dilation: int = 1,
        between: Tensor | None = None,
        after: Tensor | None = None,
    ) -> None:
        self.launch = launch
        self.exact = exact
        self.dilation = dilation
        self.hidden, self.channels, self.taps = first[0].shape
        self.padded_hidden = fitted(self.hidden, MAX_HIDDEN)
        self.columns = fitted(self.channels, _COLUMNS)
        self.depth = fitted(self.channels, launch.blocks.depth)
        device = launch.device
        self.layers = (
            SplitLayer.of(*first, self.padded_hidden, self.depth, device),
            SplitLayer.of(*second, self.columns, self.padded_hidden, device),
            SplitLayer.of(*shortcut, self.columns, self.depth, device) if shortcut else None,
        )
        self.alphas = [None if each is None else snake_factors(each).to(device) for each in (between, after)]

    def __call__(self, x: Rows, skip: Rows) -> Tensor:
        source = checked_rows(x.base, self.channels)
        rows = output_rows(x, (self.taps - 1) * self.dilation + 1, add=skip)
        out = source.new_empty(rows, self.channels)
        block_rows = self.launch.blocks.for_count(rows, self.launch.blocks.fused_rows)
        self.launch(
            paired,
            (triton.cdiv(rows, block_rows),),
            *(
                source,
                x.table,
                checked_rows(skip.base, self.channels),
                skip.table,
                *self.layers,
                *self.alphas,
            ),
            *(out, rows, self.dilation, self.taps),
            CHANNELS=self.channels,
            HIDDEN=self.hidden,
            GATHER=x.table is not None,
            GATHER_ADD=skip.table is not None,
            ALIGNMENT=4 if aligned_rows(x) and aligned_rows(skip) else 1,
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
def paired(
    x: tl.tensor,
    table: tl.tensor,
    add: tl.tensor,
    add_table: tl.tensor,
    first: SplitLayer,
    second: SplitLayer,
    shortcut: SplitLayer | None,
    between: tl.tensor | None,
    after: tl.tensor | None,
    out: tl.tensor,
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
    wanted = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(wanted, rows - 1)
    unit = tl.arange(0, PADDED_HIDDEN)[None, :]
    inner = convolved(
        x, table, None, first.halves, row, rows,
        stride=1, dilation=dilation, taps=taps, terms=CHANNELS, channels=CHANNELS,
        GATHER=GATHER, BOUNDED=False, ELU_FIRST=between is None, ALIGNMENT=ALIGNMENT, EXACT=EXACT,
        ROWS=ROWS, COLUMNS=PADDED_HIDDEN, DEPTH=DEPTH,
    )  # fmt: skip
    inner = biased(inner, first, unit, unit < HIDDEN)
    if between is None:  # noqa: SIM108 - Triton compiles only the branch that is taken
        inner = elu(inner)
    else:
        inner = snake(inner, between + unit, HIDDEN, unit < HIDDEN)
    activated = scaled_halves(inner, 1)

    for block in tl.range((CHANNELS + COLUMNS - 1) // COLUMNS, num_stages=1, disable_licm=True):
        column = (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        live = column < CHANNELS
        if shortcut is None:
            start = row_starts(add_table, row, CHANNELS, GATHER_ADD, ALIGNMENT)
            total = tl.load(add + start[:, None] + column, live, 0.0)
        else:
            block_size: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH * 2 * COLUMNS * DEPTH
            total = convolved(
                add, add_table, None, shortcut.halves + block * block_size, row, rows,
                stride=1, dilation=1, taps=1, terms=CHANNELS, channels=CHANNELS,
                GATHER=GATHER_ADD, BOUNDED=False, ELU_FIRST=False, ALIGNMENT=ALIGNMENT, EXACT=EXACT,
                ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH,
            )  # fmt: skip
            total = biased(total, shortcut, column, live)
        weights = load_weights(second.halves + block * (2 * COLUMNS * PADDED_HIDDEN), COLUMNS, PADDED_HIDDEN)
        total += biased(times(activated, weights, EXACT), second, column, live)
        if between is None:
            total = elu(total)
        if after is not None:
            total = snake(total, after + column, CHANNELS, live)
        tl.store(out + row.to(tl.int64)[:, None] * CHANNELS + column, total, live & (wanted < rows)[:, None])
