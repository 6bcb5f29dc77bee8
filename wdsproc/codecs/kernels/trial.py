"""Whether Triton's kernels can be trusted here, as found by a child process and then remembered.

An illegal access spoils a process's whole CUDA context, and a compiler can crash or hang. So the job never
imports Triton before a child has come through.
"""

import ctypes
import fcntl
import hashlib
import json
import os
import shutil
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path

import torch

from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import local_rank
from wdsproc.storage.children import Child
from wdsproc.storage.scratch import cache_home

PASSED = "passed"
FAULTS = ("gave no answer", "crashed", "failed")
"""How a verdict begins if the kernels did not run to their end."""
_STALL_SECONDS = 240  # the child's longest step is compiling, on a node whose cores may be busy
_FAILURE_SECONDS = 24 * 3600  # a busy GPU can fail a trial, and that must not slow every later job
_TRITONS = ("triton", "pytorch-triton")  # the second comes with torch's nightly builds
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from wdsproc.codecs.kernels.contest import hold_contest; hold_contest(sys.argv[1])"
)


def passes(settings: CodecSettings) -> bool:
    name, found = _name(settings.device), verdict_on(settings)
    if found != PASSED and (local_rank() == 0 or name != _name("cuda:0")):
        notice(
            f"{settings.name} runs on torch's kernels, since in a trial on {name} Triton's {found}; "
            f"delete {_path(settings)} to try again"
        )
    return found == PASSED


def verdict_on(settings: CodecSettings) -> str:
    """One rank holds the trial while the others that have such a GPU wait for its verdict."""
    path, verdict = _path(settings), ""
    with ExitStack() as stack:
        with suppress(OSError):  # without a cache, each process holds its own trial
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        with suppress(OSError):
            verdict = path.read_text(errors="replace")
            if verdict != PASSED and time.time() - path.stat().st_mtime > _FAILURE_SECONDS:
                verdict = ""
        if not verdict:
            verdict = _hold(settings)
            with suppress(OSError):
                path.write_text(verdict, errors="replace")
    return verdict


def _path(settings: CodecSettings) -> Path:
    return cache_home() / "trials" / _key(settings)


def _hold(settings: CodecSettings) -> str:
    """The child writes an empty line after each step, and last of all its verdict."""
    command = [sys.executable, "-c", _CHILD, json.dumps(asdict(settings), default=str), *map(str, sys.path)]
    try:
        with closing(Child(command, _STALL_SECONDS)) as child:
            said = b"".join(iter(lambda: child.read(1 << 16), b""))
            status, errors = child.wait()
    except TransferError as error:
        return f"gave no answer ({error})"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    verdict = said.decode(errors="replace").strip()
    return verdict if verdict and not status else f"failed ({errors[-200:]})"


def _key(settings: CodecSettings) -> str:
    """All that a verdict depends on. Triton builds its launcher with the C compiler and Python's headers."""
    facts = (
        _name(settings.device),
        _driver_version(),
        (torch.__version__, [each.version for name in _TRITONS for each in distributions(name=name)]),
        (sys.version, sys.base_prefix, os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")),
        sorted(item for item in os.environ.items() if item[0].startswith("TRITON_")),
        replace(settings, device=None),
        [source.read_bytes() for source in sorted(Path(__file__).parent.parent.rglob("*.py"))],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _name(device: str | None) -> str:
    return "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)


def _driver_version() -> bytes:
    text = ctypes.create_string_buffer(80)
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        library.nvmlInit_v2()
        library.nvmlSystemGetDriverVersion(text, len(text))
    return text.value
