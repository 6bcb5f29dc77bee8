"""One epoch's order, worked out from the catalog alone, so that ranks agree without talking.

    a folder's shards, shuffled    |--- 7 ---|-- 2 --|---- 5 ----|-- 0 --|--- 3 ---|
    cut by samples, for ranks      |------- rank 0 -------|------- rank 1 -------|
    cut by shards, into groups     |-- group 0 --|-- 1 ---|-- group 0 --|-- 1 ---|

A group's shards are open together, and its samples are shuffled and batched among themselves.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.training.batches import by_length, with_more_batches
from wdsproc.training.catalog import Catalog
from wdsproc.training.settings import OrderSettings

_SHARDS, _ROWS, _GROUP, _DRAWS = range(4)  # what a stream of random numbers is for


class Stretch(NamedTuple):
    """Samples `start` to `stop` of a shard, in the order that it has in that lap of its folder."""

    shard: int
    lap: int
    start: int
    stop: int


@dataclass(frozen=True)
class Group:
    """`rows` count among a shard's samples that are read. `draws` has two random numbers for each sample.

    Batch `n` is `bounds[n]` to `bounds[n + 1]`.
    """

    shards: np.ndarray
    rows: np.ndarray
    draws: np.ndarray
    bounds: list[int]


class Lineup:
    """Stretches end to end, which can be cut at any sample."""

    def __init__(self, pieces: list[Stretch]) -> None:
        self.pieces = pieces
        self.edges = np.cumsum([0, *(piece.stop - piece.start for piece in pieces)])
        self.samples = int(self.edges[-1])

    def cut(self, start: int, stop: int) -> list[Stretch]:
        first, last = np.searchsorted(self.edges, start, "right") - 1, np.searchsorted(self.edges, stop)
        placed = zip(self.pieces[first:last], self.edges[first:last].tolist(), strict=True)
        cut = [
            Stretch(shard, lap, a + max(0, start - edge), min(b, a + stop - edge))
            for (shard, lap, a, b), edge in placed
        ]
        return [piece for piece in cut if piece.start < piece.stop]


def quotas_of(catalog: Catalog, weights: Sequence[float] | None) -> list[int]:
    """The samples that each folder gives to an epoch, which is as long as all folders together."""
    sizes = [sum(catalog.shards[shard].count for shard in folder) for folder in catalog.folders]
    if weights is None:
        return sizes
    return [max(1, round(sum(sizes) * weight / sum(weights))) for weight in weights]


class Plan:
    """What one rank reads in one epoch. `counts` has the number of batches in each of its groups."""

    def __init__(
        self, catalog: Catalog, quotas: Sequence[int], order: OrderSettings, rank: int, epoch: int
    ) -> None:
        self.catalog, self.order, self.rank, self.epoch = catalog, order, rank, epoch
        self._lines = [self._line(folder, quota) for folder, quota in enumerate(quotas)]
        self.groups = self._groups(rank)
        natural = self._count(rank, self.groups)
        self._more = [0] * len(natural)
        self.length = sum(natural)
        if order.batched and order.equal_batches and order.world_size > 1:
            fewest_samples = sum(quotas) // order.world_size
            if not fewest_samples:
                raise UsageError(f"{sum(quotas)} samples cannot give a batch to {order.world_size} ranks")
            others = (sum(self._count(r, self._groups(r))) for r in range(order.world_size) if r != rank)
            self.length = min(max(self.length, *others), fewest_samples)
            if (missing := self.length - sum(natural)) > 0:
                spare = np.cumsum([0, *(_size(g) - n for g, n in zip(self.groups, natural, strict=True))])
                self._more = np.diff(spare * missing // spare[-1]).tolist()
        self.counts = [number + more for number, more in zip(natural, self._more, strict=True)]

    def group(self, number: int) -> Group:
        shards, rows, sizes, random = self._arrange(self.rank, number, self.groups[number])
        lengths = np.array(with_more_batches(sizes, self._more[number]))
        if random and self.order.batch_frames:  # or every group would run from long to short
            turns = random.permutation(len(lengths))
            places = np.argsort(np.repeat(np.argsort(turns), lengths), kind="stable")
            shards, rows, lengths = shards[places], rows[places], lengths[turns]
        draws = self._random(_DRAWS, self.epoch, self.rank, number).random((len(rows), 2))
        return Group(shards, rows, draws, [0, *np.cumsum(lengths).tolist()])

    def _random(self, purpose: int, *place: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.order.seed, spawn_key=(purpose, *place)))

    def _line(self, folder: int, quota: int) -> Lineup:
        """An epoch goes on where the last one stopped, so a folder of low weight is still read in full."""
        size = sum(self.catalog.shards[shard].count for shard in self.catalog.folders[folder])
        first, last = self.epoch * quota // size, ((self.epoch + 1) * quota - 1) // size
        laps = Lineup([piece for lap in range(first, last + 1) for piece in self._lap(folder, lap)])
        start = self.epoch * quota - first * size
        return Lineup(laps.cut(start, start + quota))

    def _lap(self, folder: int, lap: int) -> Iterator[Stretch]:
        shards, order = self.catalog.folders[folder], self.order
        # Few shards are cut up, so that every rank still has several to interleave.
        wanted = math.ceil(order.world_size * order.interleave / len(shards)) if order.shuffle else 1
        parts = min(wanted, order.world_size)
        numbers = np.arange(len(shards) * parts)
        if order.shuffle:
            self._random(_SHARDS, folder, lap).shuffle(numbers)
        for number in numbers.tolist():
            shard, part = shards[number // parts], number % parts
            count = self.catalog.shards[shard].count
            yield Stretch(shard, lap, count * part // parts, count * (part + 1) // parts)

    def _groups(self, rank: int) -> list[list[Stretch]]:
        order, lines, before = self.order, [], 0
        for line in self._lines:
            # The ranks that get a folder's odd samples follow those that got the previous folder's.
            turns = (np.arange(order.world_size) - before) % order.world_size
            shares = line.samples // order.world_size + (turns < line.samples % order.world_size)
            lines.append(Lineup(line.cut(int(shares[:rank].sum()), int(shares[: rank + 1].sum()))))
            before += line.samples
        many = [len(line.pieces) for line in lines if len({p.shard for p in line.pieces}) > order.interleave]
        steps = np.linspace(0, 1, math.ceil(max(many, default=1) / order.interleave) + 1)
        cuts = np.array(
            [np.interp(steps * len(line.pieces), np.arange(len(line.edges)), line.edges) for line in lines]
        )
        cuts = cuts.round().astype(np.int64)
        if order.batch_size and not order.batch_frames:  # whole batches in all groups but the last
            row = cuts[cuts[:, -1].argmax()]
            row[:] = np.maximum.accumulate(np.minimum(row + -cuts.sum(0) % order.batch_size, row[-1]))
        groups = (
            [
                piece
                for line, at in zip(lines, cuts.tolist(), strict=True)
                for piece in line.cut(*at[n : n + 2])
            ]
            for n in range(len(steps) - 1)
        )
        return [group for group in groups if group]

    def _count(self, rank: int, groups: list[list[Stretch]]) -> list[int]:
        if self.order.batch_frames:
            return [len(self._arrange(rank, number, group)[2]) for number, group in enumerate(groups)]
        return [math.ceil(_size(group) / (self.order.batch_size or 1)) for group in groups]

    def _arrange(
        self, rank: int, number: int, pieces: list[Stretch]
    ) -> tuple[np.ndarray, np.ndarray, list[int], np.random.Generator | None]:
        """A group's shard numbers and rows in order, the sizes of its batches, and its random numbers."""
        order = self.order
        parts = [self._rows(piece) for piece in pieces]
        rows = np.concatenate(parts)
        shards = np.repeat([piece.shard for piece in pieces], [piece.stop - piece.start for piece in pieces])
        random = self._random(_GROUP, self.epoch, rank, number) if order.shuffle else None
        if order.batch_frames:
            lengths = (self.catalog.frames(self.catalog.shards[piece.shard]) for piece in pieces)
            frames = np.concatenate([each[part] for each, part in zip(lengths, parts, strict=True)])
            frames = np.clip(frames, 0, order.crop_frames)
            places, sizes = by_length(frames, order.batch_frames, order.batch_size, random)
        else:
            places = random.permutation(len(rows)) if random else np.arange(len(rows))
            whole, rest = divmod(len(rows), order.batch_size or 1)
            sizes = [order.batch_size or 1] * whole + [rest] * bool(rest)
        return shards[places], rows[places], sizes, random

    def _rows(self, piece: Stretch) -> np.ndarray:
        count = self.catalog.shards[piece.shard].count
        if not self.order.shuffle or piece.stop - piece.start == count:
            return np.arange(piece.start, piece.stop)
        return self._random(_ROWS, piece.shard, piece.lap).permutation(count)[piece.start : piece.stop]


def _size(pieces: list[Stretch]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)
