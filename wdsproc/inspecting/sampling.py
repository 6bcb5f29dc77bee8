"""Choosing the few stored samples that `verify` and `report` look at."""

import random
from collections import defaultdict
from collections.abc import Sequence

from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.originals import ChosenRows

_MAX_SHARDS = 8  # The samples come from few shards, because each shard must be fetched whole.


def choose_samples(
    folder_state: FolderState, shard_names: Sequence[str], max_samples: int, seed: int, max_seconds: float
) -> dict[str, ChosenRows]:
    """Draw samples with no recording above `max_seconds`, and return their index rows by shard."""
    rng = random.Random(seed)
    filled_names = [name for name in shard_names if folder_state.receipt_summaries[name].counts.written]
    drawn_names = rng.sample(filled_names, min(len(filled_names), _MAX_SHARDS))
    indexes = dict(folder_state.read_indexes(drawn_names, IndexRow))

    candidates = []
    for name in sorted(indexes):
        for row in indexes[name]:
            if all(recording.samples <= max_seconds * recording.rate for recording in row.source.values()):
                candidates.append((name, row))

    rows_by_shard: dict[str, dict[str, IndexRow]] = defaultdict(dict)
    for name, row in rng.sample(candidates, min(len(candidates), max_samples)):
        rows_by_shard[name][row.key] = row
    return dict(sorted(rows_by_shard.items()))
