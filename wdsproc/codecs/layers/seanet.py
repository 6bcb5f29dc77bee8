"""The convolutional front that Mimi, EnCodec and their kin share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.base import Activation, Kernels, Residual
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
        channels, strides = self.shape.filters, self.shape.strides
        taps = self.shape.first_taps
        first = None
        if self.kernels.folds_first_layer:
            layers = [Layer(partial(_patches, taps), 1, taps, mode=self.shape.mode, causal=self.shape.causal)]
            weight, bias = self.checkpoint.affine("encoder.layers.0.conv", channels, 1, taps)
            first = torch.cat([weight[:, 0], bias[:, None]], 1)
        else:
            layers = [self.conv(0, 1, channels, taps)]
        for stage, stride in enumerate(strides):
            activation = last_activation if stage == len(strides) - 1 else "identity"
            layers.append(self._residual(1 + 3 * stage, channels, None if stage else first))
            layers.append(self.conv(3 + 3 * stage, channels, 2 * channels, 2 * stride, stride, activation))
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
        weight, bias = self.checkpoint.affine(f"encoder.layers.{module}.conv", width, channels, taps)
        conv = self.kernels.conv(weight, bias, stride, activation)
        return Layer(conv, channels, taps, stride, conv.group, self.shape.mode, self.shape.causal)

    def _residual(self, module: int, channels: int, first: Tensor | None) -> Layer:
        """`first` is a matrix that makes the block's input from narrower rows."""
        kernels, shape, name = self.kernels, self.shape, f"encoder.layers.{module}"
        hidden, taps = channels // shape.compress, shape.residual_taps
        narrow = kernels.conv(
            *self.checkpoint.affine(f"{name}.block.1.conv", hidden, channels, taps), 1, "elu"
        )
        widen = kernels.conv(*self.checkpoint.affine(f"{name}.block.3.conv", channels, hidden, 1), 1, "elu")
        shortcut = None
        if shape.conv_shortcut:
            weight, bias = self.checkpoint.affine(f"{name}.shortcut.conv", channels, channels, 1)
            folded = weight[:, :, 0] if first is None else (weight[:, :, 0].double() @ first.double()).float()
            shortcut = kernels.linear(folded, bias)
        centre = taps - 1 if shape.causal else taps // 2
        block = Residual(None if first is None else kernels.linear(first), narrow, widen, shortcut, centre)
        width = channels if first is None else first.shape[1]
        return Layer(kernels.residual(block), width, taps, 1, narrow.group, shape.mode, shape.causal)


def _patches(taps: int, wave: Tensor) -> Tensor:
    """Each run of `taps` samples, and a 1 that stands for the bias.

    On these the first convolution is a matrix, which gives the same whether padding comes before or after
    it. So it can run inside the first residual block, and its wide output is never stored.
    """
    return pad(wave[:, 0].unfold(0, taps, 1), (0, 1), value=1.0)
