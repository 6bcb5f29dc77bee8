"""What becomes of each stored sample of a shard, as one number, its outcome.

above 0    It begins a passage of this many steps. If nothing is measured, the number is 1.
0          It begins no passage: it was filtered, or it lies inside another sample's passage.
below 0    It makes no row, for the reason that `name_reason` gives.
"""

import msgspec
import numpy as np

from wdsproc.sequences.rows import LEFT_OUT_REASONS

_REASONS = list(LEFT_OUT_REASONS)


class ShardOutcomes(msgspec.Struct):
    """The outcome of each stored sample as int32, and a bit for each that says whether it is held out."""

    outcome_bytes: bytes
    held_bits: bytes

    @property
    def outcomes(self) -> np.ndarray:
        return np.frombuffer(self.outcome_bytes, np.int32)

    @property
    def is_held(self) -> np.ndarray:
        bits = np.frombuffer(self.held_bits, np.uint8)
        return np.unpackbits(bits, count=len(self.outcomes)).astype(bool)

    def count_bulk(self, is_chosen: np.ndarray) -> int:
        """Count the samples that reading the chosen ones brings along, by which shards are bundled."""
        return int(is_chosen.sum())


def code_of_reason(reason: str) -> int:
    """Return the outcome for a key of `LEFT_OUT_REASONS`."""
    return -1 - _REASONS.index(reason)


def name_reason(outcome: int) -> str:
    """Return the key of `LEFT_OUT_REASONS` for a negative outcome."""
    return _REASONS[-1 - outcome]
