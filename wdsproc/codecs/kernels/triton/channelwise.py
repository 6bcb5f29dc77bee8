"""One kernel for a depthwise convolution, with gather, bias and a Snake on either side fused."""

import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.triton.activations import snake, upload_alphas
from wdsproc.codecs.kernels.triton.launcher import Launcher
from wdsproc.codecs.kernels.triton.rows import Rows, RowsLayer, find_alignment, require_rows

_MAX_COLUMNS = 128


class Channelwise(RowsLayer):
    """A Snake, a depthwise convolution and another Snake, each optional, on the kernel `filter_channels`.

    `before` and `after` are `[channels]` alphas. `conv` is a `[channels, 1, taps]` weight and its bias.
    """

    def __init__(
        self,
        launcher: Launcher,
        channels: int,
        before: Tensor | None = None,
        conv: tuple[Tensor, Tensor] | None = None,
        dilation: int = 1,
        after: Tensor | None = None,
    ) -> None:
        self.launcher = launcher
        self.channels = channels
        self.dilation = dilation
        self.before = upload_alphas(before, launcher.device)
        self.taps = 1
        self.weights: Tensor | None = None
        self.biases: Tensor | None = None
        if conv:
            weight, bias = conv
            self.taps = weight.shape[2]
            self.weights = weight[:, 0].T.to(launcher.device).contiguous()
            self.biases = bias.to(launcher.device).contiguous()
        self.after = upload_alphas(after, launcher.device)
        # A block that divides the channels wastes no thread.
        self.columns = launcher.sizes.choose_channel_side(channels, _MAX_COLUMNS)

    def forward_rows(self, x: Rows) -> Tensor:
        """Map `[rows + (taps - 1) * dilation, channels]` to `[rows, channels]`."""
        base = require_rows(x.base, self.channels)
        rows = x.length - (self.taps - 1) * self.dilation
        out = base.new_empty(rows, self.channels)
        sizes = self.launcher.sizes
        block_rows = sizes.choose_side(rows, sizes.values // self.columns)
        self.launcher.launch(
            filter_channels,
            (triton.cdiv(rows, block_rows) * triton.cdiv(self.channels, self.columns),),
            base,
            x.table,
            self.before,
            self.weights,
            self.biases,
            self.after,
            out,
            rows,
            self.channels,
            self.dilation,
            GATHER=x.table is not None,
            BEFORE=self.before is not None,
            CONVOLVE=self.weights is not None,
            AFTER=self.after is not None,
            TAPS=self.taps,
            ALIGNMENT=find_alignment(x),
            ROWS=block_rows,
            COLUMNS=self.columns,
        )
        return out


@triton.jit(do_not_specialize=["rows", "dilation"], do_not_specialize_on_alignment=["table"])
def filter_channels(
    x: tl.tensor,  # `[input rows, channels]`
    table: tl.tensor,
    before: tl.tensor,  # `[2, channels]`, with `BEFORE`
    weights: tl.tensor,  # `[TAPS, channels]`, with `CONVOLVE`
    biases: tl.tensor,  # `[channels]`, with `CONVOLVE`
    after: tl.tensor,  # `[2, channels]`, with `AFTER`
    out: tl.tensor,  # `[rows, channels]`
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
    """Compute a `Channelwise` layer. One program makes a `[ROWS, COLUMNS]` block of the output.

    The first Snake is worked out again for each tap, which spares writing and reading all of its result.
    """
    column_blocks = tl.cdiv(channels, COLUMNS)
    row_block = tl.program_id(0) // column_blocks
    unclamped_row = row_block.to(tl.int64) * ROWS + tl.arange(0, ROWS)  # `[ROWS]`
    row = tl.minimum(unclamped_row, rows - 1)
    column_block = tl.program_id(0) % column_blocks
    column = (column_block * COLUMNS + tl.arange(0, COLUMNS))[None, :]  # `[1, COLUMNS]`
    column_mask = column < channels

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(TAPS):
        input_row = row + tap * dilation
        if GATHER:  # noqa: SIM108 - Triton compiles only the branch that is taken
            offset = tl.multiple_of(tl.load(table + input_row), ALIGNMENT)
        else:
            offset = input_row * channels
        values = tl.load(x + offset[:, None] + column, column_mask, 0.0)  # `[ROWS, COLUMNS]`
        if BEFORE:
            values = snake(values, before + column, channels, column_mask)
        if CONVOLVE:
            values *= tl.load(weights + tap * channels + column, column_mask, 0.0)
        total += values
    if CONVOLVE:
        total += tl.load(biases + column, column_mask, 0.0)
    if AFTER:
        total = snake(total, after + column, channels, column_mask)
    destination = out + row[:, None] * channels + column
    tl.store(destination, total, column_mask & (unclamped_row < rows)[:, None])
