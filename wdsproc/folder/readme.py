"""Keeping a folder's README.md up to date without undoing what its user has written there.

The card has two parts that are ours: some lines of the front matter, and the text. Each ends in a seal, which
is a hash of that part. The seals show what the user has edited.
"""

import re
from contextlib import suppress
from typing import Any

import xxhash
import yaml

from wdsproc.core.notices import notice
from wdsproc.folder import migration
from wdsproc.folder.card import card_text, front_matter
from wdsproc.folder.records import CARD
from wdsproc.folder.state import FolderState

README = "README.md"
_OPENING = "# wdsproc keeps these lines up to date, unless you edit them. Add your own keys outside them.\n"
_SEALED_FRONT = re.compile(rf"{re.escape(_OPENING)}(.*?)# end of wdsproc's lines \w+\n", re.DOTALL)
_SEALED_TEXT = re.compile(r"(.*)\n<!-- wdsproc \w+ -->\n", re.DOTALL)
_PARTS = re.compile(r"---\r?\n(.*?\n)---\r?\n(.*)", re.DOTALL)


def card_files(folder_state: FolderState) -> dict[str, bytes]:
    """Return the card by its path. If the user's README.md cannot be kept true, ours goes beside it."""
    keys = front_matter(folder_state)
    front = _sealed_front(yaml.safe_dump(keys, sort_keys=False))
    text = _sealed_text(f"\n{card_text(folder_state)}")
    card = f"---\n{front}---\n{text}"
    stored = folder_state.store.read(README) if README in folder_state.listing else None
    if stored is None:
        return {README: card.encode()}
    readme = _updated(stored.decode(errors="surrogateescape"), front, text)
    files = {README: readme.encode(errors="surrogateescape")}
    theirs = _front_keys(readme)
    is_true = all(theirs.get(key) == keys[key] for key in ("configs", "dataset_info"))
    if not is_true or CARD in folder_state.listing:
        files[CARD] = card.encode()
    if not is_true and folder_state.store.read(CARD) != files[CARD]:
        notice(
            f"{folder_state.store.locate(README)} has your edits and is kept, "
            "but `datasets` needs other `configs` "
            f"or `dataset_info` to load all of the folder: copy them from {CARD}"
        )
    return files


def has_untouched_card(folder_state: FolderState) -> bool:
    """Say whether the folder's README.md is wholly ours, with no edit of the user's."""
    readme = (folder_state.store.read(README) or b"").decode(errors="surrogateescape")
    return _updated(readme, front="", text="") == "---\n---\n"


def _updated(readme: str, front: str, text: str) -> str:
    """Write an untouched card anew. In an edited one, renew only our lines of the front matter."""
    parts = _PARTS.fullmatch(readme)
    if not parts:
        return readme
    old_front, old_text = parts.groups()
    if migration.is_unsealed_card(_front_keys(readme), old_front, old_text):
        return f"---\n{front}---\n{text}"
    ours = _SEALED_FRONT.search(old_front)
    if not ours or ours[0] != _sealed_front(ours[1]):
        return readme
    sealed_text = _SEALED_TEXT.fullmatch(old_text)
    if ours[0] == old_front and sealed_text and old_text == _sealed_text(sealed_text[1]):
        return f"---\n{front}---\n{text}"
    return readme.replace(ours[0], front, 1)


def _sealed_front(lines: str) -> str:
    return f"{_OPENING}{lines}# end of wdsproc's lines {_seal(lines)}\n"


def _sealed_text(text: str) -> str:
    return f"{text}\n<!-- wdsproc {_seal(text)} -->\n"


def _seal(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode(errors="surrogateescape"))


def _front_keys(readme: str) -> dict[str, Any]:
    parts = _PARTS.fullmatch(readme)
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        keys = yaml.safe_load(parts[1]) if parts else None
        if isinstance(keys, dict):
            return keys
    return {}
