"""Questions about the types of Arrow columns. Going by a type's text spares importing pyarrow here.

A blob is a value that holds one file. It is either plain bytes, a struct with `bytes` and perhaps `path`, as
Hugging Face datasets stores audio and images, or a struct with an `array` of samples and their rate.
"""

from collections.abc import Iterator
from typing import Any

from wdsproc.corpus.tables.records import find_column

RATE_COLUMNS = ("sampling_rate", "sample_rate", "sr")


def is_struct(arrow_type: Any) -> bool:
    return str(arrow_type).startswith("struct<")


def is_list(arrow_type: Any) -> bool:
    """Tell whether the outermost type is any kind of list, such as `large_list<item: float>`."""
    return "list<" in str(arrow_type).partition(":")[0]


def is_blob(arrow_type: Any) -> bool:
    if not is_struct(arrow_type):
        return str(arrow_type) in ("binary", "large_binary", "binary_view")
    field_types = {field.name: field.type for field in arrow_type}
    if "array" in field_types and find_column(field_types, *RATE_COLUMNS):
        return True
    return "bytes" in field_types and not is_list(field_types["bytes"])


def contains_blob(arrow_type: Any) -> bool:
    """Tell whether a type is a blob, or has a blob at any depth."""
    if is_blob(arrow_type):
        return True
    if is_list(arrow_type):
        return contains_blob(arrow_type.value_type)
    if is_struct(arrow_type):
        return any(contains_blob(field.type) for field in arrow_type)
    return False


def walk_fields(schema_or_struct: Any, parent_path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and the dotted path of each field at any depth, except the fields inside a blob."""
    for field in schema_or_struct:
        path = f"{parent_path}.{field.name}" if parent_path else field.name
        yield field.name, path
        item_type = field.type
        while is_list(item_type):
            item_type = item_type.value_type
        if is_struct(item_type) and not is_blob(item_type):
            yield from walk_fields(item_type, path)
