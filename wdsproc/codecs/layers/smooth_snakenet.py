"""The acoustic encoder of X-Codec2 and NeuCodec: the front of `snakenet.py`, with anti-aliased Snakes.

An anti-aliased Snake pads a clip by repeating its ends, and the convolution after it pads with zeros. So the
layers here are told where the clips lie within each tile, and a whole residual unit is still one layer.
transformers names the modules:

    conv1                       the first convolution
    block.N.res_unit1, 2, 3     the residual units of stage N, with the dilations 1, 3 and 9
    block.N.snake1, conv1       a Snake, and the strided convolution, which doubles the channels
    snake1, conv2               a Snake, and the last convolution
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.smooth_snake import FILTER_TAPS, SIDE_ROWS, SmoothSnake, SmoothSnakeWeights
from wdsproc.codecs.layers.flows import Flow, Layer, apply_layers
from wdsproc.codecs.packed import round_up

_TAPS = 7
_LAST_TAPS = 3
_DILATIONS = (1, 3, 9)
_TILE_DIVISOR = 4  # Each of over 20 layers keeps a tile or two, so the tiles are smaller than usual.


class _SpanLayer(NamedTuple):
    """A `Layer` that pads both sides with zeros, and whose `run` also gets the `[clips, 2]` spans."""

    run: Callable[[Tensor, np.ndarray], Tensor]
    in_channels: int
    taps: int
    stride: int
    group: int


class SmoothSnakenet:
    """The encoder under `prefix`, which maps `[samples, 1]` to `[frames, len(projection)]`.

    `projection` is a `[outputs, width]` matrix that follows the last convolution, and is folded into it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        *,
        channels: int,
        strides: Sequence[int],
        projection: Tensor,
        kernels: Kernels,
    ) -> None:
        if min(strides) < 2:  # With a stride of 1, upstream's padding would add a row.
            refuse(checkpoint.path, f"its config has the strides {list(strides)}")
        self.kernels = kernels
        conv = kernels.conv(*checkpoint.take_affine(f"{prefix}conv1", channels, 1, _TAPS))
        self.first = Layer(conv, in_channels=1, taps=_TAPS, group=conv.group, pad_mode="zeros", causal=False)

        self.layers = []
        for index, stride in enumerate(strides):
            stage = f"{prefix}block.{index}"
            for number, dilation in enumerate(_DILATIONS, 1):
                self.layers.append(
                    self._build_unit(checkpoint, f"{stage}.res_unit{number}", channels, dilation)
                )
            snake = self._build_snake(checkpoint, f"{stage}.snake1", channels)
            weight, bias = checkpoint.take_affine(f"{stage}.conv1", 2 * channels, channels, 2 * stride)
            self.layers.append(self._join_snake_and_conv(snake, weight, bias, stride))
            channels *= 2

        snake = self._build_snake(checkpoint, f"{prefix}snake1", channels)
        weight, bias = checkpoint.take_affine(f"{prefix}conv2", projection.shape[1], channels, _LAST_TAPS)
        self.layers.append(
            self._join_snake_and_conv(snake, project(weight, projection), project(bias, projection), stride=1)
        )

    def __call__(self, waves: Flow) -> Flow:
        """Return the flow of the encoder's output. Each clip of `waves` must be a whole number of frames."""
        flow = apply_layers(waves, [self.first], self.kernels)
        for layer in self.layers:
            flow = _apply_span_layer(flow, layer, self.kernels)
        return flow

    def _build_snake(self, checkpoint: Checkpoint, name: str, channels: int) -> SmoothSnake:
        """Build an anti-aliased SnakeBeta, whose two parameters are stored as logarithms."""
        frequency = checkpoint.take(f"{name}.act.alpha", channels).exp()
        gain = 1 / (checkpoint.take(f"{name}.act.beta", channels).exp() + 1e-9)
        weights = SmoothSnakeWeights(factors=torch.stack([frequency, gain]), lowpass=make_lowpass())
        return self.kernels.smooth_snake(weights)

    def _join_snake_and_conv(
        self, snake: SmoothSnake, weight: Tensor, bias: Tensor, stride: int
    ) -> _SpanLayer:
        """Return a Snake and a convolution, `[out, in, taps]`, as one layer."""
        _, channels, taps = weight.shape
        conv = self.kernels.conv(weight, bias, stride)

        def run(x: Tensor, spans: np.ndarray) -> Tensor:
            return conv(_trim(snake(x, spans), SIDE_ROWS))

        return _SpanLayer(run, channels, taps=taps + 2 * SIDE_ROWS, stride=stride, group=conv.group)

    def _build_unit(self, checkpoint: Checkpoint, name: str, channels: int, dilation: int) -> _SpanLayer:
        """Build the residual unit `x + mix(between(wide(before(x))))`."""
        before = self._build_snake(checkpoint, f"{name}.snake1", channels)
        weight, bias = checkpoint.take_affine(f"{name}.conv1", channels, channels, _TAPS)
        wide = self.kernels.dilated_conv(weight, bias, dilation)
        between = self._build_snake(checkpoint, f"{name}.snake2", channels)
        mix = self.kernels.conv(*checkpoint.take_affine(f"{name}.conv2", channels, channels, 1))

        # These are the rows that each half of the unit uses up at either end of a tile. The second Snake may
        # get more rows than it needs, because `wide` must make whole groups.
        first_margin = SIDE_ROWS + _TAPS // 2 * dilation
        second_margin = round_up(2 * SIDE_ROWS, math.lcm(2, wide.group)) // 2
        margin = first_margin + second_margin

        def run(x: Tensor, spans: np.ndarray) -> Tensor:
            hidden = wide(_trim(before(x, spans), SIDE_ROWS))
            hidden = between(hidden, _crop_spans(spans - first_margin, len(hidden)))
            return mix(_trim(hidden, second_margin), add=_trim(x, margin))

        return _SpanLayer(run, channels, taps=2 * margin + 1, stride=1, group=wide.group)


