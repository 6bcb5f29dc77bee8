"""A transformer over clips that are packed end to end, in which no row attends outside its own clip."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import Conv, Kernels
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_tensor_flow
from wdsproc.codecs.packed import ceil_div

Norm = Callable[[Tensor], Tensor]
"""A function that normalizes each row of `[rows, width]`."""

MLP_EXPANSION = 4  # The size of a tile is chosen for an MLP that is this much wider than the model.


def make_norm(weight: Tensor, bias: Tensor, eps: float, kernels: Kernels) -> Norm:
    """Return a layer norm with this weight and bias, each `[width]`, on the kernels' device."""
    weight = kernels.to_device(weight)
    bias = kernels.to_device(bias)
    return lambda x: layer_norm(x, weight.shape, weight, bias, eps=eps)


@dataclass(frozen=True)
class Block:
    """The parts of one transformer layer. Each maps `[rows, width]` to the same shape, unless noted."""

    attention_norm: Norm
    qkv: Conv  # Gives the queries, keys and values side by side, as `[rows, 3 * width]`.
    attention_out: Conv
    mlp_norm: Norm
    mlp_in: Conv  # Gives `[rows, mlp_width]`, with the activation applied.
    mlp_out: Conv  # Takes `[rows, mlp_width]`.
    memory: Layer | None = None  # Filters the values over time. Its result is added to the attention's.


@dataclass(frozen=True)
class Transformer:
    """A stack of blocks. Attention takes all rows at once, and everything else takes a tile at a time.

    Attributes:
        norm_first: Whether each norm comes before its attention or MLP, and not after the residual sum.
        window: A row sees this many rows, up to and including itself. With None it sees its whole clip.
        rope_theta: The base of the rotary position embedding, or None for a model without one.
    """

    blocks: Sequence[Block]
    heads: int
    norm_first: bool
    kernels: Kernels
    window: int | None = None
    rope_theta: float | None = None

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Map `[rows, width]`, which holds clips of these lengths, to the same shape. `x` may be changed."""
        for output in self.iter_outputs(x, lengths):
            x = output
        return x

    def iter_outputs(self, x: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
        """Iterate over the output of each block, `[rows, width]`, which the next block may overwrite."""
        rows, width = x.shape
        head_width = width // self.heads
        attend = self.kernels.attention(lengths, self.window)
        if self.rope_theta:
            frequencies = compute_rope_frequencies(head_width, self.rope_theta)
            cos, sin = compute_rope_rotation(lengths, frequencies, self.kernels)

        tiles = _split_evenly(rows, self.kernels.tile_rows(MLP_EXPANSION * width))
        # With a single tile, its projection takes the place of this buffer, which therefore needs no rows.
        buffer_rows = rows if len(tiles) > 1 else 0
        qkv = x.new_empty(buffer_rows, 3, self.heads, head_width)
        attended = torch.empty_like(x)

        for block in self.blocks:
            for tile in tiles:
                if self.norm_first:
                    projected = block.qkv(block.attention_norm(x[tile]))
                else:
                    projected = block.qkv(x[tile])
                qkv = _store_tile(qkv, tile, projected.unflatten(1, (3, self.heads, head_width)), rows)
                if self.rope_theta:
                    self.kernels.rotate(qkv[tile], cos[tile], sin[tile])
            attend(qkv, attended.view(rows, self.heads, head_width))
            if block.memory is not None:
                values = make_tensor_flow(qkv[:, 2].flatten(1).contiguous(), lengths)
                x += collect(apply_layers(values, [block.memory], self.kernels), width, self.kernels)
            for tile in tiles:
                x = _store_tile(x, tile, self._finish_block(block, x[tile], attended[tile]), rows)
            yield x

    def _finish_block(self, block: Block, x: Tensor, attended: Tensor) -> Tensor:
        """Apply all that follows attention to the block's input `x`. All tensors are `[rows, width]`."""
        x = block.attention_out(attended, add=x)
        if self.norm_first:
            return block.mlp_out(block.mlp_in(block.mlp_norm(x)), add=x)
        x = block.attention_norm(x)
        return block.mlp_norm(block.mlp_out(block.mlp_in(x), add=x))


def compute_rope_frequencies(head_width: int, theta: float) -> Tensor:
    """Return `[head_width / 2]`, the angle by which each pair of channels turns from one row to the next."""
    return 1.0 / theta ** (torch.arange(0, head_width, 2, dtype=torch.float32) / head_width)


def compute_rope_rotation(
    lengths: Sequence[int], frequencies: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines, each `[rows, head_width / 2]`, for packed clips of these lengths.

    `frequencies` is `[head_width / 2]`. The angles are rounded in float32, as upstream's are.
    """
    clip_lengths = np.array(lengths)
    clip_starts = np.cumsum(clip_lengths) - clip_lengths
    positions = np.arange(clip_lengths.sum()) - np.repeat(clip_starts, clip_lengths)
    device = kernels.device
    angles = upload(positions.astype(np.float32), device)[:, None] * upload(frequencies, device)
    return angles.cos().to(kernels.dtype), angles.sin().to(kernels.dtype)


def _split_evenly(rows: int, max_tile_rows: int) -> list[slice]:
    """Split the rows into the fewest tiles that will do, all of nearly the same size."""
    count = ceil_div(rows, max_tile_rows)
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def _store_tile(buffer: Tensor, tile: slice, values: Tensor, rows: int) -> Tensor:
    """Write `values`, `[tile rows, ...]`, into `buffer[tile]`, and return the `[rows, ...]` buffer.

    Values that have all the rows are not copied, but returned in place of the buffer.
    """
    if len(values) == rows:
        return values.contiguous()
    buffer[tile] = values
    return buffer
