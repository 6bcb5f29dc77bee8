"""`--holdout`: whole groups of samples, such as speakers, for a validation split."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.folder.members import StoredSample
from wdsproc.samples.expression import known_as

NO_GROUP, _SEVERAL = 0, 1
_EXACT_SAMPLES = 1 << 16
_MERGE_AT = 1 << 20


class Holdout(NamedTuple):
    field: str
    share: float

    @classmethod
    def parse(cls, text: str) -> "Holdout":
        field, _, share = str(text).rpartition("=")
        try:
            if field.strip() and 0 < float(share) < 1:
                return cls(field.strip(), float(share))
        except ValueError:
            pass
        raise UsageError(
            f"--holdout takes a field and a share between 0 and 1, as speaker=0.01, not {text!r}"
        )

    def group_of(self, sample: StoredSample) -> int:
        """A hash, by which `7`, `7.0` and `"7"` are one speaker."""
        value = known_as(sample.metadata(), self.field)
        if isinstance(value, (list, dict)):
            return _SEVERAL
        if value is None:
            return NO_GROUP
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        return max(xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")), _SEVERAL + 1)

    def choose(self, groups: Iterable[np.ndarray]) -> np.ndarray:
        """The groups to hold out, sorted, given that of every sample."""
        hashes, sizes = _counted(groups)
        if several := int(sizes[hashes == _SEVERAL].sum()):
            raise UsageError(
                f"--holdout needs one {self.field} for each sample, but it is a list or an object in "
                f"{count(several, 'sample')}: leave those out with --where"
            )
        total, known = int(sizes.sum()), hashes != NO_GROUP
        hashes, sizes = hashes[known], sizes[known]
        if len(hashes) < 2:
            found = "only one" if len(hashes) else "no"
            raise UsageError(f"--holdout needs two groups or more, but the samples have {found} {self.field}")
        return hashes[_nearest(sizes, self.share * total)]


def _counted(groups: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    hashes, sizes, waiting = np.empty(0, np.uint64), np.empty(0, np.int64), list[np.ndarray]()

    def merge() -> tuple[np.ndarray, np.ndarray]:
        merged, places = np.unique(np.concatenate([hashes, *waiting]), return_inverse=True)
        weights = np.append(sizes, np.ones(len(places) - len(sizes)))
        return merged, np.bincount(places, weights).astype(np.int64)

    held = 0
    for each in groups:
        waiting.append(each)
        held += len(each)
        if held > max(_MERGE_AT, len(hashes)):
            hashes, sizes = merge()
            waiting, held = [], 0
    return merge()


def _nearest(sizes: np.ndarray, target: float) -> list[int]:
    """Some but not all of `sizes`, whose sum is nearest to `target`. Earlier ones are preferred.

    The first are taken outright, until what is missing is small enough to try every sum that the others make.
    """
    sums = np.cumsum(sizes)
    target = min(target, int(sums[-1] - sizes.min()))
    outright = int(sums.searchsorted(target - max(_EXACT_SAMPLES, 8 * int(sizes.max())), "right"))
    target -= int(sums[outright - 1]) if outright else 0
    rest = sizes[outright:]
    most = min(max(int(2 * target), int(rest.min())), int(rest.sum()) - 1)
    last_added = np.full(most + 1, -1)  # for each sum that can be made
    reached, useless = np.arange(most + 1) == 0, set()
    for number, size in enumerate(rest.tolist()):
        if size <= most and size not in useless:
            new = size + np.flatnonzero(reached[:-size] & ~reached[size:])
            reached[new], last_added[new] = True, number
            useless |= set() if len(new) else {size}
            if 0 < round(target) <= most and reached[round(target)]:
                break
    possible = np.flatnonzero(reached)[0 if outright else 1 :]
    total, chosen = int(possible[np.abs(possible - target).argmin()]), list(range(outright))
    while total:
        chosen.append(outright + int(last_added[total]))
        total -= int(sizes[chosen[-1]])
    return sorted(chosen)
