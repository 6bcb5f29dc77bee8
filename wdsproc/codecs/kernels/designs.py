"""The names of the designs, which are the optional Triton kernels.

Each design replaces one or more of the plain kernels in the layers to which it applies. A GPU gets a design
only if the trial finds it right, and faster than the plain kernels.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from wdsproc.core.errors import UsageError

DESIGNS = (
    "narrow_blocks",  # triton/walk.py
    "first_stage",  # triton/walk.py; it builds on narrow_blocks
    "paired_products",  # triton/pair.py
    "depthwise_units",  # triton/unit.py
    "wide_products",  # triton/wide.py
    "split_attention",  # triton/split_attention.py
    "best_scores",  # triton/scores.py
)
"""The trial tries the designs in this order."""
_VARIABLE = "WDSPROC_DESIGNS"
_forced: ContextVar[Sequence[str] | None] = ContextVar("forced_designs", default=None)


@contextmanager
def force_designs(designs: Sequence[str]) -> Iterator[None]:
    """Make the codecs that are loaded inside the block use these designs."""
    token = _forced.set(designs)
    try:
        yield
    finally:
        _forced.reset(token)


def find_forced_designs() -> Sequence[str] | None:
    """Return the designs that `force_designs` or the environment names, or None if the trial is to choose."""
    forced = _forced.get()
    if forced is not None:
        return forced
    if _VARIABLE not in os.environ:
        return None
    names = os.environ[_VARIABLE].replace(",", " ").split()
    for name in names:
        if name not in DESIGNS:
            raise UsageError(f"{_VARIABLE} names {name}, which is none of {', '.join(DESIGNS)}")
    return names
