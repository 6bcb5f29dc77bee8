"""Keeping Python's cycle collector away from objects that will all live on."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Pause the collector for work that makes very many objects, which it would go over repeatedly."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Speed up the import of torch. Only a command may use this: what exists after it is never collected."""
    first = "torch" not in sys.modules
    with no_collection():
        yield
        if first:
            gc.freeze()
