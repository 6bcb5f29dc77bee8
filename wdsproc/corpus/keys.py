"""Giving rows and their pieces keys that no other sample of their split has."""

from wdsproc.corpus.utterances import Utterance
from wdsproc.samples.fields import safe_key
from wdsproc.storage.disk_map import DiskMap


class KeyAllocator:
    """The keys that are taken in each split. They are kept on disk, as there is one for every sample."""

    def __init__(self) -> None:
        self._taken = DiskMap()
        # Without this, a name that comes very often would try all its earlier suffixes each time.
        self._last_suffix = DiskMap()
        self._next_number_by_split: dict[str, int] = {}

    def reserve(self, split: str, key: str) -> None:
        """Mark a key as taken, so that no later name gets that key."""
        self._taken.add(f"{split}\0{key}")

    def take(self, split: str, name: str) -> str:
        """Reserve and return a key for this name. A name that comes again gets `~2`, `~3` and so on."""
        plain_key = safe_key(name)
        key = plain_key
        if self._is_taken(split, plain_key):
            last_suffixes = self._last_suffix.pop(f"{split}\0{plain_key}")
            suffix = last_suffixes[0] if last_suffixes else 1
            while self._is_taken(split, key):
                suffix += 1
                key = f"{plain_key}~{suffix}"
            self._last_suffix.add(f"{split}\0{plain_key}", suffix)
        self.reserve(split, key)
        return key

    def take_for_pieces(self, row: Utterance, key: str) -> list[str]:
        """Take a key for each piece of the row. A first piece with the row's name shares the row's `key`."""
        piece_keys: list[str] = []
        for piece in row.pieces:
            if not piece_keys and piece.name == row.name:
                piece_keys.append(key)
            else:
                piece_keys.append(self.take(row.split, piece.name))
        return piece_keys

    def find_free_number(self, split: str, wanted: int) -> int:
        """Return the first number from `wanted` on that is not a key. Calls must ask for rising numbers."""
        number = max(wanted, self._next_number_by_split.get(split, 0))
        while self._is_taken(split, str(number)):
            number += 1
        self._next_number_by_split[split] = number
        return number

    def _is_taken(self, split: str, key: str) -> bool:
        return f"{split}\0{key}" in self._taken
