"""The kernels of `native.c`."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.kernels.base import (
    Activation,
    Attention,
    Conv,
    Direction,
    GroupedConv,
    Kernels,
    Residual,
    RowMap,
    SnakeUnit,
)
from wdsproc.codecs.kernels.native.conv import NativeConv, NativeResidual, ReadsRuns
from wdsproc.codecs.kernels.native.library import (
    ACTIVATION_CODES,
    LINE,
    floats,
    in_panels,
    with_scratch,
)
from wdsproc.codecs.kernels.native.snake import ChannelFilter, NativeSnakeUnit
from wdsproc.codecs.kernels.native.spectral import SpectralConv
from wdsproc.codecs.kernels.runs import Runs


class NativeKernels(Kernels):
    """Each call runs on the calling thread and releases the interpreter's lock."""

    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(torch.device("cpu"))
        self.library = library
        self.lanes: int = library.lanes()
        self.tile_values = 1 << 20  # the C code cuts a tile into blocks that stay in cache

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "identity" or x.numel() % self.lanes:
            return super().activate(x, activation)
        x = x.contiguous()
        out = torch.empty_like(x)
        self.library.activate(x.data_ptr(), x.numel(), ACTIVATION_CODES[activation], out.data_ptr())
        return out

    def argmax(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(scores.numpy().argmax(1))  # vectorized, which torch's is not

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return NativeConv(self.library, weight, bias, stride, activation)

    def residual(self, block: Residual) -> RowMap:
        if any(isinstance(conv, NativeConv) and conv.spare for conv in block):
            return super().residual(block)
        return NativeResidual(block)

    def snake(self, alpha: Tensor) -> RowMap:
        return (
            super().snake(alpha)
            if len(alpha) % self.lanes
            else ChannelFilter(self.library, len(alpha), alpha)
        )

    def depthwise(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        if len(weight) % self.lanes:
            return super().depthwise(weight, bias, dilation)
        return ChannelFilter(self.library, len(weight), None, weight, bias, dilation)

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        if len(unit.before) % self.lanes or unit.wide[0].shape[2] != 7:
            return super().snake_unit(unit)
        fused = NativeSnakeUnit(self.library, unit)
        return fused, fused.group

    def on_runs(self, run: RowMap, runs: Runs) -> Tensor:
        if isinstance(run, ReadsRuns):
            return run.on_runs(runs)
        return super().on_runs(run, runs)

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        return SpectralConv(weight, bias, groups)

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        def run(qkv: Tensor, out: Tensor) -> None:
            rows, heads, width = out.shape
            fits = qkv.shape == (rows, 3, heads, width)
            if not fits or not all(x.is_contiguous() and x.dtype == torch.float32 for x in (qkv, out)):
                raise ValueError(f"expected contiguous float32 {[rows, 3, heads, width]}, got {qkv.shape}")
            for clip, place in zip(qkv.split(list(lengths)), out.split(list(lengths)), strict=True):
                sizes = len(clip), heads, width, window or 0
                with_scratch(self.library.attend, clip.data_ptr(), *sizes, place.data_ptr())

        return run

    def lstm_direction(self, w_in: Tensor, w_hidden: Tensor, b_in: Tensor, b_hidden: Tensor) -> Direction:
        width = w_hidden.shape[1]
        if width % self.lanes:
            return super().lstm_direction(w_in, w_hidden, b_in, b_hidden)
        project, recurrent = self.linear(w_in, b_in + b_hidden), in_panels(self.library, w_hidden.T)

        def run(x: Tensor, batches: np.ndarray, hidden: Tensor, cell: Tensor) -> Tensor:
            gates, out, sizes = project(x), floats(len(x), width), np.ascontiguousarray(batches, np.int64)
            # Rows that lie a power of two apart would all fall into one cache set.
            spaced = floats(len(hidden), width + LINE)[:, :width].copy_(hidden)
            self.library.lstm(
                *(gates.data_ptr(), sizes.ctypes.data, len(sizes), recurrent.data_ptr(), width),
                *(spaced.data_ptr(), width + LINE, cell.data_ptr(), out.data_ptr()),
            )
            hidden.copy_(spaced)
            return out

        return run
