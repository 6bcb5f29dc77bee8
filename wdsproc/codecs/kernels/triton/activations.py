"""The activations, written so that they need no libdevice. Each returns a block of its input's shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wdsproc.codecs.kernels.weights import snake_factors

LOG2_E = tl.constexpr(1.4426950408889634)
IDENTITY = tl.constexpr(0)
ELU = tl.constexpr(1)
GELU = tl.constexpr(2)
ACTIVATION_CODES = {"identity": IDENTITY.value, "elu": ELU.value, "gelu": GELU.value}


@triton.jit
def elu(x: tl.tensor) -> tl.tensor:
    """Apply ELU, without losing the digits of small values.

    Near 0, `exp(x) - 1` would cancel. There a polynomial is fitted to its ratio to `x`, within 2e-8. For a
    positive `x`, that ratio comes out as 1.
    """
    negative = tl.minimum(x, 0.0)
    high_terms = 0.166629869 + negative * (0.0413486507 + negative * 0.00723193502)
    ratio = 1 + negative * (0.499998663 + negative * high_terms)
    return tl.where(x < -0.35, tl.exp2(negative * LOG2_E) - 1, x * ratio)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply the activation whose number in `ACTIVATION_CODES` is given."""
    if ACTIVATION == ELU:
        x = elu(x)
    elif ACTIVATION == GELU:
        x = gelu(x)
    return x


def upload_alphas(alpha: Tensor | None, device: torch.device) -> Tensor | None:
    """Turn an optional Snake's `[channels]` alphas into the `[2, channels]` factors that `snake` reads."""
    if alpha is None:
        return None
    return snake_factors(alpha).to(device)


@triton.jit
def snake(x: tl.tensor, alphas: tl.tensor, channels: int, mask: tl.tensor) -> tl.tensor:
    """Apply `x + sin(alpha * x)² / alpha` to `[rows, columns]`. The sine is worked out as in vectors.h.

    `alphas` holds `[1, columns]` pointers into the first row of `upload_alphas`'s `[2, channels]`, and `mask`
    tells which of those columns exist.
    """
    angle = x * tl.load(alphas, mask, 0.0)
    # The squared sine has the period pi, which is subtracted in three parts. The first two parts are short,
    # so that their products are exact where no FMA is used.
    periods = tl.floor(angle * 0.318309886 + 0.5)
    rest = angle - periods * 3.140625 - periods * 9.67502593994140625e-4 - periods * 1.509957990978376e-7
    square = tl.minimum(rest * rest, 2.5)
    high_terms = (square * -3.6202098e-06 + 0.000139289377) * square - 0.0031722941
    sine_squared = (((high_terms * square + 0.0444431278) * square - 0.333333083) * square + 1) * square
    inverse_alpha = tl.load(alphas + channels, mask, 0.0)
    return x + sine_squared * inverse_alpha


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    power_less_one = elu(-2 * tl.minimum(tl.abs(x), 50.0))  # Below 0, ELU is an accurate `exp(x) - 1`.
    return tl.where(x < 0, power_less_one, -power_less_one) / (2 + power_less_one)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))
