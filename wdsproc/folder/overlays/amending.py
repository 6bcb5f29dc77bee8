"""Applying the rows of tables to one stored sample.

A row's fields replace those of the sample's JSON. Two things go by several names, and need more than that:
the speaker, and the caption. A new caption takes the old one's place, and removes the sample's other
captions, which would be stale. This code runs for every amended sample, so the usual case has a short path.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from wdsproc.corpus.side_tables.late_rows import encode_values, is_text_member
from wdsproc.corpus.side_tables.merging import as_object
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.samples import fields
from wdsproc.samples.captions import CLIP_FIELD, CONTEXT_LENGTH, find_captions, main_caption
from wdsproc.samples.metadata import SPEAKER_KEYS, get_speaker
from wdsproc.samples.selection import Selection

Fields = dict[str, Any]
_CLIP_SHAPE_END = f" {CONTEXT_LENGTH})".encode()  # The header of an .npy file spells out the shape.
_NPY_HEADER_BYTES = 128
_decode_json = msgspec.json.Decoder().decode


class _Names(NamedTuple):
    """The names with a meaning among those of a row or of a JSON object.

    Attributes:
        captions: The names that are caption fields of the folder.
        usual_captions: The names that are caption fields only by default, and not in this folder.
        speakers: The names of the speaker.
        has_dots: Whether a name may stand for a nested field or for a member.
    """

    captions: tuple[str, ...]
    usual_captions: tuple[str, ...]
    speakers: tuple[str, ...]
    has_dots: bool


@lru_cache(4096)  # Most samples have the same names as the one before.
def sort_names(names: tuple[str, ...], caption_fields: tuple[str, ...]) -> _Names:
    """Find the names that have a meaning. Those of captions come in the order of their priority."""

    def find(wanted: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for one in wanted for name in names if name.strip().lower() == one.lower())

    captions = find(caption_fields)
    return _Names(
        captions=captions,
        usual_captions=tuple(name for name in find(Selection.caption_fields) if name not in captions),
        speakers=tuple(name for name in SPEAKER_KEYS if name in names),
        has_dots=any("." in name for name in (*names, *caption_fields)),
    )


def amend_sample(sample: StoredSample, line: bytes, caption_fields: tuple[str, ...]) -> None:
    """Apply a sample's line of the corrections to the sample, in place."""
    try:
        rows = _decode_json(line)
    except msgspec.DecodeError:  # msgspec refuses half a surrogate pair.
        rows = json.loads(line)
    for row in rows:
        if not _amend_plain_sample(sample, row, caption_fields):
            _amend_any_sample(sample, row, caption_fields)


def _amend_plain_sample(sample: StoredSample, row: Fields, caption_fields: tuple[str, ...]) -> bool:
    """Amend a sample of the usual kind with a usual row. Return False, and change nothing, for any other."""
    row_names = sort_names(tuple(row), caption_fields)
    layout = _find_plain_layout(tuple(sample.members), caption_fields)
    if layout is None or row_names.has_dots or row_names.usual_captions:
        return False
    try:
        document = _decode_json(sample.members.get(layout.json_field, b"{}"))
    except (ValueError, RecursionError):
        return False
    if type(document) is not dict:
        return False

    if row_names.captions:
        caption = row[row_names.captions[0]]
        if type(caption) is not str:
            return False
        _replace_captions(document, caption, caption_fields, keep_place=True)
        for field in layout.caption_members:
            sample.members[field] = caption.encode(errors="backslashreplace")
        _renew_clip_ids(sample, [caption])
    if row_names.speakers:
        _replace_speaker(document, row)
    document.update(row)
    sample.members[layout.json_field] = encode_values(document)
    return True


class _PlainLayout(NamedTuple):
    """The field of a sample's one JSON member, which it may still lack, and its text members of captions."""

    json_field: str
    caption_members: list[str]


@lru_cache(4096)
def _find_plain_layout(members: tuple[str, ...], caption_fields: tuple[str, ...]) -> _PlainLayout | None:
    """Describe a sample with these members, or return None if one such as `fr.txt` may hold a caption."""
    json_field = fields.json_field(members)
    caption_members = []
    for field in members:
        extension = fields.extension(field)
        if field == json_field or extension == "npy":
            continue
        if extension in fields.JSON or (fields.stem(field) and extension in (*fields.TEXT, *caption_fields)):
            return None
        if field in caption_fields:
            caption_members.append(field)
    return _PlainLayout(json_field, caption_members)


