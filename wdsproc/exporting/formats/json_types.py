"""One Arrow type for a JSON field, whose values may differ from sample to sample."""

import json
import math
from typing import Any

from wdsproc.core.text import is_unicode

# A shape is a scalar's name, None for null, `[shape]` for a list, or a dict of shapes for an object.
JsonShape = Any
AS_JSON = "json"  # for values that no one type holds, which are written as JSON text
_MISSING = "nan"  # as pandas marks a missing value of any type; it stays NaN only among numbers
_MAX_KEYS = 256  # more are data, such as words, rather than the names of fields
_EXACT_IN_FLOAT = 2**53


def shape_of(value: Any) -> JsonShape:
    if isinstance(value, dict):
        return _object({key: shape_of(item) for key, item in value.items()})
    if isinstance(value, list):
        items = None
        for item in value:
            items = merge(items, shape_of(item))
        return AS_JSON if items == AS_JSON else [items]
    if isinstance(value, str):
        return "string" if is_unicode(value) else AS_JSON
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) <= _EXACT_IN_FLOAT else "long" if abs(value) < 2**63 else AS_JSON
    return None if value is None else _MISSING if math.isnan(value) else "float"


def merge(first: JsonShape, second: JsonShape) -> JsonShape:
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, dict) and isinstance(second, dict):
        return _object({key: merge(first.get(key), second.get(key)) for key in first | second})
    if isinstance(first, list) and isinstance(second, list):
        return [merge(first[0], second[0])]
    for one, other in ((first, second), (second, first)):
        if one == _MISSING:
            return "float" if other == "int" else other
        if one == "int" and other in ("float", "long"):
            return other
        if one == "string" and other in (["string"], [None]):  # LAION's captions come both ways
            return ["string"]
    return AS_JSON


def arrow_type(shape: JsonShape) -> Any:
    import pyarrow as pa

    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict) and shape:
        return pa.struct({key: arrow_type(item) for key, item in shape.items()})
    scalars = {
        "bool": pa.bool_(),
        "int": pa.int64(),
        "long": pa.int64(),
        "float": pa.float64(),
        _MISSING: pa.float64(),
    }
    return scalars.get(str(shape), pa.string())


def conform(value: Any, shape: JsonShape) -> Any:
    """The value, as `arrow_type(shape)` takes it."""
    if value is None or (value != value and shape not in ("float", _MISSING)):
        return None
    if shape in (AS_JSON, {}):  # parquet has no type for an object without keys
        text = json.dumps(value, ensure_ascii=False)
        return text if is_unicode(text) else json.dumps(value)
    if isinstance(shape, list):
        return [conform(item, shape[0]) for item in (value if isinstance(value, list) else [value])]
    if isinstance(shape, dict):
        return {key: conform(item, shape[key]) for key, item in value.items()}
    return value


def as_text(value: Any) -> Any:
    """A caption, or each in a list, as `load` gives it: a number is its digits."""
    if isinstance(value, list):
        return [as_text(item) for item in value]
    if isinstance(value, (str, int, float)):
        return storable(str(value)) if value == value and not isinstance(value, bool) else None
    return value


def storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _object(shapes: dict[str, JsonShape]) -> JsonShape:
    return shapes if len(shapes) <= _MAX_KEYS and all(map(is_unicode, shapes)) else AS_JSON
