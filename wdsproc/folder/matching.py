"""Finding, for the rows of a source, the places that an earlier job gave them in its shards.

A row is known first by its version, which costs no reading. Failing that it is known by its sound, so a file
that was renamed, and a row whose number has shifted, keep their places. Only then does its key count.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from wdsproc.core.errors import DataError
from wdsproc.corpus.listing import CorpusListing
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.utterances import Utterance
from wdsproc.folder.contents import stored_hash
from wdsproc.samples.events import PackedRow
from wdsproc.samples.fields import safe_key
from wdsproc.storage.disk_map import DiskMap


class Place(NamedTuple):
    """The `position`th row of a shard. `has_tar` is False if the user has deleted that shard's tar."""

    shard: str
    position: int
    packed: PackedRow
    has_tar: bool


class Match(NamedTuple):
    place: Place
    row: Utterance
    is_unchanged: bool


class Matcher:
    """Takes the rows of the shards with `add_shard`, and then those of the source with `match`.

    A row that fits several places gets the one that was added first. All rows wait on disk.
    """

    def __init__(self, listing: CorpusListing) -> None:
        self._loader = Loader(listing.origin)
        self._version_of = listing.version_of
        self._places = DiskMap()
        self._is_filled: dict[str, bytearray] = {}
        self._unfound: Counter[str] = Counter()  # by split, the samples in tars that no row has matched
        self._matches = DiskMap()
        self._packed_rows = DiskMap()

    def add_shard(self, split: str, shard: str, rows: list[PackedRow], has_tar: bool) -> None:
        self._is_filled[shard] = bytearray(len(rows))
        self._packed_rows.add(shard, rows)
        for position, packed in enumerate(rows):
            place = Place(shard, position, packed, has_tar)
            key = _without_suffix(packed.key)
            ways = [("key", key)]
            if packed.version:
                ways.append(("version", packed.version))
            if packed.sound:
                ways.append(("key and sound", f"{key} {packed.sound}"))
            if has_tar:
                ways.append(("key in a tar", key))
            if packed.sound and has_tar:
                ways.append(("sound", packed.sound))
                self._unfound[split] += 1
            for way, value in ways:
                self._places.add(f"{split}\0{way}\0{value}", place)

    def match(self, rows: Iterable[Utterance]) -> Iterator[Utterance]:
        """Give each row its place if it has one, and return the rest, which are new, in their order."""
        for find in (self._by_version, self._by_key_and_sound, self._by_sound, self._by_key):
            rest = DiskMap()
            for row in rows:
                place = find(row)
                if place:
                    self._fill(place, row, is_unchanged=find == self._by_version)
                else:
                    rest.add("", row)
            rows = rest
        return iter(rows)

    def matches(self, shard: str) -> list[Match]:
        """List the rows that have a place in this shard, in the shard's order."""
        found = self._matches.get(shard)
        return sorted(found, key=lambda match: match.place.position)

    def packed_rows(self, shard: str) -> list[PackedRow]:
        return self._packed_rows.get(shard)[0]

    def _by_version(self, row: Utterance) -> Place | None:
        return self._take(row, "version", self._version_of(row))

    def _by_key_and_sound(self, row: Utterance) -> Place | None:
        if f"{row.split}\0key\0{_key_of(row)}" not in self._places:
            return None
        return self._take(row, "key and sound", f"{_key_of(row)} {self._sound_of(row)}")

    def _by_sound(self, row: Utterance) -> Place | None:
        sound = self._sound_of(row) if self._unfound[row.split] else None
        return self._take(row, "sound", sound) if sound else None

    def _by_key(self, row: Utterance) -> Place | None:
        """A row that was mended, broken or given another sound stays where it was.

        Where the tar was deleted, other sound under an old key is a new sample: the tokens that were made
        of the old one must not be replaced by it.
        """
        return self._take(row, "key in a tar" if row.size else "key", _key_of(row))

    def _take(self, row: Utterance, way: str, value: str) -> Place | None:
        """Take the first place that can be found in this way and is still free."""
        while True:
            place = self._places.pop_first(f"{row.split}\0{way}\0{value}")
            if place is None or not self._is_filled[place.shard][place.position]:
                return place

    def _sound_of(self, row: Utterance) -> str | None:
        """Read the row, and hash the sound of its first sample."""
        with suppress(DataError):
            content = self._loader.load(row)
            return stored_hash((content.more[0] if content.more else content).members)
        return None

    def _fill(self, place: Place, row: Utterance, is_unchanged: bool) -> None:
        self._is_filled[place.shard][place.position] = True
        if place.packed.sound and place.has_tar:
            self._unfound[row.split] -= 1
        self._matches.add(place.shard, Match(place, row, is_unchanged))


def _without_suffix(key: str) -> str:
    return re.sub(r"~\d+$", "", key)


def _key_of(row: Utterance) -> str:
    return _without_suffix(safe_key(row.name))
