"""The convolutional front that Mimi, EnCodec and SpeechTokenizer share."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.layers.kernels import Activation, Kernels
from wdsproc.codecs.layers.streams import Layer, PadMode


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
        layers = [self.conv(0, 1, channels, self.shape.first_taps)]
        for stage, stride in enumerate(strides):
            activation = last_activation if stage == len(strides) - 1 else "identity"
            layers.append(self._residual(1 + 3 * stage, channels))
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

    def _residual(self, module: int, channels: int) -> Layer:
        kernels, shape, name = self.kernels, self.shape, f"encoder.layers.{module}"
        hidden, taps = channels // shape.compress, shape.residual_taps
        narrow = kernels.conv(
            *self.checkpoint.affine(f"{name}.block.1.conv", hidden, channels, taps), 1, "elu"
        )
        widen = kernels.conv(*self.checkpoint.affine(f"{name}.block.3.conv", channels, hidden, 1), 1, "elu")
        shortcut = None
        if shape.conv_shortcut:
            shortcut = kernels.conv(*self.checkpoint.affine(f"{name}.shortcut.conv", channels, channels, 1))
        run = kernels.residual(narrow, widen, shortcut, taps - 1 if shape.causal else taps // 2)
        return Layer(run, channels, taps, 1, narrow.group, shape.mode, shape.causal)
