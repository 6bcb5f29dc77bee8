"""Keeping a folder's README.md up to date without undoing what its user has written there.

wdsproc owns two parts of the card: some lines of the front matter, and the text. Each part ends in a seal,
which is a hash of that part, so the seals show what the user has edited:

    ---
    # wdsproc keeps these lines up to date, ...
    configs: ...
    # end of wdsproc's lines SEAL
    ---
    The text ...
    <!-- wdsproc SEAL -->
"""

import re
from typing import Any

import xxhash
import yaml

from wdsproc.core.notices import notice
from wdsproc.folder import migration
from wdsproc.folder.card import make_card_text, make_front_matter
from wdsproc.folder.records import CARD
from wdsproc.folder.state import FolderState

README = "README.md"
_OPENING = "# wdsproc keeps these lines up to date, unless you edit them. Add your own keys outside them.\n"
_SEALED_FRONT = re.compile(rf"{re.escape(_OPENING)}(.*?)# end of wdsproc's lines \w+\n", re.DOTALL)
_SEALED_TEXT = re.compile(r"(.*)\n<!-- wdsproc \w+ -->\n", re.DOTALL)
_FRONT_AND_TEXT = re.compile(r"---\r?\n(.*?\n)---\r?\n(.*)", re.DOTALL)
_KEYS_FOR_LOADING = ("configs", "dataset_info")


def make_card_files(folder_state: FolderState) -> dict[str, bytes]:
    """Return the up-to-date README.md by its path.

    If the user's edits keep it from describing the folder, also return `card.md`, which has the lines that
    the user must copy. Once `card.md` exists, it is kept up to date too.
    """
    store = folder_state.store
    front_matter = make_front_matter(folder_state)
    front = _seal_front(yaml.safe_dump(front_matter, sort_keys=False))
    text = _seal_text(f"\n{make_card_text(folder_state)}")
    card = _join_card(front, text).encode()

    stored = None
    if README in folder_state.listing:
        stored = store.read(README)
    if stored is None:
        return {README: card}

    readme = _update_readme(stored.decode(errors="surrogateescape"), front, text)
    files = {README: readme.encode(errors="surrogateescape")}
    readme_keys = _parse_front_matter(readme)
    describes_folder = all(readme_keys.get(key) == front_matter[key] for key in _KEYS_FOR_LOADING)
    if not describes_folder or CARD in folder_state.listing:
        files[CARD] = card
    if not describes_folder and store.read(CARD) != card:
        notice(
            f"{store.locate(README)} has your edits and is kept, "
            "but `datasets` needs other `configs` "
            f"or `dataset_info` to load all of the folder: copy them from {CARD}"
        )
    return files


def has_untouched_card(folder_state: FolderState) -> bool:
    """Tell whether wdsproc wrote all of the folder's README.md, and the user has not edited it."""
    readme = (folder_state.store.read(README) or b"").decode(errors="surrogateescape")
    # If wdsproc's two parts are emptied and nothing is left, then nothing was the user's.
    return _update_readme(readme, front="", text="") == _join_card(front="", text="")


def _update_readme(readme: str, front: str, text: str) -> str:
    """Return the README with wdsproc's new, sealed `front` and `text`, as far as the user's edits allow.

    An untouched card is written anew. In an edited one, only wdsproc's lines of the front matter are renewed.
    If the user has edited those lines too, nothing changes.
    """
    parts = _FRONT_AND_TEXT.fullmatch(readme)
    if not parts:
        return readme
    old_front, old_text = parts.groups()
    if migration.is_unsealed_card(_parse_front_matter(readme), old_front, old_text):
        return _join_card(front, text)

    own_lines = _find_untouched_lines(old_front)
    if own_lines is None:
        return readme
    if own_lines == old_front and _is_untouched_text(old_text):
        return _join_card(front, text)
    return readme.replace(own_lines, front, 1)


def _find_untouched_lines(front: str) -> str | None:
    """Return wdsproc's lines of the front matter with their seal, or None if they are gone or edited."""
    match = _SEALED_FRONT.search(front)
    if match and match[0] == _seal_front(match[1]):
        return match[0]
    return None


def _is_untouched_text(text: str) -> bool:
    match = _SEALED_TEXT.fullmatch(text)
    return match is not None and text == _seal_text(match[1])


def _join_card(front: str, text: str) -> str:
    return f"---\n{front}---\n{text}"


def _seal_front(lines: str) -> str:
    return f"{_OPENING}{lines}# end of wdsproc's lines {_make_seal(lines)}\n"


def _seal_text(text: str) -> str:
    return f"{text}\n<!-- wdsproc {_make_seal(text)} -->\n"


def _make_seal(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode(errors="surrogateescape"))


def _parse_front_matter(readme: str) -> dict[str, Any]:
    """Return the keys of a README's front matter. There are none if it is missing or does not parse."""
    parts = _FRONT_AND_TEXT.fullmatch(readme)
    if not parts:
        return {}
    try:
        keys = yaml.safe_load(parts[1])
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}
    return keys if isinstance(keys, dict) else {}
