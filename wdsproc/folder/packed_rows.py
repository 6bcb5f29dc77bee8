"""The record of the corpus's rows that each shard stands for, so that a rerun can find them again."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from wdsproc.folder.contents import describe_row, describe_stored_shard, parse_unchecked_index
from wdsproc.folder.records import dump_record, index_path, parse_record, rows_path
from wdsproc.folder.state import FolderState
from wdsproc.samples.events import PackedRow


class _RowsRecord(Struct):
    """The content of `rows/NAME.json`.

    Attributes:
        sha256: The hash of the shard's tar. The record holds only for that very tar.
        rows: The shard's rows in order, including those that were rejected.
    """

    sha256: str
    rows: list[PackedRow]


def make_rows_file(name: str, sha256: str, rows: Sequence[PackedRow]) -> dict[str, bytes]:
    """Return the file that records a shard's rows, by its path. `sha256` is the hash of the shard's tar."""
    record = _RowsRecord(sha256=sha256, rows=list(rows))
    return {rows_path(name): dump_record(record, indent=None)}


def read_packed_rows(
    folder_state: FolderState, names: Iterable[str]
) -> Iterator[tuple[str, list[PackedRow]]]:
    """Yield each shard's name and rows. The shards that have no record which fits their tar come last."""
    remaining = {rows_path(name): name for name in names}
    listed_paths = [path for path in remaining if path in folder_state.listing]
    for path, data in folder_state.store.read_many(listed_paths, folder_state.listing):
        try:
            record = parse_record(data, _RowsRecord)
        except ValueError:
            continue
        receipt = folder_state.receipt_summaries.get(remaining[path])
        if receipt and record.sha256 == receipt.sha256:
            name = remaining.pop(path)
            yield name, record.rows
    for name in remaining.values():
        yield name, _recover_rows(folder_state, name)


def _recover_rows(folder_state: FolderState, name: str) -> list[PackedRow]:
    """Work out a shard's rows from its tar or index, and its receipt. Only their versions stay unknown."""
    if name in folder_state.with_tars:
        samples = describe_stored_shard(folder_state.store, name) or []
    else:
        index_rows = parse_unchecked_index(folder_state.store.read(index_path(name)))
        samples = [describe_row(index_row) for index_row in index_rows]

    rows: dict[str, PackedRow] = {}
    for sample in samples:
        key = sample.member_key
        if key not in rows:
            rows[key] = PackedRow(key, sound=sample.stored_xxh3, pieces=[])
        if sample.span:
            rows[key].pieces.append(sample.key)

    # A row that was left out has a place in the shard too, and only the receipt names it.
    for _, receipt in folder_state.read_whole_receipts([name]):
        for problem in receipt.problems:
            if problem.outcome and problem.key:
                rows.setdefault(problem.key, PackedRow(problem.key))
    return list(rows.values())
