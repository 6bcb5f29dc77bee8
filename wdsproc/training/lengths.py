"""Keep each sample's length on disk, so that a reader's memory does not grow with the corpus."""

import numpy as np

from wdsproc.storage.shared_file import SharedFile

_INT32_BYTES = 4


class Lengths:
    """A growing list of int32 in a temporary file, which a loader's workers share with their parent."""

    def __init__(self) -> None:
        self._file = SharedFile.from_bytes()

    def __len__(self) -> int:
        return self._file.size // _INT32_BYTES

    def append(self, values: np.ndarray) -> None:
        self._file.append(values.astype(np.int32).tobytes())

    def read(self, start: int, count: int) -> np.ndarray:
        """Return `count` values from `start` on, as read-only int32."""
        data = self._file.read(_INT32_BYTES * start, _INT32_BYTES * count)
        return np.frombuffer(data, np.int32)
