"""Which of wdsproc's own output folders count as input when they are found below a folder of shards."""

import json
from typing import Any

from wdsproc.storage.registry import open_store
from wdsproc.storage.sources import Transfer
from wdsproc.storage.stores import META, Store


def holds_sources(folder: str, transfer: Transfer, packed_codes: bool) -> bool:
    """Say whether `pack` made this output folder from recordings or, with `packed_codes`, from anything.

    What `tokenize` and `repair` write is made from other shards, whose samples it would repeat.
    """
    store = open_store(folder, transfer)
    if _read_record(store, f"{META}/recipe.json").get("job") != "pack":
        return False
    return packed_codes or not _holds_only_codes(store)


def _holds_only_codes(store: Store) -> bool:
    """Judge by the members of the first shard that has samples. A recording's type is `binary`."""
    for path in sorted(store.list(f"{META}/receipts/")):
        types = _read_record(store, path).get("fields")
        if types:
            has_arrays = any(field.endswith("npy") for field in types)
            return has_arrays and "binary" not in types.values()
    return False


def _read_record(store: Store, path: str) -> dict[str, Any]:
    """Parse a record. One that is missing or damaged says nothing."""
    try:
        record = json.loads(store.read(path) or b"{}")
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}
