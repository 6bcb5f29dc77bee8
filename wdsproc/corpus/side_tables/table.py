"""A side table on disk, in which the rows of one name are found at once.

A row's key is the parts of its name in reverse order, and then its `shard_id`. So the key of `en/a/001` in
shard 7 is `001/a/en/`, a zero byte and `7`. That puts all the names that end in `a/001` side by side.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wdsproc.corpus.side_tables.rows import SideRow, read_side_rows
from wdsproc.samples.selection import Selection
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.scratch import delete_abandoned_files, get_temporary_folder, scratch_folder, scratch_path
from wdsproc.storage.sources import Source, Transfer


class SideTable:
    """The rows of one table, by the name of the recording that they are about."""

    def __init__(self, rows: DiskMap) -> None:
        self._rows = rows

    @classmethod
    def read(
        cls, url: str, encoding: str | None, transfer: Transfer, path: Path | None = None
    ) -> "SideTable":
        """Read a table into the file at `path`, or else into a temporary file."""
        rows = DiskMap(path)
        for row in read_side_rows(url, encoding, transfer):
            rows.add(_make_key(row.audio, shard_id_of(row)), row)
        rows.finish()
        return cls(rows)

    @classmethod
    def open(cls, path: Path) -> "SideTable":
        """Open a file that `read` has filled."""
        return cls(DiskMap(path, finished=True))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[SideRow]:
        return iter(self._rows)

    def rows_named(self, name: str) -> Iterator[SideRow]:
        """Yield the rows that have exactly this name, whatever their `shard_id`."""
        return self._rows.values_with_prefix(_make_key(name, shard_id=""))

    def rows_named_in_shard(self, name: str, shard_id: str) -> list[SideRow]:
        """Return the rows with this name and this `shard_id`. An empty id asks for rows that have none."""
        return self._rows.get(_make_key(name, shard_id))

    def rows_ending_in(self, name: str) -> Iterator[SideRow]:
        """Yield the rows that have this name, with or without further folders before it."""
        return self._rows.values_with_prefix(_reverse_parts(name))


def shard_id_of(row: SideRow) -> str:
    """Return the number in a row's `shard_id` without leading zeros, or an empty string if it has none."""
    if not row.utterances:
        return ""
    cell = row.utterances[0].metadata.get("shard_id")
    if cell is None:
        return ""
    number = re.fullmatch(r"0*([0-9]+)(\.0)?", str(cell).strip())
    return number[1] if number else ""


@contextmanager
def share_table(source: Source, selection: Selection, transfer: Transfer) -> Iterator[Path]:
    """Yield the file of the one table that serves all shards, for `SideTable.open`.

    The ranks of a machine take turns under a lock. The first reads the table and publishes its file, and the
    others make hard links to that file. Where locks or links do not work, each rank reads the table itself.
    """
    identity = ascii((source.table, source.table_version, selection.encoding))
    digest = hashlib.sha256(identity.encode()).hexdigest()
    lock_path = scratch_path(get_temporary_folder(), f"{digest}-lock")
    published_path = scratch_path(get_temporary_folder(), f"{digest}-table")
    with scratch_folder() as folder, lock_path.open("a") as lock_file:
        own_path = folder / "rows"
        with suppress(OSError):
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        # What a killed job has left behind may be an older table from the same address.
        delete_abandoned_files(get_temporary_folder())
        try:
            os.link(published_path, own_path)
        except OSError:
            SideTable.read(source.table or "", selection.encoding, transfer, path=own_path)
            with suppress(OSError):
                os.link(own_path, published_path)
        try:
            with own_path.open("rb") as table_file:
                # This shared lock keeps the next rank from deleting the file as abandoned.
                with suppress(OSError):
                    fcntl.flock(table_file, fcntl.LOCK_SH)
                lock_file.close()  # This lets the next rank have its turn.
                yield own_path
        finally:
            published_path.unlink(missing_ok=True)
            lock_path.unlink(missing_ok=True)


def _reverse_parts(name: str) -> str:
    return "/".join(reversed(name.split("/"))) + "/"


def _make_key(name: str, shard_id: str) -> str:
    return f"{_reverse_parts(name)}\0{shard_id}"