def project(weight: Tensor, projection: Tensor) -> Tensor:
    """Fold a `[outputs, width]` matrix into the `[width, ...]` weight or bias of the layer before it."""
    return torch.tensordot(projection.double(), weight.double(), 1).float()


def make_lowpass() -> np.ndarray:
    """Return the `[FILTER_TAPS]` of a sinc under Kaiser's window, which keeps the lower half of the band.

    The checkpoints do not store this filter. Its window follows from Kaiser's formulas for the attenuation
    that so many taps can give, with a transition whose half width is 0.3 of the rate.
    """
    half_taps = FILTER_TAPS // 2
    decibels = 2.285 * (half_taps - 1) * math.pi * 4 * 0.3 + 7.95
    window = np.kaiser(FILTER_TAPS, beta=0.1102 * (decibels - 8.7))
    times = np.arange(-half_taps, half_taps) + 0.5
    taps = window * np.sinc(times / 2)
    return (taps / taps.sum()).astype(np.float32)


def _apply_span_layer(source: Flow, layer: _SpanLayer, kernels: Kernels) -> Flow:
    """Return the flow of the layer's output."""
    # This layer computes nothing. So each of its tiles is the padded input for the same tile of `layer`.
    lay_out = Layer(
        lambda x: x,
        in_channels=_TILE_DIVISOR * layer.in_channels,
        taps=layer.taps,
        stride=layer.stride,
        group=layer.group,
        pad_mode="zeros",
        causal=False,
    )
    inputs = apply_layers(source, [lay_out], kernels)
    lengths = np.array(source.lengths)
    left_padding, _ = lay_out.count_padding(lengths)
    clip_starts = inputs.starts[:-1] * layer.stride + left_padding
    spans = np.stack([clip_starts, clip_starts + lengths], 1)

    def compute(first: int, stop: int) -> Tensor:
        x = inputs.compute(first, stop)
        return layer.run(x, _crop_spans(spans - first * layer.stride, len(x)))

    return Flow(inputs.lengths, compute, tile_rows=int(inputs.tile_bounds[1]), starts=inputs.starts)


def _crop_spans(spans: np.ndarray, rows: int) -> np.ndarray:
    """Return the parts of `[clips, 2]` spans that lie within a tile of so many rows.

    A Snake takes the tile's edge for the end of a clip. That spoils `SIDE_ROWS` rows, which are then trimmed.
    """
    spans = spans.clip(0, rows)
    return spans[spans[:, 0] < spans[:, 1]]


def _trim(x: Tensor, rows: int) -> Tensor:
    """Return `[rows, channels]` without so many rows at either end."""
    return x[rows : len(x) - rows]
