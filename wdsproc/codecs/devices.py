"""The choice of the device on which the codecs run, and the copies to that device and back."""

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

# These are the words of torch's own allocator, of cuBLAS and cuDNN 8, of cuDNN 9, and of CUDA itself.
# All of them come as a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGE = re.compile("can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED|out of memory")

# These are the parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def choose_device(name: str | None) -> torch.device:
    """Return the device that `--device` names, and start CUDA if the device is a GPU.

    "cuda" without an index is the local rank's GPU. So is None, unless the machine has no GPU.
    """
    try:
        if name:
            device = torch.device(name)
        elif cuda.device_count():
            device = torch.device("cuda")
        else:
            device = torch.device("cpu")
    except RuntimeError as error:
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"--device {name}: use cpu, cuda or cuda:N")

    gpu_count = cuda.device_count()
    if (device.index or 0) >= gpu_count:
        raise UsageError(f"--device {name}: torch sees {gpu_count} GPUs here")
    _start_cuda(gpu_count)
    if device.index is None:
        return torch.device("cuda", local_rank() % gpu_count)
    return device


def _start_cuda(gpu_count: int) -> None:
    """Start CUDA, or raise UsageError.

    torch counts GPUs without starting CUDA, so it may count GPUs that it cannot use. The CPU is no
    fallback then, because a job that was meant for GPUs would run there for months.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Before it raises, torch warns of the same cause.
            cuda.init()
    except (RuntimeError, cuda.DeferredCudaCallError) as error:
        raise UsageError(
            f"this machine has {count(gpu_count, 'GPU')}, but CUDA does not start ({first_line(error)}): "
            "mend the driver or install a torch that fits it, or pass --device cpu"
        ) from error


def describe_device(device: torch.device) -> str:
    """Name the device for a person, with the GPU's model or the CPU's instruction set."""
    if device.type == "cuda":
        return f"{device} ({cuda.get_device_name(device)})"
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})"


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array of any shape to the device, without making the host wait for the device."""
    tensor = torch.as_tensor(array)
    if device.type != "cuda":
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.copy_(tensor)
    return pinned.to(device, non_blocking=True)


def memory_for_upload(samples: int, device: torch.device) -> Tensor:
    """Return float32 `[samples]` that the device can read without the host's help.

    For a GPU this is pinned memory, which torch reuses.
    """
    return torch.empty(samples, dtype=torch.float32, pin_memory=device.type == "cuda")


def copy_for_upload(samples: np.ndarray, device: torch.device) -> Tensor:
    """Copy `[samples]` into `memory_for_upload`.

    numpy makes the copy. torch would share the work among all its threads, which then spin until the
    next copy.
    """
    copy = memory_for_upload(len(samples), device)
    np.copyto(copy.numpy(), samples)
    return copy


def download(tensor: Tensor) -> np.ndarray:
    """Bring a tensor of any shape to the host.

    From a GPU it is copied into pinned memory, which torch reuses, and the thread sleeps until the GPU has
    caught up.
    """
    if tensor.device.type == "cpu":
        return tensor.numpy()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.copy_(tensor, non_blocking=True)
    copy_done = cuda.Event(blocking=True)
    copy_done.record(cuda.current_stream(tensor.device))
    copy_done.synchronize()
    return pinned.numpy()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return _OUT_OF_MEMORY_MESSAGE.search(str(error)) is not None


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks of a tile's size, as mapping and faulting in each one anew is slow."""
    with contextlib.suppress(OSError, AttributeError):  # Other C libraries have no `mallopt`.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)
