"""The first stage of the reader's pipeline: it follows the plan, and reads this worker's share of it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from wdsproc.sequences.grouping.passages import ShardPassages
from wdsproc.sequences.rows import Passage
from wdsproc.training.batches import as_tensor, collate
from wdsproc.training.catalog import Catalog
from wdsproc.training.catalog_shard import CatalogShard
from wdsproc.training.files import OpenShards
from wdsproc.training.id_rows import IdRows, PackedRow, read_packed_rows
from wdsproc.training.passage_file import StoredPassages
from wdsproc.training.plan import Group, Plan, find_epoch_quotas
from wdsproc.training.position import Cursor, Position
from wdsproc.training.samples import SampleBuilder
from wdsproc.training.settings import OrderSettings, SampleSettings

_GROUPS_KEPT_OPEN = 2  # The next group's shards are fetched while the current group is read.


@dataclass
class _OpenGroup:
    """A group of the plan, with the tables that lead from its `places` to samples in tars.

    Attributes:
        sample_numbers: For each plain shard, by its index in the catalog, the tar's sample at each place.
        packed_rows: For each bundle, by its index in the catalog, the row at each place.
        passages: The passages of the shards that have been read from, if rows have several samples.
    """

    group: Group
    sample_numbers: dict[int, np.ndarray] = field(default_factory=dict)
    packed_rows: dict[int, list[PackedRow]] = field(default_factory=dict)
    passages: dict[StoredPassages, ShardPassages] = field(default_factory=dict)

    def read_passage(self, shard: CatalogShard, number: int, files: OpenShards) -> Passage:
        """Read the passage that begins with the sample of this number in a plain shard's tar."""
        if shard.passages is None:
            return Passage([files.read_sample(shard.file, number)])
        if shard.passages not in self.passages:
            self.passages[shard.passages] = shard.passages.read()
        return self.passages[shard.passages].read_passage(number, partial(files.read_sample, shard.file))


