"""The summary's note on the rows of a shared side table that no sample took.

No single shard can tell which rows those are, since a row may belong to any other shard.
"""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from wdsproc.core.text import count
from wdsproc.corpus.side_tables.rows import SideRow
from wdsproc.corpus.side_tables.table import SideTable
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.table_pairing import bare_name
from wdsproc.samples.events import ROWS_USED
from wdsproc.storage.disk_map import DiskMap

_MAX_ROWS_NAMED = 20


def note_unused_rows(folder_state: FolderState, open_table: Callable[[], Path | None]) -> list[str]:
    """Return a note that counts the unused rows and names some, once every shard is finished."""
    unfinished_shards = folder_state.planned.keys() - folder_state.finished.keys()
    if unfinished_shards:
        return []
    path = open_table()
    if path is None:
        return []
    table = SideTable.open(path)
    used_count = sum(receipt.tallies.get(ROWS_USED, 0) for receipt in folder_state.finished.values())
    unused_count = len(table) - used_count
    if unused_count <= 0:
        return []
    sample_names = _collect_sample_names(folder_state)
    surely_unused = (row for row in table if not _may_be_used(row, sample_names))
    examples = [f"{row.audio} ({row.fault or row.place})" for row in islice(surely_unused, _MAX_ROWS_NAMED)]
    note = f"{count(unused_count, 'row')} of --metadata without a sample"
    if not examples:
        return [note]
    if len(examples) < unused_count:
        examples.append("others")
    return [f"{note}: {', '.join(examples)}"]


def _collect_sample_names(folder_state: FolderState) -> DiskMap:
    """Collect the bare names of all samples, whether they were written or left out."""
    names = DiskMap()
    for _, index in folder_state.read_indexes(folder_state.finished, IndexRow):
        for line in index:
            names.add(bare_name(line.key))
            if line.piece:
                names.add(bare_name(line.piece.key))
    # A sample that was left out is in no index, but its shard's receipt has a problem with its key.
    shards_with_left_out = [
        name
        for name, receipt in folder_state.finished.items()
        if receipt.counts.read > receipt.counts.written
    ]
    for _, receipt in folder_state.read_whole_receipts(shards_with_left_out):
        for problem in receipt.problems:
            names.add(bare_name(problem.key or ""))
    return names


def _may_be_used(row: SideRow, sample_names: DiskMap) -> bool:
    """Tell whether any sample is named like the row's recording or like one of its utterances."""
    row_names = [row.audio, *(utterance.name for utterance in row.utterances)]
    return any(bare_name(name) in sample_names for name in row_names)
