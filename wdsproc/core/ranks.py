"""Who this process is among those that share a job."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from wdsproc.core.errors import UsageError


@dataclass(frozen=True)
class Rank:
    """This process is number `index` of the `world_size` that share a job."""

    index: int = 0
    world_size: int = 1
    launcher: str = "none"  # or "torchrun", "srun", "manual"


def find_rank(rank: int | None = None, world_size: int | None = None) -> Rank:
    """Take the rank from `--rank` and `--world-size`, else from torchrun's variables, else from srun's."""
    env = os.environ
    if (rank is None) != (world_size is None):
        raise UsageError("give --rank and --world-size together")
    if rank is not None and world_size is not None:
        if under_torchrun() and _number("WORLD_SIZE") > 1:
            raise UsageError("torchrun sets the rank itself: leave out --rank and --world-size")
        found = Rank(rank, world_size, "manual")
    elif "RANK" in env and "WORLD_SIZE" in env:
        launcher = "torchrun" if under_torchrun() else "manual"
        found = Rank(_number("RANK"), _number("WORLD_SIZE"), launcher)
    elif _is_srun_task():
        found = Rank(_number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS"), "srun")
    else:
        found = Rank()
    if not 0 <= found.index < found.world_size:
        raise UsageError(
            f"rank {found.index} is not in a world of {found.world_size}: ranks start at 0, "
            "so subtract the first id of a job array"
        )
    return found


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def local_rank() -> int:
    """Return this rank's number among those on its machine."""
    return _number("LOCAL_RANK", _number("SLURM_LOCALID"))


def cores_per_rank() -> int:
    """Divide the cores that this process may use among the ranks on its machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // _number("LOCAL_WORLD_SIZE", 1))


def _is_srun_task() -> bool:
    """Tell whether the other tasks of the step run this command too.

    The shell of `srun --pty` has the variables of task 0, and so has a batch script that was submitted from
    any step. A plain srun from that shell inherits SLURM_PTY_PORT in turn. So the task's process must tell.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ:  # a batch script has SLURM_NTASKS, but is one process
        return False
    if _number("SLURM_PROCID"):
        return True
    task = Path(f"/proc/{_number('SLURM_TASK_PID')}")
    terminal = "SLURM_PTY_PORT" in os.environ
    with contextlib.suppress(OSError):
        if terminal:  # only a plain step's input is a pipe
            return (task / "fd/0").is_fifo()
        after_name = (task / "stat").read_bytes().rpartition(b")")[2]  # the state, the parent, and so on
        parent = int(after_name.split()[1])
        return b".batch]" not in Path(f"/proc/{parent}/cmdline").read_bytes()  # slurmstepd: [JOB.batch]
    return not terminal


def _number(variable: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError as error:
        raise UsageError(f"{variable}={os.environ[variable]!r} is not a number") from error
