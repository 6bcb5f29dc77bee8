import os
import subprocess

import psutil
import pytest

from wdsproc.core.errors import UsageError
from wdsproc.core.ranks import Rank, find_rank, local_rank

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
STEP = {"SLURM_PROCID": "3", "SLURM_NTASKS": "9", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "2"}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr("os.environ", dict(variables))


@pytest.mark.parametrize(
    ("variables", "flags", "rank", "local"),
    [
        ({}, (), Rank(0, 1, "none"), 0),
        (TORCHRUN, (), Rank(5, 8, "torchrun"), 1),
        (BATCH, (), Rank(0, 1, "none"), 0),
        (STEP, (), Rank(3, 4, "srun"), 2),
        (STEP | {"SLURM_PTY_PORT": "40115"}, (), Rank(3, 4, "srun"), 2),
        (STEP | TORCHRUN, (), Rank(5, 8, "torchrun"), 1),
        ({"RANK": "1", "WORLD_SIZE": "2"}, (), Rank(1, 2, "manual"), 0),
        (STEP, (6, 7), Rank(6, 7, "manual"), 2),
    ],
    ids=[
        "alone",
        "torchrun",
        "sbatch without srun",
        "srun",
        "srun in salloc",
        "srun torchrun",
        "variables",
        "job array",
    ],
)
def test_who_this_rank_is(environment, variables, flags, rank, local):
    environment(variables)
    assert (find_rank(*flags), local_rank()) == (rank, local)


@pytest.fixture
def task():
    """Starts a process as slurmstepd does, under that title, and gives its id."""
    daemons, terminal = [], os.openpty()

    def start(step, stdin):
        stdin = {"terminal": terminal[1], "pipe": subprocess.PIPE, "nothing": subprocess.DEVNULL}[stdin]
        words = [f"slurmstepd: [7.{step}]", "-c", "sh -c 'echo $$; exec sleep 600'; true"]
        daemons.append(psutil.Popen(words, executable="/bin/sh", stdin=stdin, stdout=subprocess.PIPE))
        return daemons[-1].stdout.readline().decode().strip()

    yield start
    for daemon in daemons:
        daemon.children()[0].kill()
        daemon.communicate()
    os.close(terminal[0]), os.close(terminal[1])


# What Slurm 22.05 gives task 0. Each has SLURM_STEP_NUM_TASKS=4, its own or inherited.
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="Slurm's nodes run Linux")
@pytest.mark.parametrize(
    ("pty_port", "step", "stdin", "world_size"),
    [
        pytest.param(False, "0", "pipe", 4, id="srun"),
        pytest.param(True, "0", "terminal", 1, id="the shell of srun --pty"),
        pytest.param(True, "1", "pipe", 4, id="srun from that shell, or from salloc's"),
        pytest.param(True, "batch", "nothing", 1, id="sbatch from that shell"),
        pytest.param(False, "batch", "nothing", 1, id="sbatch from a plain step"),
        pytest.param(True, None, None, 1, id="a shell that a container hides"),
        pytest.param(False, None, None, 4, id="a task that a container hides"),
    ],
)
def test_only_tasks_that_all_run_the_command_are_ranks(environment, task, pty_port, step, stdin, world_size):
    first = STEP | {"SLURM_PROCID": "0", "SLURM_TASK_PID": task(step, stdin) if step else "99999999"}
    environment(first | ({"SLURM_PTY_PORT": "40115"} if pty_port else {}))
    assert find_rank() == Rank(0, world_size, "srun" if world_size > 1 else "none")


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({}, (1, None), "together"),
        ({}, (4, 4), "subtract the first id"),
        ({}, (-1, 4), "ranks start at 0"),
        (TORCHRUN, (0, 2), "torchrun sets the rank itself"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, (), "RANK='one' is not a number"),
    ],
)
def test_a_rank_that_cannot_be_is_refused(environment, variables, flags, message):
    environment(variables)
    with pytest.raises(UsageError, match=message):
        find_rank(*flags)
