"""Telling whether a process that left a record behind is still running."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

# Places among the fields of /proc/PID/stat that follow the command's name.
_STATE = 0
_START_TIME = 19


class ProcessId(Struct, frozen=True):
    """`machine` differs between hosts, boots and containers. `started` tells processes of one `pid` apart."""

    machine: str
    pid: int
    started: str


def own_process() -> ProcessId | None:
    """Identify this process. Return None on a system without Linux's /proc."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = boot + os.readlink("/proc/self/ns/pid")
        return ProcessId(machine=machine, pid=os.getpid(), started=_status(os.getpid())[_START_TIME])
    return None


def is_running(process: ProcessId | None) -> bool | None:
    """Return None if it cannot be told, as for a process on another machine."""
    own = own_process()
    if process is None or own is None or process.machine != own.machine:
        return None
    try:
        status = _status(process.pid)
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:
        return None
    return status[_START_TIME] == process.started and status[_STATE] != "Z"


def _status(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
