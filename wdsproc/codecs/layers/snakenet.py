"""The convolutional front that SNAC and DAC share: residual units with Snake, between strided convolutions.

Snake is the activation `x + sin(alpha * x)² / alpha`, with a learned alpha for each channel. The front is
one convolution and then a stage for each stride. Upstream names its modules `encoder.block.` and then:

    0                   the first convolution
    N.block.0, 1, 2     the residual units of stage N, counted from 1, with the dilations 1, 3 and 9
    N.block.3           a Snake
    N.block.4           the strided convolution, which doubles the channels

A residual unit is a Snake, a dilated convolution, another Snake, and a convolution of one tap.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.kernels.base import Kernels, SnakeUnit
from wdsproc.codecs.layers.flows import Layer

_TAPS = 7
_DILATIONS = (1, 3, 9)


class SnakenetBuilder:
    """A builder of the front's layers. Its methods name a module by what follows `encoder.block.`.

    Each Snake is fused into the layer before it. Padding gives the same on either side of a Snake, as
    Snake(0) = 0. With `depthwise`, the units' dilated convolutions filter each channel by itself.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, depthwise: bool) -> None:
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.depthwise = depthwise

    def build_front(self, channels: int, strides: Sequence[int]) -> list[Layer]:
        """Return the layers that map `[samples, 1]` to `[frames, channels * 2 ** len(strides)]`.

        Each clip must be a whole number of frames.
        """
        if min(strides) < 2:  # With a stride of 1, upstream's padding would add a row.
            refuse(self.checkpoint.path, f"its config has the strides {list(strides)}")
        layers = [self.build_conv("0", in_channels=1, out_channels=channels, taps=_TAPS)]
        for stage, stride in enumerate(strides, 1):
            for index, dilation in enumerate(_DILATIONS):
                alpha_after = None
                if dilation == _DILATIONS[-1]:  # The stage's own Snake is fused into its last unit.
                    alpha_after = self._take_alpha(f"{stage}.block.3", channels)
                layers.append(
                    self._build_unit(f"{stage}.block.{index}.block", channels, dilation, alpha_after)
                )
            strided_conv = self.build_conv(
                f"{stage}.block.4",
                in_channels=channels,
                out_channels=2 * channels,
                taps=2 * stride,
                stride=stride,
            )
            layers.append(strided_conv)
            channels *= 2
        return layers

    def build_conv(
        self, module: str, *, in_channels: int, out_channels: int, taps: int, stride: int = 1
    ) -> Layer:
        """Return a convolution that pads with zeros on both sides."""
        weight, bias = self._take_affine(module, out_channels, in_channels, taps)
        conv = self.kernels.conv(weight, bias, stride)
        return Layer(
            conv,
            in_channels=in_channels,
            taps=taps,
            stride=stride,
            group=conv.group,
            pad_mode="zeros",
            causal=False,
        )

    def build_smoothing_conv(self, module: str, channels: int) -> Layer:
        """Return a convolution that keeps the number of channels, and is depthwise if the units are."""
        if not self.depthwise:
            return self.build_conv(module, in_channels=channels, out_channels=channels, taps=_TAPS)
        weight, bias = self._take_affine(module, channels, 1, _TAPS)
        conv = self.kernels.depthwise_conv(weight, bias)
        return Layer(conv, in_channels=channels, taps=_TAPS, pad_mode="zeros", causal=False)

    def append_snake(self, layer: Layer, module: str, channels: int) -> Layer:
        """Return the layer with the Snake `module` applied to its output."""
        return replace(layer, then=self.kernels.snake(self._take_alpha(module, channels)))

    def _build_unit(self, module: str, channels: int, dilation: int, alpha_after: Tensor | None) -> Layer:
        """Return a residual unit. With `alpha_after`, `[channels]`, one more Snake follows it."""
        inputs_per_filter = 1 if self.depthwise else channels
        unit = SnakeUnit(
            before=self._take_alpha(f"{module}.0", channels),
            wide=self._take_affine(f"{module}.1", channels, inputs_per_filter, _TAPS),
            dilation=dilation,
            between=self._take_alpha(f"{module}.2", channels),
            mix=self._take_affine(f"{module}.3", channels, channels, 1),
            after=alpha_after,
        )
        run, group = self.kernels.snake_unit(unit)
        return Layer(run, in_channels=channels, taps=unit.reach, group=group, pad_mode="zeros", causal=False)

    def _take_affine(self, module: str, *shape: int) -> tuple[Tensor, Tensor]:
        """Take a convolution's weight, `[out_channels, in_channels, taps]`, and bias, `[out_channels]`."""
        return self.checkpoint.take_affine(f"encoder.block.{module}", *shape)

    def _take_alpha(self, module: str, channels: int) -> Tensor:
        """Take a Snake's alphas, `[channels]`."""
        return self.checkpoint.take(f"encoder.block.{module}.alpha", 1, channels, 1).flatten()
