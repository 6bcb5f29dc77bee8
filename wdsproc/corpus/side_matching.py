"""Which rows of a `--metadata` table are about a sample."""

import posixpath
import re

from wdsproc.corpus.side_rows import SideRow
from wdsproc.corpus.side_table import SideTable, shard_id_of
from wdsproc.corpus.splits import is_train, split_in
from wdsproc.storage.sources import Source

WHOLE_NAMES_ADVICE = "give the rows their samples' whole names, or give each shard a table of its own"
_SPLIT_DEPTH = 3  # as in `dev-clean/84/121123/`; folders further out belong to the machine, not the corpus


class UnsureRow(Exception):
    """A row may or may not be about a sample. That is a fault of the table, and not of the one sample."""


class RowMatcher:
    """Finds the rows for the samples of one shard."""

    def __init__(self, table: SideTable, shard: Source) -> None:
        self._table = table
        self._split = shard.split
        number = re.search(r"([0-9]{1,18})$", shard.name)
        self._shard_id = str(int(number[1])) if number else None
        self._is_nemo = bool(re.fullmatch(r"audio_[0-9]+", posixpath.basename(shard.name)))

    def rows_for(self, name: str) -> list[SideRow]:
        """Return the rows that have the sample's whole name.

        If there are none, either name may lack the folders of the other. Raises UnsureRow if that leaves a
        choice, or if the rows belong to another split than the sample.
        """
        name = name.removeprefix("./")
        rows = self._in_this_shard(name)
        if not rows and not any(self._table.named(name)):
            similar = self._similar_name(name)
            rows = self._in_this_shard(similar) if similar else []
        return self._in_this_split(rows, name)

    def _in_this_shard(self, name: str) -> list[SideRow]:
        """Choose by `shard_id`, since NeMo copies a recording into every shard that has a piece of it.

        Outside NeMo's own tars that column may count something else, so there it never hides all the rows.
        """
        if self._shard_id is not None:
            own = self._table.named_in_shard(name, self._shard_id)
            if own or self._is_nemo:
                return own + self._table.named_in_shard(name, "")
        return list(self._table.named(name))

    def _similar_name(self, name: str) -> str | None:
        """Find the one name in the table that differs from `name` only by folders at its start."""
        places: dict[str, str] = {}  # by name, where the table first has it
        for row in self._table.ending_in(name):
            places.setdefault(row.audio, row.place)
            if len(places) > 1:
                break
        shorter = name
        while "/" in shorter:
            shorter = shorter.partition("/")[2]
            first = next(self._table.named(shorter), None)
            if first:
                places[shorter] = first.place
        if len(places) > 1:
            both = " and ".join(list(places.values())[:2])
            raise UnsureRow(f"{both} may each be about {name}: {WHOLE_NAMES_ADVICE}")
        return next(iter(places), None)

    def _in_this_split(self, rows: list[SideRow], name: str) -> list[SideRow]:
        """Leave out the rows that name another split than the one that the sample lies in."""
        split = self._split or split_in(name)
        if not rows or split is None:
            return rows
        fitting = []
        for row in rows:
            stated = _stated_split(row, name)
            if stated is None or _may_be_one_split(stated, split):
                fitting.append(row)
        if not fitting:
            raise UnsureRow(
                f"{rows[0].place} is about {_stated_split(rows[0], name)}, but {name} is in {split}: "
                "give each split a table of its own, whose rows name no other split"
            )
        return fitting


def row_identity(row: SideRow) -> str:
    """Return what tells a row from those about other recordings: its name, and any `shard_id` or `split`."""
    parts = [row.audio]
    shard_id = shard_id_of(row)
    if shard_id:
        parts.append(f"of shard {shard_id}")
    split = _split_column(row)
    if split:
        parts.append(f"in {split}")
    return " ".join(parts)


def _stated_split(row: SideRow, name: str) -> str | None:
    """Return the split that a row names, in a column or in the folders that the sample's name lacks."""
    split = _split_column(row)
    if split or not row.audio.endswith(f"/{name}"):
        return split
    folders = row.audio.removesuffix(f"/{name}").split("/")[-_SPLIT_DEPTH:]
    splits = (split_in(f"{folder}/") for folder in reversed(folders))
    return next(filter(None, splits), None)


def _may_be_one_split(first: str, second: str) -> bool:
    """Allow for other spellings, such as `val` for `dev`, and for `eval`, which may mean `test` too."""
    if is_train(first) or is_train(second):
        return is_train(first) and is_train(second)
    names = [first.lower(), second.lower()]
    has_dev = any(name.startswith(("dev", "val")) for name in names)
    has_test = any(name.startswith("test") for name in names)
    return not (has_dev and has_test)


def _split_column(row: SideRow) -> str | None:
    value = row.utterances[0].metadata.get("split") if row.utterances else None
    return split_in(f"{value}/") if isinstance(value, str) else None
