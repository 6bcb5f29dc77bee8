"""Residual vector quantization, which picks a codebook's entry by distance or by angle.

Each codebook quantizes what the codebooks before it have left over. The quantizers stay in float32 at any
precision, because they are little work, and near-ties between entries abound.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.base import Conv, Kernels, RowMap
from wdsproc.codecs.protocol import choose_code_dtype


class ResidualQuantizer:
    """A quantizer that picks the nearest entry of each codebook. With one codebook it assigns k-means units.

    The nearest entry `c` to `x` is the one with the largest `x·c - |c|²/2`, so a codebook takes one matrix
    product. Each codebook is `[entries, codebook_dim]`. A `projection`, `[codebook_dim, width]`, is applied
    to the frames first.
    """

    def __init__(
        self, codebooks: Sequence[Tensor], kernels: Kernels, projection: Tensor | None = None
    ) -> None:
        self.kernels = kernels.with_fp32()
        self.project = None
        if projection is not None:
            self.project = self.kernels.linear(projection)
        self.codebooks = [self.kernels.to_device(codebook) for codebook in codebooks]
        self.searches = []
        for codebook in codebooks:
            self.searches.append(build_nearest_search(codebook, self.kernels))

    def __call__(self, x: Tensor) -> Tensor:
        """Quantize `[frames, width]` to `[codebooks, frames]`."""
        residual = x.float()
        codes = []
        with self.kernels.active():
            if self.project is not None:
                residual = self.project(residual)
            for codebook, find_nearest in zip(self.codebooks, self.searches, strict=True):
                nearest = find_nearest(residual)
                codes.append(nearest)
                if len(codes) < len(self.codebooks):  # Nothing needs the last codebook's residual.
                    residual = residual - codebook.index_select(0, nearest)
        return torch.stack(codes).to(_choose_code_dtype(len(self.codebooks[0])))


def build_nearest_search(codebook: Tensor, kernels: Kernels) -> RowMap:
    """Build a layer that maps `[rows, codebook_dim]` to the `[rows]` indices of the nearest entries."""
    bias = (codebook.double().square().sum(1) / -2).float()
    return kernels.best_score(codebook, bias)


class Level(NamedTuple):
    """One codebook of a `ProjectedQuantizer`."""

    stride: int  # One code stands for this many frames.
    project: Conv  # Maps `[codes, width]` to `[codes, codebook_dim]`.
    find_nearest: RowMap  # Maps `[codes, codebook_dim]` to `[codes]`.
    codebook: Tensor  # [entries, codebook_dim]
    subtract: Conv  # Maps `[frames, codebook_dim]` back to `[frames, width]`, and subtracts that from `add`.


class ProjectedQuantizer:
    """A quantizer in which each codebook has projections of its own, to its few dimensions and back.

    The levels must have been built on `kernels`, which must have float32's accuracy.
    """

    def __init__(self, levels: Sequence[Level], kernels: Kernels) -> None:
        self.levels = levels
        self.kernels = kernels
        self.code_dtype = _choose_code_dtype(len(levels[0].codebook))

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Quantize `[frames, width]` to codes of `[frames / stride]` for each level."""
        residual = x.float()
        codes = []
        with self.kernels.active():
            for level in self.levels:
                pooled = residual
                if level.stride > 1:
                    pooled = residual.unflatten(0, (-1, level.stride)).mean(1)
                nearest = level.find_nearest(level.project(pooled))
                codes.append(nearest)
                if len(codes) < len(self.levels):  # Nothing needs the last level's residual.
                    if level.stride > 1:  # Each code is repeated for all the frames that it stands for.
                        nearest = nearest[:, None].expand(-1, level.stride).flatten()
                    residual = level.subtract(level.codebook.index_select(0, nearest), add=residual)
        return [level_codes.to(self.code_dtype) for level_codes in codes]


class CosineQuantizer(ProjectedQuantizer):
    """The quantizer of SNAC and DAC, which picks the entry at the smallest angle.

    There is one level for each of `strides`. A level averages that many frames, and projects the average to
    `codebook_dim` dimensions. With the entries scaled to a length of 1, the entry at the smallest angle is
    the one with the largest product.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        strides: Sequence[int],
        width: int,
        codebook_size: int,
        codebook_dim: int,
        kernels: Kernels,
    ) -> None:
        kernels = kernels.with_fp32()
        levels = []
        for index, stride in enumerate(strides):
            name = f"quantizer.quantizers.{index}"
            codebook = checkpoint.take(f"{name}.codebook.weight", codebook_size, codebook_dim)
            in_weight, in_bias = checkpoint.take_affine(f"{name}.in_proj", codebook_dim, width, 1)
            out_weight, out_bias = checkpoint.take_affine(f"{name}.out_proj", width, codebook_dim, 1)
            level = Level(
                stride=stride,
                project=kernels.conv(in_weight, in_bias),
                find_nearest=kernels.best_score(normalize(codebook)),
                subtract=kernels.conv(-out_weight, -out_bias),
                codebook=kernels.to_device(codebook),
            )
            levels.append(level)
        super().__init__(levels, kernels)


def _choose_code_dtype(codebook_size: int) -> torch.dtype:
    return getattr(torch, choose_code_dtype("int16", codebook_size))
