"""The record of what each shard has asked of a shared side table, which `runtime/table_lookups.py` uses."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from wdsproc.folder.records import dump_record, lookups_path, parse_record
from wdsproc.folder.state import FolderState
from wdsproc.samples.events import TableLookups


class _LookupsRecord(Struct):
    """The content of `lookups/NAME.json`. It holds only while the shard's receipt is that of the `run`."""

    run: str
    lookups: TableLookups


def make_lookups_file(name: str, run: str, lookups: TableLookups) -> dict[str, bytes]:
    """Return the file that records a shard's lookups, by its path. `run` is the id of the shard's run."""
    return {lookups_path(name): dump_record(_LookupsRecord(run=run, lookups=lookups), indent=None)}


def read_lookups(folder_state: FolderState, names: Iterable[str]) -> Iterator[tuple[str, TableLookups]]:
    """Yield the name and the lookups of each of these finished shards that has a valid record of them."""
    names_by_path = {lookups_path(name): name for name in names if lookups_path(name) in folder_state.listing}
    for path, data in folder_state.store.read_many(names_by_path, folder_state.listing):
        try:
            record = parse_record(data, _LookupsRecord)
        except ValueError:
            continue
        name = names_by_path[path]
        if record.run == folder_state.finished[name].run:
            yield name, record.lookups
