"""Find one Arrow type for a JSON field whose values may differ from sample to sample.

Each value has a shape, and the shapes of all samples are merged into one that holds them all.
"""

import json
import math
from typing import Any

from wdsproc.core.text import is_unicode

JsonShape = str | list[Any] | dict[str, Any] | None
"""A scalar's name, None for null, `[shape]` for a list, or a dict of shapes for an object.

The scalars are "string", "bool", "float", "int", "long" for an integer that a float would round, and the two
below. A shape is itself JSON, so workers can send it to the leader.
"""
AS_JSON = "json"  # No one type holds such values, so they are written as JSON text.
_MISSING = "nan"  # pandas marks a missing value of any type with NaN, so it stays NaN only among numbers.

_MAX_KEYS = 256  # If an object has more, its keys are data, such as words, rather than the names of fields.
_EXACT_IN_FLOAT = 2**53
_INT64_LIMIT = 2**63


def find_shape(value: Any) -> JsonShape:
    """Return the narrowest shape that holds this parsed JSON value."""
    if isinstance(value, dict):
        return _make_object_shape({key: find_shape(item) for key, item in value.items()})
    if isinstance(value, list):
        item_shape = None
        for item in value:
            item_shape = merge_shapes(item_shape, find_shape(item))
        if item_shape == AS_JSON:
            return AS_JSON
        return [item_shape]
    if isinstance(value, str):
        return "string" if is_unicode(value) else AS_JSON
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        if abs(value) <= _EXACT_IN_FLOAT:
            return "int"
        if abs(value) < _INT64_LIMIT:
            return "long"
        return AS_JSON
    if value is None:
        return None
    return _MISSING if math.isnan(value) else "float"


def merge_shapes(first: JsonShape, second: JsonShape) -> JsonShape:
    """Return the narrowest shape that holds the values of both."""
    if first is None:
        return second
    if second is None or first == second:
        return first
    if isinstance(first, dict) and isinstance(second, dict):
        shapes = {key: merge_shapes(first.get(key), second.get(key)) for key in first | second}
        return _make_object_shape(shapes)
    if isinstance(first, list) and isinstance(second, list):
        return [merge_shapes(first[0], second[0])]
    for narrow, wide in ((first, second), (second, first)):
        if narrow == _MISSING:
            return "float" if wide == "int" else wide
        if narrow == "int" and wide in ("float", "long"):
            return wide
        if narrow == "string" and wide in (["string"], [None]):  # LAION's captions come both ways.
            return ["string"]
    return AS_JSON


def to_arrow_type(shape: JsonShape) -> Any:
    """Return the pyarrow type of a column of this shape."""
    import pyarrow as pa

    if isinstance(shape, list):
        return pa.list_(to_arrow_type(shape[0]))
    if isinstance(shape, dict) and shape:
        return pa.struct({key: to_arrow_type(item) for key, item in shape.items()})
    if shape == "bool":
        return pa.bool_()
    if shape in ("int", "long"):
        return pa.int64()
    if shape in ("float", _MISSING):
        return pa.float64()
    return pa.string()


def conform(value: Any, shape: JsonShape) -> Any:
    """Convert a value to the form that a column of `to_arrow_type(shape)` takes."""
    is_nan = value != value
    if value is None or (is_nan and shape not in ("float", _MISSING)):
        return None
    if shape in (AS_JSON, {}):  # Parquet has no type for an object without keys.
        text = json.dumps(value, ensure_ascii=False)
        if is_unicode(text):
            return text
        return json.dumps(value)  # This escapes half a surrogate pair, along with all else beyond ASCII.
    if isinstance(shape, list):
        items = value if isinstance(value, list) else [value]
        return [conform(item, shape[0]) for item in items]
    if isinstance(shape, dict):
        return {key: conform(item, shape[key]) for key, item in value.items()}
    return value


def caption_as_text(value: Any) -> Any:
    """Convert a caption, or each in a list, as `load` does. A number becomes its digits."""
    if isinstance(value, list):
        return [caption_as_text(item) for item in value]
    if not isinstance(value, (str, int, float)):
        return value
    is_nan = value != value
    if is_nan or isinstance(value, bool):
        return None
    return escape_surrogates(str(value))


def escape_surrogates(text: str) -> str:
    """Write each half of a surrogate pair as a backslash escape, since Arrow takes only valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _make_object_shape(shapes: dict[str, JsonShape]) -> JsonShape:
    if len(shapes) <= _MAX_KEYS and all(map(is_unicode, shapes)):
        return shapes
    return AS_JSON
