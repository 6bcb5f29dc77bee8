"""The trial, which finds out whether Triton's kernels can be trusted on this machine.

An illegal access spoils a process's whole CUDA context, and a compiler can crash or hang. So the kernels
are tried in a child process, `trial_child.py`, and the job never imports Triton before a child has come
through. This module starts the child, and keeps its verdict in a file for other ranks and later jobs.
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

from wdsproc.codecs.kernels.verdict import PASSED, Fault, Verdict
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import TransferError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import local_rank
from wdsproc.storage.children import ChildProcess
from wdsproc.storage.scratch import get_cache_folder

_STALL_SECONDS = 240  # The child's longest step is compiling, on a node whose cores may be busy.
_FAILURE_EXPIRY_SECONDS = 24 * 3600  # A busy GPU can fail a trial, and that must not slow every later job.
_TRITON_PACKAGES = ("triton", "pytorch-triton")  # The second comes with torch's nightly builds.
_CHILD_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from wdsproc.codecs.kernels.trial_child import main; main(sys.argv[1])"
)
_own_verdicts: dict[Path, Verdict] = {}
"""The verdicts of this process's own trials, in case their files cannot be written."""


def passes(settings: CodecSettings) -> bool:
    """Tell whether the plain kernels pass the trial, and give the user a notice if they do not."""
    device_name = _device_name(settings.device)
    verdict = obtain_verdict(settings)
    if verdict.passed:
        return True
    # The first rank of a machine speaks for all ranks that have the same model of GPU.
    if local_rank() == 0 or device_name != _device_name("cuda:0"):
        notice(
            f"{settings.name} runs on torch's kernels, since in a trial on {device_name} "
            f"Triton's {verdict.text}; delete {_verdict_path(settings)} to try again"
        )
    return False


def read_kept_designs(settings: CodecSettings) -> list[str]:
    """List the designs that an earlier trial has kept, without running a trial."""
    path = _verdict_path(settings)
    if path in _own_verdicts:
        return _own_verdicts[path].kept_designs
    try:
        return Verdict(path.read_text(errors="replace")).kept_designs
    except OSError:
        return []


def obtain_verdict(settings: CodecSettings) -> Verdict:
    """Return the stored verdict, or run the trial and store its verdict.

    A lock lets one rank run the trial while the other ranks that have such a GPU wait for its verdict.
    """
    path = _verdict_path(settings)
    with ExitStack() as stack:
        with suppress(OSError):  # Without a cache folder, each process runs its own trial.
            path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context(path.with_suffix(".lock").open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        verdict = _read_unexpired_verdict(path)
        if not verdict.text:
            verdict = Verdict(_run_trial(settings))
            _own_verdicts[path] = verdict
            with suppress(OSError):
                path.write_text(verdict.text, errors="replace")
    return verdict


def _read_unexpired_verdict(path: Path) -> Verdict:
    """Read a stored verdict. Return an empty one if there is none, or if it is a failure that has expired."""
    verdict = Verdict("")
    with suppress(OSError):
        verdict = Verdict(path.read_text(errors="replace"))
        if not verdict.passed and time.time() - path.stat().st_mtime > _FAILURE_EXPIRY_SECONDS:
            return Verdict("")
    return verdict


def _run_trial(settings: CodecSettings) -> str:
    """Run the child, and return the text of the verdict.

    The child writes an empty line after each step, and each line of its verdict as soon as it has the line.
    So a design that ends the child costs only itself and the designs after it.
    """
    settings_json = json.dumps(asdict(settings), default=str)
    command = [sys.executable, "-c", _CHILD_SCRIPT, settings_json, *map(str, sys.path)]
    output = bytearray()
    bad_ending = _run_child(command, output)
    lines = [line for line in output.decode(errors="replace").splitlines() if line]

    if lines and lines[0] == PASSED:
        if bad_ending:
            lines.append(f"the next design {bad_ending}")
        return "\n".join(lines)
    if bad_ending:
        return bad_ending
    if lines:
        return lines[0]
    return Fault.FAILED.describe("without a word")


def _run_child(command: list[str], output: bytearray) -> str | None:
    """Run the command, and append what it prints to `output`. If it ends badly, describe the fault."""
    try:
        with closing(ChildProcess(command, _STALL_SECONDS)) as child:
            while chunk := child.read(1 << 16):
                output += chunk
            status, stderr = child.wait()
    except TransferError as error:
        return Fault.NO_ANSWER.describe(error)
    if status < 0:
        return Fault.CRASHED.describe(signal.strsignal(-status))
    if status > 0:
        return Fault.FAILED.describe(stderr[-200:])
    return None


def _verdict_path(settings: CodecSettings) -> Path:
    return get_cache_folder() / "trials" / _hash_conditions(settings)


def _hash_conditions(settings: CodecSettings) -> str:
    """Hash everything on which a verdict depends, so that any change leads to a new trial."""
    triton_versions = [package.version for name in _TRITON_PACKAGES for package in distributions(name=name)]
    # Triton builds its launcher with the C compiler and Python's headers.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    triton_variables = [(name, value) for name, value in os.environ.items() if name.startswith("TRITON_")]
    codecs_package = Path(__file__).parent.parent
    conditions = (
        _device_name(settings.device),
        _driver_version(),
        (torch.__version__, triton_versions),
        (sys.version, sys.base_prefix, compiler),
        sorted(triton_variables),
        replace(settings, device=None, kernels="auto"),
        [source.read_bytes() for source in sorted(codecs_package.rglob("*.py"))],
    )
    return hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]


def _device_name(device: str | None) -> str:
    if device == "cpu":
        return "the CPU"
    return torch.cuda.get_device_name(device)


def _driver_version() -> bytes:
    """Ask NVIDIA's management library for the driver's version, which is empty without that library."""
    version = ctypes.create_string_buffer(80)
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        library.nvmlInit_v2()
        library.nvmlSystemGetDriverVersion(version, len(version))
    return version.value
