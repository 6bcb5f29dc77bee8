"""How a row's fields join those that a sample has. The row wins, but only where it says something."""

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


def merge_row(own: dict[str, Any], row: dict[str, Any], selection: Selection) -> dict[str, Any]:
    """Add a row's fields to a sample's. If the row has a caption, that replaces those under any name."""
    if own and has_caption(row, selection):
        own = without_captions(own, selection.caption_fields)
    return own | without_blanks_over(own, row)


def without_blanks_over(own: Mapping[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """Return the row without those of its empty cells that would replace a field of `own`."""
    return {name: value for name, value in row.items() if name not in own or not _is_blank(value)}


def has_caption(metadata: dict[str, Any], selection: Selection) -> bool:
    return bool(find_captions({"json": metadata}, selection.caption_fields))


def joined_json(sample: Sample, own: Any, row: dict[str, Any], selection: Selection) -> dict[str, Any]:
    """Return the JSON of a sample that is not cut. `own` is the JSON that it came with.

    The caption is the row's if that has one, and else the one that the sample had. It is copied to the first
    caption field where it would be overlooked: behind a `txt` member, in a wrapped list, or in a `meta.json`
    once there is a plain `json`.
    """
    joined = merge_row(_as_object(own), row, selection)
    others = [field for field in sample.members if field != "json" and _may_hold_captions(field, selection)]
    if isinstance(own, dict) and not others:
        return joined
    parsed = _parsed_members(sample, selection)
    names = selection.caption_fields
    wanted = find_captions({"json": row}, names) or find_captions(parsed, names)
    found = find_captions(parsed | {fields.json_field(sample.members): joined}, names)
    return joined if found == wanted else _with_captions(joined, wanted, selection)


def whole_piece_json(sample: Sample, own: Any, row: dict[str, Any], selection: Selection) -> dict[str, Any]:
    """Return the JSON of a piece that is its whole recording, and whose row has no caption.

    The recording's caption is true of it. A piece has no other members, so the JSON must hold that.
    """
    joined = merge_row(_as_object(own), row, selection)
    if has_caption(joined, selection):
        return joined
    captions = find_captions(_parsed_members(sample, selection), selection.caption_fields)
    return _with_captions(joined, captions, selection)


def _as_object(document: Any) -> dict[str, Any]:
    return document if isinstance(document, dict) else {"json": document}


def _with_captions(metadata: dict[str, Any], captions: list[str], selection: Selection) -> dict[str, Any]:
    if not captions:
        return metadata
    return metadata | {selection.caption_fields[0]: captions[0] if len(captions) == 1 else captions}


def _may_hold_captions(field: str, selection: Selection) -> bool:
    kind = fields.extension(field)
    return kind in fields.JSON or kind in fields.TEXT or field in selection.caption_fields


def _parsed_members(sample: Sample, selection: Selection) -> dict[str, Any]:
    """Parse the members that may hold captions. One that is broken is left to the decoder, which says so."""
    parsed: dict[str, Any] = {}
    for field, member in sample.members.items():
        if _may_hold_captions(field, selection):
            with suppress(DataError):
                text = fields.read_text(member.data, encoding=selection.encoding)
                parsed[field] = fields.parse_json(text) if fields.extension(field) in fields.JSON else text
    return parsed


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, list):
        return all(map(_is_blank, value))
    return value is None
