"""Snake, depthwise convolutions and the residual units made of them, prepared for `native.c`."""

import ctypes
import struct

from torch import Tensor

from wdsproc.codecs.kernels.base import SnakeUnit, snake_factors
from wdsproc.codecs.kernels.native.conv import NativeConv, Pieces, ReadsRuns, checked_floats
from wdsproc.codecs.kernels.native.library import address, floats, with_scratch
from wdsproc.codecs.kernels.runs import Runs

_BLOCK_VALUES = 4096


class ChannelFilter:
    """A depthwise convolution with a `[channels, 1, taps]` weight, Snake with `alpha`, or both in turn."""

    def __init__(
        self,
        library: ctypes.CDLL,
        width: int,
        alpha: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        dilation: int = 1,
    ) -> None:
        self.library = library
        self.width, taps = width, 1 if weight is None else weight.shape[2]
        self.extra = (taps - 1) * dilation
        self._held = (
            None if weight is None else weight[:, 0].T.contiguous(),
            bias,
            None if alpha is None else snake_factors(alpha),
        )
        pointers = (address(tensor) or 0 for tensor in self._held)
        self.plan = ctypes.create_string_buffer(struct.pack("6q", self.width, taps, dilation, *pointers))

    def __call__(self, x: Tensor) -> Tensor:
        x = checked_floats(x, self.width)
        out = floats(len(x) - self.extra, self.width)
        self.library.channelwise(self.plan, x.data_ptr(), len(out), out.data_ptr())
        return out


class NativeSnakeUnit(ReadsRuns):
    """Its width must be a multiple of the vectors'."""

    def __init__(self, library: ctypes.CDLL, unit: SnakeUnit) -> None:
        self.mix = NativeConv(library, *unit.mix, 1, "identity")
        self.taps, width, dense = unit.reach, self.mix.width, None
        if unit.is_depthwise:
            between = ChannelFilter(library, width, unit.between, *unit.wide, unit.dilation)
            block = 12 * max(_BLOCK_VALUES // width // 12, 4)
        else:
            between = ChannelFilter(library, width, unit.between)
            dense = NativeConv(library, *unit.wide, 1, "identity", unit.dilation)
            assert dense.form
            block = dense.form.block
        self.group = dense.group if dense else 1
        after = None if unit.after is None else ChannelFilter(library, width, unit.after)
        self._held = (ChannelFilter(library, width, unit.before), between, after, dense, self.mix)
        pointers = (ctypes.addressof(part.plan) if part else 0 for part in self._held)
        self.plan = struct.pack("7q", *pointers, self.taps - 1, block)

    def on_runs(self, runs: Runs) -> Tensor:
        x = Pieces(runs, self.mix, self.taps, 1, self.group)
        out = floats(x.rows, self.mix.width)
        with_scratch(self.mix.library.unit, self.plan, x.table, x.rows, out.data_ptr())
        return out
