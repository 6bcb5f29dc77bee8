"""Chooses the kernels on which a codec runs, from `--kernels` and from what the machine can do."""

import os
from importlib.util import find_spec

import torch

from wdsproc.codecs.kernels import trial
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.designs import DESIGNS, find_forced_designs
from wdsproc.codecs.kernels.native.kernels import NativeKernels
from wdsproc.codecs.kernels.native.library import find_library
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.notices import notice

_MIN_COMPUTE_CAPABILITY = (8, 0)


def choose_kernels(settings: CodecSettings) -> Kernels:
    """Return the kernels that the settings name, or for "auto" the fastest that can run.

    Raise UsageError if kernels are asked for by name and cannot run.
    """
    device = torch.device(settings.device or "cpu")
    name = settings.kernels
    if name == "auto":
        name = _name_fastest(settings, device)
    else:
        obstacle = _find_obstacle(name, settings, device)
        if obstacle:
            raise UsageError(f"--kernels {name} {obstacle}")

    if name == "native":
        library = find_library()
        if library:
            return NativeKernels(library)
    if name == "triton":
        return _load_triton(settings, device)
    return Kernels(device, settings.precision)


def _load_triton(settings: CodecSettings, device: torch.device) -> Kernels:
    """Return Triton's kernels once one has launched. If none can, "auto" falls back on torch's.

    The test launch is needed because a trial's verdict can outlast what Triton needs in order to compile,
    such as room for its cache.
    """
    designs = find_forced_designs()
    if designs is None and device.type == "cpu":  # The interpreter takes all designs.
        designs = DESIGNS
    elif designs is None:
        designs = trial.read_kept_designs(settings)
    try:
        from wdsproc.codecs.kernels.triton.kernels import TritonKernels

        kernels = TritonKernels.for_device(device, settings.precision, designs)
        kernels.resample([torch.zeros(441, device=device)], rates=[44100], target=16000)
    except Exception as error:  # A compiler's faults come in many types.
        cause = f"{type(error).__name__}: {first_line(error)}"
        if settings.kernels != "auto":
            raise UsageError(f"--kernels triton cannot launch a kernel here ({cause})") from error
        notice(f"{settings.name} runs on torch's kernels, since Triton's no longer launch here ({cause})")
        return Kernels(device, settings.precision)
    return kernels


def _name_fastest(settings: CodecSettings, device: torch.device) -> str:
    """Return the name of the kernels that "auto" stands for. On a GPU, this may run the trial."""
    if os.environ.get("WDSPROC_KERNELS") == "torch":
        return "torch"
    name = "triton" if device.type == "cuda" else "native"
    if _find_obstacle(name, settings, device):
        return "torch"
    if name == "triton" and not trial.passes(settings):
        return "torch"
    return name


def _find_obstacle(name: str, settings: CodecSettings, device: torch.device) -> str | None:
    """Say what the named kernels need and lack here, or return None if they can run."""
    if name == "native":
        return _find_native_obstacle(settings, device)
    if name == "triton":
        return _find_triton_obstacle(device)
    return None


def _find_native_obstacle(settings: CodecSettings, device: torch.device) -> str | None:
    if device.type != "cpu" or settings.precision != "fp32":
        return "needs --device cpu and --precision fp32"
    if not find_library():
        return "needs an x86 CPU with AVX2, and a C compiler when wdsproc is installed"
    return None


def _find_triton_obstacle(device: torch.device) -> str | None:
    """Check without importing Triton, so that the trial's child is the first to meet any fault in it."""
    if not find_spec("triton"):
        return "needs the package triton, which comes with torch's CUDA builds for Linux"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cpu":
        if interpreted:
            return None
        return "needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU"
    if interpreted:
        return "needs --device cpu while TRITON_INTERPRET=1 is set"
    if torch.version.hip or torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return "needs an NVIDIA GPU of compute capability 8.0 or higher"
    return None
