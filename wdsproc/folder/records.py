"""Where each record lies in an output folder, and how a record becomes JSON and is read back.

All paths are relative to the folder. A `name` is a shard's name: the path of its tar, without `.tar`.
The package's docstring says what each file holds.
"""

import json
import posixpath
from typing import Any, TypeVar

import msgspec

from wdsproc.storage.stores import RECORDS_FOLDER

T = TypeVar("T")

# These are folders, so they end in a slash.
RUNS = f"{RECORDS_FOLDER}/runs/"
COMPARISONS = f"{RECORDS_FOLDER}/comparisons/"
LEFT_OUT = f"{RECORDS_FOLDER}/left-out/"
RECEIPTS = f"{RECORDS_FOLDER}/receipts/"
REPLACING = f"{RECORDS_FOLDER}/replacing/"

RECIPE = f"{RECORDS_FOLDER}/recipe.json"
SUMMARY_CACHE = f"{RECORDS_FOLDER}/summary.json"
JOINS = f"{RECORDS_FOLDER}/joins.json"
SEAL = f"{RECORDS_FOLDER}/corpus.json"
CARD = f"{RECORDS_FOLDER}/card.md"


def receipt_path(name: str) -> str:
    return f"{RECEIPTS}{name}.json"


def index_path(name: str) -> str:
    return f"{RECORDS_FOLDER}/index/{name}.jsonl"


def rows_path(name: str) -> str:
    return f"{RECORDS_FOLDER}/rows/{name}.json"


def lookups_path(name: str) -> str:
    return f"{RECORDS_FOLDER}/lookups/{name}.json"


def sizes_path(name: str) -> str:
    """Return the path of the `sizes.json` that lists this shard."""
    return posixpath.join(posixpath.dirname(name), "sizes.json")


def tar_path(name: str) -> str:
    return f"{name}.tar"


def parse_record(data: bytes, record_type: type[T]) -> T:
    """Parse JSON as a record of this type. Raise ValueError if it is not one."""
    try:
        return msgspec.json.decode(data, type=record_type)
    except msgspec.DecodeError:
        # A name can hold half a surrogate pair, which only Python's own parser accepts.
        return msgspec.convert(json.loads(data), record_type)


def to_plain(record: Any) -> Any:
    """Return the record as the dicts, lists and values that would be read back from its JSON."""
    return json.loads(dump_record(record, indent=None))


def dump_record(record: Any, indent: int | None = 1) -> bytes:
    """Return the record as JSON that ends in a newline. With `indent=None` it is a single line."""
    return json.dumps(msgspec.to_builtins(record), indent=indent).encode() + b"\n"
