"""Finding out that Accelerate, and with it transformers' Trainer, divides the reader between ranks itself.

It tells a dataset nothing. It either reads all of it on rank 0 and sends out slices, or reads all of it on
every rank and keeps a share. A loader that was never prepared does neither, even under Accelerate. So the
only sure sign is who calls, which a forked worker still has on its stack.
"""

import sys
from types import FrameType
from typing import Any


def accelerates_stride() -> int | None:
    """If Accelerate is dividing: how many items in a row it makes into one loader batch, or into one for
    each rank. Workers that take so many in turn leave only one batch of an epoch short."""
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            caller: Any = frame.f_locals.get("self")
            kinds = {kind.__name__ for kind in type(caller).__mro__}
            if "IterableDatasetShard" in kinds:
                return (caller.batch_size or 1) * (1 if caller.split_batches else caller.num_processes)
            if "DataLoaderDispatcher" in kinds:
                return getattr(vars(caller).get("base_dataloader"), "batch_size", None) or 1
    return None
