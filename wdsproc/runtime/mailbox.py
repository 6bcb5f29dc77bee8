"""Sending items from a forked worker to its parent, with waves in shared memory that are used in place.

A socket takes some 200 kB at a time. Each piece costs two context switches, and costs the parent a wait for
the interpreter lock, which the encoding threads hold. So an item lies in an anonymous shared mapping, which
does not count against /dev/shm. The socket carries only a short header, and whatever does not fit.

There are two such mappings, called slots. The worker fills one while the parent has the other. The parent's
slot goes back when the last array in it is freed, so no array can change under its holder.

    a slot       | wave | wave | wave | pickle of the item |
    the socket   worker to parent: length of the header, header, further buffers
                 parent to worker: one byte, the number of a free slot
"""

import contextlib
import copyreg
import io
import mmap
import pickle
import socket
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wdsproc.samples.arrays import concatenate_waves

_SLOT_BYTES = 512 << 20  # Only the pages that are written take memory.
_KEPT_BYTES = 128 << 20  # This is a GPU's window at 48 kHz. Pages past it are given back when not in use.
_LARGE_BUFFER_BYTES = 1 << 20  # A buffer of this size is sent as it is, not copied into the pickle.
_LENGTH_BYTES = 8
_PICKLE_PROTOCOL = 5  # This is the first that can leave buffers out of a pickle.


class _Header(NamedTuple):
    """Tells the parent where the parts of one item are."""

    slot: int
    used_bytes: int
    pickle_start: int | None  # in the slot; None if the pickle did not fit, and is the last of the buffers
    buffer_sizes: list[int]  # of the buffers that follow on the socket


