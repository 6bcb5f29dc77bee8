"""The reading of a checkpoint that is too large to be in memory twice."""

import ctypes
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, respell_weight_norm
from wdsproc.codecs.weights import read_tensors

_RELEASE_AFTER_BYTES = 128 << 20


class LargeCheckpoint(Checkpoint):
    """A `Checkpoint` that gives back the memory of the tensors that have been taken.

    Safetensors are mapped, and each page that has been read counts as the process's memory until the whole
    mapping is closed. So the file is mapped afresh now and then.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._taken_bytes = 0

    def take(self, key: str, *shape: int) -> Tensor:
        tensor = super().take(key, *shape)
        self._taken_bytes += tensor.nbytes
        if self._taken_bytes > _RELEASE_AFTER_BYTES:
            self._taken_bytes = 0
            self._map_afresh()
            _return_freed_memory()
        return tensor

    def finish(self, unused: str) -> None:
        super().finish(unused)
        _return_freed_memory()

    def _map_afresh(self) -> None:
        """Replace the remaining tensors by those of a new mapping, so that the old one is closed."""
        if ".safetensors" not in self.path.name:  # Pickled tensors are not mapped, and are freed one by one.
            return
        for stored_key, unread in read_tensors(self.path).items():
            key = respell_weight_norm(stored_key)
            if key in self._remaining:
                self._remaining[key] = unread


def _return_freed_memory() -> None:
    """Have glibc give up the holes that temporary copies leave between the weights, a third of their size."""
    with suppress(OSError, AttributeError):  # Other C libraries have no `malloc_trim`.
        ctypes.CDLL(None).malloc_trim(0)
