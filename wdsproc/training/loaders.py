"""Finding out which loader is calling the reader, as none tells a dataset.

Accelerate, and with it transformers' Trainer, divides a prepared loader between ranks itself: it reads all
of it on rank 0 and sends out slices, or reads all of it on every rank and keeps a share. A loader that was
never prepared does neither, even under Accelerate. So the only sure sign is who calls, which a forked worker
still has on its stack.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from wdsproc.core.errors import UsageError

_MODULES = ("accelerate.data_loader", "torch.utils.data.dataloader", "torchdata.stateful_dataloader")


class Caller(NamedTuple):
    """`batch` is how many items in a row it makes into one batch, or into one for each rank."""

    batch: int = 1
    divides: bool = False
    dispatches: bool = False


def calling_loader() -> Caller | None:
    frame: FrameType | None = sys._getframe()
    found = None
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith(_MODULES):
            continue
        caller: Any = frame.f_locals.get("self")
        kinds = {kind.__name__ for kind in type(caller).__mro__}
        if "IterableDatasetShard" in kinds:
            if not caller.batch_size:
                raise UsageError(
                    "Accelerate must make the batches: give batch_size to the loader, not to load"
                )
            return Caller(caller.batch_size * (1 if caller.split_batches else caller.num_processes), True)
        if "DataLoaderDispatcher" in kinds:
            return Caller(getattr(vars(caller).get("base_dataloader"), "batch_size", None) or 1, True, True)
        if not found and issubclass(type(caller), DataLoader):
            found = Caller(caller.batch_size or 1)
    return found
