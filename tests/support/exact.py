"""Layers in float64, and inputs laid out as awkwardly as a job can, to hold Triton's kernels against."""

import numpy as np
import torch
from torch.nn import functional

from wdsproc.codecs.kernels.runs import ZERO_ROW, Runs


def affine(width, channels, taps):
    return torch.randn(width, channels, taps) / (channels * taps) ** 0.5, torch.randn(width)


def convolved(x, weight, bias, stride=1, **options):
    bias = None if bias is None else bias.double()
    return functional.conv1d(x.double().T, weight.double(), bias, stride, **options).T


def assert_close(ours, exact, error=6e-7):
    """Row by row, so that a loud row cannot hide a quiet one. TF32 would be at 3e-4."""
    assert (ours.shape, ours.dtype) == (exact.shape, torch.float32)
    ours, exact = ours.flatten(1).double(), exact.flatten(1)
    assert ((ours - exact).norm(dim=1) <= error * exact.norm(dim=1)).all()


def scattered(x, kernels):
    """Runs from three tiles that give `x` once its second row is zero. One tile is not aligned."""
    x[1:2] = 0
    cut = max(len(x) // 2, 2)
    tiles = {0: x[:1].clone(), 1: torch.cat([x[:1] * torch.nan, x[2:cut]]), 5: x[cut:].clone()}
    if x.shape[1] < 16:
        tiles[5] = torch.cat([torch.zeros(1), x[cut:].flatten()])[1:].view(-1, x.shape[1])
    runs = np.array([(0, 0, 1), (0, ZERO_ROW, len(x) > 1), (1, 1, len(x[2:cut])), (5, 0, len(x[cut:]))])
    kernels.launcher.tiles += tiles.values()
    return Runs(tiles, *runs[runs[:, 2] > 0].T)
