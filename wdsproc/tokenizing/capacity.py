"""How much of the host's cores and memory a rank takes to feed its GPU."""

import contextlib
import os
from pathlib import Path

from wdsproc.core.ranks import cores_per_rank

_WORKER_BYTES = 768 << 20  # This holds two windows at 48 kHz, the worker's own pages and two `aws` processes.
_WORKERS_SHARE_OF_MEMORY = 0.5
# Three pools are pinned at once, and torch may round each window up to twice its size.
_POOL_SHARE_OF_MEMORY = 1 / 16
_MAX_POOL_BYTES = 2 << 30  # This is 11,000 s at 48 kHz.
_RANK_CORES = 2  # The rank's own process needs these.
_MAX_WORKERS = 64  # These decode more than a GPU can encode, and a kill loses an open shard for each worker.
# The file with a cgroup's limit, by the name of its controller. Version 2 of cgroups has no such names.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def workers_for_gpu(gpus: int) -> int:
    """Return a worker for each core that the rank can spare, as far as its part of the memory goes."""
    spare_cores = cores_per_rank() - _RANK_CORES
    fitting_in_memory = int(_memory_per_rank(gpus) * _WORKERS_SHARE_OF_MEMORY // _WORKER_BYTES)
    return max(1, min(spare_cores, fitting_in_memory, _MAX_WORKERS))


def max_pool_bytes(gpus: int) -> float:
    """Return how many bytes of windows may wait to be encoded together."""
    return min(_MAX_POOL_BYTES, _memory_per_rank(gpus) * _POOL_SHARE_OF_MEMORY)


def usable_memory(root: Path = Path("/")) -> int:
    """Return the machine's bytes of memory, or the limit of a container or a SLURM job if that is lower.

    Such a limit may be set at any level of the process's cgroup. `root` is where `proc` and `sys` lie.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller not in _LIMIT_FILES:
                continue
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                limit_file = root / "sys/fs/cgroup" / controller / level / _LIMIT_FILES[controller]
                with contextlib.suppress(OSError, ValueError):  # Without a limit, the file says "max".
                    limits.append(int(limit_file.read_text()))
    return min(limits)


def _memory_per_rank(gpus: int) -> float:
    """Divide the memory among the ranks on this machine.

    Under srun or in a job array, nothing tells how many ranks a machine has. There may be one for each GPU.
    """
    ranks = max(gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return usable_memory() / ranks
