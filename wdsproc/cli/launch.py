"""Starting a rank for each GPU with torch's own launcher, so that one plain command uses a whole machine."""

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
from wdsproc.runtime.store_connection import host_store

_HOST = "127.0.0.1"


def count_ranks_to_launch(arguments: Namespace) -> int:
    """Return the number of GPUs, or 1 if this process is to do the work itself."""
    rank = find_rank(arguments.rank, arguments.world_size)
    # A lone task of srun may have several GPUs. Any other launcher has chosen the number of ranks already.
    if rank.world_size > 1 or rank.launcher not in ("none", "srun"):
        return 1
    has_single_input = bool(arguments.name)
    has_single_device = arguments.device not in (None, "cuda")
    if has_single_input or has_single_device or arguments.dry_run:
        return 1
    return torch.cuda.device_count()


def launch(argv: Sequence[str], ranks: int) -> int:
    """Run the command `argv` in this many ranks, and return the highest of their exit statuses.

    A rank that fails hands back its error, so the command ends as a single process would.
    """
    from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun does the same. The cores are for the workers.
    try:
        # Port 0 takes any free port. The launcher shares a multi-tenant store, rather than open its own.
        store = host_store(_HOST, 0, multi_tenant=True)
    except (RuntimeError, OSError) as error:
        raise WdsprocError(
            f"cannot open a store on {_HOST} for {ranks} ranks ({first_line(error)}): "
            "start one command for each GPU, with --device cuda:N, --rank and --world-size"
        ) from error
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="static",
        rdzv_endpoint=f"{_HOST}:{store.port}",
        rdzv_configs={"rank": 0},
        local_addr=_HOST,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(os.devnull),  # The default would leave a temporary folder behind.
    )
    error_receiver, error_sender = multiprocessing.Pipe(duplex=False)
    logging.disable(logging.ERROR)  # torch would add a page about each failure.
    try:
        status_by_rank = elastic_launch(config, _run_rank)(list(argv), error_sender)
        return max(status_by_rank.values())
    except SignalException as error:
        raise Stopped(error.sigval) from None
    except ChildFailedError as error:
        if error_receiver.poll():
            raise error_receiver.recv() from None
        rank, failure = error.get_first_failure()
        ending = _describe_ending(failure.exitcode)
        message = f"rank {rank} {ending}; finished shards are kept, so run the command again"
        raise WdsprocError(message) from None
    finally:
        logging.disable(logging.NOTSET)


def _describe_ending(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"ended with status {exit_code}"


def _run_rank(argv: list[str], error_sender: Connection) -> int:
    """Run the command in one rank's process, and return its exit status.

    A rank that fails sends its error to the launcher and exits, which makes the launcher stop the others.
    """
    from wdsproc.cli.main import execute

    status = 1
    try:
        with stop_on_signals():
            return execute(argv, Namespace())
    except Stopped as stop:
        status = stop.exit_code
    except WouldLoseWork as error:
        error_sender.send(error)
    except WdsprocError as error:
        # The launcher needs only the message, and a class that has the right exit status.
        error_class = UsageError if error.exit_code == UsageError.exit_code else WdsprocError
        error_sender.send(error_class(str(error)))
    except Exception:
        traceback.print_exc()
    os._exit(status)
