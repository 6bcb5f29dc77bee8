"""The plain kernel for convolutions and linear layers, with gather, bias, residual and activations fused."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.base import Activation
from wdsproc.codecs.kernels.triton.activations import ACTIVATION_CODES, activate, snake, upload_alphas
from wdsproc.codecs.kernels.triton.arithmetic import split_weights
from wdsproc.codecs.kernels.triton.conv_parts import HEADROOM, convolve_block, find_row_offsets
from wdsproc.codecs.kernels.triton.launcher import ALL_REGISTERS, Launcher, fit_side
from wdsproc.codecs.kernels.triton.rows import (
    Rows,
    RowsLayer,
    count_output_rows,
    find_alignment,
    require_rows,
    unpack_optional_rows,
)

_SHORT_SUM = 512  # A sum is short if its loop's steps times its block's columns come to at most this.
_ALL_ROWS = 1 << 30  # With this as `affine_rows`, one set of scales and biases serves every row.


class Product(RowsLayer):
    """A `Conv` on the kernel `product`.

    `weight` is `[out, in / groups, taps]`. With the `[out]` alphas `after`, a Snake comes last.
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
        groups: int = 1,
        dilation: int = 1,
        after: Tensor | None = None,
    ) -> None:
        self.launcher = launcher
        self.exact = exact
        self.stride = stride
        self.groups = groups
        self.dilation = dilation
        self.activation = ACTIVATION_CODES[activation]
        self.after = upload_alphas(after, launcher.device)
        self.width, group_channels, taps = weight.shape
        self.channels = groups * group_channels
        self.reach = (taps - 1) * dilation + 1
        if self.channels == 1:  # A waveform's taps lie side by side, as the channels of one tap do.
            weight = weight.transpose(1, 2)
        _, self.tap_terms, self.taps = weight.shape

        sizes = launcher.sizes
        self.columns = fit_side(self.width // groups, sizes.columns)
        self.depth = fit_side(self.tap_terms, sizes.depth)
        weight = weight.to(launcher.device).unflatten(0, (groups, -1))
        self.weights, scales = split_weights(weight, self.columns, self.depth)
        self.scales = scales / HEADROOM.value
        if bias is None:
            self.biases = torch.zeros_like(self.scales)
        else:
            self.biases = bias.to(launcher.device).contiguous()

        steps = self.taps * triton.cdiv(self.tap_terms, self.depth)
        if steps * self.columns <= _SHORT_SUM:
            # A short sum mostly waits for memory, and smaller blocks let several share a multiprocessor.
            self.warps = 4
            self.stages = min(steps, 2)
            max_rows = sizes.rows // 2
        else:
            self.warps = 8
            self.stages = sizes.stages
            max_rows = sizes.rows
        self.max_rows = min(max_rows, tl.TRITON_MAX_TENSOR_NUMEL // self.columns)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        if add is None:
            return self.forward_rows(Rows(x))
        return self.forward_rows(Rows(x), Rows(add))

    def forward_rows(
        self,
        x: Rows,
        add: Rows | None = None,
        *,
        elu_first: bool = False,
        clip_bounds: Tensor | None = None,
        block_affine: tuple[Tensor, Tensor] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return `activation(conv(x) + add)`, which is `[rows, width]`.

        Args:
            x: The `[input rows, channels]` input.
            add: `[rows, width]` to add before the activation.
            elu_first: Whether the input first passes through ELU.
            clip_bounds: The `[2, rows]` start and stop of each row's clip. With these bounds, the taps are
                centred and see only that clip, so each input row gives an output row.
            block_affine: `[blocks, width]` scales and biases, for as many equal blocks of rows. These biases
                replace the layer's own.
            out: The tensor to write into, in place of a new one.
        """
        base = require_rows(x.base, self.channels)
        if clip_bounds is None:
            rows = count_output_rows(x, self.reach, self.stride, add)
        else:
            rows = count_output_rows(x, reach=1, add=add)
        if out is None:
            out = base.new_empty(rows, self.width)

        block_rows = self.launcher.sizes.choose_side(rows, self.max_rows)
        if block_affine:
            block_scales, block_biases = block_affine
            scales = block_scales * self.scales
            biases = block_biases.contiguous()
            affine_rows = rows // len(block_scales)
            block_rows = math.gcd(block_rows, affine_rows)  # A program has only one set of scales.
        else:
            scales = self.scales
            biases = self.biases
            affine_rows = _ALL_ROWS

        stages = self.stages
        if x.table is not None:  # Triton shares the stages between a table's load and the load it leads to.
            stages = 2 * stages - 1
        add_base, add_table = unpack_optional_rows(add, self.width)
        column_blocks = self.groups * self.weights.shape[1]
        self.launcher.launch(
            product,
            (triton.cdiv(rows, block_rows) * column_blocks,),
            base,
            x.table,
            clip_bounds,
            self.weights,
            scales,
            biases,
            self.after,
            add_base,
            add_table,
            out,
            rows,
            self.stride,
            self.dilation,
            self.taps,
            self.tap_terms,
            self.channels,
            self.groups,
            self.width // self.groups,
            affine_rows,
            GATHER=x.table is not None,
            BOUNDED=clip_bounds is not None,
            ELU_FIRST=elu_first,
            ADD=add is not None,
            GATHER_ADD=add_table is not None,
            ACTIVATION=self.activation,
            SNAKE=self.after is not None,
            ALIGNMENT=find_alignment(x, add),
            EXACT=self.exact,
            ROWS=block_rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            num_warps=self.warps,
            maxnreg=ALL_REGISTERS if self.stages == 1 else None,
            num_stages=stages,
        )
        return out


@triton.jit(
    do_not_specialize=["rows", "stride", "dilation", "taps", "groups", "affine_rows"],
    do_not_specialize_on_alignment=["table", "add_table"],
)
def product(
    x: tl.tensor,  # `[input rows, channels]`
    table: tl.tensor,
    clip_bounds: tl.tensor,  # `[2, rows]`, with `BOUNDED`
    weights: tl.tensor,  # the blocks of `split_weights`
    scales: tl.tensor,  # `[sets, groups * width]`, with one set for each `affine_rows` rows
    biases: tl.tensor,  # `[sets, groups * width]`
    after: tl.tensor,  # `[2, groups * width]`, with `SNAKE`
    add: tl.tensor,  # `[rows, groups * width]`, with `ADD`
    add_table: tl.tensor,
    out: tl.tensor,  # `[rows, groups * width]`
    rows: int,
    stride: int,
    dilation: int,
    taps: int,
    tap_terms: int,
    channels: int,
    groups: int,
    width: int,
    affine_rows: int,
    GATHER: tl.constexpr,
    BOUNDED: tl.constexpr,
    ELU_FIRST: tl.constexpr,
    ADD: tl.constexpr,
    GATHER_ADD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SNAKE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute a convolution. One program makes a `[ROWS, COLUMNS]` block of one group's outputs.

    A group makes `width` columns from `tap_terms` channels of each tap. Programs that share rows are
    neighbours in the grid, so that they find those rows in the cache.
    """
    blocks_per_group = tl.cdiv(width, COLUMNS)
    depth_blocks = tl.cdiv(tap_terms, DEPTH)
    column_block = tl.program_id(0) % (groups * blocks_per_group)
    first_row = tl.program_id(0) // (groups * blocks_per_group) * ROWS
    group = column_block // blocks_per_group
    # Rows past the end repeat the last one, so that no load needs a mask for them.
    row = tl.minimum(first_row + tl.arange(0, ROWS), rows - 1)  # `[ROWS]`
    x += group * tap_terms
    weights += column_block.to(tl.int64) * taps * depth_blocks * (2 * COLUMNS * DEPTH)
    total = convolve_block(  # `[ROWS, COLUMNS]`
        x=x, table=table, clip_bounds=clip_bounds, weights=weights, row=row, rows=rows,
        stride=stride, dilation=dilation, taps=taps, tap_terms=tap_terms, channels=channels,
        GATHER=GATHER, BOUNDED=BOUNDED, ELU_FIRST=ELU_FIRST, ALIGNMENT=ALIGNMENT, EXACT=EXACT,
        ROWS=ROWS, COLUMNS=COLUMNS, DEPTH=DEPTH,
    )  # fmt: skip

    column_in_group = (column_block % blocks_per_group * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    column = group * width + column_in_group  # `[1, COLUMNS]`
    column_mask = column_in_group < width
    affine_index = first_row // affine_rows * groups * width + column
    total *= tl.load(scales + affine_index, column_mask, 0.0)
    total += tl.load(biases + affine_index, column_mask, 0.0)
    if ADD:
        offset = find_row_offsets(add_table, row, groups * width, GATHER_ADD, ALIGNMENT)
        total += tl.load(add + offset[:, None] + column, column_mask, 0.0)
    total = activate(total, ACTIVATION)
    if SNAKE:
        total = snake(total, after + column, groups * width, column_mask)

    # Offsets from the block's own first row have 32 bits, which spares registers.
    out += first_row.to(tl.int64) * groups * width
    row_in_block = tl.arange(0, ROWS)[:, None]  # `[ROWS, 1]`
    destination = out + row_in_block * groups * width + column
    tl.store(destination, total, column_mask & (row_in_block < rows - first_row))
