"""Typed records, to and from JSON, and where in a folder each lies."""

import json
import posixpath
from typing import Any, TypeVar

import msgspec

from wdsproc.storage.stores import META

T = TypeVar("T")
RECIPE = f"{META}/recipe.json"
RUNS = f"{META}/runs/"
COMPARISONS = f"{META}/comparisons/"
LEFT_OUT = f"{META}/left-out/"
RECEIPTS = f"{META}/receipts/"
REPLACING = f"{META}/replacing/"
BRIEFS = f"{META}/summary.json"
JOINS = f"{META}/joins.json"
SEAL = f"{META}/corpus.json"
CARD = f"{META}/card.md"


def receipt_path(name: str) -> str:
    return f"{RECEIPTS}{name}.json"


def index_path(name: str) -> str:
    return f"{META}/index/{name}.jsonl"


def rows_path(name: str) -> str:
    return f"{META}/rows/{name}.json"


def sizes_path(name: str) -> str:
    """Return the path of the `sizes.json` that lists this shard."""
    return posixpath.join(posixpath.dirname(name), "sizes.json")


def tar_path(name: str) -> str:
    return f"{name}.tar"


def parse_record(data: bytes, kind: type[T]) -> T:
    """Raises ValueError. Only Python's own parser takes half a surrogate pair, which a name can hold."""
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(data), kind)


def to_plain(record: Any) -> Any:
    """As it would be read back from JSON."""
    return json.loads(dump_record(record, None))


def dump_record(record: Any, indent: int | None = 1) -> bytes:
    return json.dumps(msgspec.to_builtins(record), indent=indent).encode() + b"\n"
