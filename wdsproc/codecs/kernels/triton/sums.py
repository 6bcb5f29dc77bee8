"""The parts that the kernels for convolutions are put together from."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.triton.arithmetic import elu, load_weights, multiply, scaled_halves, split_weights

HEADROOM = tl.constexpr(2.0**-24)  # the weights are scaled up, and the sum must not overflow for that
Tensors = tuple[tl.tensor, ...]
"""Annotations put this in quotes, or Triton would try to compile it."""


class SplitLayer(NamedTuple):
    """A convolution as kernels take it: `split_weights`'s blocks, and a scale and a bias for each output."""

    halves: Tensor
    scales: Tensor
    biases: Tensor

    @classmethod
    def of(
        cls, weight: Tensor, bias: Tensor | None, columns: int, depth: int, device: torch.device
    ) -> "SplitLayer":
        """Cut an `[out, in, taps]` weight into blocks of `columns` outputs and `depth` inputs."""
        halves, scales = split_weights(weight.to(device)[None], columns, depth)
        biases = torch.zeros_like(scales) if bias is None else bias.to(device).contiguous()
        return cls(halves=halves, scales=scales / HEADROOM.value, biases=biases)


@triton.jit
def row_starts(
    table: tl.tensor, row: tl.tensor, channels: int, GATHER: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Return where each of the rows begins, as `Rows` describes it."""
    if GATHER:  # noqa: SIM108 - Triton compiles only the branch that is taken
        start = tl.multiple_of(tl.load(table + row), ALIGNMENT)
    else:
        start = row.to(tl.int64) * channels
    return start


@triton.jit
def times(rows: "Tensors", weights: "Tensors", EXACT: tl.constexpr) -> tl.tensor:
    """Multiply what `scaled_halves` gives by what `load_weights` gives, and undo the rows' scales."""
    high, low, undo = rows
    return multiply(high, low, weights[0], weights[1], EXACT) * (undo * HEADROOM)[:, None]


@triton.jit
def biased(total: tl.tensor, layer: SplitLayer, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Undo the weights' scales in a sum of products, and add the biases. A column not `live` gets 0."""
    return total * tl.load(layer.scales + column, live, 0.0) + tl.load(layer.biases + column, live, 0.0)


@triton.jit
def convolved(
    x: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    rows: int,
    stride: int,
    dilation: int,
    taps: int,
    terms: int,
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
    """Sum `terms` channels of each tap into `[ROWS, COLUMNS]`, which still have the weights' scales."""
    depth_blocks = tl.cdiv(terms, DEPTH)
    if BOUNDED:
        low = tl.load(bounds + row)
        high = tl.load(bounds + rows + row)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(taps * depth_blocks):
        source = row * stride + step // depth_blocks * dilation
        term = (step % depth_blocks * DEPTH + tl.arange(0, DEPTH))[None, :]
        live = term < terms
        if BOUNDED:
            source -= taps // 2
            live = live & ((source >= low) & (source < high))[:, None]
        start = row_starts(table, source, channels, GATHER, ALIGNMENT)
        a = tl.load(x + start[:, None] + term, live, 0.0)
        if ELU_FIRST:
            a = elu(a)
        a, a_low, undo = scaled_halves(a, 1)
        b, b_low = load_weights(weights + step * (2 * COLUMNS * DEPTH), COLUMNS, DEPTH)
        total += multiply(a, a_low, b, b_low, EXACT) * (undo * HEADROOM)[:, None]
    return total
