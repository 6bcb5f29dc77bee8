"""Giving rows and their pieces keys that no other sample of their split has."""

from wdsproc.corpus.utterances import Utterance
from wdsproc.samples.fields import safe_key
from wdsproc.storage.disk_map import DiskMap


class Keys:
    """The keys that are taken in each split. They are kept on disk."""

    def __init__(self) -> None:
        self._taken = DiskMap()
        self._last_suffix = DiskMap()  # so that a name which comes very often stays quick
        self._next_number: dict[str, int] = {}

    def reserve(self, split: str, key: str) -> None:
        self._taken.add(f"{split}\0{key}")

    def take(self, split: str, name: str) -> str:
        """Take the key for this name. A name that comes again gets `~2`, `~3` and so on."""
        key = first = safe_key(name)
        if self._is_taken(split, first):
            (suffix,) = self._last_suffix.take(f"{split}\0{first}") or [1]
            while self._is_taken(split, key):
                suffix += 1
                key = f"{first}~{suffix}"
            self._last_suffix.add(f"{split}\0{first}", suffix)
        self.reserve(split, key)
        return key

    def take_for_pieces(self, row: Utterance, key: str) -> list[str]:
        """Take a key for each piece of the row. A first piece with the row's name has the row's key."""
        return [
            key if number == 0 and piece.name == row.name else self.take(row.split, piece.name)
            for number, piece in enumerate(row.pieces)
        ]

    def free_number(self, split: str, wanted: int) -> int:
        """Find the first number from `wanted` on that is not a key. Calls must ask for rising numbers."""
        number = max(wanted, self._next_number.get(split, 0))
        while self._is_taken(split, str(number)):
            number += 1
        self._next_number[split] = number
        return number

    def _is_taken(self, split: str, key: str) -> bool:
        return f"{split}\0{key}" in self._taken
