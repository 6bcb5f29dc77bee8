"""Where a reader is in its epoch, as the training process and its loader's workers each see it.

A pass is one loop over the reader. After a state is loaded, passes start at its position until one of them
has been finished. Later passes start at the beginning of the epoch.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from wdsproc.core.errors import UsageError
from wdsproc.runtime.loaders import identify_worker

# These are the places in the tensor that the training process shares with its workers.
_EPOCH = 0
_START = 1  # The item that the last `move` has named.
_MOVE_COUNT = 2  # The number of moves so far, which tells passes before the last move from those after it.
_PASS_START = 3  # The item at which the current pass has begun.
_WORKERS = 4  # The number of workers in the current pass, or 0 if the training process reads for itself.
_FINISHERS = 5  # The number of processes that must finish a pass, or 0 if none has finished since the move.
_STRIDE = 6  # The number of items in a row that each worker takes.
_FINISHED = 7  # From here on, each process has a place for the move count of the last pass that it finished.
_MAX_WORKERS = 1024


@dataclass
class Cursor:
    """One process's way through one pass. From `start` on, the workers take `stride` items each in turn.

    Attributes:
        epoch: The epoch in which the pass began.
        item: The next item of this process, counted from the beginning of that epoch.
        workers: The number of processes that share the pass.
        move_count: The number of moves that had been made when the pass began.
    """

    epoch: int
    item: int
    workers: int
    move_count: int
    start: int
    stride: int

    def advance(self) -> None:
        """Go to this process's next item, past those of the other workers if its turn is over."""
        self.item += 1
        if (self.item - self.start) % self.stride == 0:
            self.item += (self.workers - 1) * self.stride


class _RestoredPlace(NamedTuple):
    """The place that torchdata's StatefulDataLoader has given back to one worker."""

    epoch: int
    item: int
    stride: int | None


class Position:
    """A reader's epoch and starting point. They are in shared memory, so persistent workers follow them."""

    def __init__(self) -> None:
        self._shared = torch.zeros(_FINISHED + _MAX_WORKERS, dtype=torch.int64).share_memory_()
        self._cursor: Cursor | None = None
        self._restored: _RestoredPlace | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Share a copy's memory again, since it is the copy's own and the copy may have workers too."""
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
        """Let passes start at this item of this epoch, until one has been finished.

        A worker is moved alone. It ends its pass with the `stride` that it began with, because with any other
        the workers would skip some items and repeat others.
        """
        if get_worker_info():
            self._restored = _RestoredPlace(epoch=epoch, item=item, stride=stride)
            return
        values = [0] * _FINISHED  # `_WORKERS` and `_FINISHERS` stay 0.
        values[_EPOCH] = epoch
        values[_START] = item
        values[_MOVE_COUNT] = int(self._shared[_MOVE_COUNT]) + 1
        values[_PASS_START] = item
        values[_STRIDE] = 1
        self._shared[:_FINISHED] = torch.tensor(values)
        self._cursor = None

    def begin(self, stride: int) -> Cursor:
        """Begin a pass in this process, and return its cursor."""
        worker_id, workers = identify_worker()
        values = self._shared.tolist()
        epoch = values[_EPOCH]
        start = values[_START]
        move_count = values[_MOVE_COUNT]

        # No worker can find all others finished before it has begun, so all of one pass agree on this.
        finish_marks = values[_FINISHED : _FINISHED + values[_FINISHERS]]
        if finish_marks and all(mark == move_count for mark in finish_marks):
            start = 0
        self._shared[_PASS_START] = start
        self._shared[_WORKERS] = workers if get_worker_info() else 0

        item = start + worker_id * stride
        if self._restored:
            epoch = self._restored.epoch
            item = self._restored.item
            stride = self._restored.stride or stride
            self._restored = None
        self._shared[_STRIDE] = stride
        self._cursor = Cursor(
            epoch=epoch, item=item, workers=workers, move_count=move_count, start=start, stride=stride
        )
        return self._cursor

    def finish(self, cursor: Cursor) -> None:
        """Record that this process has read its share of a pass, unless the position was moved meanwhile."""
        worker_id, _ = identify_worker()
        if cursor.move_count == self._shared[_MOVE_COUNT]:
            self._shared[_FINISHED + worker_id] = cursor.move_count
            self._shared[_FINISHERS] = cursor.workers

    def find_next_item(self, done: int | None) -> tuple[int, int]:
        """Return the epoch, and the number in it of the next item.

        `done` is the number of batches that the training loop has taken from its loader in this pass.
        """
        values = self._shared[:_FINISHED].tolist()
        if done is not None:
            return values[_EPOCH], values[_PASS_START] + done * values[_STRIDE]
        if values[_WORKERS] and not get_worker_info():
            raise UsageError(
                "a DataLoader's workers read ahead, so only the training loop knows where it is: call "
                "state_dict(done=N) with the number of batches taken since the loop over the loader began"
            )
        if self._cursor:
            return self._cursor.epoch, self._cursor.item
        return values[_EPOCH], values[_PASS_START]