def _amend_any_sample(sample: StoredSample, row: Fields, caption_fields: tuple[str, ...]) -> None:
    """Amend a sample wherever its captions lie, and whether or not it has a JSON object."""
    documents = sample.documents(caption_fields)
    old_captions = find_captions(documents, caption_fields)
    json_field = fields.json_field(sample.members)
    own_json = as_object(documents.get(json_field, {}))
    documents[json_field] = own_json

    # A column such as `fr.txt` is the text of one recording out of several.
    recording_texts = {name: str(value) for name, value in row.items() if is_text_member(name)}
    row = {name: value for name, value in row.items() if name not in recording_texts}
    captions = _find_new_captions(row, own_json, caption_fields)
    if captions:
        _replace_captions_everywhere(documents, json_field, captions, caption_fields)
    for field, text in recording_texts.items():
        _replace_recording_text(documents, field, text, caption_fields)
    if sort_names(tuple(row), caption_fields).speakers:
        _replace_speaker(own_json, row)
    for name, value in row.items():
        _set_field(own_json, name, value)

    # The right captions can be hidden, as by a new `json` that is looked at in place of a `meta.json`.
    if not captions and not recording_texts:
        captions = old_captions
    if captions and find_captions(documents, caption_fields) != captions:
        _set_field(own_json, caption_fields[0], _as_value(captions))
        if json_field != "json" and find_captions(documents, caption_fields) != captions:
            documents["json"] = own_json  # Without this member, the captions of all JSON members add up.

    for field, document in documents.items():
        if fields.extension(field) in fields.JSON:
            sample.members[field] = fields.json_bytes(document)
        else:
            sample.members[field] = document.encode(errors="backslashreplace")
    new_captions = find_captions(documents, caption_fields)
    if new_captions != old_captions:
        _renew_clip_ids(sample, new_captions)


def _find_new_captions(row: Fields, own_json: Fields, caption_fields: tuple[str, ...]) -> list[str]:
    """Return the row's captions: those under the folder's caption fields, or else under a usual name.

    If the folder takes its captions from elsewhere and the sample has a field with such a usual name, then
    the row is about that field.
    """
    captions = find_captions({"json": row}, caption_fields)
    if captions:
        return captions
    own_names = {name.strip().lower() for name in own_json}
    usual_names = sort_names(tuple(row), caption_fields).usual_captions
    return find_captions({"json": row}, [name for name in usual_names if name.lower() not in own_names])


def _replace_captions_everywhere(
    documents: dict[str, Any], json_field: str, captions: list[str], caption_fields: tuple[str, ...]
) -> None:
    """Put the new captions in the place of the old ones, in each of a sample's parsed members."""
    lower_names = [name.lower() for name in caption_fields]
    for field, document in documents.items():
        if isinstance(document, dict):
            keep_place = field == json_field
            _replace_captions(document, _as_value(captions), caption_fields, keep_place)
        elif fields.extension(field) in fields.JSON:
            if find_captions({"json": document}, caption_fields):
                documents[field] = {}
        elif field.lower() in lower_names or fields.extension(field) in lower_names:
            documents[field] = main_caption(captions)
            if len(captions) > 1 and fields.stem(field):
                # A recording's own text is found before the sample's, and could hold only one of the list.
                documents[field] = ""


def _replace_recording_text(
    documents: dict[str, Any], field: str, text: str, caption_fields: tuple[str, ...]
) -> None:
    """Make `text` the caption of the recording to which the member `field` belongs."""
    stem = fields.stem(field)
    own_members = {name: value for name, value in documents.items() if fields.stem(name) == stem}
    own_members[field] = text
    _replace_captions_everywhere(own_members, f"{stem}json", [text], caption_fields)
    if not find_captions(own_members, caption_fields):  # This folder does not look for captions in a `txt`.
        own_members[f"{stem}json"] = as_object(own_members.get(f"{stem}json", {})) | {caption_fields[0]: text}
    documents.update(own_members)


def _replace_captions(
    document: Fields, value: Any, caption_fields: tuple[str, ...], keep_place: bool
) -> None:
    """Remove the captions of a JSON object. With `keep_place`, the first of their fields gets `value`."""
    for holder, name in _find_caption_places(document, caption_fields):
        if keep_place:
            holder[name] = value
            keep_place = False
        else:
            holder.pop(name, None)


def _find_caption_places(document: Fields, caption_fields: tuple[str, ...]) -> Iterator[tuple[Fields, str]]:
    """Yield each caption field that a JSON object has, after the object or inner object that holds it."""
    names = sort_names(tuple(document), caption_fields)
    for name in names.captions:
        yield document, name
    if names.has_dots:
        for caption_field in caption_fields:
            outer, dot, inner = caption_field.partition(".")
            if dot and isinstance(document.get(outer), dict):
                yield from _find_caption_places(document[outer], (inner,))


def _replace_speaker(document: Fields, row: Fields) -> None:
    """Put the row's speaker under each name by which the sample has one, so that no old name can win."""
    speaker = get_speaker(row)
    for name in SPEAKER_KEYS:
        if name in document:
            document[name] = speaker


def _set_field(document: Fields, name: str, value: Any) -> None:
    """Set a field where `get_field` looks for it: `a.b` is `b` inside `a`, if there is such an object."""
    outer, dot, inner = name.partition(".")
    if dot and name not in document and isinstance(document.get(outer), dict):
        _set_field(document[outer], inner, value)
    else:
        document[name] = value


def _as_value(captions: list[str]) -> str | list[str]:
    return captions[0] if len(captions) == 1 else captions


def _renew_clip_ids(sample: StoredSample, captions: list[str]) -> None:
    """Drop any stored CLIP ids, so that `StoredSample.array` makes those of `captions` if it is asked."""
    stored = sample.members.get(CLIP_FIELD)
    if stored is None:
        return
    if stored and _CLIP_SHAPE_END not in stored[:_NPY_HEADER_BYTES]:
        return  # The source had some other array under this name.
    sample.members[CLIP_FIELD] = b""
    sample.clip_captions = captions
