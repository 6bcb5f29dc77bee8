"""Find out which loader is calling a dataset of ours, as no loader tells its dataset.

Accelerate, and with it transformers' Trainer, divides a prepared loader between ranks itself: it reads all
of it on rank 0 and sends out slices, or reads all of it on every rank and keeps a share. A loader that was
never prepared does neither, even under Accelerate. So the only sure sign is who calls, which a forked worker
still has on its stack.

To miss that sign would lose data. So an Accelerate that lacks the classes we look for is an error.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

from wdsproc.core.errors import UsageError

_LOADER_PACKAGES = ("accelerate.", "torch.utils.data.", "torchdata.")


class Caller(NamedTuple):
    """What the reader must know of the loader that calls it.

    Attributes:
        batch: How many items in a row the loader makes into one batch, or into one batch for each rank.
        divides: Whether the loader divides the items between ranks itself.
        dispatches: Whether it does so by reading all items on rank 0.
    """

    batch: int = 1
    divides: bool = False
    dispatches: bool = False


def calling_loader() -> Caller | None:
    """Describe the loader that is on the stack, or return None if the reader is used without one."""
    sharding_class, dispatching_class = _accelerate_classes()
    innermost = None
    for caller in _loaders_on_stack():
        classes = type(caller).__mro__  # Accelerate's loaders override what `isinstance` asks.
        if sharding_class in classes:
            if not caller.batch_size:
                raise UsageError(
                    "Accelerate must make the batches: give batch_size to the loader, not to load"
                )
            batches = 1 if caller.split_batches else caller.num_processes
            return Caller(batch=caller.batch_size * batches, divides=True)
        if dispatching_class in classes:
            loader = vars(caller).get("base_dataloader")  # A dispatcher lacks this while it is being made.
            batch_size = getattr(loader, "batch_size", None)
            return Caller(batch=batch_size or 1, divides=True, dispatches=True)
        if innermost is None and DataLoader in classes:
            innermost = Caller(batch=caller.batch_size or 1)
    return innermost


def identify_worker() -> tuple[int, int]:
    """Return this worker's id and the number of workers. The training process counts as one of one."""
    worker = get_worker_info()
    if worker is None:
        return 0, 1
    return worker.id, worker.num_workers


def _accelerate_classes() -> tuple[type | None, type | None]:
    """Return Accelerate's two classes that divide a dataset, if the program has imported Accelerate."""
    if sys.modules.get("accelerate") is None:
        return None, None
    try:
        from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
    except ImportError as error:
        raise UsageError(
            f"wdsproc cannot tell how this version of Accelerate divides data between ranks ({error}): "
            "upgrade wdsproc, or install an earlier Accelerate"
        ) from error
    return IterableDatasetShard, DataLoaderDispatcher


def _loaders_on_stack() -> Iterator[Any]:
    """Yield the `self` of each running method of a loader's package, the innermost first."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_LOADER_PACKAGES):
            yield frame.f_locals.get("self")
        frame = frame.f_back
