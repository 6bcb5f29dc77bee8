"""Pickling for a forked process, with large arrays in shared memory.

A socket takes some 200 kB at a time. Each piece costs two context switches, and the reader a wait for
the interpreter lock, which the encoding threads hold. An anonymous mapping does not count against /dev/shm.
"""

import mmap
import pickle
from typing import Any, BinaryIO

import numpy as np

_CAPACITY = 128 << 20  # a GPU's window at 48 kHz; only the pages that are written take memory
_SMALLEST = 4096
_ALIGNMENT = 64


class Mailbox:
    """Make it before the fork. It holds one item: `send` again only after `receive` has returned."""

    def __init__(self) -> None:
        try:
            self._memory = np.frombuffer(mmap.mmap(-1, _CAPACITY), np.uint8)
        except OSError:  # a limit on address space; all then goes through the stream
            self._memory = np.empty(0, np.uint8)

    def send(self, item: Any, stream: BinaryIO) -> None:
        spans: list[tuple[int, int]] = []

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            data, used = buffer.raw(), spans[-1][1] if spans else 0
            start = used + -used % _ALIGNMENT
            if not _SMALLEST <= len(data) <= len(self._memory) - start:
                return True
            self._memory.data[start : start + len(data)] = data
            spans.append((start, start + len(data)))
            return False

        pieces = _Pieces()
        pickle.dump(item, pieces, protocol=5, buffer_callback=stays_in_stream)
        pickle.dump(spans, stream)  # only now, as the reader begins to copy when it has these
        stream.writelines(pieces)
        stream.flush()

    def receive(self, stream: BinaryIO) -> Any:
        """The item's large arrays share one block, which is copied without the interpreter lock."""
        spans = pickle.load(stream)
        ours = self._memory[: spans[-1][1] if spans else 0].copy()
        return pickle.load(stream, buffers=[ours[start:end] for start, end in spans])


class _Pieces(list[Any]):
    """Unlike BytesIO, it makes no copy of what is too large for the shared memory."""

    write = list.append
