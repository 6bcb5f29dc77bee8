"""The first stage of the reader's pipeline: it follows the plan, and reads this worker's part of it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from wdsproc.training.batches import as_tensor, collate
from wdsproc.training.catalog import Catalog
from wdsproc.training.files import OpenShards
from wdsproc.training.id_rows import rows_of_bundle, stacked_rows
from wdsproc.training.listed import CatalogShard
from wdsproc.training.plan import Group, Plan, quotas_of
from wdsproc.training.position import Pass, Position
from wdsproc.training.samples import Sampler
from wdsproc.training.settings import OrderSettings, SampleSettings


class Feed:
    """An item is a batch, or a sample where there are no batches.

    Workers take a rank's items in turn, as a DataLoader collects them. So the order is the same for any
    number of workers, and one number says where to resume.
    """

    def __init__(
        self,
        catalog: Catalog,
        weights: Sequence[float] | None,
        order: OrderSettings,
        content: SampleSettings,
        rank: int,
        pad: int,
    ) -> None:
        self.catalog, self.order, self.rank, self.pad = catalog, order, rank, pad
        self.quotas = quotas_of(catalog, weights)
        self.sampler = Sampler(catalog.recipes[0], catalog.streams, catalog.left_out, content)
        self.position = Position()
        self._captions = [
            recipe.caption_fields
            for recipe, shards in zip(catalog.recipes, catalog.folders, strict=True)
            for _ in shards
        ]
        self._plan = Plan(catalog, self.quotas, order, rank, 0)

    def undivided(self) -> "Feed":
        """One that gives this rank everything, and has the same position."""
        whole = copy(self)
        whole.order, whole.rank = replace(self.order, world_size=1), 0
        whole._plan = Plan(self.catalog, self.quotas, whole.order, 0, self._plan.epoch)
        return whole

    def plan(self, epoch: int) -> Plan:
        if self._plan.epoch != epoch:
            self._plan = Plan(self.catalog, self.quotas, self.order, self.rank, epoch)
        return self._plan

    def __call__(self, epochs: int = 1, stride: int = 1) -> Iterator[dict[str, Any]]:
        return self._items(self.position.begin(stride), epochs)

    def _items(self, cursor: Pass, epochs: int) -> Iterator[dict[str, Any]]:
        before = 0
        with closing(OpenShards(self.catalog.transfer)) as files:
            for lap in range(epochs):
                plan = self.plan(cursor.epoch + lap)
                if not plan.length:
                    break
                yield from self._epoch(plan, cursor, before, files)
                before += plan.length
        self.position.finish(cursor)

    def _epoch(self, plan: Plan, cursor: Pass, first: int, files: OpenShards) -> Iterator[dict[str, Any]]:
        end = first + plan.length
        for number, count in enumerate(plan.counts):
            if cursor.item < (stop := min(first + count, end)):
                soon = [piece.shard for pieces in plan.groups[number : number + 2] for piece in pieces]
                files.keep(file for shard in soon for file in self.catalog.shards[shard].files)
                group = plan.group(number)
                shards = {piece.shard for piece in plan.groups[number]}
                numbers = {shard: self._places(self.catalog.shards[shard]) for shard in shards}
                while cursor.item < stop:
                    item = self._read(group, cursor.item - first, files, numbers)
                    cursor.advance()
                    yield item
            first += count

    def _places(self, shard: CatalogShard) -> Any:
        return rows_of_bundle(shard, self.catalog.lengths) if shard.members else shard.numbers()

    def _read(self, group: Group, item: int, files: OpenShards, numbers: dict[int, Any]) -> dict[str, Any]:
        samples, rows = [], self.catalog.rows
        for place in range(group.bounds[item], group.bounds[item + 1]):
            number = group.shards.item(place)
            shard, captions = self.catalog.shards[number], self._captions[number]
            found = numbers[number][group.rows.item(place)]
            wanted = found if shard.members else [(shard, found)]
            stored, urls = (
                [files.sample(each.file, n) for each, n in wanted],
                [each.file.url for each, _ in wanted],
            )
            if rows:
                samples.append(rows.item(stored, urls, captions))
            else:
                samples.append(self.sampler(stored[0], urls[0], captions, group.draws[place].tolist()))
        if not self.order.batched:
            return {name: as_tensor(v) if isinstance(v, np.ndarray) else v for name, v in samples[0].items()}
        if rows:
            return {name: [each[name] for each in samples] for name in samples[0]} | stacked_rows(
                samples, rows.layout.record.pad_id, None
            )
        return collate(samples, self.sampler.padded_axes, self.pad)
