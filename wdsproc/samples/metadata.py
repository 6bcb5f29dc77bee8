"""Reading the fields and the speaker from a sample's JSON. Every command goes through this module."""

from typing import Any

SPEAKER = "speaker"
SPEAKER_KEYS = (SPEAKER, "speaker_id", "client_id", "spk_id")


def field_of(metadata: Any, name: str) -> Any:
    """Return the value of a field, or None if it is absent, null or NaN.

    `a.b` is that key if there is one, and else `b` inside `a`.
    """
    if not isinstance(metadata, dict):
        return None
    outer, dot, inner = name.partition(".")
    if dot and name not in metadata:
        return field_of(metadata.get(outer), inner)
    value = metadata.get(name)
    if value != value:  # Only NaN differs from itself.
        return None
    return value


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
    """Return the value that a user means by this name, as `value_of` does, but None for a blank one."""
    value = value_of(metadata, name)
    return None if _is_blank(value) else value


def tidied(label: Any) -> Any:
    """Undo what tables do to a label, so that `7`, `7.0` and `" 7"` all print as `7`."""
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if isinstance(label, str):
        return label.strip()
    return label


def _is_blank(value: Any) -> bool:
    return value is None or not str(value).strip()
