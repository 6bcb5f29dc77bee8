"""One epoch's order, worked out from the catalog alone, so that ranks agree without talking.

    a folder's shards, shuffled    |--- 7 ---|-- 2 --|---- 5 ----|-- 0 --|--- 3 ---|
    cut by samples, for ranks      |------- rank 0 -------|------- rank 1 -------|
    cut by shards, into groups     |-- group 0 --|-- 1 ---|-- group 0 --|-- 1 ---|

A group's shards are open together, and its samples are shuffled and batched among themselves.

A lap is one round through all samples of a folder. Without weights, each epoch is one lap of each folder.
With weights, an epoch takes a folder's quota from its laps, which follow each other without end.

Saved positions count in this order, so a seed must always give the same one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.folder.mixing import find_quotas
from wdsproc.training.batches import batch_by_length, split_largest_batches
from wdsproc.training.catalog import Catalog
from wdsproc.training.settings import OrderSettings

# Each purpose has random numbers of its own, which these keys derive from the seed.
_ORDER_OF_SHARDS = 0
_ORDER_IN_SHARD = 1
_ORDER_IN_GROUP = 2
_CROPS_AND_CAPTIONS = 3

_MAX_KEPT_PLACES = 1 << 20  # This bounds the memory of the orders of shards that are kept for reuse.


class Stretch(NamedTuple):
    """The samples `start` to `stop` of a shard, in the order that the shard has in one lap of its folder.

    `shard` is an index in the catalog's `shards`.
    """

    shard: int
    lap: int
    start: int
    stop: int


@dataclass(frozen=True)
class Group:
    """The samples of one group, in the order in which they are read.

    Attributes:
        shards: The index of each sample's shard in the catalog, as `[samples]`.
        places: Each sample's place among those that are read from its shard, as `[samples]`.
        draws: Random numbers below 1 for each sample's crop and caption, as `[samples, 2]`.
        item_bounds: Item `n` has the samples from `item_bounds[n]` up to `item_bounds[n + 1]`.
    """

    shards: np.ndarray
    places: np.ndarray
    draws: np.ndarray
    item_bounds: list[int]


@dataclass(frozen=True)
class _Batching:
    """A group's samples as they are first cut into batches. `shards` and `places` are as in `Group`.

    `random` is the group's generator, from which the order of the batches is drawn next. It is None without
    shuffling.
    """

    shards: np.ndarray
    places: np.ndarray
    batch_sizes: list[int]
    random: np.random.Generator | None


class Lineup:
    """Stretches that lie end to end, and can be cut at any sample.

    Attributes:
        edges: The sample at which each stretch begins, and then the end, as `[stretches + 1]`.
    """

    def __init__(self, stretches: list[Stretch]) -> None:
        self.stretches = stretches
        self.edges = np.cumsum([0, *(stretch.stop - stretch.start for stretch in stretches)])
        self.samples = int(self.edges[-1])

    def cut(self, start: int, stop: int) -> list[Stretch]:
        """Return the stretches that hold just the samples `start` to `stop` of the lineup."""
        first = np.searchsorted(self.edges, start, "right") - 1
        last = np.searchsorted(self.edges, stop)
        trimmed = []
        for stretch, edge in zip(self.stretches[first:last], self.edges[first:last].tolist(), strict=True):
            new_start = stretch.start + max(0, start - edge)
            new_stop = min(stretch.stop, stretch.start + stop - edge)
            if new_start < new_stop:
                trimmed.append(Stretch(stretch.shard, stretch.lap, new_start, new_stop))
        return trimmed


def find_epoch_quotas(catalog: Catalog, weights: Sequence[float] | None) -> list[int]:
    """Return how many samples each folder gives to an epoch, which is as long as all folders together."""
    sizes = [catalog.count_samples(folder) for folder in range(len(catalog.folders))]
    if weights is None:
        return sizes
    return find_quotas(sizes, weights)


class Plan:
    """What one rank reads in one epoch.

    Attributes:
        groups: The stretches of each of the rank's groups. `arrange_group` puts their samples in order.
        item_counts: The number of items in each group.
        length: The number of items in the epoch. If the groups have more, the last items are not read.
    """

    def __init__(
        self, catalog: Catalog, quotas: Sequence[int], order: OrderSettings, rank: int, epoch: int
    ) -> None:
        self._catalog = catalog
        self._order = order
        self._rank = rank
        self.epoch = epoch
        # Where few shards are cut up for all ranks, counting batches needs each one's order again and again.
        self._shard_orders: dict[tuple[int, int], np.ndarray] = {}  # by shard and lap
        self._room_for_places = _MAX_KEPT_PLACES
        self._lineups = [self._line_up_folder(folder, quota) for folder, quota in enumerate(quotas)]
        self.groups = self._cut_groups(rank)

        natural_counts = self._count_items(rank, self.groups)
        natural_length = sum(natural_counts)
        self.length = natural_length
        if order.batched and order.equal_batches and order.world_size > 1:
            self.length = self._find_common_length(natural_length, epoch_samples=sum(quotas))
        self._extra_batches = self._spread_extra_batches(self.length - natural_length, natural_counts)
        self.item_counts = [
            natural + extra for natural, extra in zip(natural_counts, self._extra_batches, strict=True)
        ]
        self._shard_orders.clear()
        self._room_for_places = 0

    def arrange_group(self, number: int) -> Group:
        """Put the samples of one of this rank's groups in their final order."""
        batching = self._batch_group(self._rank, number, self.groups[number])
        shards = batching.shards
        places = batching.places
        batch_sizes = np.array(split_largest_batches(batching.batch_sizes, self._extra_batches[number]))

        # Batches that go by length are shuffled whole, or every group would run from long to short.
        if batching.random and self._order.batch_frames:
            batch_order = batching.random.permutation(len(batch_sizes))
            turn_of_batch = np.argsort(batch_order)
            sample_order = np.argsort(np.repeat(turn_of_batch, batch_sizes), kind="stable")
            shards = shards[sample_order]
            places = places[sample_order]
            batch_sizes = batch_sizes[batch_order]

        random = self._make_random(_CROPS_AND_CAPTIONS, self.epoch, self._rank, number)
        return Group(
            shards=shards,
            places=places,
            draws=random.random((len(places), 2)),
            item_bounds=[0, *np.cumsum(batch_sizes).tolist()],
        )

    def _make_random(self, purpose: int, *keys: int) -> np.random.Generator:
        """Return a generator that depends on nothing but the seed, the purpose and these numbers."""
        return np.random.default_rng(np.random.SeedSequence(self._order.seed, spawn_key=(purpose, *keys)))

    # From folders to a rank's groups

    def _line_up_folder(self, folder: int, quota: int) -> Lineup:
        """Line up the samples that a folder gives to this epoch, for all ranks together.

        An epoch goes on where the last one stopped, so a folder of low weight is still read in full.
        """
        if not quota:
            return Lineup([])
        lap_samples = self._catalog.count_samples(folder)
        epoch_start = self.epoch * quota
        first_lap = epoch_start // lap_samples
        last_lap = (epoch_start + quota - 1) // lap_samples
        stretches: list[Stretch] = []
        for lap in range(first_lap, last_lap + 1):
            stretches += self._order_lap(folder, lap)
        start = epoch_start - first_lap * lap_samples
        return Lineup(Lineup(stretches).cut(start, start + quota))

    def _order_lap(self, folder: int, lap: int) -> Iterator[Stretch]:
        """Yield the stretches of one lap of a folder in order."""
        order = self._order
        shards = self._catalog.folders[folder]
        stretches_per_shard = 1
        if order.shuffle:
            # Few shards are cut up, so that every rank still has several to interleave.
            wanted = math.ceil(order.world_size * order.interleave / len(shards))
            stretches_per_shard = min(wanted, order.world_size)

        stretch_numbers = np.arange(len(shards) * stretches_per_shard)
        if order.shuffle:
            self._make_random(_ORDER_OF_SHARDS, folder, lap).shuffle(stretch_numbers)
        for number in stretch_numbers.tolist():
            shard = shards[number // stretches_per_shard]
            number_in_shard = number % stretches_per_shard
            samples = self._catalog.shards[shard].count
            start = samples * number_in_shard // stretches_per_shard
            stop = samples * (number_in_shard + 1) // stretches_per_shard
            yield Stretch(shard, lap, start, stop)

    def _cut_groups(self, rank: int) -> list[list[Stretch]]:
        """Return the stretches of each of a rank's groups. Every group has its share of every folder."""
        lineups = self._cut_rank_share(rank)
        cuts = self._find_group_cuts(lineups)
        cuts_by_folder = cuts.tolist()
        groups = []
        for number in range(cuts.shape[1] - 1):
            stretches = []
            for lineup, folder_cuts in zip(lineups, cuts_by_folder, strict=True):
                stretches += lineup.cut(folder_cuts[number], folder_cuts[number + 1])
            if stretches:
                groups.append(stretches)
        return groups

    def _cut_rank_share(self, rank: int) -> list[Lineup]:
        """Return a rank's share of each folder's lineup."""
        world_size = self._order.world_size
        rank_lineups = []
        samples_before = 0
        for lineup in self._lineups:
            even_share, odd_samples = divmod(lineup.samples, world_size)
            # The ranks that get a folder's odd samples follow those that got the previous folder's.
            turns = (np.arange(world_size) - samples_before) % world_size
            shares = np.where(turns < odd_samples, even_share + 1, even_share)
            start = int(shares[:rank].sum())
            stop = int(shares[: rank + 1].sum())
            rank_lineups.append(Lineup(lineup.cut(start, stop)))
            samples_before += lineup.samples
        return rank_lineups

    def _find_group_cuts(self, lineups: list[Lineup]) -> np.ndarray:
        """Return the sample of each lineup at which each group begins, as `[folders, groups + 1]`."""
        order = self._order
        # A folder with no more than `interleave` shards can have them all open, and so asks for no cut.
        most_stretches = 1
        for lineup in lineups:
            if len({stretch.shard for stretch in lineup.stretches}) > order.interleave:
                most_stretches = max(most_stretches, len(lineup.stretches))
        group_count = math.ceil(most_stretches / order.interleave)

        # Each group gets an equal number of a folder's stretches. That may be a fraction, which cuts one.
        fractions = np.linspace(0, 1, group_count + 1)
        exact_cuts = []
        for lineup in lineups:
            cuts_in_stretches = fractions * len(lineup.stretches)
            exact_cuts.append(np.interp(cuts_in_stretches, np.arange(len(lineup.edges)), lineup.edges))
        cuts = np.array(exact_cuts).round().astype(np.int64)

        if order.batch_size and not order.batch_frames:
            # The largest folder's cuts move on, so that all groups but the last have whole batches.
            largest = cuts[:, -1].argmax()
            shortfalls = -cuts.sum(axis=0) % order.batch_size
            moved_cuts = np.minimum(cuts[largest] + shortfalls, cuts[largest, -1])
            cuts[largest] = np.maximum.accumulate(moved_cuts)
        return cuts

    # Giving all ranks the same number of batches

    def _count_items(self, rank: int, groups: list[list[Stretch]]) -> list[int]:
        """Return the number of items in each of a rank's groups, before any batch is divided."""
        if not self._order.batch_frames:
            return [math.ceil(_count_samples(group) / (self._order.batch_size or 1)) for group in groups]
        return [
            len(self._batch_group(rank, number, group).batch_sizes) for number, group in enumerate(groups)
        ]

    def _find_common_length(self, own_length: int, epoch_samples: int) -> int:
        """Return the most batches that any rank has, or fewer if some rank has not that many samples."""
        world_size = self._order.world_size
        fewest_samples = epoch_samples // world_size
        if not fewest_samples:
            raise UsageError(f"{epoch_samples} samples cannot give a batch to {world_size} ranks")
        most_batches = own_length
        for rank in range(world_size):
            if rank != self._rank:
                batches = sum(self._count_items(rank, self._cut_groups(rank)))
                most_batches = max(most_batches, batches)
        return min(most_batches, fewest_samples)

    def _spread_extra_batches(self, missing_batches: int, natural_counts: list[int]) -> list[int]:
        """Share out the batches that this rank lacks among its groups, by how many more each could make."""
        if missing_batches <= 0:
            return [0] * len(natural_counts)
        spare_samples = [
            _count_samples(group) - batches
            for group, batches in zip(self.groups, natural_counts, strict=True)
        ]
        spare_before = np.cumsum([0, *spare_samples])
        extra_before = spare_before * missing_batches // spare_before[-1]
        return np.diff(extra_before).tolist()

    # From a group's stretches to its batches

    def _batch_group(self, rank: int, number: int, stretches: list[Stretch]) -> _Batching:
        """Shuffle a group's samples, or sort them by length, and cut them into batches."""
        order = self._order
        places_by_stretch = [self._list_places(stretch) for stretch in stretches]
        places = np.concatenate(places_by_stretch)
        stretch_sizes = [stretch.stop - stretch.start for stretch in stretches]
        shards = np.repeat([stretch.shard for stretch in stretches], stretch_sizes)
        random = None
        if order.shuffle:
            random = self._make_random(_ORDER_IN_GROUP, self.epoch, rank, number)

        if order.batch_frames:
            frames = self._read_frames(stretches, places_by_stretch)
            sample_order, batch_sizes = batch_by_length(
                frames, max_frames=order.batch_frames, max_samples=order.batch_size, random=random
            )
        else:
            sample_order = np.arange(len(places)) if random is None else random.permutation(len(places))
            batch_sizes = _cut_even_batches(len(places), order.batch_size or 1)
        return _Batching(
            shards=shards[sample_order], places=places[sample_order], batch_sizes=batch_sizes, random=random
        )

    def _list_places(self, stretch: Stretch) -> np.ndarray:
        """Return the places of a stretch's samples, among those that are read from its shard."""
        samples = self._catalog.shards[stretch.shard].count
        # A whole shard needs no order of its own, as its group is shuffled anyway.
        if not self._order.shuffle or stretch.stop - stretch.start == samples:
            return np.arange(stretch.start, stretch.stop)
        shard_order = self._shard_orders.get((stretch.shard, stretch.lap))
        if shard_order is None:
            shard_order = self._make_random(_ORDER_IN_SHARD, stretch.shard, stretch.lap).permutation(samples)
            if samples <= self._room_for_places:
                self._shard_orders[stretch.shard, stretch.lap] = shard_order
                self._room_for_places -= samples
        return shard_order[stretch.start : stretch.stop]

    def _read_frames(self, stretches: list[Stretch], places_by_stretch: list[np.ndarray]) -> np.ndarray:
        """Return the length that each of these samples will have after cropping, as `[samples]`."""
        frames = []
        for stretch, places in zip(stretches, places_by_stretch, strict=True):
            shard_frames = self._catalog.read_lengths(self._catalog.shards[stretch.shard])
            frames.append(shard_frames[places])
        return np.clip(np.concatenate(frames), 0, self._order.crop_frames)


def _count_samples(stretches: list[Stretch]) -> int:
    return sum(stretch.stop - stretch.start for stretch in stretches)


def _cut_even_batches(samples: int, batch_size: int) -> list[int]:
    """Return the sizes of as many whole batches as there can be, and of a smaller one for the rest."""
    whole_batches, rest = divmod(samples, batch_size)
    sizes = [batch_size] * whole_batches
    if rest:
        sizes.append(rest)
    return sizes
