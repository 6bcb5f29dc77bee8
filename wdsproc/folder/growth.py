"""Deciding which rows of a corpus go into which shard, in a folder that may hold an earlier job on it.

A folder grows by new shards: each row that was packed before keeps its shard, and new rows get new shards.
Only the splits that the corpus has at present are looked at. Whether a shard may change is for the guard to
say.

The first cut, which is the listing's `initial_shards`, is the layout that a first job on the corpus would
choose. Compared with that, each shard of an earlier job is one of these:

    settled   The first cut gives the shard just the rows that it has. That is the common case, and quick
              to see.
    retired   The user has deleted its tar, and some or all of its files. It is not written again.
    kept      It is any other shard. `folder/matching.py` finds its rows one by one, and it is written again
              if they have changed, or removed if none is left.
"""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from msgspec import structs

from wdsproc.corpus.batches import Batch, cut_into_batches
from wdsproc.corpus.keys import KeyAllocator
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.splits import TRAIN
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder import migration
from wdsproc.folder.matching import Match, RowMatcher
from wdsproc.folder.packed_rows import read_packed_rows
from wdsproc.folder.receipts import FINISHED
from wdsproc.folder.state import FolderState
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.lists import natural_sort_key
from wdsproc.storage.sources import Source

# A source with nothing but `train/` is packed without a folder, so these two folders are one split.
_ALTERNATIVE_FOLDERS = {"": TRAIN, TRAIN: ""}


@dataclass
class ShardLayout:
    """The shards that a corpus is to have in an output folder, and what becomes of the earlier ones.

    Attributes:
        shards: The shards that stand for the corpus.
        changed: The names of those among them whose rows differ from the stored ones.
        removed: The names of the earlier shards in which no row has a place any more.
        retired: The names of the earlier shards whose tar the user has deleted, with some or all of their
            files. Their names and keys stay taken, as tokens may be all that is left of them.
    """

    shards: list[Source]
    changed: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    retired: set[str] = field(default_factory=set)


def lay_out(folder_state: FolderState, listing: CorpusListing, afresh: bool) -> ShardLayout:
    """Decide on the corpus's shards, and leave each shard's rows in the `listing`.

    With `afresh`, the rows are cut into shards as by a first job, wherever they were packed before.
    """
    folder_by_split = _find_folders_of_splits(folder_state, listing)
    known = {name for name in folder_state.known if posixpath.dirname(name) in folder_by_split.values()}
    once_finished = {
        name for name, receipt in folder_state.receipt_summaries.items() if receipt.status in FINISHED
    }
    earlier = known & (once_finished | folder_state.with_tars)

    if afresh:
        layout = ShardLayout(shards=list(listing.initial_shards.values()))
        layout.removed = (known & folder_state.with_tars) - listing.initial_shards.keys()
    else:
        layout = _Growth(folder_state, listing, folder_by_split, earlier).extend_layout()

    names_in_use = {shard.name for shard in layout.shards}
    never_written = known - earlier
    layout.removed = (layout.removed | never_written) - names_in_use
    # A deleted tar counts if it lay in one of these splits, or came from this very source.
    own_shards = earlier | _find_shards_of_source(folder_state, listing)
    deleted = (own_shards & once_finished) - folder_state.with_tars
    layout.retired = deleted - names_in_use - layout.removed
    layout.shards.sort(key=lambda shard: natural_sort_key(shard.name))
    return layout


def _find_shards_of_source(folder_state: FolderState, listing: CorpusListing) -> set[str]:
    """Name the shards of the runs that had this corpus and this `--split`."""
    names: set[str] = set()
    for run in folder_state.runs:
        if run.source == listing.corpus.recorded_name and run.split == listing.corpus.split:
            names.update(shard.name for shard in run.shards)
    return names


def _find_folders_of_splits(folder_state: FolderState, listing: CorpusListing) -> dict[str, str]:
    """Find the folder that holds the earlier shards of each split. It usually has the split's own name."""
    splits = {posixpath.dirname(name) for name in listing.initial_shards}
    folders_in_use = {posixpath.dirname(name) for name in folder_state.known}
    own_runs = [run for run in folder_state.runs if run.source == listing.corpus.recorded_name]
    own_folders = {posixpath.dirname(shard.name) for run in own_runs for shard in run.shards}
    unclaimed_folders = own_folders - splits

    folder_by_split = {}
    for split in splits:
        alternative = _ALTERNATIVE_FOLDERS.get(split, split)
        if split not in folders_in_use and alternative in unclaimed_folders:
            folder_by_split[split] = alternative
        else:
            folder_by_split[split] = split
    return folder_by_split


