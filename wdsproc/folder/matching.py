"""Finding, for the rows of a corpus, the places that an earlier job gave them in its shards.

A row is known first by its version, which costs no reading. Failing that it is known by its sound, so a file
that was renamed, and a row whose number has shifted, keep their places. Only then does its key count.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder.contents import hash_stored_sound
from wdsproc.samples.events import PackedRow
from wdsproc.samples.fields import safe_key
from wdsproc.storage.disk_map import DiskMap

# These are the ways in which a place can be looked up.
_BY_VERSION = "version"
_BY_KEY_AND_SOUND = "key and sound"
_BY_SOUND = "sound"
_BY_KEY = "key"
_BY_KEY_IN_TAR = "key in a tar"


class Place(NamedTuple):
    """Where an earlier job put a row.

    Attributes:
        shard: The shard's name.
        position: The row's position among that shard's rows.
        packed: The row as the shard has recorded it.
        has_tar: False if the user has deleted the shard's tar.
    """

    shard: str
    position: int
    packed: PackedRow
    has_tar: bool


class Match(NamedTuple):
    """A row of the corpus and its place. It `is_unchanged` if it has the version that was packed there."""

    place: Place
    row: Utterance
    is_unchanged: bool


class RowMatcher:
    """Matches the rows of a corpus with the places in earlier shards.

    Call `add_shard` for each shard, then `match` once, and then `get_matches` for the result. A row that
    fits several places gets the one that was added first. All rows wait on disk, as a corpus may be large.
    """

    def __init__(self, listing: CorpusListing) -> None:
        self._loader = Loader(listing.corpus)
        self._version_of = listing.version_of
        # Each place is stored once for each way of finding it, under the split, the way and the value.
        self._places = DiskMap()
        # For each shard, this has a flag for each of its places.
        self._is_filled: dict[str, bytearray] = {}
        # For each split, this counts the samples in tars that no row has matched yet.
        self._unmatched_sounds: Counter[str] = Counter()
        self._matches_by_shard = DiskMap()
        self._packed_rows_by_shard = DiskMap()

    def add_shard(self, split: str, shard: str, rows: list[PackedRow], has_tar: bool) -> None:
        """Offer the places of one earlier shard, which has these rows."""
        self._is_filled[shard] = bytearray(len(rows))
        self._packed_rows_by_shard.add(shard, rows)
        for position, packed in enumerate(rows):
            place = Place(shard, position, packed, has_tar)
            key = _remove_repeat_suffix(packed.key)
            ways = [(_BY_KEY, key)]
            if packed.version:
                ways.append((_BY_VERSION, packed.version))
            if packed.sound:
                ways.append((_BY_KEY_AND_SOUND, f"{key} {packed.sound}"))
            if has_tar:
                ways.append((_BY_KEY_IN_TAR, key))
            if packed.sound and has_tar:
                ways.append((_BY_SOUND, packed.sound))
                self._unmatched_sounds[split] += 1
            for way, value in ways:
                self._places.add(f"{split}\0{way}\0{value}", place)

    def match(self, rows: Iterable[Utterance]) -> Iterator[Utterance]:
        """Give each row its place if it has one, and return the other rows, which are new, in their order.

        All rows are tried in one way before any is tried in the next. So a weak match never takes the place
        of a row that a stronger way would find.
        """
        finders = (self._find_by_version, self._find_by_key_and_sound, self._find_by_sound, self._find_by_key)
        for find_place in finders:
            is_unchanged = find_place == self._find_by_version
            unmatched = DiskMap()  # With a single key, it serves as a list on disk.
            for row in rows:
                place = find_place(row)
                if place:
                    self._fill(place, row, is_unchanged)
                else:
                    unmatched.add("", row)
            rows = unmatched
        return iter(rows)

    def get_matches(self, shard: str) -> list[Match]:
        """List the rows that have a place in this shard, in the shard's order."""
        return sorted(self._matches_by_shard.get(shard), key=lambda match: match.place.position)

    def get_packed_rows(self, shard: str) -> list[PackedRow]:
        return self._packed_rows_by_shard.get(shard)[0]

    def _find_by_version(self, row: Utterance) -> Place | None:
        return self._take_place(row, _BY_VERSION, self._version_of(row))

    def _find_by_key_and_sound(self, row: Utterance) -> Place | None:
        key = _make_key(row)
        if f"{row.split}\0{_BY_KEY}\0{key}" not in self._places:  # This spares reading the sound.
            return None
        return self._take_place(row, _BY_KEY_AND_SOUND, f"{key} {self._hash_sound(row)}")

    def _find_by_sound(self, row: Utterance) -> Place | None:
        if not self._unmatched_sounds[row.split]:  # This spares reading the sound.
            return None
        sound = self._hash_sound(row)
        if not sound:
            return None
        return self._take_place(row, _BY_SOUND, sound)

    def _find_by_key(self, row: Utterance) -> Place | None:
        """Find the place of a row that was mended, broken or given another sound. It stays where it was.

        Where the tar was deleted, another sound under an old key is a new sample, because it must not replace
        the tokens that were made of the old sound. Only a row without any bytes keeps such a place.
        """
        way = _BY_KEY_IN_TAR if row.size else _BY_KEY
        return self._take_place(row, way, _make_key(row))

    def _take_place(self, row: Utterance, way: str, value: str) -> Place | None:
        """Return the first place that can be found in this way and is still free."""
        while True:
            place = self._places.pop_first(f"{row.split}\0{way}\0{value}")
            if place is None or not self._is_filled[place.shard][place.position]:
                return place

    def _hash_sound(self, row: Utterance) -> str | None:
        """Read the row, and hash the sound of its first sample. Return None if the row cannot be read."""
        try:
            content = self._loader.load(row)
        except DataError:
            return None
        first_sample = content.inner_samples[0] if content.inner_samples else content
        return hash_stored_sound(first_sample.members)

    def _fill(self, place: Place, row: Utterance, is_unchanged: bool) -> None:
        self._is_filled[place.shard][place.position] = True
        if place.packed.sound and place.has_tar:
            self._unmatched_sounds[row.split] -= 1
        self._matches_by_shard.add(place.shard, Match(place, row, is_unchanged))


def _remove_repeat_suffix(key: str) -> str:
    """Remove the `~2` or `~3` that a key gets when its name has come before."""
    return re.sub(r"~\d+$", "", key)


def _make_key(row: Utterance) -> str:
    return _remove_repeat_suffix(safe_key(row.name))
