"""Finding a sample's captions, and adding their CLIP ids.

Here `parsed` is a sample's parsed JSON and text members by field, and `names` are the caption fields to look
under, in order of preference.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.channels import without_channel
from wdsproc.samples.clip_tokenizer import END_TOKEN, START_TOKEN, ClipTokenizer
from wdsproc.samples.events import Event, Sample, apply_to_samples
from wdsproc.samples.selection import Selection
from wdsproc.tar.writer import npy_bytes

CLIP_FIELD = "clip.npy"
CONTEXT_LENGTH = 77
_MAX_TEXT_TOKENS = CONTEXT_LENGTH - 2  # The start and end tokens take the other two places.
_ENOUGH_CHARACTERS = 4000  # 75 tokens of the longest kind have 2,400 characters.


def find_captions(parsed: dict[str, Any], names: Sequence[str]) -> list[str]:
    """Return the texts under the first of `names` that has any.

    A name is looked for as a key of the JSON, in any case, and then as the field of a text member.
    """
    documents = _find_members(parsed, "json")
    for name in names:
        captions = []
        for document in documents:
            captions += _find_texts_under(document, name)
        if not captions:
            for member in _find_members(parsed, name):
                captions += [text.strip() for text in _to_texts(member)]
        if captions:
            return captions
    # A JSON that is a bare string, or a list of strings, is its own caption.
    strings = []
    for document in documents:
        strings += [item for item in _as_list(document) if isinstance(item, str)]
    return _to_texts(strings)


def find_recording_captions(parsed: dict[str, Any], names: Sequence[str], recording: str = "") -> list[str]:
    """Return the captions of one recording of a sample: its own (`fr.txt` for `fr`), or else the sample's.

    A channel such as `fr.ch0` that has none of its own gets those of its recording.
    """
    if not recording:
        return find_captions(parsed, names)
    for owner in (recording, without_channel(recording)):
        own_members = {field: value for field, value in parsed.items() if fields.stem(field) == f"{owner}."}
        captions = find_captions(own_members, names)
        if captions:
            return captions
    return find_captions(parsed, names)


def without_texts_of_others(parsed: dict[str, Any], members: Iterable[str], recording: str) -> dict[str, Any]:
    """Return the parsed members, less those of the stored sample's other recordings and channels.

    Otherwise `en`, if it has no text of its own, would take `fr.txt` for the sample's caption.
    """
    if not recording:
        return parsed
    others = list_recordings(members)
    others |= set(map(without_channel, others))
    others -= {recording, without_channel(recording), ""}
    return {field: value for field, value in parsed.items() if recording_name(field) not in others}


def list_recordings(members: Iterable[str]) -> set[str]:
    """Name the recordings and channels that have tokens among a stored sample's members."""
    return {recording_name(field.removesuffix(".npy")) for field in members if field.endswith(".npy")}


def main_caption(captions: Sequence[str]) -> str:
    """Return the caption to use where only one is wanted, which is the first that is not blank."""
    for caption in captions:
        if caption.strip():
            return caption
    return ""


def recording_name(audio_field: str) -> str:
    """Return `fr` for `fr.flac`, and an empty string for `flac`."""
    return fields.stem(audio_field).removesuffix(".")


def _find_texts_under(document: Any, name: str) -> list[str]:
    """Return the texts under a key of a JSON document.

    The document, or the value under the key, may be a list of objects such as segments. Each object then
    gives its own text under that key.
    """
    values = []
    for record in _as_list(document):
        for value in _as_list(_look_up(record, name)):
            if isinstance(value, dict):
                value = _look_up(value, name)
            values.append(value)
    return _to_texts(values)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _find_members(parsed: dict[str, Any], name: str) -> list[Any]:
    """Return the member with that field, or else all members with that extension (`en.txt`, `fr.txt`)."""
    name = name.lower()
    exact_matches = [value for field, value in parsed.items() if field.lower() == name]
    if exact_matches:
        return exact_matches
    return [parsed[field] for field in sorted(parsed) if fields.extension(field) == name]


