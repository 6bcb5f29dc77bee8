"""Laying out a source's shards in a folder that may hold an earlier job on it.

A folder grows by new shards: each row that was packed before keeps its shard, and new rows get new ones.
Only the splits that the source has now are looked at. Whether a shard may change is for the guard to say.
"""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from msgspec import structs

from wdsproc.corpus.batches import Batch, cut
from wdsproc.corpus.keys import Keys
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder import migration
from wdsproc.folder.matching import Match, Matcher
from wdsproc.folder.packed_rows import read_packed_rows
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.state import FolderState
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.lists import natural_order
from wdsproc.storage.sources import Source

# A source with nothing but `train/` is packed without a folder, so the two are one split.
_SAME_SPLIT = {"": TRAIN, TRAIN: ""}


@dataclass
class ShardLayout:
    """`shards` are those that stand for the source, and `changed` names the ones that have other rows now.

    `removed` names the earlier shards that no row has a place in any more. `retired` names those whose tar
    the user has deleted, with some or all of their files. Their names and keys stay taken, as tokens may
    be all that is left.
    """

    shards: list[Source]
    changed: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    retired: set[str] = field(default_factory=set)


def lay_out(folder_state: FolderState, listing: CorpusListing, afresh: bool) -> ShardLayout:
    """Decide on the shards, whose rows are then in the `listing`. `afresh` disregards where rows are now."""
    folders = _folders_of_splits(folder_state, listing)
    known = [name for name in folder_state.known if posixpath.dirname(name) in folders.values()]
    finished = {
        name
        for name in known
        if name in folder_state.receipt_summaries and folder_state.receipt_summaries[name].status in FINISHED
    }
    earlier = finished | folder_state.with_tars.intersection(known)
    if afresh:
        layout = ShardLayout(list(listing.first_cut.values()))
        layout.removed = folder_state.with_tars.intersection(known) - listing.first_cut.keys()
    else:
        layout = _Growth(folder_state, listing, folders, earlier).lay_out()
    names = {shard.name for shard in layout.shards}
    layout.removed |= set(known) - earlier - names  # they were planned, but never written
    layout.removed -= names
    layout.retired = _deleted_shards(folder_state, listing, earlier) - names - layout.removed
    layout.shards.sort(key=lambda shard: natural_order(shard.name))
    return layout


def _deleted_shards(folder_state: FolderState, listing: CorpusListing, earlier: set[str]) -> set[str]:
    """Name the shards without a tar that were finished once, of these splits or of this very source."""
    this = (listing.origin.known_as, listing.origin.split)
    own = {shard.name for run in folder_state.runs if (run.source, run.split) == this for shard in run.shards}
    finished = {name for name, brief in folder_state.receipt_summaries.items() if brief.status in FINISHED}
    return (finished & (own | earlier)) - folder_state.with_tars


def _folders_of_splits(folder_state: FolderState, listing: CorpusListing) -> dict[str, str]:
    """Find the folder that holds the earlier shards of each split."""
    splits = set(map(posixpath.dirname, listing.first_cut))
    in_use = set(map(posixpath.dirname, folder_state.known))
    own_runs = (run for run in folder_state.runs if run.source == listing.origin.known_as)
    own_folders = {posixpath.dirname(shard.name) for run in own_runs for shard in run.shards}
    folders = {}
    for split in splits:
        other = _SAME_SPLIT.get(split, split)
        was_elsewhere = split not in in_use and other in own_folders - splits
        folders[split] = other if was_elsewhere else split
    return folders


