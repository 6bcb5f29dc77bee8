"""The convolutional front that Mimi, EnCodec and their kin share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.base import Activation, Affine, Kernels, SeanetBlock
from wdsproc.codecs.layers.flows import Layer, PadMode


@dataclass(frozen=True)
class SeanetShape:
    filters: int
    strides: Sequence[int]  # in the order the encoder applies them
    causal: bool
    mode: PadMode
    conv_shortcut: bool
    first_taps: int = 7
    residual_taps: int = 3
    compress: int = 2

    @property
    def width(self) -> int:
        return self.filters << len(self.strides)

    @property
    def modules(self) -> int:
        """How many numbered modules upstream uses for the front: a conv, then block, ELU, conv a stage."""
        return 1 + 3 * len(self.strides)


def hub_seanet(config: Mapping[str, Any], mode: PadMode) -> SeanetShape:
    """From a config of transformers, whose models use the same words."""
    return SeanetShape(
        config["num_filters"],
        config["upsampling_ratios"][::-1],
        config["use_causal_conv"],
        mode,
        config["use_conv_shortcut"],
        config["kernel_size"],
        config["residual_kernel_size"],
        config["compress"],
    )


class Seanet:
    """Reads layers from a checkpoint whose modules are named `encoder.layers.N`.

    An ELU that upstream applies before a layer is fused into the layer before that, where it can be.
    Padding is the same on either side of it, as ELU(0) = 0.
    """

    def __init__(self, checkpoint: Checkpoint, shape: SeanetShape, kernels: Kernels) -> None:
        self.checkpoint, self.shape, self.kernels = checkpoint, shape, kernels

    def front(self, last_activation: Activation) -> list[Layer]:
        """`[samples, 1]` to `[frames, shape.width]`."""
        shape = self.shape
        channels = shape.filters
        taps = shape.first_taps
        first = None
        if self.kernels.folds_first_layer(channels, taps, shape.residual_taps):
            layers = [Layer(partial(_patches, taps), 1, taps, mode=shape.mode, causal=shape.causal)]
            weight, bias = self.checkpoint.affine("encoder.layers.0.conv", channels, 1, taps)
            first = torch.cat([weight[:, 0], bias[:, None]], 1)
        else:
            layers = [self.conv(0, 1, channels, taps)]
        for stage, stride in enumerate(shape.strides):
            activation = last_activation if stage == len(shape.strides) - 1 else "identity"
            block = self._block(1 + 3 * stage, channels, None if stage else first)
            down = self._affine(3 + 3 * stage, channels, 2 * channels, 2 * stride)
            layers += self._stage(block, down, stride, activation)
            channels *= 2
        return layers

    def conv(
        self,
        module: int,
        channels: int,
        width: int,
        taps: int,
        stride: int = 1,
        activation: Activation = "identity",
    ) -> Layer:
        return self._layer(self._affine(module, channels, width, taps), stride, activation)

    def _affine(self, module: int, channels: int, width: int, taps: int) -> Affine:
        return self.checkpoint.affine(f"encoder.layers.{module}.conv", width, channels, taps)

    def _layer(self, affine: Affine, stride: int, activation: Activation) -> Layer:
        _, channels, taps = affine[0].shape
        conv = self.kernels.conv(*affine, stride, activation)
        return Layer(conv, channels, taps, stride, conv.group, self.shape.mode, self.shape.causal)

    def _stage(self, block: SeanetBlock, down: Affine, stride: int, activation: Activation) -> list[Layer]:
        """Return a residual block and the strided convolution after it, as two layers or as one."""
        shape = self.shape
        channels = len(block.widen[0])
        # Only with such padding is that of the two layers the same as that of one with all their taps.
        if block.first is not None and shape.causal and shape.mode == "zeros" and activation == "identity":
            both = self.kernels.seanet_stage(block, down, stride)
            if both:
                return [Layer(both, channels, shape.residual_taps + 2 * stride - 1, stride, mode="zeros")]
        run, group = self.kernels.seanet_block(block)
        inputs = channels if block.first is None else block.first.shape[1]
        residual = Layer(run, inputs, shape.residual_taps, 1, group, shape.mode, shape.causal)
        return [residual, self._layer(down, stride, activation)]

    def _block(self, module: int, channels: int, first: Tensor | None) -> SeanetBlock:
        """`first` is a matrix that makes the block's input from narrower rows."""
        name = f"encoder.layers.{module}"
        hidden = channels // self.shape.compress
        taps = self.shape.residual_taps
        narrow = self.checkpoint.affine(f"{name}.block.1.conv", hidden, channels, taps)
        widen = self.checkpoint.affine(f"{name}.block.3.conv", channels, hidden, 1)
        shortcut = None
        if self.shape.conv_shortcut:
            weight, bias = self.checkpoint.affine(f"{name}.shortcut.conv", channels, channels, 1)
            if first is not None:
                weight = (weight[:, :, 0].double() @ first.double()).float()[:, :, None]
            shortcut = (weight, bias)
        centre = taps - 1 if self.shape.causal else taps // 2
        return SeanetBlock(first=first, narrow=narrow, widen=widen, shortcut=shortcut, centre=centre)


def _patches(taps: int, wave: Tensor) -> Tensor:
    """Each run of `taps` samples, and a 1 that stands for the bias.

    On these the first convolution is a matrix, which gives the same whether padding comes before or after
    it. So it can run inside the first residual block, and its wide output is never stored.
    """
    return pad(wave[:, 0].unfold(0, taps, 1), (0, 1), value=1.0)
