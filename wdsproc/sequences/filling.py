"""Decide which samples share a packed row.

The result depends on the samples' lengths alone, so an export and a reader agree. A reader's saved position
counts these rows and its cache holds them, so the same lengths must always give the same rows.

Placing the longest samples first leaves gaps that no sample fits, where samples are long and of like length.
So a row is filled in four steps, of which the two in the middle aim at leaving no gap at all:

    | the longest sample | samples drawn from all lengths | a pair that fits exactly | any that still fit |
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np

_PairChooser = Callable[[np.ndarray], np.intp]
"""Takes the number of pairs for each two lengths that fill a gap, from the most unlike lengths to the most
alike, and returns the index of the two lengths to use."""

_ROW_TOLERANCE = 1.005  # A filling is good enough if it has this many times the fewest possible rows.
_FEW_SAMPLES = 5000  # With fewer samples, one row matters and further attempts cost little.
_MAX_EXTRA_ROUNDS = 10
_SHORT_SAMPLES_MARGIN = 0.98  # Slightly fewer short samples are set apart than could fit in theory.
_GOLDEN_RATIO = 0.6180339887498949  # Its multiples, modulo 1, spread evenly without any random numbers.


def fill_rows(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Return, for each row, the indexes in `lengths` of its samples. No length may exceed `row_length`."""
    rows = _try_strategies(lengths, row_length)
    if not _is_good_enough(rows, lengths, row_length):
        other_rows = _fill_short_samples_apart(lengths, row_length)
        if len(other_rows) < len(rows):
            rows = other_rows
    return sorted(sorted(row) for row in rows)


def _is_good_enough(rows: list[list[int]], lengths: Sequence[int], row_length: int) -> bool:
    fewest_possible = math.ceil(sum(lengths) / row_length)
    return len(rows) <= fewest_possible * _ROW_TOLERANCE


def _try_strategies(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Try strategies until one is good enough, and return the fewest rows. None is best for all lengths."""
    strategies: list[_PairChooser | None] = [_choose_most_unlike, None, _choose_most_common]
    extra_rounds = min(_FEW_SAMPLES // max(len(lengths), 1), _MAX_EXTRA_ROUNDS)
    strategies += [_choose_most_unlike, _choose_most_common] * extra_rounds

    attempts = []
    for number, choose_pair in enumerate(strategies):
        # Each attempt has another phase, so a repeated strategy draws other samples.
        filler = _RowFiller(lengths, row_length, choose_pair, phase=number / len(strategies))
        rows = filler.fill()
        attempts.append(rows)
        if _is_good_enough(rows, lengths, row_length):
            break
    return min(attempts, key=len)


def _fill_short_samples_apart(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Give the shortest samples rows of their own, which hold one sample more than the usual row.

    This helps where all lengths are alike, so that every mixed row would end in a wide gap.
    """
    order = np.argsort(lengths, kind="stable")
    sorted_lengths = np.sort(lengths)
    samples_per_row = int(row_length / sorted_lengths.mean()) + 1

    # The n shortest samples qualify if `samples_per_row` samples of their mean length fit in a row.
    counts = np.arange(1, len(sorted_lengths) + 1)
    qualifies = np.cumsum(sorted_lengths) * samples_per_row <= row_length * counts
    short_rows = int(np.sum(qualifies) * _SHORT_SAMPLES_MARGIN) // samples_per_row
    short_samples = short_rows * samples_per_row

    rows = []
    for side in (slice(None, short_samples), slice(short_samples, None)):
        indexes = order[side]
        for row in _try_strategies(sorted_lengths[side].tolist(), row_length):
            rows.append(indexes[row].tolist())
    return rows


def _choose_most_unlike(pair_counts: np.ndarray) -> np.intp:
    return (pair_counts > 0).argmax()


def _choose_most_common(pair_counts: np.ndarray) -> np.intp:
    return pair_counts.argmax()


class _UnplacedSamples:
    """The samples that have no row yet, from the shortest to the longest."""

    def __init__(self, lengths: Sequence[int], row_length: int) -> None:
        order = np.argsort(lengths, kind="stable")
        self.indexes: list[int] = order.tolist()
        self.lengths: list[int] = np.asarray(lengths)[order].tolist()
        self.count_by_length = np.bincount(np.array(self.lengths, np.int64), minlength=row_length + 1)
        self.total_length = sum(self.lengths)

    def count_up_to(self, max_length: float) -> int:
        return bisect_right(self.lengths, max_length)

    def move_to_row(self, place: int, row: list[int]) -> int:
        """Move the sample at this place in the order to `row`, and return its length."""
        length = self.lengths.pop(place)
        row.append(self.indexes.pop(place))
        self.count_by_length[length] -= 1
        self.total_length -= length
        return length

    def find_pair(self, gap: int, choose_pair: _PairChooser) -> int | None:
        """Find two samples of different lengths that fill `gap` exactly, and return the greater length."""
        min_shorter = max(self.lengths[0], gap - self.lengths[-1])
        max_shorter = (gap - 1) // 2
        if min_shorter > max_shorter:
            return None
        shorter_counts = self.count_by_length[min_shorter : max_shorter + 1]
        longer_counts = self.count_by_length[gap - min_shorter : gap - max_shorter - 1 : -1]
        pair_counts = shorter_counts * longer_counts
        if not pair_counts.any():
            return None
        return gap - min_shorter - int(choose_pair(pair_counts))


class _RowFiller:
    """One attempt at filling rows. Without `choose_pair`, it always takes the longest sample that fits.

    `phase` lies between 0 and 1, and decides whether the next draw is a short sample or a long one.
    """

    def __init__(
        self, lengths: Sequence[int], row_length: int, choose_pair: _PairChooser | None, phase: float
    ) -> None:
        self._unplaced = _UnplacedSamples(lengths, row_length)
        self._row_length = row_length
        self._choose_pair = choose_pair
        self._phase = phase

    def fill(self) -> list[list[int]]:
        """Place every sample, and return the rows. Each row begins with the longest sample that is left."""
        unplaced = self._unplaced
        rows = []
        while unplaced.lengths:
            row: list[int] = []
            gap = self._row_length - unplaced.move_to_row(-1, row)
            if self._choose_pair:
                gap = self._draw_until_pair(row, gap, self._choose_pair)
            while True:
                candidates = unplaced.count_up_to(gap)
                if not candidates:
                    break
                gap -= unplaced.move_to_row(candidates - 1, row)
            rows.append(row)
        return rows

    def _draw_until_pair(self, row: list[int], gap: int, choose_pair: _PairChooser) -> int:
        """Add samples until two of the mean length would fill the row, and then seek two that fill it.

        Only the longer of that pair is added, since its partner is then the longest sample that fits.
        Return the gap that is left.
        """
        unplaced = self._unplaced
        while unplaced.lengths:
            samples_needed = round(gap * len(unplaced.lengths) / unplaced.total_length)
            if samples_needed < 2:
                break
            if samples_needed == 2:
                longer = unplaced.find_pair(gap, choose_pair)
                if longer:
                    return gap - unplaced.move_to_row(unplaced.count_up_to(longer) - 1, row)

            # Draws scatter round an even share of the gap, so that all lengths are used up alike.
            self._phase = (self._phase + _GOLDEN_RATIO) % 1
            target = gap / samples_needed
            if samples_needed > 2:
                spread = min(target - unplaced.lengths[0], unplaced.lengths[-1] - target)
                target += (2 * self._phase - 1) * max(spread, 0)
            place = max(unplaced.count_up_to(target) - 1, 0)
            gap -= unplaced.move_to_row(place, row)
        return gap