class _Growth:
    """Fits the rows into the `earlier` shards, and cuts those that are left into new ones.

    A shard is settled if a first job on today's source would give it just the rows that it has. That is
    the common case, and quick to see. Only for the other shards are the rows matched one by one.
    """

    def __init__(
        self, folder_state: FolderState, listing: CorpusListing, folders: dict[str, str], earlier: set[str]
    ) -> None:
        self.folder_state = folder_state
        self.listing = listing
        self.folders = folders
        self.earlier = earlier
        self.keys = Keys()
        self.matcher = Matcher(listing)
        self.stored = {
            name: listing.source(receipt.source.url, receipt.source.size, name)
            for name, receipt in folder_state.receipts(earlier)
            if receipt.status in FINISHED
        }

    def lay_out(self) -> ShardLayout:
        first_cut = self.listing.first_cut
        # A shard's address ends in the fingerprint of its rows, and its receipt repeats that.
        settled = {
            name for name, shard in first_cut.items() if self.stored.get(name) == _as_in_a_receipt(shard)
        }
        settled |= {
            name
            for name, shard in first_cut.items()
            if migration.stands_for(self.folder_state.listing, self.stored.get(name), shard)
        }
        unsettled = sorted(self.earlier - settled, key=natural_order)
        if not unsettled:
            return ShardLayout(list(first_cut.values()))
        self._add_places(unsettled)
        new_rows = self.matcher.match(self._rows_of(name for name in first_cut if name not in settled))
        retired = list(filter(self._is_retired, unsettled))
        living = sorted(set(unsettled).difference(retired), key=natural_order)

        # The keys that stay are reserved first, so that no other row takes one of those.
        for name in settled:
            self._reserve_keys(self.listing.spool[name])
        for name in retired:
            self._reserve(name, self._keys_of_deleted_rows(name))
        for name in living:
            self._reserve(name, self._unchanged_keys(name))

        layout = ShardLayout([first_cut[name] for name in settled])
        for name in living:
            self._rebuild(name, layout)
        rows = chain(self._survivors(retired), map(self._numbered_freely, new_rows))
        limit = self.listing.origin.settings.shard_size
        for batch in cut(rows, limit, self.keys, self.earlier - layout.removed, self._planned_sizes()):
            layout.shards.append(self.listing.add(batch))
            if batch.name in layout.removed:
                layout.changed.add(batch.name)
        return layout

    def _planned_sizes(self) -> dict[str, int | None]:
        """Return the sizes of the shards that earlier runs have planned, and none has written so far."""
        planned = (shard for run in reversed(self.folder_state.runs) for shard in run.shards)
        return {shard.name: shard.size for shard in planned if shard.name not in self.earlier}

    def _add_places(self, names: list[str]) -> None:
        """A row that was packed again after its tar was deleted belongs where it was packed last."""
        with_tars = [name for name in names if name in self.folder_state.with_tars]
        without = [name for name in reversed(names) if name not in self.folder_state.with_tars]
        rows = DiskMap()
        for name, packed in read_packed_rows(self.folder_state, names):
            rows.add(name, packed)
        for name in with_tars + without:
            self.matcher.add_shard(
                posixpath.dirname(name), name, rows.get(name)[0], name in self.folder_state.with_tars
            )

    def _rows_of(self, names: Iterable[str]) -> Iterator[Utterance]:
        for name in names:
            for row in self.listing.spool[name].rows.values():
                yield structs.replace(row, split=self.folders[row.split])

    def _reserve_keys(self, batch: Batch) -> None:
        for key in batch.rows:
            self._reserve(batch.name, [key, *batch.piece_keys.get(key, ())])

    def _reserve(self, shard: str, keys: Iterable[str]) -> None:
        for key in keys:
            self.keys.reserve(posixpath.dirname(shard), key)

    def _is_retired(self, name: str) -> bool:
        """A deleted tar is written again only with all its samples, as its tokens stand for those."""
        if name in self.folder_state.with_tars:
            return False
        present = {match.place.position for match in self.matcher.matches(name) if match.row.size}
        written = {n for n, packed in enumerate(self.matcher.packed_rows(name)) if packed.sound}
        return not present or not written <= present

    def _survivors(self, retired: Iterable[str]) -> Iterator[Utterance]:
        """Yield the rows of retired shards whose files are still there."""
        for name in retired:
            for match in self.matcher.matches(name):
                if match.row.size:
                    yield _as_packed(match)

    def _keys_of_deleted_rows(self, name: str) -> Iterator[str]:
        present = {match.place.position for match in self.matcher.matches(name) if match.row.size}
        for position, packed in enumerate(self.matcher.packed_rows(name)):
            if position not in present:
                yield from (packed.key, *packed.pieces)

    def _unchanged_keys(self, name: str) -> Iterator[str]:
        for match in self.matcher.matches(name):
            if match.is_unchanged:
                yield from (match.place.packed.key, *match.place.packed.pieces)
            elif match.row.is_numbered:
                yield _as_packed(match).name

    def _rebuild(self, name: str, layout: ShardLayout) -> None:
        """Add the shard to the layout, with the rows that have a place in it."""
        matches = self.matcher.matches(name)
        if not matches:
            layout.removed.add(name)
            return
        batch = Batch(name)
        for match in matches:
            row = _as_packed(match)
            packed = match.place.packed
            if match.is_unchanged:
                batch.add(packed.key, row, packed.pieces)
            else:
                key = row.name if row.is_numbered else self.keys.take(row.split, row.name)
                batch.add(key, row, self.keys.take_for_pieces(row, key))
        shard = self.listing.add(batch)
        is_same = sum(match.is_unchanged for match in matches) == len(self.matcher.packed_rows(name))
        if is_same and name in self.stored:
            layout.shards.append(self.stored[name])
        else:
            layout.shards.append(shard)
            layout.changed.add(name)

    def _numbered_freely(self, row: Utterance) -> Utterance:
        if not row.is_numbered:
            return row
        return structs.replace(row, name=str(self.keys.free_number(row.split, int(row.name))))


def _as_in_a_receipt(shard: Source) -> Source:
    return replace(shard, url=shard.shown)


def _as_packed(match: Match) -> Utterance:
    """Return the row. If it has only a number for a name, it keeps the one that it was packed under."""
    if not match.row.is_numbered:
        return match.row
    packed = match.place.packed
    # Without a version, the key is that of the tar's sample: `7-0` for the first of row 7's several.
    return structs.replace(match.row, name=packed.key if packed.version else packed.key.removesuffix("-0"))
