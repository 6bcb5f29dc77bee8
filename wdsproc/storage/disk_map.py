"""Values by key in a temporary file, for whatever grows with the corpus."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CACHE_KIB = 16_000
_WAITING = 1000


class DiskMap:
    """A key can have several values, which keep their order. Without a `path`, the file has no name."""

    def __init__(self, path: Path | None = None, finished: bool = False) -> None:
        address = f"{path.absolute().as_uri()}?immutable={int(finished)}" if path else ""
        self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._waiting: list[tuple[bytes, bytes]] = []
        self._indexed = finished
        if not finished:
            self._db.executescript(
                f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-{_CACHE_KIB};"
                "CREATE TABLE item(key BLOB, value BLOB)"
            )

    def add(self, key: str | bytes, value: Any = None) -> None:
        self._waiting.append((_stored(key), pickle.dumps(value)))
        if len(self._waiting) >= _WAITING:
            self._flush()

    def get(self, key: str) -> list[Any]:
        return list(self._values("WHERE key = ? ORDER BY rowid", _stored(key)))

    def __contains__(self, key: str) -> bool:
        self.finish()
        return bool(self._db.execute("SELECT 1 FROM item WHERE key = ? LIMIT 1", (_stored(key),)).fetchone())

    def pop_first(self, key: str) -> Any:
        """Return the first value under `key`, and delete it. Return None if there is none."""
        self.finish()
        query = "SELECT rowid, value FROM item WHERE key = ? ORDER BY rowid LIMIT 1"
        found = self._db.execute(query, (_stored(key),)).fetchone()
        if found is None:
            return None
        self._db.execute("DELETE FROM item WHERE rowid = ?", (found[0],))
        return pickle.loads(found[1])

    def take(self, key: str) -> list[Any]:
        """And forget them."""
        if values := self.get(key):
            self._db.execute("DELETE FROM item WHERE key = ?", (_stored(key),))
        return values

    def __len__(self) -> int:
        self._flush()
        return self._db.execute("SELECT count(*) FROM item").fetchone()[0]

    def count_keys(self) -> int:
        self.finish()
        return self._db.execute("SELECT count(DISTINCT key) FROM item").fetchone()[0]

    def __iter__(self) -> Iterator[Any]:
        """The values, as they were added."""
        self._flush()
        for (value,) in self._db.execute("SELECT value FROM item ORDER BY rowid"):
            yield pickle.loads(value)

    def by_key(self, start: str) -> Iterator[Any]:
        """Those whose keys begin so, in the order of their keys."""
        return self._values(
            "WHERE key >= ? AND key < ? ORDER BY key, rowid", _stored(start), _stored(start) + b"\xff"
        )

    def groups(self) -> Iterator[list[Any]]:
        """Each key's values, in the order in which the keys first came."""
        self.finish()
        for (key,) in self._db.execute("SELECT key FROM item GROUP BY key ORDER BY min(rowid)"):
            yield list(self._values("WHERE key = ? ORDER BY rowid", key))

    def repeated_groups(self) -> Iterator[list[Any]]:
        """Yield the values of each key that has several, in the order in which those keys first came."""
        self.finish()
        for (key,) in self._db.execute(
            "SELECT key FROM item GROUP BY key HAVING count(*) > 1 ORDER BY min(rowid)"
        ):
            yield list(self._values("WHERE key = ? ORDER BY rowid", key))

    def finish(self) -> None:
        """The index comes after the first values, as one sort is quicker than keeping them sorted."""
        self._flush()
        if not self._indexed:
            self._db.execute("CREATE INDEX by_key ON item(key)")
            self._db.commit()
            self._indexed = True

    def _values(self, clause: str, *parameters: bytes) -> Iterator[Any]:
        self.finish()
        found = self._db.execute(f"SELECT value FROM item {clause}", parameters)
        return (pickle.loads(value) for (value,) in found)

    def _flush(self) -> None:
        if self._waiting:
            self._db.executemany("INSERT INTO item VALUES (?, ?)", self._waiting)
            self._waiting.clear()


def _stored(key: str | bytes) -> bytes:
    return key if isinstance(key, bytes) else key.encode(errors="surrogatepass")
