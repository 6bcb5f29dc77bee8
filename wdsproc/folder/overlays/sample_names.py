"""The names by which a table can call the samples of some folders, in a temporary file.

A sample's key is in its shard's index. Its id is in its JSON, so finding ids means reading tars. That is put
off until a table needs it.
"""

import re
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from wdsproc.folder.state import FolderState
from wdsproc.samples.fields import ORIGINAL_KEY, json_field
from wdsproc.samples.ids import find_sample_id
from wdsproc.storage.registry import make_absolute

T = TypeVar("T")
CACHE_KIB = 2000  # The system caches the file too, so more would buy little speed.
_NAMES_PER_QUERY = 900  # Old builds of SQLite take fewer than 1,000 parameters.
# A key that wdsproc had to change has a hash or a `~2` at its end, before any number of a piece.
_CHANGED_KEY = re.compile(r"(-[0-9a-f]{6}|~\d+)(-\d{5,})?$", re.MULTILINE)


class _Recording(msgspec.Struct, gc=False):
    """Only the hash of a `RecordingInfo`."""

    xxh3: str | None = None


class _SoundRow(msgspec.Struct, gc=False):
    """Only the key and the hashes of an `IndexRow`, which are much quicker to parse than the whole row."""

    key: str
    source: dict[str, _Recording]
    xxh3: str | None = None


Match = tuple[int, int, int, str]
"""A sample that has some name. There is one for every row, so this is a plain tuple.

It holds the position of the sample's shard in `SampleNames.shards`, the sample's position in that shard, 1 if
the name is only the sample's id, and the hash of its sound. That hash is empty if the index has none.
"""


@dataclass
class NamedShard:
    """A finished shard of one of the folders.

    Attributes:
        folder: The position of its folder among all.
        folder_url: The absolute address of that folder.
        has_changed_keys: Whether some key looks as if it stood in for another name.
        has_several_recordings: Whether some sample has more than one recording.
        knows_ids: Whether its tar has been searched for ids.
    """

    folder: int
    folder_state: FolderState
    folder_url: str
    name: str
    split: str
    has_changed_keys: bool = False
    has_several_recordings: bool = False
    knows_ids: bool = False

    def read_index(self, kind: type[T]) -> list[T]:
        return dict(self.folder_state.read_indexes([self.name], kind))[self.name]

    def read_key(self, position: int) -> str:
        return self.read_index(_SoundRow)[position].key


