"""SEANet's encoder, the convolutional front that Mimi, EnCodec and their kin share.

The front is one convolution and then a stage for each stride. Upstream numbers its modules like this:

    0       1                2     3               4                5     6
    conv    residual block   ELU   strided conv    residual block   ELU   strided conv    ...
            [------------ stage 0 ------------]    [------------ stage 1 ------------]

Each strided convolution doubles the channels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.base import Activation, Kernels, SeanetBlock, WeightAndBias
from wdsproc.codecs.layers.flows import Layer, PadMode

_MODULES_PER_STAGE = 3


@dataclass(frozen=True)
class SeanetShape:
    """The sizes and choices in which one model's front differs from another's.

    Attributes:
        filters: The channels that the first convolution makes.
        strides: The stride of each stage, in the order in which the encoder applies them.
        conv_shortcut: Whether a residual block's shortcut is a convolution of one tap, and not the identity.
        first_taps: The taps of the first convolution.
        residual_taps: The taps of the first convolution in a residual block.
        compress: The factor by which that convolution narrows the channels.
    """

    filters: int
    strides: Sequence[int]
    causal: bool
    pad_mode: PadMode
    conv_shortcut: bool
    first_taps: int = 7
    residual_taps: int = 3
    compress: int = 2

    @classmethod
    def from_hub_config(cls, config: Mapping[str, Any], pad_mode: PadMode) -> "SeanetShape":
        """Read the shape from a config of transformers, whose models all use the same keys for it."""
        return cls(
            filters=config["num_filters"],
            strides=config["upsampling_ratios"][::-1],
            causal=config["use_causal_conv"],
            pad_mode=pad_mode,
            conv_shortcut=config["use_conv_shortcut"],
            first_taps=config["kernel_size"],
            residual_taps=config["residual_kernel_size"],
            compress=config["compress"],
        )

    @property
    def width(self) -> int:
        """Return the channels of the front's output."""
        return self.filters * 2 ** len(self.strides)

    @property
    def module_count(self) -> int:
        """Return how many of upstream's modules the front takes, which is the number of the next module."""
        return 1 + _MODULES_PER_STAGE * len(self.strides)


