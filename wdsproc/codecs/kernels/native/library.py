"""Finds and loads the build of `native.c` that this CPU can run, and calls its functions."""

import ctypes
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch

from wdsproc.codecs.kernels.native.memory import empty_floats

ACTIVATION_CODES = {"identity": 0, "elu": 1, "gelu": 2}
"""The numbers that the enum in vectors.h gives the activations."""
_REVISION = 5
"""What `revision` in native.c must return. Both are raised whenever the C functions' arguments change."""
_ARGUMENT_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64}  # a pointer, and a number
_SIGNATURES = {
    "activate": "pnnp",
    "convolve": "ppnppp",
    "residual": "ppnpp",
    "channelwise": "ppnp",
    "unit": "ppnpp",
    "lstm": "ppnpnpnpp",
    "attend": "pnnnnpnnpp",
    "smooth_snake": "pppnp",
}


@cache
def find_library() -> ctypes.CDLL | None:
    """Load the build for this CPU's vector instructions, or return None if no usable build is installed."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability not in ("avx2", "avx512"):
        return None
    spec = find_spec(f"{__package__}._native_{capability}")
    if not spec or not spec.origin:
        return None
    return open_library(spec.origin)


def open_library(path: str) -> ctypes.CDLL | None:
    """Load a build, and declare its functions' arguments.

    Warn and return None for a build of other sources, which a checkout keeps after `git pull`. Calling such
    a build would crash.
    """
    library = ctypes.CDLL(path)
    if not hasattr(library, "revision") or library.revision() != _REVISION:
        message = f"{path} is out of date, so torch's slower kernels are used: install wdsproc again"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes = [_ARGUMENT_TYPES[letter] for letter in signature]
        function.restype = ctypes.c_int64
    return library


def call_with_scratch(function: Callable[..., int], *arguments: object) -> None:
    """Call a C function whose last argument is scratch space.

    Given a null pointer there, the function only returns how many floats it needs. torch allocates them, so
    that running out of memory raises an exception.
    """
    scratch_floats = function(*arguments, None)
    scratch = empty_floats(scratch_floats)
    function(*arguments, scratch.data_ptr())
