"""Reading the fields and the speaker from a sample's JSON. Every command goes through this module."""

import re
from typing import Any

SPEAKER = "speaker"
SPEAKER_KEYS = (SPEAKER, "speaker_id", "client_id", "spk_id")
_WHOLE_NUMBER_WITH_POINT = re.compile(r"(-?[0-9]+)\.0")  # pandas writes a column with gaps in this way.


def get_field(metadata: Any, name: str) -> Any:
    """Return the value of a field, or None if it is absent, null or NaN.

    `a.b` is that key if there is one, and else `b` inside `a`.
    """
    if not isinstance(metadata, dict):
        return None
    outer, dot, inner = name.partition(".")
    if dot and name not in metadata:
        return get_field(metadata.get(outer), inner)
    value = metadata.get(name)
    if value != value:  # Only NaN differs from itself.
        return None
    return value


def get_speaker(metadata: Any) -> Any:
    """Return the first value under `SPEAKER_KEYS` that is not blank, or None if there is none."""
    for key in SPEAKER_KEYS:
        value = get_field(metadata, key)
        if not _is_blank(value):
            return tidy_label(value)
    return None


def get_value(metadata: Any, name: str) -> Any:
    """Return the value that a user means by this name: `speaker` stands for all of `SPEAKER_KEYS`."""
    if name == SPEAKER:
        return get_speaker(metadata)
    return get_field(metadata, name)


def get_nonblank_value(metadata: Any, name: str) -> Any:
    """Return the value that a user means by this name, as `get_value` does, but None for a blank one."""
    value = get_value(metadata, name)
    return None if _is_blank(value) else value


def tidy_label(label: Any) -> Any:
    """Undo what tables do to a label, so that `7`, `7.0` and `" 7"` all print as `7`."""
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if isinstance(label, str):
        return label.strip()
    return label


def name_group(label: Any) -> str:
    """Return the name of the group that a label stands for. `7`, `7.0`, `"7"` and `"7.0"` are one group."""
    text = str(tidy_label(label))
    match = _WHOLE_NUMBER_WITH_POINT.fullmatch(text)
    return match[1] if match else text


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()
