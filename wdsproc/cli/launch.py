"""One plain command on a machine with several GPUs starts a rank for each, with torch's own launcher."""

import logging
import multiprocessing
import os
import signal
import traceback
import uuid
from argparse import Namespace
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from wdsproc.cli.signals import stop_on_signals
from wdsproc.core.errors import Stopped, UsageError, WdsprocError, WouldLoseWork, first_line
from wdsproc.core.ranks import find_rank
from wdsproc.runtime.link import host_store


def gpus_to_launch_on(arguments: Namespace) -> int:
    rank = find_rank(arguments.rank, arguments.world_size)
    launched = rank.world_size > 1 or rank.launcher not in ("none", "srun")
    single = arguments.name or arguments.dry_run or arguments.device not in (None, "cuda")
    return 1 if launched or single else torch.cuda.device_count()


def launch(argv: Sequence[str], ranks: int) -> int:
    """The ranks hand back their status or their error, so the command ends as a single process would."""
    from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as under torchrun: the cores are for the workers
    host = "127.0.0.1"
    try:
        store = host_store(host, 0, multi_tenant=True)  # the launcher then shares it rather than open its own
    except (RuntimeError, OSError) as error:
        raise WdsprocError(
            f"cannot open a store on {host} for {ranks} ranks ({first_line(error)}): "
            "start one command for each GPU, with --device cuda:N, --rank and --world-size"
        ) from error
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="static",
        rdzv_endpoint=f"{host}:{store.port}",
        rdzv_configs={"rank": 0},
        local_addr=host,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.devnull),  # or it leaves a temporary folder behind
    )
    errors, report = multiprocessing.Pipe(duplex=False)
    logging.disable(logging.ERROR)  # torch would add a page about each failure
    try:
        return max(elastic_launch(config, _run_rank)(list(argv), report).values())
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except ChildFailedError as error:
        if errors.poll():
            raise errors.recv() from None
        rank, failure = error.get_first_failure()
        status = failure.exitcode
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise WdsprocError(f"rank {rank} {how}; finished shards are kept, so run the command again") from None
    finally:
        logging.disable(logging.NOTSET)


def _run_rank(argv: list[str], report: Connection) -> int:
    """A rank that fails exits, which has the launcher stop the others."""
    from wdsproc.cli.main import execute

    status = 1
    try:
        with stop_on_signals():
            return execute(argv, Namespace())
    except Stopped as stop:
        status = stop.exit_code
    except WouldLoseWork as error:
        report.send(error)
    except WdsprocError as error:
        report.send((UsageError if error.exit_code == 2 else WdsprocError)(str(error)))
    except Exception:
        traceback.print_exc()
    os._exit(status)