def _look_up(document: Any, name: str) -> Any:
    """Return the value under a key, whatever the key's case and outer spaces, or None if there is none.

    `a.b` is that key if there is one, and else `b` inside `a`.
    """
    if not isinstance(document, dict):
        return None
    if document.get(name) is not None:
        return document[name]
    for key, value in document.items():
        if value is not None and key.strip().lower() == name.lower():
            return value
    outer, dot, inner = name.partition(".")
    if not dot:
        return None
    return _look_up(_look_up(document, outer), inner)


def _to_texts(value: Any) -> list[str]:
    """Return the strings and numbers in a value or a list as texts, or no texts if all of them are blank.

    A blank text among others is kept, so that the rows of CLIP ids match the list.
    """
    texts = []
    for item in _as_list(value):
        # `isinstance` would take a boolean for a number. Only NaN differs from itself.
        if type(item) in (str, int, float) and item == item:
            texts.append(str(item))
    if any(text.strip() for text in texts):
        return texts
    return []


@cache
def get_clip_tokenizer() -> ClipTokenizer:
    """Return this process's tokenizer, which the first call builds."""
    with no_collection():
        return ClipTokenizer()


def make_clip_ids(captions: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return the ids as `open_clip.tokenize` gives them, in int32 `[captions, 77]`, and the cut captions."""
    ids = np.zeros((len(captions), CONTEXT_LENGTH), np.int32)
    cut_captions: list[str] = []
    if not captions:
        return ids, cut_captions
    tokenizer = get_clip_tokenizer()
    for row, caption in enumerate(captions):
        # Only the start of a long transcript is kept, so the rest is tokenized only if the start falls short.
        tokens = tokenizer.encode(caption[:_ENOUGH_CHARACTERS])
        if len(caption) > _ENOUGH_CHARACTERS and len(tokens) <= _MAX_TEXT_TOKENS:
            tokens = tokenizer.encode(caption)
        if len(tokens) > _MAX_TEXT_TOKENS:
            cut_captions.append(caption)
        tokens = [START_TOKEN, *tokens[:_MAX_TEXT_TOKENS], END_TOKEN]
        ids[row, : len(tokens)] = tokens
    return ids, cut_captions


def rewrite_as_utf8(sample: Sample, field: str, encoding: str | None) -> str:
    """Rewrite a text member as UTF-8, and return its text.

    A few characters in an encoding such as GBK can be valid UTF-8 by chance. So a member that is read as
    UTF-8, though `encoding` would have read it otherwise, gets a remark for the user to see.
    """
    member = sample.members[field]
    text = fields.read_text(member.data, encoding=encoding)
    utf8 = text.encode()
    if encoding and utf8 == member.data and member.data.decode(encoding, "replace") != text:
        sample.remarks += ("kept_as_utf8",)
    member.data = utf8
    return text


def add_captions(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Add CLIP ids to each sample, if the selection wants them, and remark on absent or cut captions."""

    def add_to_sample(sample: Sample) -> None:
        # A member with an unusual extension is known to be text only because the user has named it.
        for name in selection.caption_fields:
            if name in sample.members and name not in sample.parsed and name not in sample.clips:
                sample.parsed[name] = rewrite_as_utf8(sample, name, selection.encoding)
        captions = find_captions(sample.parsed, selection.caption_fields)
        if not captions:
            sample.remarks += ("without_caption",)
        if not selection.clip:
            return
        ids, cut_captions = make_clip_ids(captions)
        sample.arrays[CLIP_FIELD] = ids
        for _ in cut_captions:
            sample.remarks += ("captions_cut",)
        existing = sample.members.pop(CLIP_FIELD, None)
        if existing and existing.data != npy_bytes(ids):
            raise DataError(
                "field_clash", f"it has a different {CLIP_FIELD} already; --no-clip keeps that one"
            )

    return apply_to_samples(events, add_to_sample)
