"""The seal: a record by which a rerun sees, without listing its rows, that a corpus has not changed."""

from msgspec import Struct

from wdsproc.folder.records import SEAL, dump_record, parse_record
from wdsproc.folder.state import FolderState
from wdsproc.storage.stores import Store


class CorpusFacts(Struct, frozen=True):
    """What a job's summary says of a corpus. A rerun that does not list the corpus repeats it from here.

    Attributes:
        kind: The kind of corpus, as the listing recognized it.
        samples: The number of its whole rows and its pieces.
        notes: What the user should know about it, such as which files were left out.
    """

    kind: str
    samples: int
    notes: list[str]


class CorpusSeal(Struct, frozen=True):
    """The record that a run has finished every shard of a corpus.

    Attributes:
        fingerprint: The fingerprint that the corpus's files had when the run began.
        run: The id of that run.
        facts: What the run's summary said of the corpus.
    """

    fingerprint: str
    run: str
    facts: CorpusFacts

    def holds_for(self, folder_state: FolderState) -> bool:
        """Tell whether the folder is still as the seal's run left it."""
        if not folder_state.runs:
            return False
        latest_run = folder_state.runs[0]
        if latest_run.id != self.run:
            return False
        up_to_date = folder_state.finished.keys() - folder_state.pending
        return all(shard.name in up_to_date for shard in latest_run.shards)


def write_seal(store: Store, seal: CorpusSeal) -> None:
    store.write(SEAL, dump_record(seal))


def read_seal(store: Store) -> CorpusSeal | None:
    """Return the folder's seal. An unreadable one counts as none, so the corpus is then listed again."""
    data = store.read(SEAL)
    if not data:
        return None
    try:
        return parse_record(data, CorpusSeal)
    except ValueError:
        return None
