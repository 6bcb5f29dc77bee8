"""`--mix` gives each folder its share of the training data, as `weights` does for an epoch of `load`.

The mix is as large as the folders together. A lap is one round through a folder's samples. A folder with too
few samples gets several laps, and the last lap, which is seldom whole, takes an even share of every shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from msgspec import Struct

from wdsproc.core.errors import UsageError
from wdsproc.exporting.choosing import ShardChoice
from wdsproc.exporting.parts import SampleMask, decode_mask, encode_mask
from wdsproc.exporting.tokens import TokenFolders
from wdsproc.folder.mixing import find_quotas

ShardChoices = dict[str, ShardChoice]


class FolderShare(Struct):
    """What one folder gives to a mix, as `--json` prints it. With --turns-of, these count passages.

    Attributes:
        available: The number of samples for training that the format can use.
        given: The number in the mix, with repeats.
    """

    folder: str
    available: int
    given: int


@dataclass(frozen=True)
class Laps:
    """A folder's training samples in a mix. `choices` are taken `count` times."""

    choices: ShardChoices
    count: int


def plan_mix(
    tokens: TokenFolders, training: ShardChoices, weights: Sequence[float], is_packed: bool
) -> tuple[list[list[Laps]], list[FolderShare]]:
    """Return the laps and the share of each folder.

    If rows are packed, the weights are shares of those rows, and so of the ids.
    """
    by_folder = []
    available = []
    sizes: list[float] = []
    for folder, folder_state in enumerate(tokens.folder_states):
        choices = {shard: training[shard] for shard in tokens.shards_of(folder) if shard in training}
        usable = sum(choice.usable for choice in choices.values())
        if not usable:
            raise UsageError(f"--mix gives a share to {folder_state.url}, which has nothing left to train on")
        by_folder.append(choices)
        available.append(usable)
        sizes.append(sum(choice.length for choice in choices.values()) if is_packed else usable)

    laps_by_folder = []
    shares = []
    for folder, quota in enumerate(find_quotas(sizes, weights)):
        given = max(1, round(available[folder] * quota / sizes[folder]))
        laps_by_folder.append(_plan_laps(tokens, by_folder[folder], available[folder], given))
        shares.append(FolderShare(tokens.folder_states[folder].url, available[folder], given))
    return laps_by_folder, shares


def _plan_laps(tokens: TokenFolders, choices: ShardChoices, available: int, given: int) -> list[Laps]:
    """Take `given` of a folder's passages. Only the first lap has the samples that are to be left out."""
    whole_laps, rest = divmod(given, available)
    laps = []
    if whole_laps:
        laps.append(Laps(choices, count=1))
    if whole_laps > 1:
        usable = {
            shard: _narrow(choice, choice.usable, choice.usable_mask) for shard, choice in choices.items()
        }
        laps.append(Laps(usable, count=whole_laps - 1))
    if not rest:
        return laps

    last_lap = {}
    usable_before = 0
    for shard, choice in choices.items():
        usable_after = usable_before + choice.usable
        wanted = usable_after * rest // available - usable_before * rest // available
        last_lap[shard] = _draw_samples(tokens, shard, choice, wanted, with_unusable=not whole_laps)
        usable_before = usable_after
    return [*laps, Laps(last_lap, count=1)]


def _draw_samples(
    tokens: TokenFolders, shard: str, choice: ShardChoice, wanted: int, with_unusable: bool
) -> ShardChoice:
    """Draw some of a shard's usable samples at random, in the same way in every run."""
    stored = tokens.receipt_of(shard).counts.written
    is_usable = decode_mask(choice.usable_mask, stored)
    random = np.random.default_rng(xxhash.xxh3_64_intdigest(ascii(tokens.places[shard].name).encode()))
    is_drawn = np.zeros(stored, bool)
    is_drawn[random.permutation(np.flatnonzero(is_usable))[:wanted]] = True
    if with_unusable:
        is_drawn |= decode_mask(choice.mask, stored) & ~is_usable
    return _narrow(choice, int(is_drawn.sum()), encode_mask(is_drawn))


def _narrow(choice: ShardChoice, samples: int, mask: SampleMask) -> ShardChoice:
    """Return the choice with fewer samples, which are taken to have their share of its bulk."""
    bulk = choice.bulk * samples // max(choice.samples, 1)
    return choice._replace(samples=samples, mask=mask, bulk=bulk)
