"""`Kernels` for x86 CPUs, which hands each operation to `native.c` where the sizes allow that."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.kernels.base import (
    Activation,
    Attention,
    Conv,
    GroupedConv,
    Kernels,
    LstmDirection,
    RelativeAttention,
    ResidualLayers,
    RowMap,
    SnakeUnit,
)
from wdsproc.codecs.kernels.native.conv import NativeConv, NativeResidual, RunsLayer
from wdsproc.codecs.kernels.native.library import ACTIVATION_CODES, call_with_scratch
from wdsproc.codecs.kernels.native.memory import (
    CACHE_LINE_FLOATS,
    address_of,
    empty_floats,
    pack_panels,
    require_shape,
)
from wdsproc.codecs.kernels.native.snake import UNIT_TAPS, ChannelFilter, NativeSmoothSnake, NativeSnakeUnit
from wdsproc.codecs.kernels.native.spectral import SpectralConv
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.smooth_snake import SmoothSnake, SmoothSnakeWeights


class NativeKernels(Kernels):
    """The operations in C, in fp32. Each call runs on the calling thread and releases the interpreter's lock.

    Most C functions work on whole vectors only, and leave a layer of any other width to the base class.
    """

    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(torch.device("cpu"))
        self.library = library
        self.vector_floats: int = library.lanes()
        self.tile_values = 1 << 20  # The C code itself cuts a tile into blocks that stay in cache.

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "identity" or not self._fills_vectors(x.numel()):
            return super().activate(x, activation)
        x = x.contiguous()
        out = torch.empty_like(x)
        self.library.activate(x.data_ptr(), x.numel(), ACTIVATION_CODES[activation], out.data_ptr())
        return out

    def argmax(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(scores.numpy().argmax(1))  # numpy's is vectorized, and torch's is not.

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return NativeConv(self.library, weight, bias, stride=stride, activation=activation)

    def dilated_conv(self, weight: Tensor, bias: Tensor, dilation: int) -> Conv:
        _, channels, taps = weight.shape
        if not self._fills_vectors(channels) or taps != UNIT_TAPS:
            return super().dilated_conv(weight, bias, dilation)
        return NativeConv(self.library, weight, bias, dilation=dilation)

    def residual(self, block: ResidualLayers) -> RowMap:
        convs = (block.first, block.narrow, block.widen, block.shortcut)
        if any(isinstance(conv, NativeConv) and conv.spare_columns for conv in convs):
            return super().residual(block)
        return NativeResidual(block)

    def snake(self, alpha: Tensor) -> RowMap:
        if not self._fills_vectors(len(alpha)):
            return super().snake(alpha)
        return ChannelFilter(self.library, len(alpha), alpha=alpha)

    def smooth_snake(self, weights: SmoothSnakeWeights) -> SmoothSnake:
        if not self._fills_vectors(weights.factors.shape[1]):
            return super().smooth_snake(weights)
        return NativeSmoothSnake(self.library, weights)

    def depthwise_conv(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        if not self._fills_vectors(len(weight)):
            return super().depthwise_conv(weight, bias, dilation)
        return ChannelFilter(self.library, len(weight), conv=(weight, bias), dilation=dilation)

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        if not self._fills_vectors(len(unit.before)) or unit.taps != UNIT_TAPS:
            return super().snake_unit(unit)
        layer = NativeSnakeUnit(self.library, unit)
        return layer, layer.group

    def apply_to_runs(self, run: RowMap, runs: Runs) -> Tensor:
        if isinstance(run, RunsLayer):
            return run.forward_runs(runs)
        return super().apply_to_runs(run, runs)

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        return SpectralConv(weight, bias, groups)

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        return partial(self._attend, lengths, window=window or 0)

    def relative_attention(self, lengths: Sequence[int], max_left: int) -> RelativeAttention:
        def run(qkv: Tensor, distance_scores: Tensor, out: Tensor) -> None:
            self._attend(lengths, qkv, out, distance_scores=distance_scores, max_left=max_left)

        return run

    def _attend(
        self,
        lengths: Sequence[int],
        qkv: Tensor,
        out: Tensor,
        window: int = 0,
        distance_scores: Tensor | None = None,
        max_left: int = 0,
    ) -> None:
        """Compute either kind of attention, with one call of C for each clip."""
        rows = sum(lengths)
        _, heads, head_width = out.shape
        require_shape(qkv, (rows, 3, heads, head_width))
        require_shape(out, (rows, heads, head_width))
        distances = 0
        if distance_scores is not None:
            distances = distance_scores.shape[-1]
            require_shape(distance_scores, (rows, heads, distances))

        for first, stop in pairwise(accumulate(lengths, initial=0)):
            clip_scores = None
            if distance_scores is not None:
                clip_scores = distance_scores[first:]
            call_with_scratch(
                self.library.attend,
                qkv[first:].data_ptr(),
                stop - first,
                heads,
                head_width,
                window,
                address_of(clip_scores),
                distances,
                max_left,
                out[first:].data_ptr(),
            )

    def lstm_direction(self, w_in: Tensor, w_hidden: Tensor, b_in: Tensor, b_hidden: Tensor) -> LstmDirection:
        """Build a direction that takes the input products of all steps at once, and then steps in C."""
        width = w_hidden.shape[1]
        if not self._fills_vectors(width):
            return super().lstm_direction(w_in, w_hidden, b_in, b_hidden)
        project_input = self.linear(w_in, b_in + b_hidden)
        recurrent_weights = pack_panels(self.library, w_hidden.T)
        # Rows of the hidden state that lie a power of two apart would all fall into one cache set.
        hidden_step = width + CACHE_LINE_FLOATS

        def run(x: Tensor, batch_sizes: np.ndarray, hidden: Tensor, cell: Tensor) -> Tensor:
            gates = project_input(x)  # `[rows, 4 * width]`
            out = empty_floats(len(x), width)
            batch_sizes = np.ascontiguousarray(batch_sizes, np.int64)
            spaced_hidden = empty_floats(len(hidden), hidden_step)[:, :width]
            spaced_hidden.copy_(hidden)
            self.library.lstm(
                gates.data_ptr(),
                batch_sizes.ctypes.data,
                len(batch_sizes),
                recurrent_weights.data_ptr(),
                width,
                spaced_hidden.data_ptr(),
                hidden_step,
                cell.data_ptr(),
                out.data_ptr(),
            )
            hidden.copy_(spaced_hidden)
            return out

        return run

    def _fills_vectors(self, floats: int) -> bool:
        return floats % self.vector_floats == 0
