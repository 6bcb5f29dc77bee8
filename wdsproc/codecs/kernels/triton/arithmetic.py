"""float32's accuracy from float16 tensor cores, and activations that need no libdevice.

A float32 is a high float16 plus a low one, so a product is high·high + high·low + low·high, short of a
part in 2²². float16 ends at 65,504, so each row of each block is first scaled by the power of two that
brings its own peak just under 2¹⁵. No input can overflow, and no row's result depends on another row.

Tensor cores truncate their running sums. So a product covers 64 terms, or 128 where those are all, and its
caller adds it into a float32 sum as it undoes the scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

PEAK = tl.constexpr(2.0**14)
"""What a value of 1 is scaled to, where none is larger."""
LOG2_E = tl.constexpr(1.4426950408889634)
IDENTITY, ELU, GELU = (tl.constexpr(number) for number in range(3))
ACTIVATIONS = {"identity": IDENTITY.value, "elu": ELU.value, "gelu": GELU.value}


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def scaled_halves(x: tl.tensor, axis: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scaled by the peak along `axis`, and the factors that undo that."""
    exponent = tl.maximum(tl.max(tl.abs(x), axis).to(tl.int32, bitcast=True) >> 23, 15)
    scale = ((2 * 127 + 14 - exponent) << 23).to(tl.float32, bitcast=True)
    high, low = halves(x * tl.expand_dims(scale, axis))
    return high, low, ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def multiply(
    a: tl.tensor, a_low: tl.tensor, b: tl.tensor, b_low: tl.tensor, EXACT: tl.constexpr
) -> tl.tensor:
    """The small products go first, while the sum has room for their bits. Without them, it is TF32's."""
    if EXACT:  # noqa: SIM108 - Triton compiles only the branch that is taken
        out = tl.dot(a, b, tl.dot(a, b_low, tl.dot(a_low, b)))
    else:
        out = tl.dot(a, b)
    return out


@triton.jit
def load_weights(block: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The `[DEPTH, COLUMNS]` halves of one of `split_weights`'s blocks."""
    places = block + tl.arange(0, DEPTH)[:, None] + tl.arange(0, COLUMNS)[None, :] * DEPTH
    return tl.load(places), tl.load(places + COLUMNS * DEPTH)


def split_weights(weight: Tensor, columns: int, depth: int) -> tuple[Tensor, Tensor]:
    """`[groups, out, in, taps]` to float16 blocks, and the `[groups * out]` factors that undo their scales.

    The blocks are `[groups, out / columns, taps, in / depth, 2, columns, depth]`, filled up with zeros.
    """
    _, exponent = torch.frexp(weight.abs().amax((2, 3), keepdim=True).clamp(min=2.0**-100))
    undo = torch.exp2(exponent - 15.0)
    scaled = pad(weight / undo, (0, 0, 0, -weight.shape[2] % depth, 0, -weight.shape[1] % columns))
    high = scaled.half()
    both = torch.stack([high, (scaled - high.float()).half()])
    blocks = both.unflatten(3, (-1, depth)).unflatten(2, (-1, columns)).permute(1, 2, 6, 4, 0, 3, 5)
    return blocks.contiguous(), undo.flatten()


@triton.jit
def elu(x: tl.tensor) -> tl.tensor:
    """Near 0, `exp(x) - 1` would cancel. There a polynomial is fitted to its ratio to `x`, within 2e-8."""
    below = tl.minimum(x, 0.0)
    ratio = 1 + below * (0.499998663 + below * (0.166629869 + below * (0.0413486507 + below * 0.00723193502)))
    return tl.where(x < -0.35, tl.exp2(below * LOG2_E) - 1, x * ratio)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == ELU:
        x = elu(x)
    elif ACTIVATION == GELU:
        x = gelu(x)
    return x


@triton.jit
def snake(x: tl.tensor, alphas: tl.tensor, channels: int, live: tl.tensor) -> tl.tensor:
    """`alphas` points into `snake_factors`. The sine is worked out as in native/vectors.h.

    The first two parts of pi are short, so that their products are exact where no FMA is used.
    """
    angle = x * tl.load(alphas, live, 0.0)
    turns = tl.floor(angle * 0.318309886 + 0.5)
    r = angle - turns * 3.140625 - turns * 9.67502593994140625e-4 - turns * 1.509957990978376e-7
    u = tl.minimum(r * r, 2.5)
    high = (u * -3.6202098e-06 + 0.000139289377) * u - 0.0031722941
    square = (((high * u + 0.0444431278) * u - 0.333333083) * u + 1) * u
    return x + square * tl.load(alphas + channels, live, 0.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    less_one = elu(-2 * tl.minimum(tl.abs(x), 50.0))
    return tl.where(x < 0, less_one, -less_one) / (2 + less_one)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
