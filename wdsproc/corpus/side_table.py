"""A `--metadata` table on disk, in which the rows of one name are found at once.

A row's key is its name backwards, and then its `shard_id`. So `en/a/001` of shard 7 is under `001/a/en/`, a
zero byte and `7`, and all the names that end in `a/001` lie side by side.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wdsproc.corpus.side_rows import SideRow, side_rows
from wdsproc.samples.selection import Selection
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.scratch import scratch_folder, scratch_path, sweep, temporary_home
from wdsproc.storage.sources import Source, Transfer


class SideTable:
    """The rows of one table, by the name of the recording that they are about."""

    def __init__(self, rows: DiskMap) -> None:
        self._rows = rows

    @classmethod
    def read(
        cls, url: str, encoding: str | None, transfer: Transfer, path: Path | None = None
    ) -> "SideTable":
        """Read a table into the file at `path`, or else into a temporary one."""
        rows = DiskMap(path)
        for row in side_rows(url, encoding, transfer):
            rows.add(_key(row.audio, shard_id_of(row)), row)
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

    def named(self, name: str) -> Iterator[SideRow]:
        """Yield the rows that have this very name, whatever their `shard_id`."""
        return self._rows.by_key(_key(name, ""))

    def named_in_shard(self, name: str, shard_id: str) -> list[SideRow]:
        """Return the rows that have this name and this `shard_id`. An empty one asks for rows without."""
        return self._rows.get(_key(name, shard_id))

    def ending_in(self, name: str) -> Iterator[SideRow]:
        """Yield the rows that have this name, with or without further folders before it."""
        return self._rows.by_key(_backwards(name))


def shard_id_of(row: SideRow) -> str:
    """Return the number in a row's `shard_id` without leading zeros, or an empty string if it has none."""
    value = row.utterances[0].metadata.get("shard_id") if row.utterances else None
    if value is None:
        return ""
    number = re.fullmatch(r"0*([0-9]+)(\.0)?", str(value).strip())
    return number[1] if number else ""


@contextmanager
def shared_table(source: Source, selection: Selection, transfer: Transfer) -> Iterator[Path]:
    """Yield the file of the one table that serves all shards.

    A node's first rank reads the table, and the others link to its file.
    """
    identity = ascii((source.table, source.table_version, selection.encoding))
    name = hashlib.sha256(identity.encode()).hexdigest()
    lock = scratch_path(temporary_home(), f"{name}-lock")
    made = scratch_path(temporary_home(), f"{name}-table")
    with scratch_folder() as folder, lock.open("a") as held:
        with suppress(OSError):
            fcntl.flock(held, fcntl.LOCK_EX)
        sweep(temporary_home())  # what a killed job left may be of an older table at the same address
        try:
            os.link(made, folder / "rows")
        except OSError:
            SideTable.read(source.table or "", selection.encoding, transfer, path=folder / "rows")
            with suppress(OSError):
                os.link(folder / "rows", made)
        try:
            with (folder / "rows").open("rb") as in_use:
                with suppress(OSError):
                    fcntl.flock(in_use, fcntl.LOCK_SH)
                held.close()
                yield folder / "rows"
        finally:
            for path in (made, lock):
                path.unlink(missing_ok=True)


def _backwards(name: str) -> str:
    return "/".join(reversed(name.split("/"))) + "/"


def _key(name: str, shard_id: str) -> str:
    return f"{_backwards(name)}\0{shard_id}"
