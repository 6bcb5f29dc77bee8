"""What a sample's JSON says of it: its fields, its speaker and its id. Every command asks here."""

import re
from typing import Any

from wdsproc.samples.fields import ORIGINAL_KEY, safe_key

SPEAKER = "speaker"
SPEAKER_KEYS = (SPEAKER, "speaker_id", "client_id", "spk_id")


def field_of(metadata: Any, name: str) -> Any:
    """Return the value of a field, or None if it is absent, null or NaN.

    `a.b` is that key if there is one, and else `b` inside `a`.
    """
    if not isinstance(metadata, dict):
        return None
    outer, dot, inner = name.partition(".")
    value = metadata.get(name) if name in metadata or not dot else field_of(metadata.get(outer), inner)
    return value if value == value else None


def speaker_of(metadata: Any) -> Any:
    """Return the first value under `SPEAKER_KEYS` that is not blank, or None if there is none."""
    for key in SPEAKER_KEYS:
        value = field_of(metadata, key)
        if not _is_blank(value):
            return tidied(value)
    return None


def value_of(metadata: Any, name: str) -> Any:
    """Return the value that a user means by this name: `speaker` stands for all of `SPEAKER_KEYS`."""
    if name == SPEAKER:
        return speaker_of(metadata)
    return field_of(metadata, name)


def known_as(metadata: Any, name: str) -> Any:
    """Return `value_of` the name, or None if that is blank."""
    value = value_of(metadata, name)
    return None if _is_blank(value) else value


def tidied(label: Any) -> Any:
    """Undo what tables do to a label, so that `7`, `7.0` and `" 7"` all print as `7`."""
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if isinstance(label, str):
        return label.strip()
    return label


def id_of(key: str, metadata: Any) -> str:
    """Return the name that the user knows a sample by, which is its key unless that had to be changed.

    A piece can have inherited the original name of its recording. It then keeps what its key adds to that
    name, so the pieces of `Ep. 1` are `Ep. 1-00000`, `Ep. 1-00001` and so on.
    """
    original = field_of(metadata, ORIGINAL_KEY)
    if not isinstance(original, str):
        return key
    is_piece = "recording" in metadata and "start" in metadata
    if not is_piece:
        return original
    for stem in (safe_key(original), str(metadata["recording"])):
        match = re.fullmatch(re.escape(stem) + r"((?:~\d+)?(?:-\d{5,})?)", key)
        if match:
            return original + match[1]
    return key


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()
