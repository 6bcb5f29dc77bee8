"""Finding a recording's sidecar files: the text and the JSON that lie beside it, under its name."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from wdsproc.corpus.utterances import JSON_MEMBER, TEXT_MEMBER, FileLocation

SIDECAR_EXTENSIONS = ("txt", "lab", "json")
# Each line of HTK's `.lab` files has a start, an end and a phone.
_ALIGNMENT_LINE = re.compile(rb"\s*[\d.]+\s+[\d.]+\s+\S")


def find_sidecars(recording: str, find_file: Callable[[str], str | None]) -> list[FileLocation]:
    """List the text and the JSON of a recording. For `a.wav`, the text may be `a.txt` or `a.wav.txt`.

    `find_file` takes such a name, and returns the path to open if that file exists.
    """
    stem = os.path.splitext(recording)[0]

    def find_with_extension(extension: str) -> str | None:
        return find_file(f"{stem}.{extension}") or find_file(f"{recording}.{extension}")

    text_path = find_with_extension("txt")
    if text_path is None:
        label_path = find_with_extension("lab")
        if label_path is not None and not _is_alignment(label_path):
            text_path = label_path
    json_path = find_with_extension("json")

    sidecars = []
    if text_path:
        sidecars.append(FileLocation(text_path, TEXT_MEMBER))
    if json_path:
        sidecars.append(FileLocation(json_path, JSON_MEMBER))
    return sidecars


class SidecarFinder:
    """Looks on disk for the sidecars of the recordings that a table names.

    Most folders have no sidecars at all. One scan of a folder shows that, and spares a look for each row.
    """

    def __init__(self, table_path: str) -> None:
        self._table_path = os.path.abspath(table_path)
        self._extensions_in = lru_cache(4096)(_scan_for_sidecar_extensions)

    def may_have_sidecars(self, recording: str) -> bool:
        return bool(self._extensions_in(os.path.dirname(recording)))

    def find_file(self, path: str) -> str | None:
        """Return the path if it is that of a file, other than the table itself."""
        extension = path.rpartition(".")[2]
        if extension not in self._extensions_in(os.path.dirname(path)):
            return None
        if os.path.isfile(path) and os.path.abspath(path) != self._table_path:
            return path
        return None


def _scan_for_sidecar_extensions(folder: str) -> set[str]:
    try:
        with os.scandir(folder or ".") as entries:
            extensions = {entry.name.rpartition(".")[2] for entry in entries}
    except (OSError, ValueError):
        return set()
    return extensions.intersection(SIDECAR_EXTENSIONS)


def _is_alignment(path: str) -> bool:
    """Tell whether a `.lab` file holds the times of phones, and so is no transcript."""
    try:
        with open(path, "rb") as file:
            first_lines = file.read(1000).splitlines()[:2]
    except OSError:
        return False
    return len(first_lines) == 2 and all(map(_ALIGNMENT_LINE.match, first_lines))
