"""Whether Triton's kernels can be trusted here, as found by a child process and then remembered.

An illegal access spoils a process's whole CUDA context, and a compiler can crash or hang. So the job never
imports Triton before a child has come through.

A verdict's first line is about the plain kernels. If they pass, a line follows for each design that fits.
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

from wdsproc.codecs.kernels.designs import DESIGNS
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import local_rank
from wdsproc.storage.children import ChildProcess
from wdsproc.storage.scratch import cache_home

PASSED = "passed"
KEPT = "kept"
FAULTS = ("gave no answer", "crashed", "failed")
"""How a verdict begins if the kernels did not run to their end."""
_STALL_SECONDS = 240  # the child's longest step is compiling, on a node whose cores may be busy
_FAILURE_SECONDS = 24 * 3600  # a busy GPU can fail a trial, and that must not slow every later job
_TRITONS = ("triton", "pytorch-triton")  # the second comes with torch's nightly builds
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from wdsproc.codecs.kernels.contest import hold_contest; hold_contest(sys.argv[1])"
)
_held_here: dict[Path, str] = {}  # for want of a cache


def passes(settings: CodecSettings) -> bool:
    name, found = _name(settings.device), verdict_on(settings)
    if not found.startswith(PASSED) and (local_rank() == 0 or name != _name("cuda:0")):
        notice(
            f"{settings.name} runs on torch's kernels, since in a trial on {name} Triton's {found}; "
            f"delete {_path(settings)} to try again"
        )
    return found.startswith(PASSED)


def kept_designs(settings: CodecSettings) -> list[str]:
    """List the designs that a trial has kept. This holds none."""
    path = _path(settings)
    verdict = _held_here.get(path, "")
    with suppress(OSError):
        verdict = verdict or path.read_text(errors="replace")
    return [name for name in DESIGNS if f"\n{name}: {KEPT}" in verdict]


def verdict_on(settings: CodecSettings) -> str:
    """One rank holds the trial while the others that have such a GPU wait for its verdict."""
    path, verdict = _path(settings), ""
    with ExitStack() as stack:
        with suppress(OSError):  # without a cache, each process holds its own trial
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        with suppress(OSError):
            verdict = path.read_text(errors="replace")
            if not verdict.startswith(PASSED) and time.time() - path.stat().st_mtime > _FAILURE_SECONDS:
                verdict = ""
        if not verdict:
            verdict = _held_here[path] = _hold(settings)
            with suppress(OSError):
                path.write_text(verdict, errors="replace")
    return verdict


def _path(settings: CodecSettings) -> Path:
    return cache_home() / "trials" / _key(settings)


def _hold(settings: CodecSettings) -> str:
    """The child writes an empty line after each step, and each line of its verdict as soon as it has it.

    So a design that ends the child costs only itself and those after it.
    """
    command = [sys.executable, "-c", _CHILD, json.dumps(asdict(settings), default=str), *map(str, sys.path)]
    said = bytearray()
    fault = _run_child(command, said)
    lines = [line for line in said.decode(errors="replace").splitlines() if line]
    if lines[:1] != [PASSED]:
        return fault or "".join(lines[:1]) or "failed (without a word)"
    if fault:
        lines.append(f"the next design {fault}")
    return "\n".join(lines)


def _run_child(command: list[str], said: bytearray) -> str | None:
    """Gather its output in `said`. Return how it ended, unless that was well."""
    try:
        with closing(ChildProcess(command, _STALL_SECONDS)) as child:
            for chunk in iter(lambda: child.read(1 << 16), b""):
                said += chunk
            status, errors = child.wait()
    except TransferError as error:
        return f"gave no answer ({error})"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"failed ({errors[-200:]})" if status else None


def _key(settings: CodecSettings) -> str:
    """All that a verdict depends on. Triton builds its launcher with the C compiler and Python's headers."""
    facts = (
        _name(settings.device),
        _driver_version(),
        (torch.__version__, [each.version for name in _TRITONS for each in distributions(name=name)]),
        (sys.version, sys.base_prefix, os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")),
        sorted(item for item in os.environ.items() if item[0].startswith("TRITON_")),
        replace(settings, device=None, kernels="auto"),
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
