"""The kernels of `native.c`, and the choice between them and torch's."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.layers.kernels import Activation, Conv, Kernels, Lstm, tap_major
from wdsproc.codecs.settings import CodecSettings

_ACTIVATIONS = {"identity": 0, "elu": 1, "gelu": 2}
_SIGNATURES = {"activate": "pnnp", "product": "pnnnpnppnnp", "winograd": "pnnnnpnppnpp", "lstm": "ppnpnppp"}
_WINOGRAD_MIN_WIDTH = 32  # below it, the transforms cost more than they save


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

    def pack(self, weight: Tensor) -> Tensor:
        """`[depth, width]` to `[panels, depth, panel]`, with zeros to fill the last panel."""
        if missing := -weight.shape[1] % self.panel:
            weight = pad(weight, (0, missing))
        return weight.unflatten(1, (-1, self.panel)).transpose(0, 1).contiguous()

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
        width, channels, taps = weight.shape
        fits = width >= _WINOGRAD_MIN_WIDTH and width % self.panel == 0 and channels % self.lanes == 0
        if fits and (taps in (2 * stride, 3 * stride) or (taps, stride) == (3, 2)):
            return _WinogradConv(self, weight, bias, stride, activation)
        return _DirectConv(self, weight, bias, stride, activation)

    def grouped_conv(self, weight: Tensor, bias: Tensor, groups: int) -> Callable[[Tensor], Tensor]:
        pairs = zip(weight.chunk(groups), bias.chunk(groups), strict=True)
        convs = [_DirectConv(self, part, offset, 1, "identity") for part, offset in pairs]
        return lambda x: torch.cat([c(part) for c, part in zip(convs, x.chunk(groups, 1), strict=True)], 1)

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


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _checked(x: Tensor, channels: int) -> Tensor:
    """C trusts its pointers, so a wrong shape or type has to stop here."""
    if x.shape[1] != channels or x.dtype != torch.float32:
        raise ValueError(f"expected float32 [rows, {channels}], got {x.dtype} {list(x.shape)}")
    return x.contiguous()


class _DirectConv:
    group = 1

    def __init__(
        self, kernels: NativeKernels, weight: Tensor, bias: Tensor | None, stride: int, activation: Activation
    ) -> None:
        self.product, self.stride = kernels.library.product, stride
        self.activation = _ACTIVATIONS[activation]
        self.width, self.channels, self.taps = weight.shape
        self.spare = -self.width % kernels.panel
        self.weight = kernels.pack(tap_major(weight))
        self.bias = None if bias is None else pad(bias, (0, self.spare)).contiguous()

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        x = _checked(x, self.channels)
        rows, width = (x.shape[0] - self.taps) // self.stride + 1, self.width + self.spare
        if add is not None:
            add = _checked(pad(add, (0, self.spare)) if self.spare else add, width).view(rows, width)
        out = x.new_empty(rows, width)
        self.product(
            *(x.data_ptr(), self.stride * self.channels, rows, self.taps * self.channels),
            *(self.weight.data_ptr(), width, _address(self.bias), _address(add), width),
            *(self.activation, out.data_ptr()),
        )
        return out[:, : self.width] if self.spare else out


class _WinogradConv:
    """`stride` rows side by side make one wide row, over which the kernel has only 2 or 3 taps.

    Three taps at stride 2 split into two taps on the even rows and a plain product on the odd ones.
    """

    def __init__(
        self, kernels: NativeKernels, weight: Tensor, bias: Tensor | None, stride: int, activation: Activation
    ) -> None:
        self.library, self.stride, self.activation = kernels.library, stride, _ACTIVATIONS[activation]
        self.width, self.channels, self.taps = weight.shape
        self.bias = None if bias is None else bias.contiguous()
        self.odd: Tensor | None = None
        if self.taps % stride:
            self.odd = kernels.pack(weight[:, :, 1].T)
            wide = tap_major(weight[:, :, ::2]).chunk(2)
        else:
            wide = tap_major(weight).chunk(self.taps // stride)
        self.wide_taps, self.depth = len(wide), len(wide[0])
        self.group = 5 - self.wide_taps
        even = wide[0] + wide[2] if self.wide_taps == 3 else wide[0]
        points = (wide[0], (even + wide[1]) / 2, (even - wide[1]) / 2, wide[-1])
        self.weight = torch.stack([kernels.pack(point) for point in points])

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        x = _checked(x, self.channels)
        rows, step = (x.shape[0] - self.taps) // self.stride + 1, self.stride * self.channels
        groups, rest = divmod(rows, self.group)
        if rest:
            raise ValueError(f"{rows} rows are not whole groups of {self.group}")
        if add is not None:
            add = _checked(add, self.width).view(rows, self.width)
        if self.odd is not None:
            carried, add = add, x.new_empty(rows, self.width)
            self.library.product(
                *(x[1:].data_ptr(), step, rows, self.channels, self.odd.data_ptr(), self.width),
                *(None, _address(carried), self.width, 0, add.data_ptr()),
            )
        out, scratch = x.new_empty(rows, self.width), x.new_empty(groups * (self.depth + 4 * self.width))
        self.library.winograd(
            *(x.data_ptr(), step, groups, self.wide_taps, self.depth, self.weight.data_ptr(), self.width),
            *(_address(self.bias), _address(add), self.activation, out.data_ptr(), scratch.data_ptr()),
        )
        return out
