"""The types of a sample's fields, as a receipt spells them and as Hugging Face `datasets` needs them.

A type is `json`, `string`, `int64`, `image` or `binary`. For an array it is the type of its values, followed
by `[]` for each axis, as in `int16[][]`.
"""

from collections.abc import Mapping
from typing import Any

from wdsproc.samples import fields

# `datasets` turns members with these extensions into integers and images before it applies the features.
INTEGER_EXTENSIONS = ("cls", "cls2", "index", "inx", "id")
_IMAGE_EXTENSIONS = ("jpg", "jpeg", "png", "gif", "webp", "bmp", "tif", "tiff")


def find_member_type(field: str, data: bytes) -> str:
    """Return a member's type. Only an array's depends on its content."""
    extension = fields.extension(field)
    if extension == "npy":
        dtype, shape = fields.npy_layout(data)
        value_type = "string" if dtype.kind == "U" else dtype.name
        return value_type + "[]" * len(shape)
    if extension in fields.JSON:
        return "json"
    if extension in fields.TEXT:
        return "string"
    if extension in INTEGER_EXTENSIONS:
        return "int64"
    if extension in _IMAGE_EXTENSIONS:
        return "image"
    return "binary"


def merge_types(known: dict[str, str], more: Mapping[str, str]) -> None:
    """Add `more` to the `known` types, by field.

    A field whose arrays differ between samples gets the widest type, which holds both. If even their numbers
    of axes differ, it becomes `json`.
    """
    for field, new_type in more.items():
        old_type = known.setdefault(field, new_type)
        if old_type == new_type:
            continue
        axis_count = new_type.count("[]")
        if old_type.count("[]") != axis_count:
            known[field] = "json"
        elif "float" in old_type or "float" in new_type:
            known[field] = "float64" + "[]" * axis_count
        else:
            known[field] = "int64" + "[]" * axis_count


def make_feature(type_name: str) -> dict[str, Any]:
    """Return a type as a dataset card declares it. `int16[][]` gives `{"list": {"list": "int16"}}`."""
    if not type_name.endswith("[]"):
        return {"dtype": type_name}
    item_type = type_name.removesuffix("[]")
    if item_type.endswith("[]"):
        return {"list": make_feature(item_type)}
    return {"list": item_type}