class Mailbox:
    """The channel from one worker to its parent.

    Make it before the fork. The worker then calls `open_for_sending`, and the parent closes `worker_socket`.
    """

    sending: ClassVar["Mailbox | None"] = None
    """In a worker, the worker's own mailbox."""

    def __init__(self) -> None:
        self.parent_socket, self.worker_socket = socket.socketpair()
        try:
            self._slots: list[Any] = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(2)]
        except OSError:  # The address space is limited, so everything goes through the socket.
            self._slots = [bytearray(), bytearray()]
        # The worker's state: the slot that it fills, and the arrays that it has placed there.
        self._slot = 0
        self._used_bytes = 0
        # By id, each array and its start in the slot. Holding the array keeps its id from being reused.
        self._placed: dict[int, tuple[np.ndarray, int]] = {}
        # The parent's state: a finalizer that is alive while any array of the borrowed slot is in use.
        self._borrowed: weakref.finalize[..., Any] | None = None
        self._give_back(1)

    # In the worker

    def open_for_sending(self) -> None:
        self.parent_socket.close()
        Mailbox.sending = self

    def place(self, array: np.ndarray) -> np.ndarray:
        """Return a copy of the array in the slot of the next item, or the array itself if it does not fit.

        Nothing may use the copy once that item is sent.
        """
        slot = self._slots[self._slot]
        padding = -self._used_bytes % array.itemsize
        start = self._used_bytes + padding
        if start + array.nbytes >= len(slot):
            return array
        copy = np.ndarray(array.shape, array.dtype, slot, start)
        copy[...] = array
        self._placed[id(copy)] = (copy, start)
        self._used_bytes = start + array.nbytes
        return copy

    def join(self, waves: Sequence[np.ndarray]) -> np.ndarray:
        """Return the waves end to end. If they were placed one after the other, nothing is copied."""
        starts = [self._placed[id(wave)][1] for wave in waves if id(wave) in self._placed]
        if not waves or len(starts) < len(waves):
            return concatenate_waves(waves)
        are_adjacent = np.diff(starts).tolist() == [wave.nbytes for wave in waves[:-1]]
        if not are_adjacent:
            return concatenate_waves(waves)
        length = sum(map(len, waves))
        whole = np.ndarray(length, waves[0].dtype, buffer=self._slots[self._slot], offset=starts[0])
        self._placed[id(whole)] = (whole, starts[0])
        return whole

    def send(self, item: Any) -> None:
        """Send an item to the parent, and return once there is a slot for the next item."""
        pickled, buffers = self._pickle(item)
        pickle_fits = self.place(pickled) is not pickled
        if pickle_fits:
            pickle_start = self._used_bytes - len(pickled)
        else:
            pickle_start = None
            buffers.append(pickled.data)
        self._release_unused_pages()
        header = _Header(
            slot=self._slot,
            used_bytes=self._used_bytes,
            pickle_start=pickle_start,
            buffer_sizes=[len(buffer) for buffer in buffers],
        )
        header_bytes = pickle.dumps(header)
        self.worker_socket.sendall(len(header_bytes).to_bytes(_LENGTH_BYTES, "little") + header_bytes)
        for buffer in buffers:
            self.worker_socket.sendall(buffer)
        self._placed = {}
        self._used_bytes = 0
        self.wait_for_slot()

    def wait_for_slot(self) -> None:
        self._slot = int(_read_exactly(self.worker_socket, 1)[0])

    def _pickle(self, item: Any) -> tuple[np.ndarray, list[memoryview]]:
        """Return the item's pickle as uint8 `[bytes]`, and the large buffers that were left out of it.

        A placed array is pickled as a view of an empty stand-in for the slot. The stand-in is pickled before
        the item, so its buffer is the first to be left out. The parent gives the real slot in its place.
        """
        slot_stand_in = np.empty(0)
        buffers: list[memoryview] = []

        def reduce_array(array: np.ndarray) -> Any:
            if array is slot_stand_in:
                return np.asarray, (pickle.PickleBuffer(slot_stand_in.data),)
            if id(array) in self._placed:
                _, start = self._placed[id(array)]
                return np.ndarray, (array.shape, array.dtype, slot_stand_in, start)
            return array.__reduce_ex__(_PICKLE_PROTOCOL)

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            is_stand_in = not buffers
            if not is_stand_in and buffer.raw().nbytes < _LARGE_BUFFER_BYTES:
                return True
            buffers.append(buffer.raw())
            return False

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, _PICKLE_PROTOCOL, buffer_callback=stays_in_pickle)
        pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: reduce_array}
        pickler.dump((slot_stand_in, item))
        return np.frombuffer(stream.getbuffer(), np.uint8), buffers[1:]

    def _release_unused_pages(self) -> None:
        """Give the system back the pages that an earlier, larger item has left in this slot, if it can."""
        with contextlib.suppress(OSError, AttributeError, ValueError):
            padding = -self._used_bytes % mmap.PAGESIZE
            kept_bytes = max(_KEPT_BYTES, self._used_bytes + padding)
            self._slots[self._slot].madvise(mmap.MADV_REMOVE, kept_bytes)

    # In the parent

    def receive(self) -> Any:
        """Return the worker's next item. Raise EOFError if the worker is gone."""
        header_size = int.from_bytes(_read_exactly(self.parent_socket, _LENGTH_BYTES).data, "little")
        header: _Header = pickle.loads(_read_exactly(self.parent_socket, header_size).data)
        buffers = [_read_exactly(self.parent_socket, size) for size in header.buffer_sizes]
        memory = np.frombuffer(self._slots[header.slot], np.uint8, count=header.used_bytes)
        if self._borrowed and self._borrowed.alive:
            # The other slot is still in use, and with both slots held the worker could not go on.
            memory = memory.copy()
            self._give_back(header.slot)
        else:
            self._borrowed = weakref.finalize(memory, self._give_back, header.slot)
        pickled = buffers.pop() if header.pickle_start is None else memory[header.pickle_start :]
        _, item = pickle.loads(pickled.data, buffers=[memory, *buffers])
        return item

    def _give_back(self, slot: int) -> None:
        with contextlib.suppress(OSError):  # The worker's death shows at the next read.
            self.parent_socket.send(bytes([slot]))


def share_wave(wave: np.ndarray) -> np.ndarray:
    """Return a copy of the wave in the next item's slot if this is a worker, and else the wave itself."""
    if Mailbox.sending:
        return Mailbox.sending.place(wave)
    return wave


def join_shared(waves: Sequence[np.ndarray]) -> np.ndarray:
    """Return the waves end to end. In a worker, the results of `share_wave` usually lie so already."""
    if Mailbox.sending:
        return Mailbox.sending.join(waves)
    return concatenate_waves(waves)


def _read_exactly(channel: socket.socket, size: int) -> np.ndarray:
    """Return the next `size` bytes as uint8 `[size]`. Raise EOFError if the other end closes first."""
    data = np.empty(size, np.uint8)
    filled = 0
    while filled < size:
        received = channel.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        filled += received
    return data