class Feed:
    """Yields one rank's items. An item is a batch, or a sample where there are no batches.

    Workers take a rank's items in turn, as a DataLoader collects them. So the order is the same for any
    number of workers, and one number says where to resume.

    Attributes:
        quotas: The number of samples that each folder gives to an epoch.
    """

    def __init__(
        self,
        catalog: Catalog,
        *,
        weights: Sequence[float] | None,
        order: OrderSettings,
        content: SampleSettings,
        rank: int,
        pad: int,
    ) -> None:
        self.catalog = catalog
        self.order = order
        self._rank = rank
        self._pad = pad
        self.quotas = find_epoch_quotas(catalog, weights)
        self.builder = SampleBuilder(catalog.streams, catalog.unread_fields, catalog.has_clip, content)
        self.position = Position()
        self._caption_fields_by_shard: list[Sequence[str]] = []
        for recipe, shard_indexes in zip(catalog.recipes, catalog.folders, strict=True):
            self._caption_fields_by_shard += [recipe.caption_fields] * len(shard_indexes)
        self._plan = Plan(catalog, self.quotas, order, rank=rank, epoch=0)

    def make_undivided(self) -> "Feed":
        """Return a feed that gives this rank the items of all ranks. It shares this feed's position."""
        feed = copy(self)
        feed.order = replace(self.order, world_size=1)
        feed._rank = 0
        feed._plan = Plan(self.catalog, self.quotas, feed.order, rank=0, epoch=self._plan.epoch)
        return feed

    def plan_epoch(self, epoch: int) -> Plan:
        """Return the plan of an epoch. The latest plan is kept, so asking for it again costs nothing."""
        if self._plan.epoch != epoch:
            self._plan = Plan(self.catalog, self.quotas, self.order, rank=self._rank, epoch=epoch)
        return self._plan

    def __call__(self, epochs: int = 1, stride: int = 1) -> Iterator[dict[str, Any]]:
        """Begin a pass over this many epochs, in which each worker takes `stride` items in a row."""
        cursor = self.position.begin(stride)  # This happens at once, and not when the first item is read.
        return self._read_pass(cursor, epochs)

    def _read_pass(self, cursor: Cursor, epochs: int) -> Iterator[dict[str, Any]]:
        epoch_start = 0
        with closing(OpenShards(self.catalog.transfer)) as files:
            for epoch_offset in range(epochs):
                plan = self.plan_epoch(cursor.epoch + epoch_offset)
                if not plan.length:
                    break
                yield from self._read_epoch(plan, cursor, epoch_start, files)
                epoch_start += plan.length
        self.position.finish(cursor)

    def _read_epoch(
        self, plan: Plan, cursor: Cursor, epoch_start: int, files: OpenShards
    ) -> Iterator[dict[str, Any]]:
        """Yield this worker's items of one epoch, which begins at the item `epoch_start` of the pass."""
        epoch_end = epoch_start + plan.length
        group_start = epoch_start
        for group_number, item_count in enumerate(plan.item_counts):
            group_end = min(group_start + item_count, epoch_end)
            if cursor.item < group_end:
                open_group = self._open_group(plan, group_number, files)
                while cursor.item < group_end:
                    item = self._read_item(open_group, cursor.item - group_start, files)
                    cursor.advance()  # A state that is saved after this item must not repeat it.
                    yield item
            group_start += item_count

    def _open_group(self, plan: Plan, group_number: int, files: OpenShards) -> _OpenGroup:
        """Begin to fetch the shards of this group and the next, and put the group's samples in order."""
        shards = self.catalog.shards
        needed_files = []
        for stretches in plan.groups[group_number : group_number + _GROUPS_KEPT_OPEN]:
            for stretch in stretches:
                needed_files += [shard.file for shard in shards[stretch.shard].plain_shards]
        files.keep_open(needed_files)

        open_group = _OpenGroup(plan.arrange_group(group_number))
        for index in {stretch.shard for stretch in plan.groups[group_number]}:
            if shards[index].bundled:
                open_group.packed_rows[index] = read_packed_rows(shards[index], self.catalog.lengths)
            else:
                open_group.sample_numbers[index] = shards[index].sample_numbers()
        return open_group

    def _read_item(self, open_group: _OpenGroup, item: int, files: OpenShards) -> dict[str, Any]:
        """Return the group's item of this number."""
        bounds = open_group.group.item_bounds
        slots = range(bounds[item], bounds[item + 1])
        id_rows = self.catalog.id_rows
        if id_rows:
            rows = self._read_rows(id_rows, open_group, slots, files)
            if not self.order.batched:
                return rows[0]
            lists = {name: [row[name] for row in rows] for name in rows[0]}
            return lists | id_rows.stack(rows, length=None)

        samples = self._read_samples(open_group, slots, files)
        if self.order.batched:
            return collate(samples, self.builder.padded_axes, self._pad)
        sample = samples[0]
        for name, value in sample.items():
            if isinstance(value, np.ndarray):
                sample[name] = as_tensor(value)
        return sample

    def _read_samples(self, open_group: _OpenGroup, slots: range, files: OpenShards) -> list[dict[str, Any]]:
        """Read the samples at these slots of the group's order."""
        group = open_group.group
        samples = []
        for slot in slots:
            index = group.shards.item(slot)
            file = self.catalog.shards[index].file
            number = open_group.sample_numbers[index][group.places.item(slot)]
            stored = files.read_sample(file, number)
            caption_fields = self._caption_fields_by_shard[index]
            crop_draw, caption_draw = group.draws[slot].tolist()
            sample = self.builder.build(
                stored, file.url, caption_fields, crop_draw=crop_draw, caption_draw=caption_draw
            )
            samples.append(sample)
        return samples

    def _read_rows(
        self, id_rows: IdRows, open_group: _OpenGroup, slots: range, files: OpenShards
    ) -> list[dict[str, Any]]:
        """Read the template's rows at these slots of the group's order."""
        group = open_group.group
        rows = []
        for slot in slots:
            index = group.shards.item(slot)
            place = group.places.item(slot)
            if id_rows.pack:
                addresses = open_group.packed_rows[index][place]
            else:
                addresses = [(self.catalog.shards[index], open_group.sample_numbers[index].item(place))]
            passages = [open_group.read_passage(shard, number, files) for shard, number in addresses]
            urls = [shard.file.url for shard, _ in addresses]
            rows.append(id_rows.build_row(passages, urls, self._caption_fields_by_shard[index]))
        return rows
