"""A transformer over clips packed end to end, in which no row attends outside its clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Conv, Kernels

Norm = Callable[[Tensor], Tensor]


def make_norm(weight: Tensor, bias: Tensor, eps: float, kernels: Kernels) -> Norm:
    weight, bias = kernels.put(weight), kernels.put(bias)
    return lambda x: layer_norm(x, weight.shape, weight, bias, eps)


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Conv
    attention_out: Conv
    mlp_norm: Norm
    mlp_in: Conv
    mlp_out: Conv


@dataclass(frozen=True)
class Transformer:
    """With a `window`, a row sees that many rows up to itself; without, its whole clip."""

    blocks: Sequence[Block]
    heads: int
    norm_first: bool
    kernels: Kernels
    window: int | None = None
    rope_theta: float | None = None

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """`[rows, width]` to the same. `x` may be overwritten."""
        rows, width = x.shape
        attention = self.kernels.attention(lengths, self.window)
        turn = (
            rotation(lengths, turning_rates(width // self.heads, self.rope_theta), self.kernels)
            if self.rope_theta
            else None
        )
        count = -(-rows // self.kernels.tile_rows(4 * width))
        tiles = [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]
        heads = (self.heads, width // self.heads)
        qkv, mixed = x.new_empty(rows if count > 1 else 0, 3, *heads), torch.empty_like(x)
        for block in self.blocks:
            for tile in tiles:
                made = block.qkv(block.attention_norm(x[tile]) if self.norm_first else x[tile])
                qkv = _placed(made.unflatten(1, (3, *heads)), qkv, tile, rows)
                if turn:
                    self.kernels.rotate(qkv[tile], turn[0][tile], turn[1][tile])
            attention(qkv, mixed.view(rows, *heads))
            for tile in tiles:
                x = _placed(self._finish(block, block.attention_out(mixed[tile], add=x[tile])), x, tile, rows)
        return x

    def _finish(self, block: Block, x: Tensor) -> Tensor:
        if self.norm_first:
            return block.mlp_out(block.mlp_in(block.mlp_norm(x)), add=x)
        x = block.attention_norm(x)
        return block.mlp_norm(block.mlp_out(block.mlp_in(x), add=x))


def turning_rates(head_width: int, theta: float) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, head_width, 2, dtype=torch.float32) / head_width)


def rotation(lengths: Sequence[int], rates: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Cosines and sines, `[rows, head_width / 2]`, rounded in float32 as upstream's are."""
    sizes = np.array(lengths)
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    angles = upload(positions.astype(np.float32), kernels.device)[:, None] * upload(rates, kernels.device)
    return angles.cos().to(kernels.dtype), angles.sin().to(kernels.dtype)


def _placed(part: Tensor, whole: Tensor, tile: slice, rows: int) -> Tensor:
    """`whole` with `part` in it. A part that has all the rows is not copied."""
    if len(part) == rows:
        return part.contiguous()
    whole[tile] = part
    return whole
