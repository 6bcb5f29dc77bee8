"""Keeping Python's cycle collector away from objects that will all live on."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """For work that makes very many objects and few cycles. The collector would go over them repeatedly."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """For a command, not for the library: whatever exists at the end is never collected."""
    first = "torch" not in sys.modules
    with no_collection():
        yield
        if first:
            gc.freeze()
