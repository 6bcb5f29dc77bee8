"""The shards' rows, listed once and kept on disk until they are written."""

import io
import pickle
from typing import Any

from wdsproc.core.collector import no_collection
from wdsproc.corpus.origin import Lasting
from wdsproc.packing.cutting import Batch
from wdsproc.storage.spill import Spill


class Spool:
    """Batches by name. A batch that is added under a name takes the place of an earlier one."""

    def __init__(self) -> None:
        self._batches = Spill()
        self._lasting: dict[int, Lasting] = {}

    def add(self, batch: Batch) -> None:
        with no_collection():
            self._batches.add(batch.name, self.dumps(batch))

    def __getitem__(self, name: str) -> Batch:
        with no_collection():
            return self.loads(self._batches.get(name)[-1])

    def dumps(self, value: Any) -> bytes:
        """Pickle rows, but not the open tables and other `Lasting` objects that they refer to."""
        file = io.BytesIO()
        _Pickler(file, self._lasting).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._lasting).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, lasting: dict[int, Lasting]) -> None:
        super().__init__(file)
        self.lasting = lasting

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, Lasting):
            return None
        self.lasting[id(item)] = item
        return id(item)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, lasting: dict[int, Lasting]) -> None:
        super().__init__(file)
        self.lasting = lasting

    def persistent_load(self, number: int) -> Lasting:
        return self.lasting[number]
