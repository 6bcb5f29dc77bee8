"""Laying out a source's shards in a folder that may hold an earlier `pack`.

A folder grows by new shards: each row that was packed before keeps its shard, and new rows get new ones.
Only the splits that the source has now are looked at. Whether a shard may change is for the guard to say.
"""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from wdsproc.folder.packed_rows import read_packed_rows
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.splits import TRAIN
from wdsproc.folder.survey import Survey
from wdsproc.packing.cutting import Batch, ShardSize, cut
from wdsproc.packing.keys import Keys
from wdsproc.packing.listing import SourceListing
from wdsproc.packing.matching import Match, Matcher
from wdsproc.packing.rows import Row
from wdsproc.storage.lists import natural_order
from wdsproc.storage.sources import Source

# A source with nothing but `train/` is packed without a folder, so the two are one split.
_SAME_SPLIT = {"": TRAIN, TRAIN: ""}


@dataclass
class ShardLayout:
    """`shards` are those that stand for the source, and `changed` names the ones that have other rows now.

    `removed` names the earlier shards that no row has a place in any more. `retired` names those whose tar
    and files the user has both deleted. Their names and keys stay taken, as tokens may be all that is left.
    """

    shards: list[Source]
    changed: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    retired: set[str] = field(default_factory=set)


def lay_out(survey: Survey, listing: SourceListing, limit: ShardSize, afresh: bool) -> ShardLayout:
    """Decide on the shards, whose rows are then in the `listing`. `afresh` disregards where rows are now."""
    folders = _folders_of_splits(survey, listing)
    known = [name for name in survey.planned if posixpath.dirname(name) in folders.values()]
    finished = {name for name in known if name in survey.briefs and survey.briefs[name].status in FINISHED}
    earlier = finished | survey.with_tars.intersection(known)
    if afresh:
        layout = ShardLayout(list(listing.first_cut.values()))
        layout.removed = survey.with_tars.intersection(known) - listing.first_cut.keys()
    else:
        layout = _Growth(survey, listing, folders, earlier).lay_out(limit)
    names = {shard.name for shard in layout.shards}
    layout.removed |= set(known) - earlier - names  # they were planned, but never written
    layout.removed -= names
    layout.shards.sort(key=lambda shard: natural_order(shard.name))
    return layout


def _folders_of_splits(survey: Survey, listing: SourceListing) -> dict[str, str]:
    """Find the folder that holds the earlier shards of each split."""
    splits = set(map(posixpath.dirname, listing.first_cut))
    in_use = set(map(posixpath.dirname, survey.planned))
    own_runs = (run for run in survey.runs if run.source == listing.known_as)
    own_folders = {posixpath.dirname(shard.name) for run in own_runs for shard in run.shards}
    folders = {}
    for split in splits:
        other = _SAME_SPLIT.get(split, split)
        was_elsewhere = split not in in_use and other in own_folders - splits
        folders[split] = other if was_elsewhere else split
    return folders


class _Growth:
    """Fits the rows into the `earlier` shards, and cuts those that are left into new ones."""

    def __init__(
        self, survey: Survey, listing: SourceListing, folders: dict[str, str], earlier: set[str]
    ) -> None:
        self.survey = survey
        self.listing = listing
        self.folders = folders
        self.earlier = earlier
        self.keys = Keys()
        self.matcher = Matcher(listing.spool, listing.version_of)
        self.as_packed = {
            name: Source(receipt.source.url, receipt.source.size, name)
            for name, receipt in survey.receipts(earlier)
            if receipt.status in FINISHED
        }

    def lay_out(self, limit: ShardSize) -> ShardLayout:
        first_cut = self.listing.first_cut
        # A shard's address ends in the fingerprint of its rows, and its receipt repeats that.
        settled = {name for name, shard in first_cut.items() if self._address(name) == shard.shown}
        unsettled = sorted(self.earlier - settled, key=natural_order)
        if not unsettled:
            return ShardLayout(list(first_cut.values()))
        layout = ShardLayout([first_cut[name] for name in settled])
        for name in settled:
            self._reserve_keys(self.listing.spool[name])
        for name, rows in read_packed_rows(self.survey, unsettled):
            self.matcher.add_shard(posixpath.dirname(name), name, rows, name in self.survey.with_tars)
        new_rows = self.matcher.match(self._rows_of(name for name in first_cut if name not in settled))
        # Rows that keep their keys come first, so that no other row takes one of those.
        layout.retired = set(filter(self._is_retired, unsettled))
        for name in unsettled:
            self._reserve(name, self._kept_keys(name, is_retired=name in layout.retired))
        for name in unsettled:
            if name not in layout.retired:
                self._rebuild(name, layout)
        taken = self.earlier - layout.removed
        for batch in cut(map(self._numbered_freely, new_rows), limit, self.keys, taken):
            layout.shards.append(self.listing.add(batch))
            if batch.name in layout.removed:
                layout.changed.add(batch.name)
        return layout

    def _address(self, name: str) -> str | None:
        return self.as_packed[name].url if name in self.as_packed else None

    def _rows_of(self, names: Iterable[str]) -> Iterator[Row]:
        for name in names:
            for row in self.listing.spool[name].rows.values():
                yield replace(row, split=self.folders[row.split])

    def _reserve_keys(self, batch: Batch) -> None:
        for key in batch.rows:
            self._reserve(batch.name, [key, *batch.piece_keys.get(key, ())])

    def _reserve(self, shard: str, keys: Iterable[str]) -> None:
        for key in keys:
            self.keys.reserve(posixpath.dirname(shard), key)

    def _is_retired(self, name: str) -> bool:
        if name in self.survey.with_tars:
            return False
        return not any(match.row.size for match in self.matcher.matches(name))

    def _kept_keys(self, name: str, is_retired: bool) -> Iterator[str]:
        """Yield the keys that stay as they are in this shard."""
        if is_retired:
            for packed in self.matcher.packed_rows(name):
                yield from (packed.key, *packed.pieces)
            return
        for match in self.matcher.matches(name):
            if match.is_unchanged:
                yield from (match.place.packed.key, *match.place.packed.pieces)
            elif match.row.is_numbered:
                yield _number_of(match)

    def _rebuild(self, name: str, layout: ShardLayout) -> None:
        """Add the shard to the layout, with the rows that have a place in it."""
        matches = self.matcher.matches(name)
        if not matches:
            layout.removed.add(name)
            return
        batch = Batch(name)
        for match in matches:
            row, packed = match.row, match.place.packed
            if row.is_numbered:
                row = replace(row, name=_number_of(match))
            if match.is_unchanged:
                batch.add(packed.key, row, packed.pieces)
            else:
                key = row.name if row.is_numbered else self.keys.take(row.split, row.name)
                batch.add(key, row, self.keys.take_for_pieces(row, key))
        shard = self.listing.add(batch)
        is_same = self.matcher.is_complete(name) and all(match.is_unchanged for match in matches)
        if is_same and name in self.as_packed:
            layout.shards.append(self.as_packed[name])
        else:
            layout.shards.append(shard)
            layout.changed.add(name)

    def _numbered_freely(self, row: Row) -> Row:
        if not row.is_numbered:
            return row
        return replace(row, name=str(self.keys.free_number(row.split, int(row.name))))


def _number_of(match: Match) -> str:
    """A row that has only a number for a name keeps the one that it was packed under."""
    key = match.place.packed.key
    return key if match.place.packed.version else key.removesuffix("-0")  # of a row of several samples
