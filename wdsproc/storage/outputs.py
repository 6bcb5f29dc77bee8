"""Which of wdsproc's own output folders count as input when they are found below a folder of shards."""

import json
from typing import Any

from wdsproc.storage.registry import open_store
from wdsproc.storage.sources import Transfer
from wdsproc.storage.stores import RECORDS_FOLDER, Store


def holds_sources(folder: str, transfer: Transfer, packed_codes: bool) -> bool:
    """Say whether `pack` made this output folder from recordings or, with `packed_codes`, from anything.

    What `tokenize` and `repair` write is made from other shards, whose samples it would repeat.
    """
    store = open_store(folder, transfer)
    if _read_record(store, f"{RECORDS_FOLDER}/recipe.json").get("job") != "pack":
        return False
    return packed_codes or not _holds_only_codes(store)


def _holds_only_codes(store: Store) -> bool:
    """Tell whether the first shard that has samples holds arrays and no recordings.

    A receipt gives the type of each field, and a recording's type is `binary`.
    """
    for path in sorted(store.list(f"{RECORDS_FOLDER}/receipts/")):
        field_types = _read_record(store, path).get("fields")
        if field_types:
            has_arrays = any(field.endswith("npy") for field in field_types)
            return has_arrays and "binary" not in field_types.values()
    return False


def _read_record(store: Store, path: str) -> dict[str, Any]:
    """Parse a JSON record, or return an empty one if the file is missing or damaged."""
    try:
        record = json.loads(store.read(path) or b"{}")
    except ValueError:
        return {}
    if not isinstance(record, dict):
        return {}
    return record
