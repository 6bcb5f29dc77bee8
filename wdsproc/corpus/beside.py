"""The text and the JSON that lie beside a recording, under its name."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from wdsproc.corpus.utterances import JSON_MEMBER, TEXT_MEMBER, FileLocation

EXTENSIONS = ("txt", "lab", "json")
_ALIGNMENT = re.compile(rb"\s*[\d.]+\s+[\d.]+\s+\S")  # HTK's `.lab`: a start, an end and a phone on each line


def files_beside(recording: str, find: Callable[[str], str | None]) -> list[FileLocation]:
    """List the files that go with a recording. `find` returns the path of a file with that name, if any."""
    stem = os.path.splitext(recording)[0]

    def with_extension(extension: str) -> str | None:
        return find(f"{stem}.{extension}") or find(f"{recording}.{extension}")

    text = with_extension("txt")
    if text is None:
        label = with_extension("lab")
        text = None if label is None or _is_alignment(label) else label
    document = with_extension("json")
    found = [FileLocation(text, TEXT_MEMBER)] if text else []
    return [*found, FileLocation(document, JSON_MEMBER)] if document else found


class FinderOnDisk:
    """A `find` for recordings that a table names. Most folders have no such files, which one look shows."""

    def __init__(self, table: str) -> None:
        self._table = os.path.abspath(table)
        self._extensions_in = lru_cache(4096)(self._scan)

    def may_find(self, recording: str) -> bool:
        return bool(self._extensions_in(os.path.dirname(recording)))

    def __call__(self, path: str) -> str | None:
        is_there = path.rpartition(".")[2] in self._extensions_in(os.path.dirname(path)) and os.path.isfile(
            path
        )
        return path if is_there and os.path.abspath(path) != self._table else None

    def _scan(self, folder: str) -> set[str]:
        with suppress(OSError, ValueError), os.scandir(folder or ".") as entries:
            return {entry.name.rpartition(".")[2] for entry in entries}.intersection(EXTENSIONS)
        return set()


def _is_alignment(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        lines = file.read(1000).splitlines()[:2]
        return len(lines) == 2 and all(map(_ALIGNMENT.match, lines))
    return False