class SeanetBuilder:
    """A builder of SEANet's layers, from a checkpoint whose modules are named `encoder.layers.N`.

    An ELU that upstream applies before a layer is fused into the layer before that, where it can be.
    Padding gives the same on either side of an ELU, as ELU(0) = 0.
    """

    def __init__(self, checkpoint: Checkpoint, shape: SeanetShape, kernels: Kernels) -> None:
        self.checkpoint = checkpoint
        self.shape = shape
        self.kernels = kernels

    def build_front(self, last_activation: Activation) -> list[Layer]:
        """Return the layers that map `[samples, 1]` to `[frames, shape.width]`."""
        shape = self.shape
        first_layer, first_matrix = self._build_first_layer()
        layers = [first_layer]
        channels = shape.filters
        for stage, stride in enumerate(shape.strides):
            module = 1 + _MODULES_PER_STAGE * stage
            block = self._take_block(module, channels, first_matrix if stage == 0 else None)
            strided_conv = self._take_conv(module + 2, channels, 2 * channels, taps=2 * stride)
            is_last = stage == len(shape.strides) - 1
            activation = last_activation if is_last else "identity"
            layers += self._build_stage(block, strided_conv, stride, activation)
            channels *= 2
        return layers

    def build_conv(self, module: int, *, in_channels: int, out_channels: int, taps: int) -> Layer:
        """Return upstream's convolution with the number `module`, which has no stride and no activation."""
        affine = self._take_conv(module, in_channels, out_channels, taps)
        return self._make_conv_layer(affine, stride=1, activation="identity")

    def _build_first_layer(self) -> tuple[Layer, Tensor | None]:
        """Return the first layer, and the matrix that it leaves to the first residual block, if any.

        Some kernels run the first convolution inside that block. The layer then only cuts the waveform into
        patches, and the convolution becomes a matrix of `[filters, taps + 1]`, whose last column is the bias.
        """
        shape = self.shape
        taps = shape.first_taps
        if not self.kernels.folds_first_layer(shape.filters, taps, shape.residual_taps):
            return self.build_conv(0, in_channels=1, out_channels=shape.filters, taps=taps), None
        cut_patches = partial(_cut_patches, taps)
        layer = Layer(cut_patches, in_channels=1, taps=taps, pad_mode=shape.pad_mode, causal=shape.causal)
        weight, bias = self.checkpoint.take_affine("encoder.layers.0.conv", shape.filters, 1, taps)
        return layer, torch.cat([weight[:, 0], bias[:, None]], 1)

    def _take_conv(self, module: int, in_channels: int, out_channels: int, taps: int) -> WeightAndBias:
        """Take a convolution's weight, `[out_channels, in_channels, taps]`, and bias, `[out_channels]`."""
        return self.checkpoint.take_affine(f"encoder.layers.{module}.conv", out_channels, in_channels, taps)

    def _make_conv_layer(self, affine: WeightAndBias, stride: int, activation: Activation) -> Layer:
        """Make a padded layer of a weight, `[out_channels, in_channels, taps]`, and its bias."""
        weight, bias = affine
        _, in_channels, taps = weight.shape
        conv = self.kernels.conv(weight, bias, stride, activation)
        return Layer(
            conv,
            in_channels=in_channels,
            taps=taps,
            stride=stride,
            group=conv.group,
            pad_mode=self.shape.pad_mode,
            causal=self.shape.causal,
        )

    def _build_stage(
        self, block: SeanetBlock, strided_conv: WeightAndBias, stride: int, activation: Activation
    ) -> list[Layer]:
        """Return a residual block and the strided convolution after it, as two layers or fused into one."""
        shape = self.shape
        widen_weight, _ = block.widen
        channels = len(widen_weight)

        # Only with such padding is the padding of the two layers the same as that of one with all their taps.
        has_causal_zeros = shape.causal and shape.pad_mode == "zeros"
        if block.first is not None and has_causal_zeros and activation == "identity":
            fused = self.kernels.seanet_stage(block, strided_conv, stride)
            if fused:
                taps = shape.residual_taps + 2 * stride - 1
                return [Layer(fused, in_channels=channels, taps=taps, stride=stride, pad_mode="zeros")]

        run_block, group = self.kernels.seanet_block(block)
        block_layer = Layer(
            run_block,
            in_channels=channels if block.first is None else block.first.shape[1],
            taps=shape.residual_taps,
            group=group,
            pad_mode=shape.pad_mode,
            causal=shape.causal,
        )
        return [block_layer, self._make_conv_layer(strided_conv, stride, activation)]

    def _take_block(self, module: int, channels: int, first_matrix: Tensor | None) -> SeanetBlock:
        """Take the weights of a residual block.

        A `first_matrix`, `[channels, first_taps + 1]`, makes the block's input from patches of the waveform.
        """
        name = f"encoder.layers.{module}"
        hidden_channels = channels // self.shape.compress
        taps = self.shape.residual_taps
        narrow = self.checkpoint.take_affine(f"{name}.block.1.conv", hidden_channels, channels, taps)
        widen = self.checkpoint.take_affine(f"{name}.block.3.conv", channels, hidden_channels, 1)

        shortcut = None
        if self.shape.conv_shortcut:
            weight, bias = self.checkpoint.take_affine(f"{name}.shortcut.conv", channels, channels, 1)
            if first_matrix is not None:  # Both are linear, so the shortcut can read the patches directly.
                weight = (weight[:, :, 0].double() @ first_matrix.double()).float()[:, :, None]
            shortcut = (weight, bias)

        # The shortcut reads the row that lies under this tap.
        centre = taps - 1 if self.shape.causal else taps // 2
        return SeanetBlock(first=first_matrix, narrow=narrow, widen=widen, shortcut=shortcut, centre=centre)


def _cut_patches(taps: int, wave: Tensor) -> Tensor:
    """Cut `[samples, 1]` into `[samples - taps + 1, taps + 1]`: each `taps` samples, and a 1 for the bias.

    On such rows the first convolution is a matrix, which gives the same whether padding comes before or
    after it. So the matrix can run inside the first residual block, and its wide output is never stored.
    """
    return pad(wave[:, 0].unfold(0, taps, 1), (0, 1), value=1.0)
