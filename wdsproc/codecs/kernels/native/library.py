"""Loading the build of `native.c` that this CPU runs, and memory in the form that it reads."""

import ctypes
import math
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

ACTIVATION_CODES = {"identity": 0, "elu": 1, "gelu": 2}
LINE = 16  # floats in a cache line
_REVISION = 4
_SIGNATURES = {
    "activate": "pnnp",
    "convolve": "ppnppp",
    "residual": "ppnpp",
    "channelwise": "ppnp",
    "unit": "ppnpp",
    "lstm": "ppnpnpnpp",
    "attend": "pnnnnpp",
}


@cache
def installed_library() -> ctypes.CDLL | None:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    spec = find_spec(f"{__package__}._native_{capability}") if capability in ("avx2", "avx512") else None
    return open_library(spec.origin) if spec and spec.origin else None


def open_library(path: str) -> ctypes.CDLL | None:
    """None for a build of other sources, which a checkout keeps after `git pull`. Calling it would crash."""
    library = ctypes.CDLL(path)
    if not hasattr(library, "revision") or library.revision() != _REVISION:
        message = f"{path} is out of date, so torch's slower kernels are used: install wdsproc again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [ctypes.c_void_p if kind == "p" else ctypes.c_int64 for kind in signature]
        function.restype = ctypes.c_int64
    return library


def in_panels(library: ctypes.CDLL, *weights: Tensor) -> Tensor:
    """Each `[depth, width]` in the order that a product reads it, with zeros to fill the last vector."""
    (depth, width), panel, block = weights[0].shape, library.panel(), library.depth_block()
    missing = -width % library.lanes()
    packed = _on_huge_pages(len(weights), depth, width + missing)
    whole = (width + missing) // panel * panel
    for weight, plane in zip(weights, packed, strict=True):
        for rows, place in zip(weight.split(block), plane.split(block), strict=True):
            rows = pad(rows, (0, missing)) if missing else rows
            panels, rest = place.view(-1).tensor_split([whole * len(rows)])
            shape = (whole // panel, panel)
            panels.view(shape[0], len(rows), panel).copy_(rows[:, :whole].unflatten(1, shape).transpose(0, 1))
            rest.view_as(rows[:, whole:]).copy_(rows[:, whole:])
    return packed


def with_scratch(function: Callable[..., int], *arguments: object) -> None:
    """torch allocates the scratch space, so that running out of memory raises."""
    scratch = floats(function(*arguments, None))
    function(*arguments, scratch.data_ptr())


def floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _on_huge_pages(*shape: int) -> Tensor:
    """numpy asks for them, which spares page faults and TLB misses, but does not align to cache lines."""
    count = math.prod(shape)
    values = np.empty(count + LINE, np.float32)
    return torch.from_numpy(values[-values.ctypes.data % 64 // 4 :][:count]).view(shape)
