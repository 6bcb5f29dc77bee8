"""Which kernels a codec runs on."""

import os
from importlib.util import find_spec

import torch

from wdsproc.codecs.kernels import trial
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.designs import DESIGNS, forced_designs
from wdsproc.codecs.kernels.native.kernels import NativeKernels
from wdsproc.codecs.kernels.native.library import installed_library
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.notices import notice

_OLDEST_GPU = (8, 0)


def choose_kernels(settings: CodecSettings) -> Kernels:
    """Kernels that are asked for by name and cannot run are an error."""
    device, name = torch.device(settings.device or "cpu"), settings.kernels
    if name == "auto":
        name = _best(settings, device)
    elif obstacle := _obstacle(name, settings, device):
        raise UsageError(f"--kernels {name} {obstacle}")
    if name == "native" and (library := installed_library()):
        return NativeKernels(library)
    return _triton(settings, device) if name == "triton" else Kernels(device, settings.precision)


def _triton(settings: CodecSettings, device: torch.device) -> Kernels:
    """A verdict can outlast what Triton needs in order to compile, such as room for its cache."""
    designs = forced_designs()
    if designs is None:
        designs = DESIGNS if device.type == "cpu" else trial.kept_designs(settings)
    try:
        from wdsproc.codecs.kernels.triton.kernels import TritonKernels

        kernels = TritonKernels.on(device, settings.precision, designs)
        kernels.resample([torch.zeros(441, device=device)], [44100], 16000)
    except Exception as error:  # a compiler's faults come in many types
        cause = f"{type(error).__name__}: {first_line(error)}"
        if settings.kernels != "auto":
            raise UsageError(f"--kernels triton cannot launch a kernel here ({cause})") from error
        notice(f"{settings.name} runs on torch's kernels, since Triton's no longer launch here ({cause})")
        return Kernels(device, settings.precision)
    return kernels


def _best(settings: CodecSettings, device: torch.device) -> str:
    name = "triton" if device.type == "cuda" else "native"
    if os.environ.get("WDSPROC_KERNELS") == "torch" or _obstacle(name, settings, device):
        return "torch"
    return name if name == "native" or trial.passes(settings) else "torch"


def _obstacle(name: str, settings: CodecSettings, device: torch.device) -> str | None:
    """Triton is not imported here: whatever can go wrong in it is for the trial to meet first."""
    if name == "native":
        if device.type != "cpu" or settings.precision != "fp32":
            return "needs --device cpu and --precision fp32"
        if not installed_library():
            return "needs an x86 CPU with AVX2, and a C compiler when wdsproc is installed"
    if name == "triton":
        if not find_spec("triton"):
            return "needs the package triton, which comes with torch's CUDA builds for Linux"
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if device.type == "cpu":
            return None if interpreted else "needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU"
        if interpreted:
            return "needs --device cpu while TRITON_INTERPRET=1 is set"
        if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            return "needs an NVIDIA GPU of compute capability 8.0 or higher"
    return None
