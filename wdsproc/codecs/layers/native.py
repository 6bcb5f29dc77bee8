"""The kernels of `native.c`, and the choice between them and torch's."""

import ctypes
import math
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.layers.kernels import Activation, Conv, Kernels, Lstm, SpanConv, tap_major
from wdsproc.codecs.settings import CodecSettings

_ACTIVATIONS = {"identity": 0, "elu": 1, "gelu": 2}
_SIGNATURES = {"activate": "pnnp", "convolve": "ppnppp", "residual": "ppppnnpp", "lstm": "ppnpnppp"}
_WINOGRAD_MIN_WIDTH = 16  # below it, the transforms cost more than they save


def choose_kernels(settings: CodecSettings) -> Kernels:
    """Ours where they were built and the CPU runs them, unless WDSPROC_KERNELS=torch."""
    device = torch.device(settings.device or "cpu")
    if settings.precision == "bf16":
        return Kernels(device, torch.bfloat16)
    library = installed_library() if device.type == "cpu" else None
    if library is None or os.environ.get("WDSPROC_KERNELS") == "torch":
        return Kernels(device)
    return NativeKernels(library)


@cache
def installed_library() -> ctypes.CDLL | None:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    spec = find_spec(f"{__package__}._native_{capability}") if capability in ("avx2", "avx512") else None
    return open_library(spec.origin) if spec and spec.origin else None


def open_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [ctypes.c_void_p if kind == "p" else ctypes.c_int64 for kind in signature]
        function.restype = None
    return library


class NativeKernels(Kernels):
    """Each call runs on the calling thread and releases the interpreter's lock."""

    name = "native"

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(torch.device("cpu"))
        self.library = library
        self.lanes: int = library.lanes()
        self.panel = 2 * self.lanes
        self.tile_values = 1 << 20  # the C code cuts a tile into blocks that stay in cache

    def pack(self, *weights: Tensor) -> Tensor:
        """Each `[depth, width]` in the order that `product` reads it, with zeros to fill the last panel."""
        depth, width = weights[0].shape
        missing, block = -width % self.panel, self.library.depth_block()
        packed = _on_huge_pages(len(weights), depth, width + missing)
        for weight, plane in zip(weights, packed, strict=True):
            for rows, place in zip(weight.split(block), plane.split(block), strict=True):
                panels = (pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, self.panel))
                place.view(-1, len(rows), self.panel).copy_(panels.transpose(0, 1))
        return packed

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == "identity" or x.numel() % self.lanes:
            return super().activate(x, activation)
        x = x.contiguous()
        out = torch.empty_like(x)
        self.library.activate(x.data_ptr(), x.numel(), _ACTIVATIONS[activation], out.data_ptr())
        return out

    def argmax(self, scores: Tensor) -> Tensor:
        return torch.from_numpy(scores.numpy().argmax(1))  # vectorized, which torch's is not

    def conv(
        self, weight: Tensor, bias: Tensor | None, stride: int = 1, activation: Activation = "identity"
    ) -> Conv:
        return _NativeConv(self, weight, bias, stride, activation)

    def residual(
        self, narrow: Conv, widen: Conv, shortcut: Conv | None, centre: int
    ) -> Callable[[Tensor], Tensor]:
        assert isinstance(narrow, _NativeConv) and isinstance(widen, _NativeConv)
        assert shortcut is None or isinstance(shortcut, _NativeConv)
        if widen.spare:
            return super().residual(narrow, widen, shortcut, centre)
        return _NativeResidual(narrow, widen, shortcut, centre)

    def on_pieces(self, run: Callable[[Tensor], Tensor], pieces: list[Tensor]) -> Tensor:
        if isinstance(run, (_NativeConv, _NativeResidual)):
            return run.on_pieces(pieces)
        return super().on_pieces(run, pieces)

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> SpanConv:
        convs = [self.conv(*pair) for pair in zip(weight.chunk(groups), bias.chunk(groups), strict=True)]
        if convs[0].group > 1:
            return super().grouped_conv(weight, bias, groups)
        overlap = weight.shape[2] - 1

        def run(x: Tensor, spans: Sequence[tuple[int, int]]) -> Tensor:
            columns = [
                torch.cat([conv(part[start : stop + overlap]) for start, stop in spans])
                for conv, part in zip(convs, x.chunk(groups, 1), strict=True)
            ]
            return torch.cat(columns, 1)

        return run

    def lstm(self, w_in: Tensor, w_hidden: Tensor, b_in: Tensor, b_hidden: Tensor) -> Lstm:
        width = w_hidden.shape[1]
        if width % self.lanes:
            return super().lstm(w_in, w_hidden, b_in, b_hidden)
        project, recurrent = self.linear(w_in, b_in + b_hidden), self.pack(w_hidden.T)

        def run(x: Tensor, batches: np.ndarray, hidden: Tensor, cell: Tensor) -> Tensor:
            gates, out = project(x), x.new_empty(len(x), width)
            sizes = np.ascontiguousarray(batches, np.int64)
            self.library.lstm(
                *(gates.data_ptr(), sizes.ctypes.data, len(sizes), recurrent.data_ptr(), width),
                *(hidden.data_ptr(), cell.data_ptr(), out.data_ptr()),
            )
            return out

        return run


