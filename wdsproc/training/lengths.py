"""Keep each sample's length on disk, so that a reader's memory does not grow with the corpus."""

import os
import tempfile
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np

_INT32_BYTES = 4


class Lengths:
    """A growing list of int32 in a temporary file.

    The file has no name, so it lasts just as long as any process needs it.
    """

    def __init__(self, content: Any = b"") -> None:
        """Begin with these bytes, or share the file of another process, whose `DupFd` is then `content`."""
        if isinstance(content, bytes):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
            self._file.write(content)
            self._file.flush()
        else:
            self._file = open(content.detach(), "r+b")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return os.fstat(self._file.fileno()).st_size // _INT32_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the file with a worker that is being spawned. Give any other copy a file of its own."""
        if context.get_spawning_popen():
            return Lengths, (reduction.DupFd(self._file.fileno()),)
        self._file.seek(0)
        return Lengths, (self._file.read(),)

    def append(self, values: np.ndarray) -> None:
        self._file.write(values.astype(np.int32).tobytes())
        self._file.flush()

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` values from `start` on, as read-only int32."""
        data = os.pread(self._file.fileno(), _INT32_BYTES * count, _INT32_BYTES * start)
        return np.frombuffer(data, np.int32)
