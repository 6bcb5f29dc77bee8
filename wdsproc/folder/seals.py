"""The record by which a rerun sees, without listing its rows, that a corpus is as the last job found it."""

from contextlib import suppress

from msgspec import Struct

from wdsproc.folder.records import SEAL, dump_record, parse_record
from wdsproc.folder.state import FolderState
from wdsproc.storage.stores import Store


class CorpusFacts(Struct, frozen=True):
    """What a summary says of a corpus. `samples` counts its whole rows and its pieces."""

    kind: str
    samples: int
    notes: list[str]


class CorpusSeal(Struct, frozen=True):
    """The `run` has finished every shard of the corpus whose files had this `fingerprint` when it began."""

    fingerprint: str
    run: str
    facts: CorpusFacts

    def holds_for(self, folder_state: FolderState) -> bool:
        """Tell whether the folder is still as that run left it."""
        if not folder_state.runs or folder_state.runs[0].id != self.run:
            return False
        return {
            shard.name for shard in folder_state.runs[0].shards
        } <= folder_state.finished.keys() - folder_state.pending


def write_seal(store: Store, seal: CorpusSeal) -> None:
    store.write(SEAL, dump_record(seal))


def read_seal(store: Store) -> CorpusSeal | None:
    """One that does not parse is as good as none: the corpus is listed."""
    data = store.read(SEAL)
    with suppress(ValueError):
        return parse_record(data, CorpusSeal) if data else None
    return None
