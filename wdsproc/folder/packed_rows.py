"""The rows of a corpus that each shard stands for, so that a rerun can find them again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from wdsproc.folder.contents import from_index, index_rows, read_contents
from wdsproc.folder.records import dump_record, index_path, parse_record, rows_path
from wdsproc.folder.state import FolderState
from wdsproc.samples.events import PackedRow


class _RowsRecord(Struct):
    """It holds only for the tar that has this `sha256`."""

    sha256: str
    rows: list[PackedRow]


def rows_record(name: str, sha256: str, rows: Sequence[PackedRow]) -> dict[str, bytes]:
    """Return the file that records a shard's rows, by its path."""
    return {rows_path(name): dump_record(_RowsRecord(sha256, list(rows)), None)}


def read_packed_rows(
    folder_state: FolderState, names: Iterable[str]
) -> Iterator[tuple[str, list[PackedRow]]]:
    """Yield each shard's rows. Without a record that fits, the shard itself tells all but their versions."""
    unread = {rows_path(name): name for name in names}
    for path, data in folder_state.store.read_many(
        [path for path in unread if path in folder_state.listing], folder_state.listing
    ):
        brief = folder_state.receipt_summaries.get(unread[path])
        with suppress(ValueError):
            record = parse_record(data, _RowsRecord)
            if brief and record.sha256 == brief.sha256:
                yield unread.pop(path), record.rows
    for name in unread.values():
        yield name, _rows_in_shard(folder_state, name)


def _rows_in_shard(folder_state: FolderState, name: str) -> list[PackedRow]:
    if name in folder_state.with_tars:
        held = read_contents(folder_state.store, name) or []
    else:
        held = [from_index(row) for row in index_rows(folder_state.store.read(index_path(name)))]
    rows: dict[str, PackedRow] = {}
    for sample in held:
        row = rows.setdefault(sample.member_key, PackedRow(sample.member_key, sound=sample.stored, pieces=[]))
        if sample.span:
            row.pieces.append(sample.key)
    for _, receipt in folder_state.receipts([name]):
        for problem in receipt.problems:
            if problem.outcome and problem.key:
                rows.setdefault(problem.key, PackedRow(problem.key))
    return list(rows.values())
