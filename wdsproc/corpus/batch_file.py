"""A temporary file in which the rows of all shards wait, from the listing until a worker reads them."""

import os
import pickle
import tempfile

from wdsproc.core.collector import no_collection
from wdsproc.corpus.batches import Batch
from wdsproc.storage.scratch import get_temporary_folder


class BatchFile:
    """Batches by name, kept on disk because the rows of a large corpus would not fit in memory.

    The file has no name and is read by position, so forked workers can share it.
    """

    def __init__(self) -> None:
        folder = get_temporary_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._offset_and_length: dict[str, tuple[int, int]] = {}

    def add(self, batch: Batch) -> None:
        """Store a batch, which takes the place of any earlier batch of the same name."""
        with no_collection():
            data = pickle.dumps(batch)
        self._offset_and_length[batch.name] = (self._file.tell(), len(data))
        self._file.write(data)
        self._file.flush()

    def __getitem__(self, name: str) -> Batch:
        offset, length = self._offset_and_length[name]
        with no_collection():
            return pickle.loads(os.pread(self._file.fileno(), length, offset))

    def close(self) -> None:
        self._file.close()
