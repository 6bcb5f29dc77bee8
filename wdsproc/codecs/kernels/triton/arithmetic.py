"""The arithmetic that gets float32's accuracy from float16 tensor cores.

A float32 is a high float16 plus a low one, which we call its halves. So a product is high·high + high·low +
low·high, short of a part in 2²². float16 ends at 65,504, so each row of each block is first scaled by the
power of two that brings its own peak just under 2¹⁵. No input can overflow, and no row's result depends on
another row.

Tensor cores truncate their running sums. So a product covers 64 terms, or 128 where those are all, and its
caller adds it into a float32 sum as it undoes the scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

UNIT_SCALE = tl.constexpr(2.0**14)
"""Values that are never larger than 1 need no search for their peak, and are scaled by this."""


@triton.jit
def split_halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split a float32 block into its high and its low float16 half, each of the block's shape."""
    high = x.to(tl.float16)
    remainder = x - high.to(tl.float32)
    return high, remainder.to(tl.float16)


@triton.jit
def scale_and_split(x: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scale a block by its peaks along `axis`. Return both halves, and the factors that undo the scales.

    For `[rows, terms]` and axis 1, the halves are `[rows, terms]` and the factors are `[rows]`.
    """
    # A float32 has 23 bits below its exponent, whose bias is 127. The scale gives the peak the exponent 14.
    # The floor of 15 keeps both the scale and its inverse normal numbers, even for a row of zeros.
    peak = tl.max(tl.abs(x), axis)
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15)
    scale = ((2 * 127 + 14 - exponent) << 23).to(tl.float32, bitcast=True)
    high, low = split_halves(x * tl.expand_dims(scale, axis))
    unscale = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return high, low, unscale


@triton.jit
def multiply_halves(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, EXACT: tl.constexpr
) -> tl.tensor:
    """Multiply the halves of `[rows, terms]` by the halves of `[terms, columns]`, into `[rows, columns]`.

    The two small products go first, while the sum has room for their bits. Without `EXACT` they are left
    out, and the result is as accurate as TF32's.
    """
    if EXACT:
        total = tl.dot(a_low, b_high)
        total = tl.dot(a_high, b_low, total)
        total = tl.dot(a_high, b_high, total)
    else:
        total = tl.dot(a_high, b_high)
    return total


@triton.jit
def load_weights(block: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load the high and the low `[DEPTH, COLUMNS]` half of one block that `split_weights` has made."""
    pointers = block + tl.arange(0, DEPTH)[:, None] + tl.arange(0, COLUMNS)[None, :] * DEPTH
    high = tl.load(pointers)
    low = tl.load(pointers + COLUMNS * DEPTH)
    return high, low


def split_weights(weight: Tensor, columns: int, depth: int) -> tuple[Tensor, Tensor]:
    """Scale each output's weights by their peak, split them into halves, and cut them into blocks.

    `weight` is `[groups, out, in, taps]`. Return the float16 blocks, filled up with zeros, as
    `[groups, out / columns, taps, in / depth, 2, columns, depth]`, and the `[groups * out]` factors that
    undo the scales.
    """
    peaks = weight.abs().amax((2, 3), keepdim=True).clamp(min=2.0**-100)
    _, exponent = torch.frexp(peaks)
    unscale = torch.exp2(exponent - 15.0)
    missing_outputs = -weight.shape[1] % columns
    missing_inputs = -weight.shape[2] % depth
    scaled = pad(weight / unscale, (0, 0, 0, missing_inputs, 0, missing_outputs))
    high = scaled.half()
    halves = torch.stack([high, (scaled - high.float()).half()])
    # This is `[2, groups, out / columns, columns, in / depth, depth, taps]`.
    blocks = halves.unflatten(3, (-1, depth)).unflatten(2, (-1, columns))
    return blocks.permute(1, 2, 6, 4, 0, 3, 5).contiguous(), unscale.flatten()
