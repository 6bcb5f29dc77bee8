"""The files of a corpus, which are listed once and kept on disk, with a record of which have been used."""

import heapq
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn

from wdsproc.core.errors import UsageError
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.lists import natural_sort_key
from wdsproc.storage.stores import RECORDS_FOLDER

# Any other ending, such as the `5` of `u_1.5`, counts as no extension, so that the groups of files stay few.
_PLAUSIBLE_EXTENSION = re.compile(r"[a-z][a-z0-9]{0,3}|[a-z]{5,7}")


def extension_of(path: str) -> str:
    """Return a path's last extension, in lower case and without its dot."""
    return os.path.splitext(path)[1][1:].lower()


class FileIndex:
    """All files in a folder that are not hidden, or else the one file that the user named.

    The paths are grouped by extension, so a layout finds its few tables without passing every recording.

    Attributes:
        is_folder: True if the corpus is a whole folder, all of whose files must be accounted for.
        folder: The folder that the paths start from.
        has_every_used_file: True if the listing has used no file outside this index, so that a rerun can tell
            from the folder alone that nothing has changed. It is known once `unused_paths` has ended.
        real_folder: A cached `os.path.realpath`.
    """

    def __init__(self, path: str) -> None:
        self.is_folder = os.path.isdir(path)
        self.folder = path if self.is_folder else os.path.dirname(path)
        self.has_every_used_file = False
        self.real_folder = lru_cache(4096)(os.path.realpath)
        self._absolute_prefix = os.path.join(os.path.abspath(self.folder), "")
        self._paths = DiskMap()  # A key is an extension, a slash, and the path's sort key.
        self._extensions = {""}
        self._used = DiskMap()
        self._uses_outside_files = False

        relative_paths: Iterable[str] = []
        if self.is_folder:
            relative_paths = files_below(path)
        elif os.path.exists(path):
            relative_paths = [os.path.basename(path)]
        for relative_path in relative_paths:
            extension = extension_of(relative_path)
            if extension not in self._extensions:
                if _PLAUSIBLE_EXTENSION.fullmatch(extension):
                    self._extensions.add(extension)
                else:
                    extension = ""
            sort_key = _natural_sort_key(relative_path)
            self._paths.add(f"{extension}/".encode() + sort_key, (sort_key, relative_path))

    def paths(self, extensions: Collection[str] | None = None) -> Iterator[str]:
        """Return the paths with these extensions, or all paths, in natural order: `2.wav` before `10.wav`."""
        wanted = self._extensions
        if extensions is not None:
            wanted = wanted.intersection(extensions)
        sorted_groups = [self._paths.values_with_prefix(f"{extension}/") for extension in wanted]
        return (path for _, path in heapq.merge(*sorted_groups))

    def mark_used(self, path: str) -> None:
        """Record that a file is accounted for. `path` is as one would open it, so it includes `folder`."""
        if not self.is_folder:
            return
        path = os.path.abspath(path)
        if path.startswith(self._absolute_prefix):
            self._used.add(path[len(self._absolute_prefix) :])
        else:
            self._uses_outside_files = True

    def unused_paths(self) -> Iterator[str]:
        """Yield the paths that were never marked as used, and then set `has_every_used_file`."""
        if not self.is_folder:
            return
        # What remains of this count are used files that the index lacks, such as hidden and missing ones.
        used_but_not_listed = self._used.count_keys()
        for path in self.paths():
            if path in self._used:
                used_but_not_listed -= 1
            else:
                yield path
        self.has_every_used_file = not self._uses_outside_files and not used_but_not_listed


@dataclass(frozen=True)
class PathSelection:
    """The paths with certain extensions. Like a list it can be iterated again, but it stays on disk."""

    index: FileIndex
    extensions: Collection[str]

    def __iter__(self) -> Iterator[str]:
        return self.index.paths(self.extensions)

    def __bool__(self) -> bool:
        return any(self)


def _natural_sort_key(path: str) -> bytes:
    """Return bytes that sort as `natural_sort_key` does, since a `DiskMap` can only sort bytes."""
    key = b""
    for number, text in natural_sort_key(path):
        if number >= 0:  # Text that follows no number has -1 here.
            key += (number + 1).to_bytes(8, "big")
        key += text.encode(errors="surrogatepass") + b"\0"
    return key


def files_below(top: str) -> Iterator[str]:
    """Yield the relative paths of the files below `top`, in no fixed order.

    Links are followed. Hidden files and folders are passed over, and so are output folders.
    """

    def refuse(error: OSError) -> NoReturn:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}")

    # Each folder that is still to be visited has its own real path here, and those of the folders above it.
    ancestors_by_folder = {top: {os.path.realpath(top)}}
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        ancestors = ancestors_by_folder.pop(folder)
        is_output_folder = RECORDS_FOLDER in subfolders and folder != top
        if is_output_folder:
            subfolders.clear()
            continue
        for name in list(subfolders):
            path = os.path.join(folder, name)
            real_path = os.path.realpath(path)
            is_loop = real_path in ancestors
            if name.startswith(".") or name in ("__MACOSX", RECORDS_FOLDER) or is_loop:
                subfolders.remove(name)
            else:
                ancestors_by_folder[path] = ancestors | {real_path}
        relative_folder = os.path.relpath(folder, top)
        prefix = "" if relative_folder == "." else f"{relative_folder}/"
        for name in names:
            if name[0] != ".":
                yield prefix + name
