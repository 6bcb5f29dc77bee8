"""`Kernels` on tensor cores. Activations are float32 at every precision; tf32 and bf16 take one product of
the three."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import (
    Activation,
    Affine,
    Attention,
    Blockwise,
    Conv,
    GroupedConv,
    Kernels,
    Lstm,
    LstmWeights,
    RowMap,
    SeanetBlock,
    SnakeUnit,
)
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.triton import pair, walk
from wdsproc.codecs.kernels.triton import unit as units
from wdsproc.codecs.kernels.triton.attention import ClipAttention, rotate
from wdsproc.codecs.kernels.triton.channelwise import Channelwise
from wdsproc.codecs.kernels.triton.launcher import INTERPRETED, Blocks, Launcher
from wdsproc.codecs.kernels.triton.lstm import SteppedLstm
from wdsproc.codecs.kernels.triton.product import Product
from wdsproc.codecs.kernels.triton.resample import resample_packed
from wdsproc.codecs.kernels.triton.rows import OnRows, Rows, RowsKernel, copied, located
from wdsproc.codecs.kernels.triton.scores import BestScore
from wdsproc.codecs.kernels.triton.split_attention import SplitAttention
from wdsproc.codecs.kernels.triton.wide import WideProduct, is_wide
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.precision import without_autocast

_INTERPRETER = threading.RLock()  # it keeps the running program's number in a global
_INTERPRETED_MEMORY = 4 << 30
_BYTES_FOR_A_POOLED_SECOND = 7 << 20  # four times what SpeechTokenizer holds at most, as there are two lanes


class TritonKernels(Kernels):
    """On a CPU they run in Triton's interpreter."""

    name = "triton"

    def __init__(self, launch: Launcher, precision: str, memory: int, designs: Sequence[str] = ()) -> None:
        super().__init__(launch.device, precision)
        self.designs = designs
        self.launch, self.dtype, self.on_gpu = launch, torch.float32, True
        self.tile_values, self.min_tile_rows = min(1 << 27, memory // 512), 1
        self.pool_seconds = memory / _BYTES_FOR_A_POOLED_SECOND

    @classmethod
    def on(cls, device: torch.device, precision: str, designs: Sequence[str]) -> "TritonKernels":
        if device.type == "cpu":
            return cls(Launcher(device, INTERPRETED), precision, _INTERPRETED_MEMORY, designs)
        gpu = torch.cuda.get_device_properties(device)
        blocks = Blocks.for_gpu((gpu.major, gpu.minor))
        return cls(Launcher(device, blocks), precision, gpu.total_memory, designs)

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

    def resample(self, clips: Sequence[Tensor], rates: Sequence[int], target: int) -> PackedClips:
        with self.active():
            return resample_packed(self.launch, PackedClips.of(clips), rates, target)

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return self._product(weight, bias, stride=stride, activation=activation)

    def best_score(self, weight: Tensor, bias: Tensor | None = None) -> RowMap:
        if self._uses("best_scores"):
            return BestScore(self.launch, self._exact, weight, bias)
        return super().best_score(weight, bias)

    def blockwise(self, weight: Tensor, activation: Activation) -> Blockwise:
        product = Product(self.launch, self._exact, weight[:, :, None], None, 1, activation)
        return lambda x, scales, biases: product.on_rows(Rows(x.flatten(0, 1)), affine=(scales, biases))

    def folds_first_layer(self, channels: int, first_taps: int, block_taps: int) -> bool:
        return first_taps < walk.MAX_WALKED and self._walks(channels, block_taps)

    def seanet_stage(self, block: SeanetBlock, down: Affine, stride: int) -> RowMap | None:
        if self._uses("first_stage"):
            return walk.WalkedBlock(self.launch, self._exact, block, down, stride)
        return None

    def seanet_block(self, block: SeanetBlock) -> tuple[RowMap, int]:
        hidden, channels, taps = block.narrow[0].shape
        if self._walks(channels, taps):
            return walk.WalkedBlock(self.launch, self._exact, block), 1
        assert block.first is None
        if hidden <= pair.MAX_HIDDEN and self._uses("paired_products"):
            both = pair.ProductPair(
                self.launch, self._exact, block.narrow, block.widen, shortcut=block.shortcut
            )
            return OnRows(lambda x: both(x, x.part(block.centre, x.length - taps + 1))), 1
        narrow = Product(self.launch, self._exact, *block.narrow, activation="elu")
        widen = self._product(*block.widen, activation="elu")
        shortcut = self._product(*block.shortcut) if block.shortcut else None

        def run(x: Rows) -> Tensor:
            inner = narrow.on_rows(x, elu_first=True)
            skip = x.part(block.centre, len(inner))
            return widen.on_rows(Rows(inner), Rows(shortcut.on_rows(skip)) if shortcut else skip)

        return OnRows(run), 1

    def snake(self, alpha: Tensor) -> RowMap:
        return Channelwise(self.launch, len(alpha), alpha)

    def depthwise(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        return Channelwise(self.launch, len(weight), None, (weight, bias), dilation)

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        channels = len(unit.before)
        if unit.is_depthwise and channels <= units.MAX_CHANNELS and self._uses("depthwise_units"):
            return units.DepthwiseUnit(self.launch, self._exact, unit), 1
        inner, mix = self._halves_of_unit(unit)

        def run(x: Rows) -> Tensor:
            skip = x.part(unit.reach // 2, x.length - unit.reach + 1)
            return mix(Rows(inner.on_rows(x)), skip)

        return OnRows(run), 1

    def on_runs(self, run: RowMap, runs: Runs) -> Tensor:
        rows = located(runs, self.launch)
        if isinstance(run, RowsKernel) and rows.base.shape[1] > 1:
            return run.on_rows(rows)
        return run(copied(rows, self.launch))

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        product = Product(self.launch, self._exact, weight, bias, groups=groups)

        def run(clips: PackedClips) -> Tensor:
            bounds = np.stack([clips.starts[:-1], clips.starts[1:]]).astype(np.int32).repeat(clips.lengths, 1)
            return product.on_rows(Rows(clips.whole), bounds=upload(bounds, self.device))

        return run

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        if window is None and self._uses("split_attention"):
            return SplitAttention(self.launch, self._exact, lengths)
        return ClipAttention(self.launch, self._exact, lengths, window)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        rotate(self.launch, qkv, cos, sin)

    def lstm(self, directions: Sequence[LstmWeights]) -> Lstm:
        return SteppedLstm(self.launch, self._exact, directions)

    def _uses(self, design: str) -> bool:
        """Ask this only where the design fits."""
        self.fitting.add(design)
        return design in self.designs

    def _walks(self, channels: int, taps: int) -> bool:
        return channels <= walk.MAX_WALKED and taps == walk.TAPS and self._uses("narrow_blocks")

    def _product(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, **options: Any
    ) -> Product | WideProduct:
        if is_wide(weight, stride) and self._uses("wide_products"):
            return WideProduct(self.launch, self._exact, weight, bias, stride, **options)
        return Product(self.launch, self._exact, weight, bias, stride, **options)

    def _halves_of_unit(self, unit: SnakeUnit) -> tuple[RowsKernel, Callable[[Rows, Rows], Tensor]]:
        """Return what reads the unit's input, and the rest, which takes that one's output and the skip."""
        launch = self.launch
        channels = len(unit.before)
        inner: RowsKernel
        if unit.is_depthwise:
            inner = Channelwise(launch, channels, unit.before, unit.wide, unit.dilation, unit.between)
        elif channels <= pair.MAX_HIDDEN and self._uses("paired_products"):
            both = pair.ProductPair(
                launch,
                self._exact,
                unit.wide,
                unit.mix,
                dilation=unit.dilation,
                between=unit.between,
                after=unit.after,
            )
            return Channelwise(launch, channels, unit.before), both
        elif is_wide(unit.wide[0], stride=1) and self._uses("wide_products"):
            inner = WideProduct(
                launch,
                self._exact,
                *unit.wide,
                dilation=unit.dilation,
                alpha=unit.between,
                before=unit.before,
            )
        else:
            snake = Channelwise(launch, channels, unit.before)
            wide = Product(launch, self._exact, *unit.wide, dilation=unit.dilation, alpha=unit.between)
            inner = OnRows(lambda x: wide(snake.on_rows(x)))
        return inner, self._product(*unit.mix, alpha=unit.after).on_rows
