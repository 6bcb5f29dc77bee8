"""The note on the rows that no sample took, of one table for all shards. No single shard can tell those."""

import posixpath
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from wdsproc.core.text import count
from wdsproc.corpus.side_rows import SideRow
from wdsproc.corpus.side_table import SideTable
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.samples.events import ROWS_USED
from wdsproc.storage.disk_map import DiskMap

_MAX_NAMED = 20


def unused_rows(folder_state: FolderState, table: Callable[[], Path | None]) -> list[str]:
    """Return a note that counts the unused rows and names some, once every shard is finished."""
    if folder_state.planned.keys() - folder_state.finished.keys():
        return []
    path = table()
    if path is None:
        return []
    rows = SideTable.open(path)
    unused = len(rows) - sum(brief.tallies.get(ROWS_USED, 0) for brief in folder_state.finished.values())
    if unused <= 0:
        return []
    seen = _names_read(folder_state)
    surely_unused = (row for row in rows if not _may_be_used(row, seen))
    named = [f"{row.audio} ({row.fault or row.place})" for row in islice(surely_unused, _MAX_NAMED)]
    note = f"{count(unused, 'row')} of --metadata without a sample"
    if not named:
        return [note]
    if len(named) < unused:
        named.append("others")
    return [f"{note}: {', '.join(named)}"]


def _names_read(folder_state: FolderState) -> DiskMap:
    """Collect the bare names of all samples, whether they were written or left out."""
    seen = DiskMap()
    for _, index in folder_state.indexes(folder_state.finished, IndexRow):
        for line in index:
            seen.add(_bare(line.key))
            if line.piece:
                seen.add(_bare(line.piece.key))
    with_left_out = [
        name for name, each in folder_state.finished.items() if each.counts.read > each.counts.written
    ]
    for _, receipt in folder_state.receipts(with_left_out):
        for problem in receipt.problems:
            seen.add(_bare(problem.key or ""))
    return seen


def _may_be_used(row: SideRow, seen: DiskMap) -> bool:
    names = [row.audio, *(each.name for each in row.utterances)]
    return any(_bare(name) in seen for name in names)


def _bare(name: str) -> str:
    return posixpath.basename(name).partition(".")[0]
