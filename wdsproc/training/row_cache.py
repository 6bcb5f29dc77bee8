"""The user's cache of what a reader with a template has worked out: samples' lengths, and packed rows."""

import hashlib
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from wdsproc.core.errors import WdsprocError
from wdsproc.core.version import VERSION
from wdsproc.storage.scratch import get_cache_folder, write_atomically


def row_cache_folder() -> Path:
    return get_cache_folder() / "rows"


def load_or_compute(key: bytes, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array that this release has cached under `key`, or else compute it and cache it."""
    name = hashlib.sha256(VERSION.encode() + key).hexdigest()[:32]
    path = row_cache_folder() / f"{name}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)

    array = compute()
    buffer = io.BytesIO()
    np.save(buffer, array)
    with suppress(WdsprocError):  # Without a cache, the reader is only slower to start.
        write_atomically(path, buffer.getvalue())
    return array
