"""The shards' rows, listed once and kept on disk until they are read."""

import os
import pickle
import tempfile

from wdsproc.core.collector import no_collection
from wdsproc.corpus.batches import Batch
from wdsproc.storage.scratch import temporary_home


class BatchFile:
    """Batches by name. A batch that is added under a name takes the place of an earlier one.

    The file has no name and is read by position, so forked workers can share it.
    """

    def __init__(self) -> None:
        home = temporary_home()
        home.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=home)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}

    def add(self, batch: Batch) -> None:
        with no_collection():
            data = pickle.dumps(batch)
        self._places[batch.name] = (self._file.tell(), len(data))
        self._file.write(data)
        self._file.flush()

    def __getitem__(self, name: str) -> Batch:
        offset, length = self._places[name]
        with no_collection():
            return pickle.loads(os.pread(self._file.fileno(), length, offset))

    def close(self) -> None:
        self._file.close()
