"""Which samples share a row. It depends on their lengths alone, so an export and a reader agree."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_ChoosePair = Callable[[np.ndarray], Any]
"""Given how many pairs there are of each two lengths, from the most unlike on, which to take."""
_FEW = 5000  # samples; with fewer, one row matters and further tries cost little
_GOLDEN = 0.6180339887498949


def fill_rows(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The numbers of each row's samples. None may be longer than `room`."""
    rows = _best_of_several(lengths, room)
    if not _is_good(rows, lengths, room) and len(other := _short_ones_apart(lengths, room)) < len(rows):
        rows = other
    return sorted(sorted(row) for row in rows)


def _is_good(rows: list[list[int]], lengths: Sequence[int], room: int) -> bool:
    return len(rows) <= math.ceil(sum(lengths) / room) * 1.005


def _best_of_several(lengths: Sequence[int], room: int) -> list[list[int]]:
    """No one way is best for all lengths, so they are tried in turn until one is good enough."""
    tried: list[list[list[int]]] = []
    ways: list[_ChoosePair | None] = [_most_unlike, None, np.argmax]
    ways += [_most_unlike, np.argmax] * min(_FEW // max(len(lengths), 1), 10)
    for number, choose_pair in enumerate(ways):
        tried.append(_filled(lengths, room, choose_pair, number / len(ways)))
        if _is_good(tried[-1], lengths, room):
            break
    return min(tried, key=len)


def _short_ones_apart(lengths: Sequence[int], room: int) -> list[list[int]]:
    """Where all are alike, as many of the shortest as can go into rows of one sample more."""
    order, sizes = np.argsort(lengths, kind="stable"), np.sort(lengths)
    more = int(room / sizes.mean()) + 1
    short = int(np.sum(np.cumsum(sizes) * more <= room * np.arange(1, len(sizes) + 1)) * 0.98) // more * more
    return [
        numbers[row].tolist()
        for numbers, some in zip(np.split(order, [short]), np.split(sizes, [short]), strict=True)
        for row in _best_of_several(some.tolist(), room)
    ]


def _most_unlike(pairs: np.ndarray) -> Any:
    return (pairs > 0).argmax()


class _Left:
    """The samples that have no row yet, by length."""

    def __init__(self, lengths: Sequence[int], room: int) -> None:
        order = np.argsort(lengths, kind="stable")
        self.numbers, self.sizes = order.tolist(), np.asarray(lengths)[order].tolist()
        self.counts, self.total = (
            np.bincount(np.array(self.sizes, np.int64), minlength=room + 1),
            sum(self.sizes),
        )

    def fitting(self, room: float) -> int:
        return bisect_right(self.sizes, room)

    def take(self, place: int, row: list[int]) -> int:
        size = self.sizes.pop(place)
        row.append(self.numbers.pop(place))
        self.counts[size] -= 1
        self.total -= size
        return size

    def pair(self, room: int, choose: _ChoosePair) -> int | None:
        """The longer of two that fill `room` to the last id."""
        low, high = max(self.sizes[0], room - self.sizes[-1]), (room - 1) // 2
        if low > high:
            return None
        pairs = self.counts[low : high + 1] * self.counts[room - low : room - high - 1 : -1]
        return room - low - int(choose(pairs)) if pairs.any() else None


def _filled(
    lengths: Sequence[int], capacity: int, choose: _ChoosePair | None, turn: float
) -> list[list[int]]:
    """Each row begins with the longest sample that is left, and without `choose` goes on so.

    That leaves gaps too small for any sample where all are of like length. With it, samples are drawn
    from all lengths until two more of the usual length would fill the row, and then two are sought that do.
    """
    left, rows = _Left(lengths, capacity), []
    while left.sizes:
        row: list[int] = []
        room = capacity - left.take(-1, row)
        while choose and left.sizes and (more := round(room * len(left.sizes) / left.total)) >= 2:
            if more == 2 and (size := left.pair(room, choose)):
                room -= left.take(left.fitting(size) - 1, row)
                break
            turn = (turn + _GOLDEN) % 1
            shortest, longest = left.sizes[0], left.sizes[-1]
            spread = min(room / more - shortest, longest - room / more) * (more > 2)
            place = max(left.fitting(room / more + (2 * turn - 1) * max(spread, 0)) - 1, 0)
            room -= left.take(place, row)
        while place := left.fitting(room):
            room -= left.take(place - 1, row)
        rows.append(row)
    return rows
