"""Convolutions and residual blocks, prepared for `native.c`."""

import ctypes
import struct
from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.kernels.base import Activation, Residual, tap_major
from wdsproc.codecs.kernels.native.library import ACTIVATION_CODES, address, floats, in_panels, with_scratch
from wdsproc.codecs.kernels.native.winograd import WinogradForm
from wdsproc.codecs.kernels.runs import ZEROS, Runs

_SIX_POINTS_FROM = 64  # outputs; with fewer, mixing the points costs more than it saves


class _Plan(ctypes.Structure):
    """`conv` in native.c."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in ("step", "reach", "depth", "width", "activation", "winograd_taps")
        ),
        *((name, ctypes.c_void_p) for name in ("weights", "bias", "odd_weights", "form")),
    ]


class ReadsRuns(ABC):
    """What can read its input where it lies, in pieces."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_runs(Runs.whole(x))

    @abstractmethod
    def on_runs(self, runs: Runs) -> Tensor: ...


class NativeConv(ReadsRuns):
    """`stride` rows side by side make one wide row. A kernel with 2, 3 or 7 taps over those runs in
    Winograd's form. Three taps at stride 2 are two taps on the even rows and a product on the odd ones.

    Only 7 taps at stride 1, on a whole number of vectors, may have a `dilation`.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        weight: Tensor,
        bias: Tensor | None,
        stride: int,
        activation: Activation,
        dilation: int = 1,
    ) -> None:
        self.library, self.stride = library, stride
        self.width, self.channels, self.taps = weight.shape
        self.spare = -self.width % library.lanes()
        self.zeros = floats(self.channels).zero_()
        self.odd: Tensor | None = None
        fits = self.channels % library.lanes() == 0
        if fits and (self.taps, stride) == (3, 2):
            self.odd, wide = in_panels(library, weight[:, :, 1].T), tap_major(weight[:, :, ::2]).chunk(2)
        else:
            fits = fits and self.taps in (2 * stride, 3 * stride, 7 * stride)
            wide = tap_major(weight).chunk(self.taps // stride if fits else 1)
        self.form = None
        if len(wide) == 7 or (len(wide) == 3 and self.width >= _SIX_POINTS_FROM):
            self.form = WinogradForm(library, wide, dilation)
            self.weights, self.group = self.form.weights, self.form.group
            self.taps = (self.taps - 1) * dilation + 1
        elif fits:
            even = wide[0] + wide[2] if len(wide) == 3 else wide[0]
            points = (wide[0], (even + wide[1]) / 2, (even - wide[1]) / 2, wide[-1])
            self.weights, self.group = in_panels(library, *points), 5 - len(wide)
        else:
            self.weights, self.group = in_panels(library, wide[0]), 1
        self.bias = None if bias is None else pad(bias, (0, self.spare)).contiguous()
        self.plan = _Plan(
            *(stride * self.channels, self.taps * self.channels, len(wide[0]), self.width + self.spare),
            *(ACTIVATION_CODES[activation], len(wide) if fits and not self.form else 0),
            *(self.weights.data_ptr(), address(self.bias), address(self.odd)),
            self.form and ctypes.addressof(self.form.plan),
        )
        self.address = ctypes.addressof(self.plan)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self.on_runs(Runs.whole(x), add)

    def on_runs(self, runs: Runs, add: Tensor | None = None) -> Tensor:
        x, width = Pieces(runs, self, self.taps, self.stride, self.group), self.width + self.spare
        if add is not None:
            add = checked_floats(pad(add, (0, self.spare)) if self.spare else add, width).view(x.rows, width)
        out = floats(x.rows, width)
        with_scratch(self.library.convolve, self.address, x.table, x.rows, address(add), out.data_ptr())
        return out[:, : self.width] if self.spare else out


class NativeResidual(ReadsRuns):
    """None of the convolutions may have spare columns."""

    def __init__(self, block: Residual) -> None:
        self.convs = cast("tuple[NativeConv, ...]", block[:4])  # kept, as the plan points into them
        first, self.narrow, widen, _ = self.convs
        self.reader, self.width = first or self.narrow, widen.width
        self.plan = struct.pack("5q", *(conv.address if conv else 0 for conv in self.convs), block.centre)

    def on_runs(self, runs: Runs) -> Tensor:
        x = Pieces(runs, self.reader, self.narrow.taps, 1, self.narrow.group)
        out = floats(x.rows, self.width)
        with_scratch(self.narrow.library.residual, self.plan, x.table, x.rows, out.data_ptr())
        return out


class Pieces:
    """An array of native.c's `piece` for `reader`, and how many rows a layer makes of as many."""

    def __init__(self, runs: Runs, reader: NativeConv, taps: int, stride: int, group: int) -> None:
        channels = reader.channels
        self.tiles = {number: checked_floats(tile, channels) for number, tile in runs.tiles.items()}
        starts = {number: tile.data_ptr() for number, tile in self.tiles.items()}
        zeros, table = reader.zeros.data_ptr(), []
        for tile, at, count in runs.listed():
            table += [zeros if at == ZEROS else starts[tile] + 4 * channels * at, count * channels]
        self.table = struct.pack(f"{len(table)}q", *table)
        self.rows = (sum(table[1::2]) // channels - taps) // stride + 1
        if self.rows % group:
            raise ValueError(f"{self.rows} rows are not whole groups of {group}")


def checked_floats(x: Tensor, channels: int) -> Tensor:
    """C trusts its pointers, so a wrong shape or type has to stop here."""
    if x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()
