"""One kernel for a depthwise convolution, with gather, bias and a Snake on either side fused."""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import snake_factors
from wdsproc.codecs.kernels.triton.arithmetic import snake
from wdsproc.codecs.kernels.triton.launcher import Launcher, fitted
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, aligned_rows, checked_rows


class Channelwise(RowsKernel):
    """Any of: Snake with `before`, a convolution with a `[channels, 1, taps]` weight, Snake with `after`."""

    def __init__(
        self,
        launch: Launcher,
        channels: int,
        before: Tensor | None = None,
        conv: tuple[Tensor, Tensor] | None = None,
        dilation: int = 1,
        after: Tensor | None = None,
    ) -> None:
        self.launch, self.channels, self.dilation = launch, channels, dilation
        self.taps = conv[0].shape[2] if conv else 1
        parts = (
            None if before is None else snake_factors(before),
            *((conv[0][:, 0].T, conv[1]) if conv else (None, None)),
            None if after is None else snake_factors(after),
        )
        self.parts = [None if part is None else part.to(launch.device).contiguous() for part in parts]
        # A block that divides the width wastes no thread.
        self.columns = fitted(channels if launch.blocks.shrink else channels & -channels, 128)

    def on_rows(self, x: Rows) -> Tensor:
        source, rows = checked_rows(x.base, self.channels), x.length - (self.taps - 1) * self.dilation
        out = source.new_empty(rows, self.channels)
        size = self.launch.blocks.for_count(rows, self.launch.blocks.values // self.columns)
        before, weights, _, after = self.parts
        self.launch(
            filter_channels,
            (triton.cdiv(rows, size) * triton.cdiv(self.channels, self.columns),),
            *(source, x.table, *self.parts, out, rows, self.channels, self.dilation),
            GATHER=x.table is not None,
            BEFORE=before is not None,
            CONVOLVE=weights is not None,
            AFTER=after is not None,
            TAPS=self.taps,
            ALIGNMENT=4 if aligned_rows(x) else 1,
            ROWS=size,
            COLUMNS=self.columns,
        )
        return out


@triton.jit(do_not_specialize=["rows", "dilation"], do_not_specialize_on_alignment=["table"])
def filter_channels(
    x: tl.tensor,
    table: tl.tensor,
    before: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    after: tl.tensor,
    out: tl.tensor,
    rows: int,
    channels: int,
    dilation: int,
    GATHER: tl.constexpr,
    BEFORE: tl.constexpr,
    CONVOLVE: tl.constexpr,
    AFTER: tl.constexpr,
    TAPS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first Snake is worked out again for each tap, which spares writing and reading all of it."""
    column_blocks = tl.cdiv(channels, COLUMNS)
    wanted = (tl.program_id(0) // column_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(wanted, rows - 1)
    column = (tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = column < channels
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(TAPS):
        source = row + tap * dilation
        if GATHER:  # noqa: SIM108 - Triton compiles only the branch that is taken
            start = tl.multiple_of(tl.load(table + source), ALIGNMENT)
        else:
            start = source * channels
        values = tl.load(x + start[:, None] + column, live, 0.0)
        if BEFORE:
            values = snake(values, before + column, channels, live)
        if CONVOLVE:
            values *= tl.load(weights + tap * channels + column, live, 0.0)
        total += values
    if CONVOLVE:
        total += tl.load(biases + column, live, 0.0)
    if AFTER:
        total = snake(total, after + column, channels, live)
    tl.store(out + row[:, None] * channels + column, total, live & (wanted < rows)[:, None])
