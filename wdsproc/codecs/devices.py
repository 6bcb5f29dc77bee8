"""Where the arithmetic runs, and how precisely."""

import contextlib
import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor, cuda

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import local_rank


def choose(name: str | None) -> torch.device:
    """The named device; without a name or an index, the local rank's GPU."""
    try:
        device = torch.device(name or ("cuda" if cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N")
    gpus = cuda.device_count()
    if (device.index or 0) >= gpus:
        raise UsageError(f"--device {name}: torch sees {gpus} GPUs here")
    return device if device.index is not None else torch.device("cuda", local_rank() % gpus)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def set_precision(precision: str, device: torch.device) -> None:
    """cuDNN uses TF32 unless told not to, which changes codes. The switches are process-wide."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
    elif precision == "tf32":
        raise UsageError("--precision tf32 needs a GPU")


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(array)
    if device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "ALLOC_FAILED", "out of memory")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(s in str(error) for s in signs)


def keep_freed_memory() -> None:
    """Have glibc reuse tile-sized blocks. Mapping and faulting in each one anew is slow."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
        mallopt(top_pad, 64 << 20)
