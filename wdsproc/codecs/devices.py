"""Where the arithmetic runs, and copies to there and back."""

import contextlib
import ctypes
import re
import warnings

import numpy as np
import torch
from torch import Tensor, cuda

from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.ranks import local_rank
from wdsproc.core.text import count

# torch's own allocator, cuBLAS and cuDNN 8, cuDNN 9, and CUDA itself.
_NO_MEMORY = re.compile("can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED|out of memory")


def choose(name: str | None) -> torch.device:
    """The named device; without a name or an index, the local rank's GPU."""
    try:
        device = torch.device(name or ("cuda" if cuda.device_count() else "cpu"))
    except RuntimeError as error:
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N")
    gpus = cuda.device_count()
    if (device.index or 0) >= gpus:
        raise UsageError(f"--device {name}: torch sees {gpus} GPUs here")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the same cause first
            cuda.init()
    except (RuntimeError, cuda.DeferredCudaCallError) as error:
        # torch counts GPUs without starting CUDA. Left to the CPU, a job for them would run for months.
        raise UsageError(
            f"this machine has {count(gpus, 'GPU')}, but CUDA does not start ({first_line(error)}): "
            "mend the driver or install a torch that fits it, or pass --device cpu"
        ) from error
    return device if device.index is not None else torch.device("cuda", local_rank() % gpus)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def memory_for_upload(samples: int, device: torch.device) -> Tensor:
    """Return float32 memory that the device can read without the host's help. torch reuses such memory."""
    return torch.empty(samples, dtype=torch.float32, pin_memory=device.type == "cuda")


def copy_for_upload(samples: np.ndarray, device: torch.device) -> Tensor:
    """Copy the samples into `memory_for_upload`.

    numpy makes the copy. torch would share it among all its threads, which then spin until the next one.
    """
    copy = memory_for_upload(len(samples), device)
    np.copyto(copy.numpy(), samples)
    return copy


def download(tensor: Tensor) -> np.ndarray:
    """Into pinned memory, which torch reuses. The thread sleeps until the device has caught up."""
    if tensor.device.type == "cpu":
        return tensor.numpy()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
    copied = cuda.Event(blocking=True)
    copied.record(cuda.current_stream(tensor.device))
    copied.synchronize()
    return pinned.numpy()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or bool(_NO_MEMORY.search(str(error)))


def keep_freed_memory() -> None:
    """Have glibc reuse tile-sized blocks. Mapping and faulting in each one anew is slow."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 128 << 20)
        mallopt(top_pad, 64 << 20)
