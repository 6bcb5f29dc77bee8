"""The parts from which the kernels for convolutions are put together."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.triton.activations import elu
from wdsproc.codecs.kernels.triton.arithmetic import (
    load_weights,
    multiply_halves,
    scale_and_split,
    split_weights,
)

HEADROOM = tl.constexpr(2.0**-24)
"""The weights are scaled up, and a sum must not overflow for that. So each product is multiplied by this
before it joins the sum, and the factors that undo the weights' scales are divided by it."""
Tensors = tuple[tl.tensor, ...]
"""Annotations put this name in quotes, or Triton would try to compile it."""


class SplitLayer(NamedTuple):
    """A convolution's weights as the kernels take them."""

    halves: Tensor  # the blocks of `split_weights`
    scales: Tensor  # the `[out]` factors that undo the weights' scales and `HEADROOM`
    biases: Tensor  # `[out]`

    @classmethod
    def from_weight(
        cls, weight: Tensor, bias: Tensor | None, columns: int, depth: int, device: torch.device
    ) -> "SplitLayer":
        """Cut an `[out, in, taps]` weight into blocks of `columns` outputs and `depth` inputs."""
        halves, scales = split_weights(weight.to(device)[None], columns, depth)
        biases = torch.zeros_like(scales) if bias is None else bias.to(device).contiguous()
        return cls(halves=halves, scales=scales / HEADROOM.value, biases=biases)


@triton.jit
def find_row_offsets(
    table: tl.tensor, row: tl.tensor, channels: int, GATHER: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Return how many floats after the base of a `Rows` each of the `[rows]` rows begins."""
    if GATHER:  # noqa: SIM108 - Triton compiles only the branch that is taken
        offset = tl.multiple_of(tl.load(table + row), ALIGNMENT)
    else:
        offset = row.to(tl.int64) * channels
    return offset


@triton.jit
def multiply_split(split_input: "Tensors", weights: "Tensors", EXACT: tl.constexpr) -> tl.tensor:
    """Multiply `[rows, terms]` from `scale_and_split` by `[terms, columns]` from `load_weights`.

    The `[rows, columns]` result has the rows' scales undone, and still has the weights' scales.
    """
    high, low, unscale = split_input
    weights_high, weights_low = weights
    scaled_product = multiply_halves(high, low, weights_high, weights_low, EXACT)
    return scaled_product * (unscale * HEADROOM)[:, None]


@triton.jit
def unscale_and_bias(total: tl.tensor, layer: SplitLayer, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Undo the weights' scales in a `[rows, columns]` sum of products, and add the biases.

    `column` and `mask` are `[1, columns]`. A column outside the mask gets 0.
    """
    unscaled = total * tl.load(layer.scales + column, mask, 0.0)
    return unscaled + tl.load(layer.biases + column, mask, 0.0)


@triton.jit
def convolve_block(
    x: tl.tensor,
    table: tl.tensor,
    clip_bounds: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    rows: int,
    stride: int,
    dilation: int,
    taps: int,
    tap_terms: int,
    channels: int,
    GATHER: tl.constexpr,
    BOUNDED: tl.constexpr,
    ELU_FIRST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return a `[ROWS, COLUMNS]` block of a convolution, which still has the weights' scales and no bias.

    `row` has the `[ROWS]` numbers of the output rows, and `weights` points to these columns' blocks. Each tap
    reads the first `tap_terms` of an input row's `channels`. With `ELU_FIRST`, the input passes through ELU.
    With `BOUNDED`, the taps are centred, and see zeros outside the output row's `[2, rows]` `clip_bounds`.
    """
    depth_blocks = tl.cdiv(tap_terms, DEPTH)
    if BOUNDED:
        clip_start = tl.load(clip_bounds + row)  # `[ROWS]`
        clip_stop = tl.load(clip_bounds + rows + row)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    # One loop runs over the taps, and within each tap over its blocks of `DEPTH` terms.
    for step in range(taps * depth_blocks):
        input_row = row * stride + step // depth_blocks * dilation  # `[ROWS]`
        term = (step % depth_blocks * DEPTH + tl.arange(0, DEPTH))[None, :]  # `[1, DEPTH]`
        mask = term < tap_terms
        if BOUNDED:
            input_row -= taps // 2
            in_clip = (input_row >= clip_start) & (input_row < clip_stop)
            mask = mask & in_clip[:, None]
        offset = find_row_offsets(table, input_row, channels, GATHER, ALIGNMENT)
        values = tl.load(x + offset[:, None] + term, mask, 0.0)  # `[ROWS, DEPTH]`
        if ELU_FIRST:
            values = elu(values)
        high, low, unscale = scale_and_split(values, 1)
        weights_high, weights_low = load_weights(weights + step * (2 * COLUMNS * DEPTH), COLUMNS, DEPTH)
        scaled_product = multiply_halves(high, low, weights_high, weights_low, EXACT)
        total += scaled_product * (unscale * HEADROOM)[:, None]
    return total
