"""Pickling for a forked process, with waves in shared memory that the reader uses where they lie.

A socket takes some 200 kB at a time. Each piece costs two context switches, and the reader a wait for
the interpreter lock, which the encoding threads hold. An anonymous mapping does not count against /dev/shm.

There are two slots. The worker fills one while the reader has the other, which goes back when the last
array in it is freed. So no array can change under its holder.
"""

import contextlib
import copyreg
import io
import mmap
import pickle
import socket
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from wdsproc.samples.arrays import end_to_end

_CAPACITY = 512 << 20  # of a slot; only the pages that are written take memory
_KEPT_BYTES = 128 << 20  # a GPU's window at 48 kHz; pages past these are given back when not in use
_LARGE = 1 << 20


class Mailbox:
    """Make it before the fork. The child then calls `open_for_sending`, and the parent closes `theirs`."""

    sending: ClassVar["Mailbox | None"] = None

    def __init__(self) -> None:
        self.ours, self.theirs = socket.socketpair()
        try:
            self._slots: list[Any] = [mmap.mmap(-1, _CAPACITY) for _ in range(2)]
        except OSError:  # a limit on address space; all then goes through the socket
            self._slots = [bytearray(), bytearray()]
        self._slot = self._used = 0
        self._placed: dict[int, tuple[np.ndarray, int]] = {}  # by id: the array, and where it starts
        self._lent: weakref.finalize[..., Any] | None = None
        self._give_back(1)

    def open_for_sending(self) -> None:
        self.ours.close()
        Mailbox.sending = self

    def place(self, array: np.ndarray) -> np.ndarray:
        """A copy in the slot of the next item, if it fits. Nothing may use it once that item is sent."""
        slot, start = self._slots[self._slot], self._used + -self._used % array.itemsize
        if start + array.nbytes >= len(slot):
            return array
        copy = np.ndarray(array.shape, array.dtype, slot, start)
        copy[...] = array
        self._placed[id(copy)], self._used = (copy, start), start + array.nbytes
        return copy

    def join(self, waves: Sequence[np.ndarray]) -> np.ndarray:
        """Return the waves end to end. Those that were placed one after the other need no further copy."""
        starts = [self._placed[id(wave)][1] for wave in waves if id(wave) in self._placed]
        steps = [wave.nbytes for wave in waves[:-1]]
        if not waves or len(starts) < len(waves) or np.diff(starts).tolist() != steps:
            return end_to_end(waves)
        whole = np.ndarray(sum(map(len, waves)), waves[0].dtype, self._slots[self._slot], starts[0])
        self._placed[id(whole)] = (whole, starts[0])
        return whole

    def send(self, item: Any) -> None:
        """Returns once there is a slot for the next item."""
        pickled, parts = self._pickled(item)
        if (copy := self.place(pickled)) is pickled:
            start, parts = None, [*parts, pickled.data]
        else:
            start = self._used - len(copy)
        self._trim()
        letter = pickle.dumps((self._slot, self._used, start, list(map(len, parts))))
        self.theirs.sendall(len(letter).to_bytes(8, "little") + letter)
        for part in parts:
            self.theirs.sendall(part)
        self._placed, self._used = {}, 0
        self.await_slot()

    def await_slot(self) -> None:
        self._slot = int(_read(self.theirs, 1)[0])

    def receive(self) -> Any:
        """Raises EOFError if the worker is gone."""
        size = int.from_bytes(_read(self.ours, 8).data, "little")
        slot, used, start, sizes = pickle.loads(_read(self.ours, size).data)
        parts = [_read(self.ours, size) for size in sizes]
        memory = np.frombuffer(self._slots[slot], np.uint8, used)
        if self._lent and self._lent.alive:  # with both slots held, the worker could not go on
            memory = memory.copy()
            self._give_back(slot)
        else:
            self._lent = weakref.finalize(memory, self._give_back, slot)
        pickled = parts.pop() if start is None else memory[start:]
        return pickle.loads(pickled.data, buffers=[memory, *parts])[1]

    def _pickled(self, item: Any) -> tuple[np.ndarray, list[memoryview]]:
        """The pickle, and its buffers but the first, which stands for the slot."""
        slot, stream = np.empty(0), io.BytesIO()
        parts: list[memoryview] = []

        def reduce(array: np.ndarray) -> Any:
            if array is slot:
                return np.asarray, (pickle.PickleBuffer(slot.data),)
            if placed := self._placed.get(id(array)):
                return np.ndarray, (array.shape, array.dtype, slot, placed[1])
            return array.__reduce_ex__(5)

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if parts and buffer.raw().nbytes < _LARGE:
                return True
            parts.append(buffer.raw())
            return False

        pickler = pickle.Pickler(stream, 5, buffer_callback=stays_in_pickle)
        pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: reduce}
        pickler.dump((slot, item))
        return np.frombuffer(stream.getbuffer(), np.uint8), parts[1:]

    def _give_back(self, slot: int) -> None:
        with contextlib.suppress(OSError):  # the worker's death shows at the next read
            self.ours.send(bytes([slot]))

    def _trim(self) -> None:
        with contextlib.suppress(OSError, AttributeError, ValueError):
            kept = max(_KEPT_BYTES, self._used + -self._used % mmap.PAGESIZE)
            self._slots[self._slot].madvise(mmap.MADV_REMOVE, kept)


def shared(wave: np.ndarray) -> np.ndarray:
    """In a loader worker, the wave as part of the item that is being made. Elsewhere, the wave itself."""
    return Mailbox.sending.place(wave) if Mailbox.sending else wave


def joined(waves: Sequence[np.ndarray]) -> np.ndarray:
    """Return the waves end to end. In a loader worker, those that are `shared` already lie so."""
    return Mailbox.sending.join(waves) if Mailbox.sending else end_to_end(waves)


def _read(channel: socket.socket, size: int) -> np.ndarray:
    data, filled = np.empty(size, np.uint8), 0
    while filled < size:
        if not (count := channel.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return data
