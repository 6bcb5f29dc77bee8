"""`--holdout` sets whole groups of samples, such as speakers, aside for a validation split.

A hash of its value gives each group a position between 0 and 1, and the groups below the share are held out.
So a group's side depends on nothing else: it stays there when the corpus grows, or is filtered.
"""

from decimal import ROUND_DOWN, ROUND_UP, Context
from typing import NamedTuple

import xxhash
from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.samples.metadata import get_nonblank_value, name_group

_POSITION_BITS = 53  # A float holds this many bits exactly.


class GroupCounts(Struct):
    """What a holdout has found among some training samples.

    Attributes:
        samples: The number of samples that it has seen.
        held: The number of samples that are held out.
        ungrouped: The number of samples that lack the field. They stay in training.
        in_several: The number of samples in which the field is a list or an object.
        held_groups: The positions of the groups that are held out.
        lowest: The lowest position of any group.
        highest: The highest position of any group.
    """

    samples: int = 0
    held: int = 0
    ungrouped: int = 0
    in_several: int = 0
    held_groups: set[float] = set()
    lowest: float = 1.0
    highest: float = 0.0

    def add(self, other: "GroupCounts") -> None:
        self.samples += other.samples
        self.held += other.held
        self.ungrouped += other.ungrouped
        self.in_several += other.in_several
        self.held_groups |= other.held_groups
        self.lowest = min(self.lowest, other.lowest)
        self.highest = max(self.highest, other.highest)


class Holdout(NamedTuple):
    """The field of the JSON that names a sample's group, and the share of the groups to hold out."""

    field: str
    share: float

    @classmethod
    def parse(cls, text: str) -> "Holdout":
        """Parse the flag's value, such as `speaker=0.01`."""
        field, _, share = str(text).rpartition("=")
        try:
            if field.strip() and 0 < float(share) < 1:
                return cls(field.strip(), float(share))
        except ValueError:
            pass
        raise UsageError(
            f"--holdout takes a field and a share between 0 and 1, as speaker=0.01, not {text!r}"
        )

    def holds_out(self, sample: StoredSample, counts: GroupCounts) -> bool:
        """Say whether the sample is held out, and add it to `counts`."""
        group = get_nonblank_value(sample.metadata(), self.field)
        counts.samples += 1
        if group is None:
            counts.ungrouped += 1
            return False
        if isinstance(group, (list, dict)):
            counts.in_several += 1
            return False
        position = position_of(group)
        counts.lowest = min(counts.lowest, position)
        counts.highest = max(counts.highest, position)
        if position >= self.share:
            return False
        counts.held += 1
        counts.held_groups.add(position)
        return True

    def require_both_sides(self, counts: GroupCounts) -> None:
        """Refuse a holdout that leaves training or validation empty, and name a share that would not."""
        if counts.in_several:
            raise UsageError(
                f"--holdout needs one {self.field} for each sample, but it is a list or an object in "
                f"{count(counts.in_several, 'sample')}: leave those out with --where"
            )
        if 0 < counts.held < counts.samples:
            return
        if counts.lowest >= counts.highest:
            how_many = "no" if counts.ungrouped == counts.samples else "only one"
            raise UsageError(
                f"--holdout needs two groups or more, but the samples have {how_many} {self.field}"
            )
        if counts.held:
            outcome = f"leaves no {self.field} for training"
            share = _round_share(counts.highest, ROUND_DOWN, counts)
        else:
            outcome = f"holds out no {self.field}"
            share = _round_share(counts.lowest, ROUND_UP, counts)
        raise UsageError(
            f"--holdout {self.field}={self.share:g} {outcome}, as a hash of each value decides its side: "
            f"--holdout {self.field}={share} would fill both sides"
        )


def position_of(group: object) -> float:
    """Hash a group's value to a number from 0 to below 1."""
    text = name_group(group).encode(errors="backslashreplace")
    top_bits = xxhash.xxh3_64_intdigest(text) >> (64 - _POSITION_BITS)
    return top_bits / (1 << _POSITION_BITS)


def _round_share(position: float, rounding: str, counts: GroupCounts) -> float:
    """Round a position to a short number that has groups on both of its sides."""
    for digits in range(2, 17):
        share = float(Context(digits, rounding).create_decimal(position))
        if counts.lowest < share <= counts.highest:
            return share
    return counts.highest