class _Growth:
    """Fits a corpus's rows into the shards that are there, and cuts the other rows into new shards.

    `earlier` names the shards of the corpus's splits that have a tar, or were finished once.
    """

    def __init__(
        self,
        folder_state: FolderState,
        listing: CorpusListing,
        folder_by_split: dict[str, str],
        earlier: set[str],
    ) -> None:
        self.folder_state = folder_state
        self.listing = listing
        self.folder_by_split = folder_by_split
        self.earlier = earlier
        self.keys = KeyAllocator()
        self.matcher = RowMatcher(listing)
        self.recorded_sources: dict[str, Source] = {}  # Each is as its shard's receipt describes it.
        for name, receipt in folder_state.read_whole_receipts(earlier):
            if receipt.status in FINISHED:
                self.recorded_sources[name] = listing.make_shard_source(
                    receipt.source.url, receipt.source.size, name
                )

    def extend_layout(self) -> ShardLayout:
        """Return the layout. Its `retired`, and the removal of unwritten shards, are left to the caller."""
        first_cut = self.listing.initial_shards
        settled = {name for name, shard in first_cut.items() if self._is_settled(name, shard)}
        unsettled = sorted(self.earlier - settled, key=natural_sort_key)
        if not unsettled:
            return ShardLayout(shards=list(first_cut.values()))

        self._give_places_to_matcher(unsettled)
        unplaced_rows = self._read_rows(name for name in first_cut if name not in settled)
        new_rows = self.matcher.match(unplaced_rows)
        retired = [name for name in unsettled if self._is_retired(name)]
        kept = sorted(set(unsettled).difference(retired), key=natural_sort_key)

        # The keys that stay are reserved first, so that no other row takes one of them.
        for name in settled:
            self._reserve_keys(name, self._list_keys_in_first_cut(name))
        for name in retired:
            self._reserve_keys(name, self._list_keys_of_deleted_rows(name))
        for name in kept:
            self._reserve_keys(name, self._list_unchanged_keys(name))

        layout = ShardLayout(shards=[first_cut[name] for name in settled])
        for name in kept:
            self._add_kept_shard(name, layout)
        rows_without_shard = chain(self._find_surviving_rows(retired), map(self._give_free_number, new_rows))
        self._add_new_shards(rows_without_shard, layout)
        return layout

    def _is_settled(self, name: str, shard: Source) -> bool:
        """Tell whether the stored shard has just the rows that the first cut gives it."""
        recorded = self.recorded_sources.get(name)
        # A shard's address ends in the fingerprint of its rows. Its receipt repeats that, without secrets.
        if recorded == replace(shard, url=shard.shown):
            return True
        return migration.had_same_rows(self.folder_state.listing, recorded, shard)

    def _give_places_to_matcher(self, names: list[str]) -> None:
        """Tell the matcher which rows these shards hold. A row that fits several gets the one added first.

        A row that was packed again after its tar was deleted belongs where it was packed last. So the shards
        with tars are added first, and then the others from the last to the first.
        """
        with_tars = [name for name in names if name in self.folder_state.with_tars]
        without_tars = [name for name in reversed(names) if name not in self.folder_state.with_tars]
        rows_by_shard = DiskMap()
        for name, packed_rows in read_packed_rows(self.folder_state, names):
            rows_by_shard.add(name, packed_rows)
        for name in with_tars + without_tars:
            self.matcher.add_shard(
                split=posixpath.dirname(name),
                shard=name,
                rows=rows_by_shard.get(name)[0],
                has_tar=name in self.folder_state.with_tars,
            )

    def _read_rows(self, names: Iterable[str]) -> Iterator[Utterance]:
        """Yield the rows of these shards of the first cut, each with its folder as its split."""
        for name in names:
            for row in self.listing.batches[name].rows.values():
                yield structs.replace(row, split=self.folder_by_split[row.split])

    def _is_retired(self, name: str) -> bool:
        """Tell whether the shard's tar is deleted and cannot be made again as it was.

        A deleted tar is written again only with all its samples, because its tokens stand for all of them.
        """
        if name in self.folder_state.with_tars:
            return False
        present = self._find_positions_with_files(name)
        packed_rows = self.matcher.get_packed_rows(name)
        written = {position for position, packed in enumerate(packed_rows) if packed.sound}
        return not present or not written <= present

    def _find_positions_with_files(self, name: str) -> set[int]:
        """Return the positions of the shard's rows that are still in the corpus, with their files."""
        return {match.place.position for match in self.matcher.get_matches(name) if match.row.size}

    def _find_surviving_rows(self, retired: Collection[str]) -> Iterator[Utterance]:
        """Yield the rows of retired shards whose files are still there."""
        for name in retired:
            for match in self.matcher.get_matches(name):
                if match.row.size:
                    yield _restore_number(match)

    def _reserve_keys(self, shard: str, keys: Iterable[str]) -> None:
        split = posixpath.dirname(shard)
        for key in keys:
            self.keys.reserve(split, key)

    def _list_keys_in_first_cut(self, name: str) -> Iterator[str]:
        batch = self.listing.batches[name]
        for key in batch.rows:
            yield key
            yield from batch.piece_keys.get(key, ())

    def _list_keys_of_deleted_rows(self, name: str) -> Iterator[str]:
        present = self._find_positions_with_files(name)
        for position, packed in enumerate(self.matcher.get_packed_rows(name)):
            if position not in present:
                yield packed.key
                yield from packed.pieces

    def _list_unchanged_keys(self, name: str) -> Iterator[str]:
        """Yield the keys of the shard's unchanged rows, and the numbers that its changed rows keep."""
        for match in self.matcher.get_matches(name):
            if match.is_unchanged:
                yield match.place.packed.key
                yield from match.place.packed.pieces
            elif match.row.is_numbered:
                yield _restore_number(match).name

    def _add_kept_shard(self, name: str, layout: ShardLayout) -> None:
        """Add the shard to the layout with the rows that have a place in it, or remove it if none has."""
        matches = self.matcher.get_matches(name)
        if not matches:
            layout.removed.add(name)
            return

        batch = Batch(name)
        unchanged_count = 0
        for match in matches:
            row = _restore_number(match)
            if match.is_unchanged:
                unchanged_count += 1
                batch.add(match.place.packed.key, row, match.place.packed.pieces)
                continue
            key = row.name  # A number has been reserved already.
            if not row.is_numbered:
                key = self.keys.take(row.split, row.name)
            batch.add(key, row, self.keys.take_for_pieces(row, key))
        shard = self.listing.add_batch(batch)

        is_unchanged = unchanged_count == len(self.matcher.get_packed_rows(name))
        if is_unchanged and name in self.recorded_sources:
            layout.shards.append(self.recorded_sources[name])
        else:
            layout.shards.append(shard)
            layout.changed.add(name)

    def _add_new_shards(self, rows: Iterable[Utterance], layout: ShardLayout) -> None:
        """Cut the rows into shards, and add those to the layout. They may take removed shards' names."""
        limit = self.listing.corpus.settings.shard_size
        taken_names = self.earlier - layout.removed
        planned_sizes = self._find_planned_sizes()
        for batch in cut_into_batches(rows, limit, self.keys, taken=taken_names, planned_sizes=planned_sizes):
            layout.shards.append(self.listing.add_batch(batch))
            if batch.name in layout.removed:
                layout.changed.add(batch.name)

    def _find_planned_sizes(self) -> dict[str, int | None]:
        """Return the sizes of the shards that earlier runs have planned, and none has written so far."""
        sizes = {}
        for run in reversed(self.folder_state.runs):  # The latest run comes last, so its size stays.
            for shard in run.shards:
                if shard.name not in self.earlier:
                    sizes[shard.name] = shard.size
        return sizes

    def _give_free_number(self, row: Utterance) -> Utterance:
        """Return a new row. If it has only a number for a name, it gets a number that is no one's key."""
        if not row.is_numbered:
            return row
        number = self.keys.find_free_number(row.split, int(row.name))
        return structs.replace(row, name=str(number))


def _restore_number(match: Match) -> Utterance:
    """Return the matched row. If it has only a number for a name, it gets the one it was packed under."""
    if not match.row.is_numbered:
        return match.row
    packed = match.place.packed
    name = packed.key
    if not packed.version:
        # This row was recovered from the tar, so its key is a sample's: `7-0` for the first of row 7's.
        name = name.removesuffix("-0")
    return structs.replace(match.row, name=name)
