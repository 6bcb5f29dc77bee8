"""How much of the host's cores and memory a rank takes to feed its GPU."""

import contextlib
import os
from pathlib import Path

from wdsproc.core.ranks import cores_per_rank

_WORKER_BYTES = 768 << 20  # two windows at 48 kHz, its own pages, and two `aws` processes
_SHARE_OF_MEMORY = 0.5
_POOL_SHARE = 1 / 16  # three pools are pinned at once, and torch may round each window up to twice its size
_POOL_BYTES = 2 << 30  # 11,000 s at 48 kHz
_RANK_CORES = 2
_MAX_WORKERS = 64  # they decode more than a GPU can encode, and a kill loses a shard for each


def workers_for_gpu(gpus: int) -> int:
    """All the cores that the rank can spare, as far as its part of the memory goes."""
    fit = int(_rank_memory(gpus) * _SHARE_OF_MEMORY // _WORKER_BYTES)
    return max(1, min(cores_per_rank() - _RANK_CORES, fit, _MAX_WORKERS))


def pool_bytes(gpus: int) -> float:
    """The most sound that waits to be encoded together."""
    return min(_POOL_BYTES, _rank_memory(gpus) * _POOL_SHARE)


def _rank_memory(gpus: int) -> float:
    """Under srun or in a job array, nothing tells how many ranks a machine has. There may be one a GPU."""
    return usable_memory() / max(gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's, or less where a container or a SLURM job has a limit, at any level of its cgroup."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: version 2, and version 1
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents) if controller in files else ():
                with contextlib.suppress(OSError, ValueError):  # without a limit, it holds "max"
                    sizes.append(
                        int((root / "sys/fs/cgroup" / controller / level / files[controller]).read_text())
                    )
    return min(sizes)
