"""Merging a row's fields into the JSON that a sample has. The row wins, but only where it says something."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions
from wdsproc.samples.events import Sample
from wdsproc.samples.pieces import without_captions
from wdsproc.samples.selection import Selection


def merge_row(own_json: dict[str, Any], row: dict[str, Any], selection: Selection) -> dict[str, Any]:
    """Add a row's fields to a sample's. A caption in the row replaces the sample's under every name."""
    if own_json and has_caption(row, selection):
        own_json = without_captions(own_json, selection.caption_fields)
    return own_json | without_overriding_blanks(row, own_json)


def without_overriding_blanks(row: dict[str, Any], own_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row without those of its empty cells that would replace a field of `own_json`."""
    return {name: value for name, value in row.items() if name not in own_json or not is_blank(value)}


def has_caption(metadata: dict[str, Any], selection: Selection) -> bool:
    return bool(find_captions({"json": metadata}, selection.caption_fields))


def merge_into_sample(
    sample: Sample, own_json: Any, row: dict[str, Any], selection: Selection
) -> dict[str, Any]:
    """Return the new JSON of a sample that is not cut. `own_json` is the JSON that the sample came with.

    The right caption is the row's if the row has one, and else the one that the sample had. Later stages
    could overlook that caption: behind a `txt` member, in a list that had to be wrapped in an object, or in a
    `meta.json` once there is a plain `json`. In those cases it is copied to the first caption field.
    """
    merged = merge_row(as_object(own_json), row, selection)
    other_fields = [
        field for field in sample.members if field != "json" and _may_hold_captions(field, selection)
    ]
    if isinstance(own_json, dict) and not other_fields:
        return merged
    documents = _parse_caption_members(sample, selection)
    right_captions = find_captions({"json": row}, selection.caption_fields)
    if not right_captions:
        right_captions = find_captions(documents, selection.caption_fields)
    merged_documents = documents | {fields.json_field(sample.members): merged}
    if find_captions(merged_documents, selection.caption_fields) == right_captions:
        return merged
    return _with_captions(merged, right_captions, selection)


def merge_into_whole_piece(
    sample: Sample, own_json: Any, row: dict[str, Any], selection: Selection
) -> dict[str, Any]:
    """Return the JSON of a piece that is its whole recording, and whose row has no caption.

    The recording's caption is true of such a piece. A piece has no other members, so its JSON must hold that
    caption.
    """
    merged = merge_row(as_object(own_json), row, selection)
    if has_caption(merged, selection):
        return merged
    captions = find_captions(_parse_caption_members(sample, selection), selection.caption_fields)
    return _with_captions(merged, captions, selection)


def as_object(document: Any) -> dict[str, Any]:
    """Wrap a JSON document that is not an object, so that fields can be added to it."""
    if isinstance(document, dict):
        return document
    return {"json": document}


def _with_captions(metadata: dict[str, Any], captions: list[str], selection: Selection) -> dict[str, Any]:
    if not captions:
        return metadata
    value = captions[0] if len(captions) == 1 else captions
    return metadata | {selection.caption_fields[0]: value}


def _may_hold_captions(field: str, selection: Selection) -> bool:
    extension = fields.extension(field)
    return extension in fields.JSON or extension in fields.TEXT or field in selection.caption_fields


def _parse_caption_members(sample: Sample, selection: Selection) -> dict[str, Any]:
    """Parse the members that may hold captions. A broken member is left for the decoder to report."""
    documents: dict[str, Any] = {}
    for field, member in sample.members.items():
        if not _may_hold_captions(field, selection):
            continue
        with suppress(DataError):
            text = fields.read_text(member.data, encoding=selection.encoding)
            if fields.extension(field) in fields.JSON:
                documents[field] = fields.parse_json(text)
            else:
                documents[field] = text
    return documents


def is_blank(value: Any) -> bool:
    """Tell whether a cell says nothing: it is null, NaN, white space, or a list of such values."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, list):
        return all(map(is_blank, value))
    return value is None