class SampleNames:
    """Finds samples by key or id. Use it in a `with` block, which deletes the temporary file.

    Attributes:
        shards: The finished shards of all folders, whatever their split.
        numbers_by_name: The positions in `shards` of the shards that have each name.
    """

    def __init__(self, folder_states: Sequence[FolderState]) -> None:
        self.shards: list[NamedShard] = []
        self.numbers_by_name: dict[str, list[int]] = {}
        self._has_likely_ids = False
        self._db = sqlite3.connect("")
        self._db.executescript(
            f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-{CACHE_KIB};"
            "CREATE TABLE sample(name BLOB, shard INTEGER, position INTEGER, is_id INTEGER, sound TEXT)"
        )
        for folder, folder_state in enumerate(folder_states):
            self._add_keys(folder, folder_state)
        # One sort is quicker than keeping the names sorted. With all columns, the index answers by itself.
        self._db.execute("CREATE INDEX by_name ON sample(name, shard, position, is_id, sound)")

    def __enter__(self) -> "SampleNames":
        return self

    def __exit__(self, *exception: object) -> None:
        self._db.close()

    def find(self, names: Iterable[str]) -> dict[str, list[Match]]:
        """Return the samples that have each of these names. A name that none has is left out."""
        name_by_bytes = {_encode(name): name for name in names}
        wanted = list(name_by_bytes)
        matches: dict[str, list[Match]] = {}
        for start in range(0, len(wanted), _NAMES_PER_QUERY):
            batch = wanted[start : start + _NAMES_PER_QUERY]
            query = f"SELECT * FROM sample WHERE name IN ({','.join('?' * len(batch))})"
            for row in self._db.execute(query, batch):
                matches.setdefault(name_by_bytes[row[0]], []).append(row[1:])
        return matches

    def find_in_shard(self, name: str, shard_name: str) -> list[Match]:
        """Return the sample with this key, or else those with this id, in each shard of that name."""
        query = "SELECT shard, position, is_id, sound FROM sample WHERE name = ? AND shard = ?"
        matches = []
        for number in self.numbers_by_name[shard_name]:
            matches += prefer_keys(self._db.execute(query, (_encode(name), number)).fetchall())
        return matches

    def has_name_beginning(self, start: str) -> bool:
        lowest = _encode(start)
        above_all = lowest + b"\xff"  # UTF-8 never has this byte.
        query = "SELECT 1 FROM sample WHERE name >= ? AND name < ? LIMIT 1"
        return self._db.execute(query, (lowest, above_all)).fetchone() is not None

    def add_likely_ids(self) -> None:
        """Add the ids of the shards whose keys show that they have some.

        A source can also bring an `original_key` of its own, which no key shows. So the first shard of each
        folder is read too, and if that has such ids, then all shards are.
        """
        if self._has_likely_ids:
            return
        self._has_likely_ids = True
        seen_folders = set()
        for number, shard in enumerate(self.shards):
            if shard.has_changed_keys or shard.folder not in seen_folders:
                seen_folders.add(shard.folder)
                keys_with_ids = self._add_ids(number)
                if not all(map(_CHANGED_KEY.search, keys_with_ids)):
                    self.add_all_ids()
                    return

    def add_all_ids(self) -> bool:
        """Add the ids of every shard, and tell whether any new ones were found."""
        self._has_likely_ids = True
        found_any = False
        for number in range(len(self.shards)):
            if self._add_ids(number):
                found_any = True
        return found_any

    def _add_keys(self, folder: int, folder_state: FolderState) -> None:
        folder_url = make_absolute(folder_state.url).rstrip("/")
        names = [name for name, receipt in folder_state.finished.items() if receipt.counts.written]
        for name, rows in folder_state.read_indexes(names, _SoundRow):
            number = len(self.shards)
            shard = NamedShard(
                folder=folder,
                folder_state=folder_state,
                folder_url=folder_url,
                name=name,
                split=folder_state.split_of(name),
                has_changed_keys=bool(_CHANGED_KEY.search("\n".join(row.key for row in rows))),
                has_several_recordings=any(len(row.source) > 1 for row in rows),
            )
            self.shards.append(shard)
            self.numbers_by_name.setdefault(name, []).append(number)
            self._insert((_encode(row.key), number, at, 0, _hash_sound(row)) for at, row in enumerate(rows))

    def _add_ids(self, number: int) -> list[str]:
        """Add the ids of a shard's samples, unless that is done. Return the keys that are not the id."""
        shard = self.shards[number]
        if shard.knows_ids:
            return []
        shard.knows_ids = True
        marker = ORIGINAL_KEY.encode()
        id_by_position = {}
        for position, sample in enumerate(shard.folder_state.read_samples(shard.name)):
            if marker in sample.members.get(json_field(sample.members), b""):
                sample_id = find_sample_id(sample.key, sample.metadata())
                if sample_id != sample.key:
                    id_by_position[position] = sample_id
        if not id_by_position:
            return []
        rows = shard.read_index(_SoundRow)
        self._insert(
            (_encode(sample_id), number, position, 1, _hash_sound(rows[position]))
            for position, sample_id in id_by_position.items()
        )
        return [rows[position].key for position in id_by_position]

    def _insert(self, rows: Iterable[tuple[bytes, int, int, int, str]]) -> None:
        self._db.executemany("INSERT INTO sample VALUES (?, ?, ?, ?, ?)", rows)


def prefer_keys(matches: list[Match]) -> list[Match]:
    """Return the samples whose key is the name, or all matches if it is only their id."""
    return [match for match in matches if not match[2]] or matches


def _hash_sound(row: _SoundRow) -> str:
    """Return the hash of the decoded recordings, or else that of the stored ones, or else an empty string."""
    hashes = ""
    for recording in row.source.values():
        hashes += recording.xxh3 or ""
    return hashes or row.xxh3 or ""


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
