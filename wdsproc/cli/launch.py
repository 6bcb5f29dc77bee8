"""One plain command on a machine with several GPUs starts a rank for each, with torch's own launcher."""

import os
import uuid
from argparse import Namespace
from collections.abc import Sequence

import torch

from wdsproc.core.errors import Stopped, WdsprocError
from wdsproc.core.ranks import cores_per_rank, find_rank


def gpus_to_launch_on(arguments: Namespace) -> int:
    launched = find_rank(arguments.rank, arguments.world_size).launcher != "none"
    single = arguments.name or arguments.dry_run or arguments.device not in (None, "cuda")
    return 1 if launched or single else torch.cuda.device_count()


def launch(argv: Sequence[str], ranks: int) -> int:
    """The ranks return their status rather than exit with it, so the command's own status is the true one."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores_per_rank() // ranks)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    try:
        return max(elastic_launch(config, _run_rank)(list(argv)).values())
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except ChildFailedError as error:
        raise WdsprocError(f"a rank died: {error.get_first_failure()[1].message}") from error


def _run_rank(argv: list[str]) -> int:
    from wdsproc.cli.main import run, stop_on_signals

    stop_on_signals()
    return run(argv)
