"""`Kernels` on tensor cores. Activations are float32 at every precision; tf32 and bf16 take one product of
the three."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import (
    Activation,
    Attention,
    Blockwise,
    Conv,
    GroupedConv,
    Kernels,
    Lstm,
    LstmWeights,
    Residual,
    RowMap,
    SnakeUnit,
)
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.triton.attention import ClipAttention, rotate
from wdsproc.codecs.kernels.triton.channelwise import Channelwise
from wdsproc.codecs.kernels.triton.launcher import INTERPRETED, Blocks, Launcher
from wdsproc.codecs.kernels.triton.lstm import SteppedLstm
from wdsproc.codecs.kernels.triton.product import Product
from wdsproc.codecs.kernels.triton.resample import resample_packed
from wdsproc.codecs.kernels.triton.rows import Rows, RowsKernel, copied, located
from wdsproc.codecs.packed import Packed
from wdsproc.codecs.precision import without_autocast

_INTERPRETER = threading.RLock()  # it keeps the running program's number in a global
_INTERPRETED_MEMORY = 4 << 30
_BYTES_FOR_A_POOLED_SECOND = 7 << 20  # four times what SpeechTokenizer holds at most, as there are two lanes


class TritonKernels(Kernels):
    """On a CPU they run in Triton's interpreter."""

    name = "triton"
    folds_first_layer = False

    def __init__(self, launch: Launcher, precision: str, memory: int) -> None:
        super().__init__(launch.device, precision)
        self.launch, self.dtype, self.on_gpu = launch, torch.float32, True
        self.tile_values, self.min_tile_rows = min(1 << 27, memory // 512), 1
        self.pool_seconds = memory / _BYTES_FOR_A_POOLED_SECOND

    @classmethod
    def on(cls, device: torch.device, precision: str) -> "TritonKernels":
        if device.type == "cpu":
            return cls(Launcher(device, INTERPRETED), precision, _INTERPRETED_MEMORY)
        gpu = torch.cuda.get_device_properties(device)
        return cls(Launcher(device, Blocks.for_gpu((gpu.major, gpu.minor))), precision, gpu.total_memory)

    @property
    def _exact(self) -> bool:
        return self.precision == "fp32"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Triton launches on the thread's current device, wherever the tensors are.

        No float32 product is left to torch, so its switches stay as they are.
        """
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else _INTERPRETER, without_autocast(self.device):
            yield

    def resample(self, clips: Sequence[Tensor], rates: Sequence[int], target: int) -> Packed:
        with self.active():
            return resample_packed(self.launch, Packed.of(clips), rates, target)

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return Product(self.launch, self._exact, weight, bias, stride, activation)

    def blockwise(self, weight: Tensor, activation: Activation) -> Blockwise:
        product = Product(self.launch, self._exact, weight[:, :, None], None, 1, activation)
        return lambda x, scales, biases: product.on_rows(Rows(x.flatten(0, 1)), affine=(scales, biases))

    def residual(self, block: Residual) -> RowMap:
        assert block.first is None
        return _Residual(block)

    def snake(self, alpha: Tensor) -> RowMap:
        return Channelwise(self.launch, len(alpha), alpha)

    def depthwise(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        return Channelwise(self.launch, len(weight), None, (weight, bias), dilation)

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        return _Unit(self.launch, self._exact, unit), 1

    def on_runs(self, run: RowMap, runs: Runs) -> Tensor:
        rows = located(runs, self.launch)
        if isinstance(run, RowsKernel) and rows.base.shape[1] > 1:
            return run.on_rows(rows)
        return run(copied(rows, self.launch))

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        product = Product(self.launch, self._exact, weight, bias, groups=groups)

        def run(clips: Packed) -> Tensor:
            bounds = np.stack([clips.starts[:-1], clips.starts[1:]]).astype(np.int32).repeat(clips.lengths, 1)
            return product.on_rows(Rows(clips.whole), bounds=upload(bounds, self.device))

        return run

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        return ClipAttention(self.launch, self._exact, lengths, window)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        rotate(self.launch, qkv, cos, sin)

    def lstm(self, directions: Sequence[LstmWeights]) -> Lstm:
        return SteppedLstm(self.launch, self._exact, directions)


class _Residual(RowsKernel):
    def __init__(self, block: Residual) -> None:
        self.narrow, self.widen, self.shortcut = cast("tuple[Product, Product, Product | None]", block[1:4])
        self.centre = block.centre

    def on_rows(self, x: Rows) -> Tensor:
        inner = self.narrow.on_rows(x, elu_first=True)
        skip = x.part(self.centre, len(inner))
        return self.widen.on_rows(Rows(inner), Rows(self.shortcut.on_rows(skip)) if self.shortcut else skip)


class _Unit(RowsKernel):
    def __init__(self, launch: Launcher, exact: bool, unit: SnakeUnit) -> None:
        channels, self.centre = len(unit.before), unit.reach // 2
        self.mix = Product(launch, exact, *unit.mix, alpha=unit.after)
        self.steps: list[RowsKernel]
        if unit.is_depthwise:
            self.steps = [Channelwise(launch, channels, unit.before, unit.wide, unit.dilation, unit.between)]
        else:
            wide = Product(launch, exact, *unit.wide, dilation=unit.dilation, alpha=unit.between)
            self.steps = [Channelwise(launch, channels, unit.before), wide]

    def on_rows(self, x: Rows) -> Tensor:
        inner = x
        for step in self.steps:
            inner = Rows(step.on_rows(inner))
        return self.mix.on_rows(inner, x.part(self.centre, inner.length))
