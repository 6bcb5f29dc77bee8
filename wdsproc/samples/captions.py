"""Finding a sample's captions, and their CLIP token ids."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from wdsproc.core.collector import no_collection
from wdsproc.core.errors import DataError
from wdsproc.samples import fields
from wdsproc.samples.clip_tokenizer import END_TOKEN, START_TOKEN, ClipTokenizer
from wdsproc.samples.events import Event, Sample, each_sample
from wdsproc.samples.selection import Selection
from wdsproc.tar.writer import npy_bytes

CLIP_FIELD = "clip.npy"
CONTEXT_LENGTH = 77
_ENOUGH_CHARACTERS = 4000  # 75 tokens of the longest kind are 2,400


def find_captions(parsed: dict[str, Any], names: Sequence[str]) -> list[str]:
    """The text under the first of `names` that has any: a JSON key in any case, or a text member."""
    documents = _members(parsed, "json")
    for name in names:
        found = [text for document in documents for text in _texts_under(document, name)]
        found = found or [text.strip() for member in _members(parsed, name) for text in _texts(member)]
        if found:
            return found
    # A JSON that is a bare string, or a list of strings, is its own caption.
    bare = (item for document in documents for item in _listed(document) if isinstance(item, str))
    return _texts(list(bare))


def captions_of(parsed: dict[str, Any], names: Sequence[str], recording: str = "") -> list[str]:
    """Return the captions of one recording of a sample: its own (`fr.txt` for `fr`), or else the sample's."""
    if recording:
        own = {field: value for field, value in parsed.items() if fields.stem(field) == f"{recording}."}
        found = find_captions(own, names)
        if found:
            return found
    return find_captions(parsed, names)


def main_caption(captions: Sequence[str]) -> str:
    """Return the caption to use where only one is wanted, which is the first that is not blank."""
    return next((text for text in captions if text.strip()), "")


def recording_name(audio_field: str) -> str:
    """Return `fr` for `fr.flac`, and nothing for `flac`."""
    return fields.stem(audio_field).removesuffix(".")


def _texts_under(document: Any, name: str) -> list[str]:
    """A list of objects, such as segments, gives each one's text, as the document or under the key."""
    values = [item for each in _listed(document) for item in _listed(_lookup(each, name))]
    return _texts([_lookup(value, name) if isinstance(value, dict) else value for value in values])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _members(parsed: dict[str, Any], name: str) -> list[Any]:
    """The member with that field, else all with that extension (`en.txt`, `fr.txt`)."""
    exact = [value for field, value in parsed.items() if field.lower() == name.lower()]
    return exact or [parsed[field] for field in sorted(parsed) if fields.extension(field) == name.lower()]


def _lookup(document: Any, name: str) -> Any:
    """`a.b` is that key if there is one, else `b` inside `a`."""
    if not isinstance(document, dict):
        return None
    if document.get(name) is not None:
        return document[name]
    for key, value in document.items():
        if value is not None and key.strip().lower() == name.lower():
            return value
    outer, dot, inner = name.partition(".")
    return _lookup(_lookup(document, outer), inner) if dot else None


def _texts(value: Any) -> list[str]:
    # An empty caption among others keeps its row, so that rows match the list.
    texts = [str(item) for item in _listed(value) if type(item) in (str, int, float) and item == item]
    return texts if any(text.strip() for text in texts) else []


@cache
def clip_tokenizer() -> ClipTokenizer:
    """Return this process's tokenizer, which the first call builds."""
    with no_collection():
        return ClipTokenizer()


def clip_rows(captions: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """int32 `[captions, 77]`, as `open_clip.tokenize` gives, and the captions that did not fit."""
    if not captions:
        return np.zeros((0, CONTEXT_LENGTH), np.int32), []
    tokenizer = clip_tokenizer()
    ids, room, cut = np.zeros((len(captions), CONTEXT_LENGTH), np.int32), CONTEXT_LENGTH - 2, []
    for row, caption in enumerate(captions):
        # The tokenizer works through all of a long transcript, of which only the start is kept.
        tokens = tokenizer.encode(caption[:_ENOUGH_CHARACTERS])
        if len(caption) > _ENOUGH_CHARACTERS and len(tokens) <= room:
            tokens = tokenizer.encode(caption)
        cut += [caption] * (len(tokens) > room)
        tokens = [START_TOKEN, *tokens[:room], END_TOKEN]
        ids[row, : len(tokens)] = tokens
    return ids, cut


def to_utf8(sample: Sample, field: str, encoding: str | None) -> str:
    """Rewrite a text member as UTF-8, and return its text.

    A few characters in an encoding such as GBK can be valid UTF-8 by chance. So a member that `encoding`
    would have read otherwise is counted, for the user to see.
    """
    member = sample.members[field]
    text = fields.read_text(member.data, encoding=encoding)
    if encoding and text.encode() == member.data and member.data.decode(encoding, "replace") != text:
        sample.remarks += ("kept_as_utf8",)
    member.data = text.encode()
    return text


def add_captions(events: Iterable[Event], selection: Selection) -> Iterator[Event]:
    """Add their CLIP ids, if those are wanted, and remark on captions that are absent or cut."""

    def change(sample: Sample) -> None:
        for name in selection.caption_fields:  # a member that is only known to be text because it was named
            if name in sample.members and name not in sample.parsed and name not in sample.clips:
                sample.parsed[name] = to_utf8(sample, name, selection.encoding)
        if not (captions := find_captions(sample.parsed, selection.caption_fields)):
            sample.remarks += ("without_caption",)
        if not selection.clip:
            return
        ids, cut = clip_rows(captions)
        sample.arrays[CLIP_FIELD] = ids
        sample.remarks += ("captions_cut",) * len(cut)
        carried = sample.members.pop(CLIP_FIELD, None)
        if carried and carried.data != npy_bytes(ids):
            raise DataError(
                "field_clash", f"it has a different {CLIP_FIELD} already; --no-clip keeps that one"
            )

    return each_sample(events, change)
