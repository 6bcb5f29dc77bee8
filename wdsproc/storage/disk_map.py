"""Values by key in a temporary file, for whatever grows with the corpus and might not fit in memory."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CACHE_KIB = 16_000
_ROWS_PER_INSERT = 1000


class DiskMap:
    """A map from keys to pickled values, in an SQLite file. A key can have several, which keep their order.

    Without a `path`, the file has no name and vanishes with the map. With `finished`, the map opens a file
    that another map has filled and finished, and only reads it.
    """

    def __init__(self, path: Path | None = None, finished: bool = False, cache_kib: int = _CACHE_KIB) -> None:
        address = ""
        if path:
            address = f"{path.absolute().as_uri()}?immutable={int(finished)}"
        self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._pending_rows: list[tuple[bytes, bytes]] = []
        self._indexed = finished
        if not finished:
            self._db.executescript(
                f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-{cache_kib};"
                "CREATE TABLE item(key BLOB, value BLOB)"
            )

    def add(self, key: str | bytes, value: Any = None) -> None:
        """Store a value under `key`, after any values that the key has already."""
        self._pending_rows.append((_encode_key(key), pickle.dumps(value)))
        if len(self._pending_rows) >= _ROWS_PER_INSERT:
            self._flush()

    def get(self, key: str) -> list[Any]:
        """Return the values stored under `key`, in the order in which they were added."""
        return list(self._select_values("WHERE key = ? ORDER BY rowid", _encode_key(key)))

    def __contains__(self, key: str) -> bool:
        self.finish()
        row = self._db.execute("SELECT 1 FROM item WHERE key = ? LIMIT 1", (_encode_key(key),)).fetchone()
        return row is not None

    def pop_first(self, key: str) -> Any:
        """Return the first value under `key`, and delete it. Return None if there is none."""
        self.finish()
        query = "SELECT rowid, value FROM item WHERE key = ? ORDER BY rowid LIMIT 1"
        row = self._db.execute(query, (_encode_key(key),)).fetchone()
        if row is None:
            return None
        rowid, value = row
        self._db.execute("DELETE FROM item WHERE rowid = ?", (rowid,))
        return pickle.loads(value)

    def pop(self, key: str) -> list[Any]:
        """Return the values stored under `key`, and delete them."""
        values = self.get(key)
        if values:
            self._db.execute("DELETE FROM item WHERE key = ?", (_encode_key(key),))
        return values

    def __len__(self) -> int:
        """Count the values, of which a key can have several."""
        self._flush()
        return self._db.execute("SELECT count(*) FROM item").fetchone()[0]

    def count_keys(self) -> int:
        self.finish()
        return self._db.execute("SELECT count(DISTINCT key) FROM item").fetchone()[0]

    def __iter__(self) -> Iterator[Any]:
        """Yield all values, in the order in which they were added."""
        self._flush()
        for (value,) in self._db.execute("SELECT value FROM item ORDER BY rowid"):
            yield pickle.loads(value)

    def values_with_prefix(self, start: str) -> Iterator[Any]:
        """Yield the values whose keys begin with `start`, in the order of their keys."""
        lowest = _encode_key(start)
        above_all = lowest + b"\xff"  # UTF-8 never has this byte.
        return self._select_values("WHERE key >= ? AND key < ? ORDER BY key, rowid", lowest, above_all)

    def groups(self) -> Iterator[list[Any]]:
        """Yield the values of each key, in the order in which the keys first came."""
        self.finish()
        for (key,) in self._db.execute("SELECT key FROM item GROUP BY key ORDER BY min(rowid)"):
            yield list(self._select_values("WHERE key = ? ORDER BY rowid", key))

    def repeated_groups(self) -> Iterator[list[Any]]:
        """Yield the values of each key that has several, in the order in which those keys first came."""
        self.finish()
        query = "SELECT key FROM item GROUP BY key HAVING count(*) > 1 ORDER BY min(rowid)"
        for (key,) in self._db.execute(query):
            yield list(self._select_values("WHERE key = ? ORDER BY rowid", key))

    def finish(self) -> None:
        """Write the pending values, and index the keys unless that is done. More values may still be added.

        The index is made only at the first lookup, as one sort is quicker than keeping the keys sorted.
        """
        self._flush()
        if not self._indexed:
            self._db.execute("CREATE INDEX by_key ON item(key)")
            self._db.commit()
            self._indexed = True

    def _select_values(self, clause: str, *parameters: bytes) -> Iterator[Any]:
        self.finish()
        rows = self._db.execute(f"SELECT value FROM item {clause}", parameters)
        return (pickle.loads(value) for (value,) in rows)

    def _flush(self) -> None:
        if self._pending_rows:
            self._db.executemany("INSERT INTO item VALUES (?, ?)", self._pending_rows)
            self._pending_rows.clear()


def _encode_key(key: str | bytes) -> bytes:
    if isinstance(key, bytes):
        return key
    return key.encode(errors="surrogatepass")