def _on_huge_pages(*shape: int) -> Tensor:
    """numpy asks for them, which spares page faults and TLB misses, but does not align to cache lines."""
    count = math.prod(shape)
    values = np.empty(count + 16, np.float32)
    return torch.from_numpy(values[-values.ctypes.data % 64 // 4 :][:count]).view(shape)


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _checked(x: Tensor, channels: int) -> Tensor:
    """C trusts its pointers, so a wrong shape or type has to stop here."""
    if x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()


class _Plan(ctypes.Structure):
    """`conv` in native.c."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in ("step", "reach", "depth", "width", "activation", "winograd_taps")
        ),
        *((name, ctypes.c_void_p) for name in ("weights", "bias", "odd_weights")),
    ]


class _NativeConv:
    """`stride` rows side by side make one wide row. A kernel with 2 or 3 taps over those runs in
    Winograd's form. Three taps at stride 2 are two taps on the even rows and a product on the odd ones.
    """

    def __init__(
        self, kernels: NativeKernels, weight: Tensor, bias: Tensor | None, stride: int, activation: Activation
    ) -> None:
        self.library, self.stride = kernels.library, stride
        self.width, self.channels, self.taps = weight.shape
        self.spare = -self.width % kernels.panel
        self.bias = None if bias is None else pad(bias, (0, self.spare)).contiguous()
        self.odd: Tensor | None = None
        fits = self.width >= _WINOGRAD_MIN_WIDTH and self.channels % kernels.lanes == 0
        if fits and (self.taps, stride) == (3, 2):
            self.odd, wide = kernels.pack(weight[:, :, 1].T), tap_major(weight[:, :, ::2]).chunk(2)
        else:
            fits = fits and self.taps in (2 * stride, 3 * stride)
            wide = tap_major(weight).chunk(self.taps // stride if fits else 1)
        if fits:
            even = wide[0] + wide[2] if len(wide) == 3 else wide[0]
            points = (wide[0], (even + wide[1]) / 2, (even - wide[1]) / 2, wide[-1])
            self.weights, self.group = kernels.pack(*points), 5 - len(wide)
        else:
            self.weights, self.group = kernels.pack(wide[0]), 1
        self.plan = _Plan(
            *(stride * self.channels, self.taps * self.channels, len(wide[0]), self.width + self.spare),
            *(_ACTIVATIONS[activation], len(wide) if fits else 0),
            *(self.weights.data_ptr(), _address(self.bias), _address(self.odd)),
        )
        self.address = ctypes.addressof(self.plan)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self.on_pieces([x], add)

    def on_pieces(self, pieces: list[Tensor], add: Tensor | None = None) -> Tensor:
        x, width = _Input(pieces, self), self.width + self.spare
        if add is not None:
            add = _checked(pad(add, (0, self.spare)) if self.spare else add, width).view(x.rows, width)
        out, scratch = _floats(x.rows, width), _floats(x.values + 2 * x.rows * width)
        self.library.convolve(
            self.address, x.table, x.rows, _address(add), out.data_ptr(), scratch.data_ptr()
        )
        return out[:, : self.width] if self.spare else out


class _NativeResidual:
    def __init__(
        self, narrow: _NativeConv, widen: _NativeConv, shortcut: _NativeConv | None, centre: int
    ) -> None:
        self.narrow, self.widen, self.shortcut, self.centre = narrow, widen, shortcut, centre
        # In C the narrow rows keep their spare columns, which the next product steps over.
        self.stepping = _Plan.from_buffer_copy(widen.plan)
        self.stepping.step = narrow.plan.width

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_pieces([x])

    def on_pieces(self, pieces: list[Tensor]) -> Tensor:
        x = _Input(pieces, self.narrow)
        out, scratch = (
            _floats(x.rows, self.widen.width),
            _floats(2 * x.values + 3 * x.rows * self.stepping.step),
        )
        self.narrow.library.residual(
            *(self.narrow.address, ctypes.addressof(self.stepping), self.shortcut and self.shortcut.address),
            *(x.table, x.rows, self.centre, out.data_ptr(), scratch.data_ptr()),
        )
        return out


class _Input:
    """An array of native.c's `piece`, and how many rows a convolution makes of it."""

    def __init__(self, pieces: list[Tensor], conv: _NativeConv) -> None:
        self.pieces = [_checked(piece, conv.channels) for piece in pieces]
        table = [number for piece in self.pieces for number in (piece.data_ptr(), piece.numel())]
        self.table, self.values = struct.pack(f"{len(table)}q", *table), sum(table[1::2])
        self.rows = (self.values // conv.channels - conv.taps) // conv.stride + 1
        if self.rows % conv.group:
            raise ValueError(f"{self.rows} rows are not whole groups of {conv.group}")
