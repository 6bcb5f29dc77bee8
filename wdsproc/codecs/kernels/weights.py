"""The rearrangements of weights that several implementations of the kernels share."""

import torch
from torch import Tensor


def snake_factors(alpha: Tensor) -> Tensor:
    """Stack `[channels]` alphas and their inverses into `[2, channels]`.

    The inverses are rounded as the publishers' models round them.
    """
    inverse = (alpha + 1e-9).reciprocal()
    return torch.stack([alpha, inverse])


def to_tap_major(weight: Tensor) -> Tensor:
    """Rearrange `[out, in, taps]` into `[taps * in, out]`, the order in which time-major input lies."""
    return weight.permute(2, 1, 0).reshape(-1, len(weight))
