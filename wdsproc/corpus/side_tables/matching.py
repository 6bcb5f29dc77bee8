"""Finding the rows of a side table that are about a sample: by name, then by shard, then by split."""

import posixpath
import re

from wdsproc.corpus.side_tables.rows import SideRow
from wdsproc.corpus.side_tables.table import SideTable, shard_id_of
from wdsproc.corpus.splits import is_train, split_of_folders
from wdsproc.storage.sources import Source

WHOLE_NAMES_ADVICE = "give the rows their samples' whole names, or give each shard a table of its own"
# A split lies at most this many folders above a file, as in `dev-clean/84/121123/`. Folders that are further
# out belong to the machine, and not to the corpus.
_MAX_SPLIT_DEPTH = 3


class UnsureRow(Exception):
    """A row may or may not be about a sample. That is a fault of the table, and not of the one sample."""


class RowMatcher:
    """Finds the rows for the samples of one shard."""

    def __init__(self, table: SideTable, shard: Source) -> None:
        self._table = table
        self._split = shard.split
        self._is_nemo_shard = bool(re.fullmatch(r"audio_[0-9]+", posixpath.basename(shard.name)))
        # A row's `shard_id` is compared with the number at the end of the shard's name.
        self._shard_id = None
        number = re.search(r"([0-9]{1,18})$", shard.name)
        if number:
            self._shard_id = str(int(number[1]))

    def find_rows(self, name: str) -> list[SideRow]:
        """Return the rows that have the sample's whole name.

        If there are none, either name may lack the leading folders of the other. Raise UnsureRow if that
        leaves a choice, or if the rows belong to another split than the sample.
        """
        name = name.removeprefix("./")
        rows = self._rows_in_this_shard(name)
        if not rows and not any(self._table.rows_named(name)):
            similar_name = self._find_similar_name(name)
            if similar_name:
                rows = self._rows_in_this_shard(similar_name)
        return self._keep_rows_of_this_split(rows, name)

    def _rows_in_this_shard(self, name: str) -> list[SideRow]:
        """Choose rows by `shard_id`, since NeMo copies a recording into every shard that has a piece of it.

        Outside NeMo's own tars that column may count something else, so there it never hides all the rows.
        """
        if self._shard_id is not None:
            rows = self._table.rows_named_in_shard(name, self._shard_id)
            if rows or self._is_nemo_shard:
                return rows + self._table.rows_named_in_shard(name, shard_id="")
        return list(self._table.rows_named(name))

    def _find_similar_name(self, name: str) -> str | None:
        """Find the one name in the table that differs from `name` only by folders at its start."""
        place_by_name: dict[str, str] = {}
        # The table's name may be the longer one. Two such names are enough to show a doubt.
        for row in self._table.rows_ending_in(name):
            place_by_name.setdefault(row.audio, row.place)
            if len(place_by_name) > 1:
                break
        # Or the table's name may be the shorter one.
        shorter_name = name
        while "/" in shorter_name:
            shorter_name = shorter_name.partition("/")[2]
            first_row = next(self._table.rows_named(shorter_name), None)
            if first_row:
                place_by_name[shorter_name] = first_row.place
        if len(place_by_name) > 1:
            both = " and ".join(list(place_by_name.values())[:2])
            raise UnsureRow(f"{both} may each be about {name}: {WHOLE_NAMES_ADVICE}")
        return next(iter(place_by_name), None)

    def _keep_rows_of_this_split(self, rows: list[SideRow], name: str) -> list[SideRow]:
        """Leave out the rows that name another split than the one that the sample lies in."""
        split = self._split or split_of_folders(name)
        if not rows or split is None:
            return rows
        kept_rows = []
        for row in rows:
            row_split = _split_of_row(row, name)
            if row_split is None or may_be_one_split(row_split, split):
                kept_rows.append(row)
        if not kept_rows:
            raise UnsureRow(
                f"{rows[0].place} is about {_split_of_row(rows[0], name)}, but {name} is in {split}: "
                "give each split a table of its own, whose rows name no other split"
            )
        return kept_rows


def row_identity(row: SideRow) -> str:
    """Return what tells a row from rows about other recordings: its name, and any `shard_id` or `split`."""
    parts = [row.audio]
    shard_id = shard_id_of(row)
    if shard_id:
        parts.append(f"of shard {shard_id}")
    split = _split_in_column(row)
    if split:
        parts.append(f"in {split}")
    return " ".join(parts)


def _split_of_row(row: SideRow, sample_name: str) -> str | None:
    """Return the split that a row names, in a column or in the folders that the sample's name lacks."""
    split = _split_in_column(row)
    if split or not row.audio.endswith(f"/{sample_name}"):
        return split
    extra_folders = row.audio.removesuffix(f"/{sample_name}").split("/")
    for folder in reversed(extra_folders[-_MAX_SPLIT_DEPTH:]):
        split = split_of_folders(f"{folder}/")
        if split:
            return split
    return None


def _split_in_column(row: SideRow) -> str | None:
    if not row.utterances:
        return None
    cell = row.utterances[0].metadata.get("split")
    if not isinstance(cell, str):
        return None
    return split_of_folders(f"{cell}/")


def may_be_one_split(first: str, second: str) -> bool:
    """Tell whether two names may mean one split. `val` may mean `dev`, and `eval` either `dev` or `test`."""
    if is_train(first) or is_train(second):
        return is_train(first) and is_train(second)
    names = [first.lower(), second.lower()]
    has_dev = any(name.startswith(("dev", "val")) for name in names)
    has_test = any(name.startswith("test") for name in names)
    return not (has_dev and has_test)
