"""The files of a source, listed once and kept on disk, with a note of which have been used."""

import heapq
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn

from wdsproc.core.errors import UsageError
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.lists import natural_order
from wdsproc.storage.stores import META


def file_type(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


class FileIndex:
    """Paths below `folder`: all that are not hidden, or the one file that was named."""

    def __init__(self, path: str) -> None:
        self.whole_folder = os.path.isdir(path)
        self.folder = path if self.whole_folder else os.path.dirname(path)
        self._top, self._paths, self._used = (
            os.path.join(os.path.abspath(self.folder), ""),
            DiskMap(),
            DiskMap(),
        )
        self._kinds = {""}
        self._uses_others = False
        self.is_all_there_is = False
        self.real_folder = lru_cache(4096)(os.path.realpath)
        for each in (
            files_below(path) if self.whole_folder else [os.path.basename(path)] * os.path.exists(path)
        ):
            kind = file_type(each)
            if kind not in self._kinds and re.fullmatch(r"[a-z][a-z0-9]{0,3}|[a-z]{5,7}", kind):
                self._kinds.add(kind)
            order = _in_natural_order(each)
            self._paths.add(f"{kind * (kind in self._kinds)}/".encode() + order, (order, each))

    def of_kinds(self, extensions: Collection[str] | None = None) -> Iterator[str]:
        """In natural order."""
        kinds = self._kinds if extensions is None else self._kinds.intersection(extensions)
        return (path for _, path in heapq.merge(*(self._paths.by_key(f"{kind}/") for kind in kinds)))

    def use(self, path: str) -> None:
        """`path` is as one would open it."""
        if not self.whole_folder:
            return
        path = os.path.abspath(path)
        if path.startswith(self._top):
            self._used.add(path[len(self._top) :])
        else:
            self._uses_others = True

    def unused(self) -> Iterator[str]:
        """Once this has ended, `is_all_there_is` tells whether every file that was used is one of these."""
        if not self.whole_folder:
            return
        used_elsewhere = self._used.count_keys()  # such as hidden files, and those that are missing
        for path in self.of_kinds():
            if path in self._used:
                used_elsewhere -= 1
            else:
                yield path
        self.is_all_there_is = not self._uses_others and not used_elsewhere


@dataclass(frozen=True)
class Paths:
    """Some of them, which can be gone through again."""

    inventory: FileIndex
    extensions: Collection[str]

    def __iter__(self) -> Iterator[str]:
        return self.inventory.of_kinds(self.extensions)

    def __bool__(self) -> bool:
        return any(self)


def _in_natural_order(path: str) -> bytes:
    """Bytes that sort as `natural_order` does."""
    return b"".join(
        (number + 1).to_bytes(8, "big") * (number >= 0) + text.encode(errors="surrogatepass") + b"\0"
        for number, text in natural_order(path)
    )


def files_below(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> NoReturn:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}")

    above = {top: {os.path.realpath(top)}}
    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        trail = above.pop(folder)
        if META in folders and folder != top:  # an output folder inside its own source
            folders.clear()
            continue
        for name in list(folders):
            path = os.path.join(folder, name)
            real = os.path.realpath(path)
            if name.startswith(".") or name in ("__MACOSX", META) or real in trail:  # the last is a loop
                folders.remove(name)
            else:
                above[path] = trail | {real}
        below = os.path.relpath(folder, top)
        yield from (name if below == "." else f"{below}/{name}" for name in files if name[0] != ".")
