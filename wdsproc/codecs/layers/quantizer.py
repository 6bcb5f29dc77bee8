"""Residual vector quantization, by distance or by angle. With one codebook, it is k-means assignment."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.protocol import code_type


class ResidualQuantizer:
    """The nearest entry `c` to `x` is the one with the largest `x·c - |c|²/2`: one product a codebook."""

    def __init__(
        self, codebooks: Sequence[Tensor], kernels: Kernels, projection: Tensor | None = None
    ) -> None:
        # All of this stays in float32 at any precision: it is little work, and near-ties abound.
        self.kernels = kernels.exact()
        self.project = None if projection is None else self.kernels.linear(projection)
        self.codebooks = [self.kernels.put(entries) for entries in codebooks]
        self.scorers = [
            self.kernels.best_score(entries, (entries.double().square().sum(1) / -2).float())
            for entries in codebooks
        ]

    def __call__(self, x: Tensor) -> Tensor:
        """`[frames, width]` to `[codebooks, frames]`."""
        residual, codes = x.float(), []
        with self.kernels.active():
            residual = self.project(residual) if self.project else residual
            for entries, score in zip(self.codebooks, self.scorers, strict=True):
                codes.append(score(residual))
                if len(codes) < len(self.codebooks):
                    residual = residual - entries.index_select(0, codes[-1])
        return torch.stack(codes).to(_type_for(self.codebooks[0]))


class CosineQuantizer:
    """That of SNAC and DAC. Each level averages `stride` frames, and projects them to a few dimensions.

    There, the entry at the smallest angle has the largest product once the entries are of length 1.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        strides: Sequence[int],
        width: int,
        book: tuple[int, int],
        kernels: Kernels,
    ) -> None:
        self.kernels = exact = kernels.exact()
        self.levels = []
        for number, stride in enumerate(strides):
            name = f"quantizer.quantizers.{number}"
            entries = checkpoint.take(f"{name}.codebook.weight", *book)
            project = exact.conv(*checkpoint.affine(f"{name}.in_proj", book[1], width, 1))
            weight, bias = checkpoint.affine(f"{name}.out_proj", width, book[1], 1)
            score, remove = exact.best_score(normalize(entries)), exact.conv(-weight, -bias)
            self.levels.append((stride, project, score, exact.put(entries), remove))

    def __call__(self, x: Tensor) -> list[Tensor]:
        """`[frames, width]` to `[frames / stride]` for each level."""
        residual, codes = x.float(), []
        with self.kernels.active():
            for stride, project, score, entries, remove in self.levels:
                pooled = residual if stride == 1 else residual.unflatten(0, (-1, stride)).mean(1)
                codes.append(score(project(pooled)))
                if len(codes) < len(self.levels):
                    each_frame = codes[-1] if stride == 1 else codes[-1][:, None].expand(-1, stride).flatten()
                    residual = remove(entries.index_select(0, each_frame), add=residual)
        return [level.to(_type_for(entries)) for level in codes]


def _type_for(entries: Tensor) -> torch.dtype:
    return getattr(torch, code_type("int16", len(entries)))
