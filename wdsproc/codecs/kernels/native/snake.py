"""Snake, depthwise convolutions and the residual units made of them, prepared for `native.c`."""

import ctypes
import struct

import numpy as np
from torch import Tensor

from wdsproc.codecs.kernels.base import SnakeUnit
from wdsproc.codecs.kernels.native.conv import NativeConv, RunsLayer, SegmentTable
from wdsproc.codecs.kernels.native.library import call_with_scratch
from wdsproc.codecs.kernels.native.memory import address_of, empty_floats, require_rows
from wdsproc.codecs.kernels.runs import Runs
from wdsproc.codecs.kernels.smooth_snake import SmoothSnakeWeights, clear_gaps, require_spans
from wdsproc.codecs.kernels.weights import snake_factors

UNIT_TAPS = 7
# A depthwise unit takes about so many values at a time, in whole groups of rows.
_BLOCK_VALUES = 4096
_GROUP_ROWS = 12  # `TALL_ROWS` in products.h
_MIN_GROUPS = 4


class ChannelFilter:
    """A layer that treats each channel by itself: a depthwise convolution, a Snake, or both in that order.

    `conv` is a `[width, 1, taps]` weight and a `[width]` bias, and `alpha` is the Snake's `[width]` alphas.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        width: int,
        conv: tuple[Tensor, Tensor] | None = None,
        dilation: int = 1,
        alpha: Tensor | None = None,
    ) -> None:
        self.library = library
        self.width = width
        self.weights: Tensor | None = None  # `[taps, width]`
        self.bias: Tensor | None = None
        self.alphas: Tensor | None = None  # `[2, width]`
        taps = 1
        if conv:
            weight, self.bias = conv
            taps = weight.shape[2]
            self.weights = weight[:, 0].T.contiguous()
        if alpha is not None:
            self.alphas = snake_factors(alpha)
        self.extra_rows = (taps - 1) * dilation  # The input has so many more rows than the output.
        addresses = (address_of(self.weights), address_of(self.bias), address_of(self.alphas))
        fields = struct.pack("6q", width, taps, dilation, *addresses)  # the struct `channel_filter`
        self.plan = ctypes.create_string_buffer(fields)

    def __call__(self, x: Tensor) -> Tensor:
        """Map `[rows, width]` to `[rows - extra_rows, width]`."""
        x = require_rows(x, self.width)
        out = empty_floats(len(x) - self.extra_rows, self.width)
        self.library.channelwise(self.plan, x.data_ptr(), len(out), out.data_ptr())
        return out


class NativeSmoothSnake:
    """A `SmoothSnake` as one call of smooth_snake.h. Its channels must fill vectors."""

    def __init__(self, library: ctypes.CDLL, weights: SmoothSnakeWeights) -> None:
        self.library = library
        self.factors = weights.factors.contiguous()
        self.filters = weights.list_filters()
        self.width = self.factors.shape[1]
        # This is the struct `smooth_snake_plan`.
        self.plan = struct.pack("3q", self.width, self.factors.data_ptr(), self.filters.ctypes.data)

    def __call__(self, x: Tensor, spans: np.ndarray) -> Tensor:
        x = require_rows(x, self.width)
        require_spans(spans, len(x))
        spans = np.ascontiguousarray(spans, np.int64)
        out = empty_floats(len(x), self.width)
        self.library.smooth_snake(self.plan, x.data_ptr(), spans.ctypes.data, len(spans), out.data_ptr())
        clear_gaps(out, spans)
        return out


class NativeSnakeUnit(RunsLayer):
    """A `SnakeUnit` as one call of native.c. It must have `UNIT_TAPS`, and channels that fill vectors."""

    def __init__(self, library: ctypes.CDLL, unit: SnakeUnit) -> None:
        self.mix = NativeConv(library, *unit.mix)
        self.reach = unit.reach
        width = self.mix.width
        dense = None
        if unit.is_depthwise:
            between = ChannelFilter(library, width, unit.wide, dilation=unit.dilation, alpha=unit.between)
            block_rows = _GROUP_ROWS * max(_BLOCK_VALUES // width // _GROUP_ROWS, _MIN_GROUPS)
            self.group = 1
        else:
            between = ChannelFilter(library, width, alpha=unit.between)
            dense = NativeConv(library, *unit.wide, dilation=unit.dilation)
            assert dense.form
            block_rows = dense.form.block_rows
            self.group = dense.group
        after = None
        if unit.after is not None:
            after = ChannelFilter(library, width, alpha=unit.after)
        before = ChannelFilter(library, width, alpha=unit.before)

        self.layers = (before, between, after, dense, self.mix)  # The plan points into these layers.
        addresses = [ctypes.addressof(layer.plan) if layer else 0 for layer in self.layers]
        extra_rows = self.reach - 1
        self.plan = struct.pack("7q", *addresses, extra_rows, block_rows)  # the struct `snake_unit`

    def forward_runs(self, runs: Runs) -> Tensor:
        segments = SegmentTable(runs, reader=self.mix, reach=self.reach, stride=1, group=self.group)
        rows = segments.output_rows
        out = empty_floats(rows, self.mix.width)
        call_with_scratch(self.mix.library.unit, self.plan, segments.packed, rows, out.data_ptr())
        return out
