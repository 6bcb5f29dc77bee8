"""The source that the user named, its splits, the options for reading it, and what is left out of it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count, require_encoding
from wdsproc.corpus import splits, tables
from wdsproc.corpus.dropping import Dropper
from wdsproc.corpus.files import FileIndex, Paths, file_type
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.splits import TRAIN, is_asked_for, is_train, split_in
from wdsproc.samples import fields
from wdsproc.storage.disk_map import DiskMap

_MAX_NAMED = 5
_WATCHED = "?"  # which no folder of a split begins with
SplitOf = Callable[[str], str | None]


def is_watched(split: str) -> bool:
    """Tell whether this held-out split is not written, but read only to keep it out of training."""
    return split.startswith(_WATCHED)


def watched(split: str) -> str:
    return _WATCHED + split


def named_split(split: str) -> str:
    """Return the name of an utterance's split. One that is written without a folder is training data."""
    return split.removeprefix(_WATCHED) or TRAIN


@dataclass
class CorpusSource:
    """`path` is where the files are, and `given` what the user calls that, which differs for an archive.

    `root`, `split` and `encoding` are the flags of those names. `left_out` has the name and the reason of
    each file and row that is neither written nor rejected. `footers` has those of parquet files, by address.
    """

    path: str
    given: str
    settings: CorpusSettings = field(default_factory=CorpusSettings)
    root: str | None = None
    split: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        splits.require_split_name(self.split)
        if self.root is not None and not os.path.isdir(self.root):
            raise UsageError(f"--root {self.root} is not a folder")
        require_encoding(self.encoding)
        self.dropper = Dropper(self.settings.drop_columns)
        self.left_out = DiskMap()
        self.footers: dict[str, Any] = {}
        self.is_quiet = False  # while the source is listed a second time
        self._notes: dict[str, None] = {}
        self._left: dict[tuple[str, str], tuple[int, list[str]]] = {}
        self._unasked: set[str] = set()
        self._said_unsplit = False

    @cached_property
    def files(self) -> FileIndex:
        return FileIndex(self.path)

    @property
    def folder(self) -> str:
        return self.files.folder

    @cached_property
    def known_as(self) -> str:
        """What the records of an output folder call the source."""
        name = os.path.abspath(self.given) if os.path.exists(self.given) else self.given
        return f"{name} ({self.settings.subset})" if self.settings.subset else name

    def with_extension(self, extensions: Collection[str]) -> Paths:
        return Paths(self.files, extensions)

    def named(self, pattern: str, *extensions: str) -> list[str]:
        """List the files whose own name is like that, in any case."""
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return [path for path in self.with_extension(extensions) if matches(path.rpartition("/")[2])]

    def lines(self, path: str) -> Iterator[tables.Line]:
        self.files.use(path)
        return tables.read_lines(path, self.encoding)

    def shown(self, text: str) -> str:
        return text if self.path == self.given else text.replace(self.path, self.given)

    @cached_property
    def own_split(self) -> str | None:
        """The split that the source's own name says: its folder's, its archive's, or its file's folder's."""
        if self.path != self.given:
            return splits.split_of_file(os.path.basename(self.given))
        return split_in(os.path.basename(os.path.abspath(self.folder)) + "/")

    def split_or_own(self, path: str) -> str | None:
        """Return a file's split, in a layout whose source may be one split's own folder."""
        return split_in(path) or self.own_split

    def by_split(self, paths: Iterable[str], split_of: SplitOf = split_in) -> Iterator[tuple[str, str]]:
        """Yield pairs of the folder to write to and a path, without the paths that are not to be read."""
        names = list(dict.fromkeys(split_of(path) or "" for path in paths))
        folders = self._folders_of(names)
        named = [name for name in names if name]
        is_mixed = len(set(folders.values())) > 1
        for path in paths:
            name = split_of(path) or ""
            if name in folders:
                if not name and not folders[name] and is_mixed and not self._said_unsplit:
                    self._said_unsplit = True
                    self.note(f"what lies in no split will load as train, such as {path or 'the top folder'}")
                yield folders[name], path
            elif not name and any(map(is_train, named)):
                why = f"lying beside the splits {', '.join(named)} (give them as the source, with a --split)"
                self.leave_out(path, why)
            else:
                self._pass_over(path)

    def _folders_of(self, names: Sequence[str]) -> dict[str, str]:
        """Decide where each split is written. The empty name stands for the files that lie in no split."""
        named = [name for name in names if name]
        has_held_out = not all(map(is_train, named))
        if splits.is_renamed(self.split, names):
            if has_held_out and is_train(self.split or TRAIN):
                self.note(f"the source is {named[0]} data, which will load as train: see --split")
            return dict.fromkeys(names, self.split or "")
        if not named and self.own_split and not is_train(self.own_split):
            return {"": self.own_split}
        if not has_held_out and ("" in names or named == [TRAIN]):
            return dict.fromkeys(names, self.split or "")
        return self.chosen_splits(named if any(map(is_train, named)) else names)

    def chosen_splits(self, names: Collection[str]) -> dict[str, str]:
        """Return the folder of each split that `--split` asks for, and of those that must be watched."""
        chosen = {name: name or self.split or "" for name in names if is_asked_for(self.split, name or TRAIN)}
        if not chosen:
            raise splits.no_such_split(self.path, self.split, names)
        unasked = [name for name in names if name not in chosen]
        self._unasked.update(unasked)
        if is_train(self.split or TRAIN):
            chosen |= {name: watched(name) for name in unasked if name and not is_train(name)}
        return chosen

    def is_asked(self, path: str) -> bool:
        split = splits.split_of_file(path) if file_type(path) == "parquet" else split_in(path)
        return (split or "") not in self._unasked

    def note(self, text: str) -> None:
        """Keep what the user should know although no row was rejected for it."""
        self._notes[self.shown(text)] = None

    def leave_out(self, name: str, why: str, noun: str = "file") -> None:
        if self.is_quiet:
            return
        if noun == "file":
            self._pass_over(name)
        number, first = self._left.get((noun, why), (0, []))
        self._left[noun, why] = number + 1, [*first, name][:_MAX_NAMED]
        self.left_out.add("", {noun: self.shown(name), "why": why})

    def _pass_over(self, name: str) -> None:
        """Keep a file out of the note on unused ones. The name may also be that of a group of rows."""
        path = os.path.join(self.folder, name)
        if os.path.isfile(path):
            self.files.use(path)

    def leave_out_the_unused(self) -> None:
        for path in filter(self.is_asked, self.files.unused()):
            is_sound = file_type(path) in fields.AUDIO
            self.leave_out(
                path, "being in no row of the metadata" if is_sound else "going with no packed recording"
            )

    def notes(self, full_list: str) -> list[str]:
        notes = list(self._notes)
        for (noun, why), (number, first) in self._left.items():
            more = f" and more (see {full_list})" if number > len(first) else ""
            notes.append(self.shown(f"{count(number, noun)} not packed, {why}: {', '.join(first)}") + more)
        return notes
