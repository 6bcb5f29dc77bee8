"""How long a process waits for another that has gone silent."""

import contextlib
import os

from wdsproc.core.errors import UsageError

_MAX_PATIENCE_SECONDS = 1e6


def read_patience() -> float:
    """Return how many seconds of silence mean that a rank or the store is gone."""
    text = os.environ.get("WDSPROC_PATIENCE", "60")
    with contextlib.suppress(ValueError):
        seconds = float(text)
        if 0 < seconds < _MAX_PATIENCE_SECONDS:
            return seconds
    raise UsageError(f"WDSPROC_PATIENCE={text!r} is not a number of seconds above 0")
