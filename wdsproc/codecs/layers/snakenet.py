"""The front that SNAC and DAC share: residual units with Snake, between strided convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.kernels.base import Kernels, SnakeUnit
from wdsproc.codecs.layers.flows import Layer

_TAPS = 7
_DILATIONS = (1, 3, 9)


class Snakenet:
    """Reads layers from a checkpoint whose modules are named `encoder.block.N`.

    Each Snake is fused into the layer before it. Padding is the same on either side, as Snake(0) = 0.
    """

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, depthwise: bool) -> None:
        self.checkpoint, self.kernels, self.depthwise = checkpoint, kernels, depthwise

    def front(self, channels: int, strides: Sequence[int]) -> list[Layer]:
        """`[samples, 1]`, a whole number of frames, to `[frames, channels << len(strides)]`."""
        if min(strides) < 2:  # whose padding would add a row
            refuse(self.checkpoint.path, f"its config has the strides {list(strides)}")
        layers = [self.conv("0", 1, channels, _TAPS)]
        for stage, stride in enumerate(strides, 1):
            for number, dilation in enumerate(_DILATIONS):
                after = self._alpha(f"{stage}.block.3", channels) if dilation == _DILATIONS[-1] else None
                layers.append(self._unit(f"{stage}.block.{number}.block", channels, dilation, after))
            layers.append(self.conv(f"{stage}.block.4", channels, 2 * channels, 2 * stride, stride))
            channels *= 2
        return layers

    def conv(self, module: str, channels: int, width: int, taps: int, stride: int = 1) -> Layer:
        conv = self.kernels.conv(*self._affine(module, width, channels, taps), stride)
        return Layer(conv, channels, taps, stride, conv.group, "zeros", causal=False)

    def smoothing(self, module: str, channels: int) -> Layer:
        """A convolution that keeps the width, and is depthwise if the units are."""
        if not self.depthwise:
            return self.conv(module, channels, channels, _TAPS)
        conv = self.kernels.depthwise(*self._affine(module, channels, 1, _TAPS))
        return Layer(conv, channels, _TAPS, mode="zeros", causal=False)

    def then_snake(self, layer: Layer, module: str, channels: int) -> Layer:
        return replace(layer, then=self.kernels.snake(self._alpha(module, channels)))

    def _unit(self, module: str, channels: int, dilation: int, after: Tensor | None) -> Layer:
        unit = SnakeUnit(
            self._alpha(f"{module}.0", channels),
            self._affine(f"{module}.1", channels, 1 if self.depthwise else channels, _TAPS),
            dilation,
            self._alpha(f"{module}.2", channels),
            self._affine(f"{module}.3", channels, channels, 1),
            after,
        )
        run, group = self.kernels.snake_unit(unit)
        return Layer(run, channels, unit.reach, 1, group, "zeros", causal=False)

    def _affine(self, module: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.checkpoint.affine(f"encoder.block.{module}", *shape)

    def _alpha(self, module: str, channels: int) -> Tensor:
        return self.checkpoint.take(f"encoder.block.{module}.alpha", 1, channels, 1).flatten()
