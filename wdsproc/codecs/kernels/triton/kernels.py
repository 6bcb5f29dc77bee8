"""`Kernels` on tensor cores, which picks a plain kernel or a design for each layer.

Activations are float32 at every precision. tf32 and bf16 both take one of the three products that
`arithmetic.py` describes.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.base import (
    MEMORY_PER_TILE_VALUE,
    Activation,
    Attention,
    BlockwiseLinear,
    Conv,
    GroupedConv,
    Kernels,
    Lstm,
    LstmWeights,
    RelativeAttention,
    RowMap,
    SeanetBlock,
    SnakeUnit,
    WeightAndBias,
)
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.smooth_snake import SmoothSnake, SmoothSnakeWeights
from wdsproc.codecs.kernels.triton import pair, walk
from wdsproc.codecs.kernels.triton import unit as fused_unit
from wdsproc.codecs.kernels.triton.attention import ClipAttention, rotate
from wdsproc.codecs.kernels.triton.channelwise import Channelwise
from wdsproc.codecs.kernels.triton.launcher import INTERPRETER_SIZES, BlockSizes, Launcher
from wdsproc.codecs.kernels.triton.lstm import SteppedLstm
from wdsproc.codecs.kernels.triton.product import Product
from wdsproc.codecs.kernels.triton.resample import resample_packed
from wdsproc.codecs.kernels.triton.rows import FunctionLayer, Rows, RowsLayer, build_table, copy_to_tensor
from wdsproc.codecs.kernels.triton.scores import BestScore
from wdsproc.codecs.kernels.triton.smooth_snake import WalkedSmoothSnake
from wdsproc.codecs.kernels.triton.split_attention import SplitAttention
from wdsproc.codecs.kernels.triton.wide import WideProduct, is_wide
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.precision import without_autocast

_INTERPRETER_LOCK = threading.RLock()  # The interpreter keeps the running program's number in a global.
_INTERPRETER_MEMORY = 4 << 30
_BYTES_PER_POOLED_SECOND = 7 << 20  # This is four times SpeechTokenizer's peak, as there are two lanes.


class TritonKernels(Kernels):
    """The operations as Triton kernels. On a CPU they run in Triton's interpreter.

    `memory` is the device's memory in bytes, from which the sizes of tiles and pools follow.
    """

    name = "triton"

    def __init__(self, launcher: Launcher, precision: str, memory: int, designs: Sequence[str] = ()) -> None:
        super().__init__(launcher.device, precision)
        self.launcher = launcher
        self.designs = designs
        self.dtype = torch.float32
        self.on_gpu = True  # The layers take a GPU's ways in the interpreter too.
        self.tile_values = min(1 << 27, memory // MEMORY_PER_TILE_VALUE)
        self.min_tile_rows = 1
        self.pool_seconds = memory / _BYTES_PER_POOLED_SECOND

    @classmethod
    def for_device(cls, device: torch.device, precision: str, designs: Sequence[str]) -> "TritonKernels":
        """Make the kernels with the block sizes and the memory of this device."""
        if device.type == "cpu":
            return cls(Launcher(device, INTERPRETER_SIZES), precision, _INTERPRETER_MEMORY, designs)
        gpu = torch.cuda.get_device_properties(device)
        sizes = BlockSizes.for_gpu((gpu.major, gpu.minor))
        return cls(Launcher(device, sizes), precision, gpu.total_memory, designs)

    @property
    def _is_fp32(self) -> bool:
        return self.precision == "fp32"

    @contextmanager
    def active(self) -> Iterator[None]:
        """Select the GPU, because Triton launches on the thread's current device wherever the tensors are.

        No float32 product is left to torch, so torch's switches for TF32 stay as they are.
        """
        device_context: AbstractContextManager[Any] = _INTERPRETER_LOCK
        if self.device.type == "cuda":
            device_context = torch.cuda.device(self.device)
        with device_context, without_autocast(self.device):
            yield

    def resample(self, clips: Sequence[Tensor], rates: Sequence[int], target: int) -> PackedClips:
        with self.active():
            return resample_packed(self.launcher, PackedClips.of(clips), rates, target)

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return self._build_product(weight, bias, stride=stride, activation=activation)

    def dilated_conv(self, weight: Tensor, bias: Tensor, dilation: int) -> Conv:
        if weight.shape[1] == 1 and dilation > 1:  # A product reads the taps of one channel as one row.
            return super().dilated_conv(weight, bias, dilation)
        return self._build_product(weight, bias, dilation=dilation)

    def best_score(self, weight: Tensor, bias: Tensor | None = None) -> RowMap:
        if self._uses("best_scores"):
            return BestScore(self.launcher, self._is_fp32, weight, bias)
        return super().best_score(weight, bias)

    def blockwise_linear(self, weight: Tensor, activation: Activation) -> BlockwiseLinear:
        product = Product(self.launcher, self._is_fp32, weight[:, :, None], bias=None, activation=activation)

        def run(x: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
            return product.forward_rows(Rows(x.flatten(0, 1)), block_affine=(scales, biases))

        return run

    def folds_first_layer(self, channels: int, first_taps: int, block_taps: int) -> bool:
        """Fold it only into a block of walk.py, whose input rows then hold the taps and a 1 for the bias."""
        return first_taps < walk.MAX_CHANNELS and self._uses_walk(channels, block_taps)

    def seanet_stage(self, block: SeanetBlock, down: WeightAndBias, stride: int) -> RowMap | None:
        if self._uses("first_stage"):
            return walk.WalkedBlock(self.launcher, self._is_fp32, block, down=down, stride=stride)
        return None

    def seanet_block(self, block: SeanetBlock) -> tuple[RowMap, int]:
        """Build the block as one kernel if a design applies, and otherwise as a product for each layer."""
        hidden, channels, taps = block.narrow[0].shape
        if self._uses_walk(channels, taps):
            return walk.WalkedBlock(self.launcher, self._is_fp32, block), 1
        assert block.first is None  # `folds_first_layer` has refused it.
        if hidden <= pair.MAX_HIDDEN and self._uses("paired_products"):
            return self._build_paired_block(block), 1
        return self._build_plain_block(block), 1

    def snake(self, alpha: Tensor) -> RowMap:
        return Channelwise(self.launcher, len(alpha), before=alpha)

    def smooth_snake(self, weights: SmoothSnakeWeights) -> SmoothSnake:
        return WalkedSmoothSnake(self.launcher, weights)

    def depthwise_conv(self, weight: Tensor, bias: Tensor, dilation: int = 1) -> RowMap:
        return Channelwise(self.launcher, len(weight), conv=(weight, bias), dilation=dilation)

    def snake_unit(self, unit: SnakeUnit) -> tuple[RowMap, int]:
        """Build the unit as one kernel if a design applies, and otherwise in two parts."""
        channels = len(unit.before)
        if unit.is_depthwise and channels <= fused_unit.MAX_CHANNELS and self._uses("depthwise_units"):
            return fused_unit.DepthwiseUnit(self.launcher, self._is_fp32, unit), 1
        front, back = self._build_unit_parts(unit)

        def run(x: Rows) -> Tensor:
            skip = x.narrow(unit.reach // 2, x.length - unit.reach + 1)
            return back(Rows(front.forward_rows(x)), skip)

        return FunctionLayer(run), 1

    def apply_to_runs(self, run: RowMap, runs: Runs) -> Tensor:
        """Let the layer read the runs through a table if it can, and otherwise copy them into one tensor."""
        rows = build_table(runs, self.launcher)
        # A product reads a waveform's taps as one row, so a single channel has to be contiguous.
        if isinstance(run, RowsLayer) and rows.base.shape[1] > 1:
            return run.forward_rows(rows)
        return run(copy_to_tensor(rows, self.launcher))

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> GroupedConv:
        """Build a product in which each row sees only its own clip, so that no padding is stored."""
        product = Product(self.launcher, self._is_fp32, weight, bias, groups=groups)

        def run(clips: PackedClips) -> Tensor:
            bounds_by_clip = np.stack([clips.starts[:-1], clips.starts[1:]]).astype(np.int32)
            bounds_by_row = bounds_by_clip.repeat(clips.lengths, 1)  # `[2, rows]`
            return product.forward_rows(Rows(clips.whole), clip_bounds=upload(bounds_by_row, self.device))

        return run

    def attention(self, lengths: Sequence[int], window: int | None) -> Attention:
        if window is None and self._uses("split_attention"):
            return SplitAttention(self.launcher, self._is_fp32, lengths)
        return ClipAttention(self.launcher, self._is_fp32, lengths, window)

    def relative_attention(self, lengths: Sequence[int], max_left: int) -> RelativeAttention:
        attention = ClipAttention(self.launcher, self._is_fp32, lengths, window=None)
        return partial(attention.attend, max_left=max_left)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        rotate(self.launcher, qkv, cos, sin)

    def lstm(self, directions: Sequence[LstmWeights]) -> Lstm:
        return SteppedLstm(self.launcher, self._is_fp32, directions)

    def _uses(self, design: str) -> bool:
        """Note that the design applies to a layer, and tell whether it is to be used.

        The trial tries only the designs that have been noted. So call this last in a condition, once the
        design is known to apply.
        """
        self.applicable_designs.add(design)
        return design in self.designs

    def _uses_walk(self, channels: int, taps: int) -> bool:
        return channels <= walk.MAX_CHANNELS and taps == walk.TAPS and self._uses("narrow_blocks")

    def _build_product(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        activation: Activation = "identity",
        after: Tensor | None = None,
        dilation: int = 1,
    ) -> Product | WideProduct:
        """Build a convolution on the wide kernel if that is to be used, and otherwise on the plain one."""
        layer_class: type[Product | WideProduct] = Product
        if is_wide(weight, stride) and self._uses("wide_products"):
            layer_class = WideProduct
        return layer_class(
            self.launcher,
            self._is_fp32,
            weight,
            bias,
            stride=stride,
            activation=activation,
            dilation=dilation,
            after=after,
        )

    def _build_paired_block(self, block: SeanetBlock) -> RowsLayer:
        """Build a SEANet block as one launch, with the design `paired_products`."""
        products = pair.ProductPair(
            self.launcher, self._is_fp32, first=block.narrow, second=block.widen, shortcut=block.shortcut
        )

        def run(x: Rows) -> Tensor:
            skip = x.narrow(block.centre, x.length - products.taps + 1)
            return products(x, skip)

        return FunctionLayer(run)

    def _build_plain_block(self, block: SeanetBlock) -> RowsLayer:
        """Build a SEANet block as one product for each of its convolutions."""
        narrow = Product(self.launcher, self._is_fp32, *block.narrow, activation="elu")
        widen = self._build_product(*block.widen, activation="elu")
        shortcut = None
        if block.shortcut:
            shortcut = self._build_product(*block.shortcut)

        def run(x: Rows) -> Tensor:
            hidden = narrow.forward_rows(x, elu_first=True)
            skip = x.narrow(block.centre, len(hidden))
            if shortcut:
                skip = Rows(shortcut.forward_rows(skip))
            return widen.forward_rows(Rows(hidden), add=skip)

        return FunctionLayer(run)

    def _build_unit_parts(self, unit: SnakeUnit) -> tuple[RowsLayer, Callable[[Rows, Rows], Tensor]]:
        """Build a unit's front, which reads the input, and its back, which takes that result and the skip.

        The back is the 1 × 1 convolution and the last Snake. With `paired_products` it is everything but the
        first Snake.
        """
        launcher = self.launcher
        exact = self._is_fp32
        channels = len(unit.before)
        weight, bias = unit.wide
        front: RowsLayer
        if unit.is_depthwise:
            front = Channelwise(
                launcher,
                channels,
                before=unit.before,
                conv=unit.wide,
                dilation=unit.dilation,
                after=unit.between,
            )
        elif channels <= pair.MAX_HIDDEN and self._uses("paired_products"):
            products = pair.ProductPair(
                launcher,
                exact,
                first=unit.wide,
                second=unit.mix,
                dilation=unit.dilation,
                between=unit.between,
                after=unit.after,
            )
            return Channelwise(launcher, channels, before=unit.before), products
        elif is_wide(weight, stride=1) and self._uses("wide_products"):
            front = WideProduct(
                launcher, exact, weight, bias, dilation=unit.dilation, before=unit.before, after=unit.between
            )
        else:
            snake = Channelwise(launcher, channels, before=unit.before)
            wide = Product(launcher, exact, weight, bias, dilation=unit.dilation, after=unit.between)
            front = FunctionLayer(lambda x: wide(snake.forward_rows(x)))
        mix = self._build_product(*unit.mix, after=unit.after)
        return front, mix.forward_rows
