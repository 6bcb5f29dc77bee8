"""Where a reader is in its epoch, as the training process and its loader's workers each see it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from wdsproc.core.errors import UsageError

_EPOCH, _START, _MOVES, _BEGAN, _WORKERS, _FINISHERS, _STRIDE, _FINISHED = range(8)
_MAX_WORKERS = 1024


@dataclass
class Pass:
    """One process's way through one pass: `item` is the next, counted in `epoch`.

    From `start` on, `workers` take `stride` items in turn.
    """

    epoch: int
    item: int
    workers: int
    moves: int
    start: int
    stride: int

    def advance(self) -> None:
        self.item += 1
        if (self.item - self.start) % self.stride == 0:
            self.item += (self.workers - 1) * self.stride


class Position:
    """The epoch and the starting point are in shared memory, so that persistent workers follow them."""

    def __init__(self) -> None:
        self._shared = torch.zeros(_FINISHED + _MAX_WORKERS, dtype=torch.int64).share_memory_()
        self._cursor: Pass | None = None
        # The epoch, item and stride that torchdata's StatefulDataLoader has given back to a worker.
        self._restored: tuple[int, int, int | None] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's memory is its own, and must be shared with its workers in turn."""
        vars(self).update(state)
        self._shared.share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    @property
    def stride(self) -> int | None:
        """How many items in a row this process takes, or None if it has not begun a pass."""
        return self._cursor.stride if self._cursor else None

    def move(self, epoch: int, item: int, stride: int | None = None) -> None:
        """Let passes start there, until one has been finished.

        A worker is moved alone. It ends its pass with the `stride` that it began with, because with any other
        the workers would skip some items and repeat others.
        """
        if get_worker_info():
            self._restored = epoch, item, stride
            return
        moves = int(self._shared[_MOVES]) + 1
        self._shared[:_FINISHED] = torch.tensor([epoch, item, moves, item, 0, 0, 1])
        self._cursor = None

    def begin(self, stride: int) -> Pass:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch, start, moves, _, _, finishers, _, *finished = self._shared.tolist()
        # No worker can find all others finished before it has begun, so all of one pass agree on this.
        if finishers and all(each == moves for each in finished[:finishers]):
            start = 0
        self._shared[_BEGAN], self._shared[_WORKERS] = start, workers if worker else 0
        item = start + number * stride
        if self._restored:
            epoch, item, saved_stride = self._restored
            stride = saved_stride or stride
        self._shared[_STRIDE] = stride
        self._cursor, self._restored = Pass(epoch, item, workers, moves, start, stride), None
        return self._cursor

    def finish(self, cursor: Pass) -> None:
        worker = get_worker_info()
        if cursor.moves == self._shared[_MOVES]:
            self._shared[_FINISHED + (worker.id if worker else 0)] = cursor.moves
            self._shared[_FINISHERS] = cursor.workers

    def now(self, done: int | None) -> tuple[int, int]:
        """The epoch, and the number in it of the next item."""
        epoch, _, _, began, workers = self._shared[:_FINISHERS].tolist()
        if done is not None:
            return epoch, began + done * int(self._shared[_STRIDE])
        if workers and not get_worker_info():
            raise UsageError(
                "a DataLoader's workers read ahead, so only the training loop knows where it is: call "
                "state_dict(done=N) with the number of batches taken since the loop over the loader began"
            )
        return (self._cursor.epoch, self._cursor.item) if self._cursor else (epoch, began)
