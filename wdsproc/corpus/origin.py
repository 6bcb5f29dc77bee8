"""The source that the user named, its splits, the options for reading it, and what is left out of it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count, require_encoding
from wdsproc.corpus import tables
from wdsproc.corpus.files import Inventory, Paths, file_type
from wdsproc.corpus.splits import TRAIN, is_asked_for, is_train, split_in, split_of_table
from wdsproc.samples import fields
from wdsproc.storage.spill import Spill

_SPLIT_OF_RELEASE_1 = re.compile(
    r"(?:^|/)(train|valid|validation|val|dev|test|eval)(?:/|(?:[-_]\d[^/]*)?\.parquet$)", re.IGNORECASE
)
_MOST_NAMED = 5
SplitOf = Callable[[str], str | None]


class Lasting:
    """What rows refer to and is not spooled with them, as it lasts for the whole job."""


def _split_of(path: str) -> str | None:
    own = split_of_table(os.path.basename(path)[: -len(".parquet")]) if file_type(path) == "parquet" else None
    return split_in(f"{os.path.dirname(path)}/{own}/" if own else path)


def _split_of_release_1(path: str) -> str | None:
    return match[1].lower() if (match := _SPLIT_OF_RELEASE_1.search(path)) else None


@dataclass
class Origin(Lasting):
    """`path` is where the files are, and `given` what the user calls that, which differs for an archive.

    `as_release_1` keeps to the splits that release 1 saw, for a folder in which it began that many.
    `left_out` has the name and the reason of each file and row that is neither packed nor rejected.
    """

    path: str
    given: str
    root: str | None = None
    subset: str | None = None
    split: str | None = None
    audio_columns: tuple[str, ...] = ()
    drop_columns: tuple[str, ...] = ()
    encoding: str | None = None
    run_commands: bool = False
    as_release_1: int = 0
    left_out: Spill = field(default_factory=Spill)

    def __post_init__(self) -> None:
        if self.split is not None and not re.fullmatch(r"[^\W_][\w.-]*", self.split):
            raise UsageError(f"--split {self.split!r} cannot name a folder: use letters, digits, - and _")
        if self.root is not None and not os.path.isdir(self.root):
            raise UsageError(f"--root {self.root} is not a folder")
        require_encoding(self.encoding)
        self._notes: dict[str, None] = {}
        self._left: dict[tuple[str, str], tuple[int, list[str]]] = {}
        self._unasked: set[str] = set()

    @cached_property
    def files(self) -> Inventory:
        return Inventory(self.path)

    @property
    def folder(self) -> str:
        return self.files.folder

    def with_extension(self, extensions: Collection[str]) -> Paths:
        return Paths(self.files, extensions)

    def named(self, pattern: str, *extensions: str) -> list[str]:
        """The files whose own name is like that, in any case."""
        paths = self.with_extension(extensions)
        return [path for path in paths if re.fullmatch(pattern, os.path.basename(path), re.IGNORECASE)]

    def lines(self, path: str) -> Iterator[tables.Line]:
        self.files.use(path)
        return tables.read_lines(path, self.encoding)

    def shown(self, text: str) -> str:
        return text if self.path == self.given else text.replace(self.path, self.given)

    def by_split(self, paths: Iterable[str], split_of: SplitOf = _split_of) -> Iterator[tuple[str, str]]:
        """Pairs of the folder to write to and a path, without the paths that are not to be packed."""
        splits = dict.fromkeys(split_of(path) or "" for path in paths)
        named, beside = [name for name in splits if name], None
        held_out = not all(map(is_train, named))
        if self.as_release_1:
            split_of = _split_of_release_1
            old = dict.fromkeys(split_of(path) or "" for path in paths)
            flat = self.as_release_1 == 1 and ("" in old or len(old) < 2)
            if flat and held_out and len(splits) > 1:
                self.note(f"release 1 packed {', '.join(sorted(named))} as one: --redo all keeps them apart")
            splits, beside = old, "lying in no split that release 1 knew (see --redo all)"
        else:
            asked = any(is_asked_for(self.split, name or TRAIN) for name in splits)
            renamed = self.split is not None and len(named) < 2 and (len(splits) == 1 or not asked)
            flat = renamed or (not held_out and ("" in splits or named == [TRAIN]))
            if any(map(is_train, named)):
                beside = (
                    f"lying beside the splits {', '.join(named)} (give them as the source, with a --split)"
                )
        folders = (
            dict.fromkeys(splits, self.split or "")
            if flat
            else self.chosen_splits(named if beside else splits)
        )
        for path in paths:
            if (name := split_of(path) or "") in folders:
                if not (flat or name or self.split) and not any("in no split will" in n for n in self._notes):
                    self.note(f"what lies in no split will load as train, such as {path or 'the top folder'}")
                yield folders[name], path
            elif beside and not name:
                self.leave_out(path, beside)
            else:
                self.files.use(os.path.join(self.folder, path))

    def splits_of_table(self, table: str, folders: Sequence[str]) -> dict[str, str]:
        """By the folder of a table's recordings, the folder to write to. Empty if they all go to one.

        A table that is named as the source is one split if `--split` says so, wherever its recordings lie.
        """
        own = os.path.isdir(self.path) and "/" not in table
        top = "" if own else os.path.commonprefix(list(folders)).rpartition("/")[0]
        below = {folder[len(top) :].lstrip("/"): folder for folder in folders}
        held_out = [split for split in map(split_in, below) if split and not is_train(split)]
        if own or (held_out and not self.split):
            return {below[folder]: split for split, folder in self.by_split(list(below))}
        named = split_of_table(os.path.splitext(os.path.basename(table))[0]) or split_in(f"{top}/") or TRAIN
        if is_train(self.split or TRAIN) and (held_out := held_out or [named] * (not is_train(named))):
            self.note(f"{table} seems to list {held_out[0]} clips, which will load as train: see --split")
        return {}

    def chosen_splits(self, splits: Collection[str]) -> dict[str, str]:
        """The folder of each that `--split` asks for."""
        chosen = {
            name: name or self.split or "" for name in splits if is_asked_for(self.split, name or TRAIN)
        }
        if not chosen:
            raise UsageError(f"{self.path} has no split {self.split}, only {', '.join(filter(None, splits))}")
        self._unasked.update(name for name in splits if name not in chosen)
        return chosen

    def is_asked(self, path: str) -> bool:
        return (_split_of(path) or "") not in self._unasked

    def own_split(self, path: str) -> str | None:
        """That of a file, where the folder that was named may be the split itself."""
        return split_in(path) or split_in(os.path.basename(os.path.abspath(self.folder)) + "/")

    def drops(self, column: str) -> bool:
        name = column.lower()
        return any(name == each.lower() or fnmatchcase(name, each.lower()) for each in self.drop_columns)

    def require_columns(self, columns: Collection[str], where: str) -> None:
        """A mistyped name would leave in the shards what the user meant to keep out."""
        known = [column.lower() for column in columns]
        for each in self.drop_columns:
            if each.lower() not in known and not any(fnmatchcase(name, each.lower()) for name in known):
                raise UsageError(f"--drop-columns: {where} has no column {each}, only {', '.join(columns)}")

    def note(self, text: str) -> None:
        """What the user should know although no row was rejected for it."""
        self._notes[self.shown(text)] = None

    def leave_out(self, name: str, why: str, noun: str = "file") -> None:
        if noun == "file":
            self.files.use(os.path.join(self.folder, name))
        number, first = self._left.get((noun, why), (0, []))
        self._left[noun, why] = number + 1, first + [name] * (number < _MOST_NAMED)
        self.left_out.add("", {noun: self.shown(name), "why": why})

    def leave_out_the_unused(self) -> None:
        for path in self.files.unused():
            if self.is_asked(path):
                sound = file_type(path) in fields.AUDIO
                self.leave_out(
                    path, "being in no row of the metadata" if sound else "going with no packed recording"
                )

    def notes(self, full_list: str) -> list[str]:
        return list(self._notes) + [
            self.shown(f"{count(number, noun)} not packed, {why}: {', '.join(first)}")
            + f" and more (see {full_list})" * (number > len(first))
            for (noun, why), (number, first) in self._left.items()
        ]
