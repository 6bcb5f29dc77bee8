"""The Triton kernels that a GPU gets only if the trial finds them right, and faster than the plain ones."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from wdsproc.core.errors import UsageError

DESIGNS = (
    "narrow_blocks",
    "first_stage",
    "paired_products",
    "depthwise_units",
    "wide_products",
    "split_attention",
    "best_scores",
)
"""In the order in which the trial tries them. `first_stage` builds on `narrow_blocks`."""
_VARIABLE = "WDSPROC_DESIGNS"
_tried: ContextVar[Sequence[str] | None] = ContextVar("tried", default=None)


@contextmanager
def trying(designs: Sequence[str]) -> Iterator[None]:
    """Have the codecs that are loaded inside use these designs."""
    token = _tried.set(designs)
    try:
        yield
    finally:
        _tried.reset(token)


def forced_designs() -> Sequence[str] | None:
    """Return those that are being tried or that the environment names, or None if the trial is to choose."""
    if _tried.get() is not None or _VARIABLE not in os.environ:
        return _tried.get()
    names = os.environ[_VARIABLE].replace(",", " ").split()
    for name in names:
        if name not in DESIGNS:
            raise UsageError(f"{_VARIABLE} names {name}, which is none of {', '.join(DESIGNS)}")
    return names
