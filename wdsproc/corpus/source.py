"""The corpus that the user named: its files, the options for reading it, and what is left out of it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count, require_encoding
from wdsproc.corpus import splits
from wdsproc.corpus.dropping import ColumnDropper
from wdsproc.corpus.files import FileIndex, PathSelection, extension_of
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.splits import TRAIN, is_asked_for, is_train, mark_watched, split_of_folders
from wdsproc.corpus.tables.lines import Line, read_lines
from wdsproc.samples import fields
from wdsproc.storage.disk_map import DiskMap

_MAX_NAMES_IN_A_NOTE = 5


@dataclass
class _LeftOutGroup:
    """The files or rows that are left out for one reason, which share one note."""

    total: int = 0
    first_names: list[str] = field(default_factory=list)


@dataclass
class CorpusSource:
    """One corpus and all that is known about it. A layout finds files, splits and options through this.

    Attributes:
        path: The file or folder to read. For an archive, this is the folder that it was unpacked to.
        given_path: The path as the user gave it, which messages and records use.
        root: The value of `--root`, the folder from which the paths in a table start.
        split: The value of `--split`.
        encoding: The value of `--encoding`.
        dropper: Applies `--drop-columns`.
        left_out: The name and the reason of each file and row that is neither written nor rejected.
        parquet_footers: The footers of parquet files by address, which spare fetching a footer twice.
        is_listed_again: True during a second listing, in which nothing may be counted as left out again.
    """

    path: str
    given_path: str
    settings: CorpusSettings = field(default_factory=CorpusSettings)
    root: str | None = None
    split: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        splits.require_split_name(self.split)
        if self.root is not None and not os.path.isdir(self.root):
            raise UsageError(f"--root {self.root} is not a folder")
        require_encoding(self.encoding)
        self.dropper = ColumnDropper(self.settings.drop_columns)
        self.left_out = DiskMap()
        self.parquet_footers: dict[str, Any] = {}
        self.is_listed_again = False
        self._notes: dict[str, None] = {}  # The keys are a set that keeps its order.
        self._left_out_groups: dict[tuple[str, str], _LeftOutGroup] = {}  # The keys are a noun and a reason.
        self._unwanted_splits: set[str] = set()
        self._has_noted_unsplit_files = False

    @cached_property
    def recorded_name(self) -> str:
        """The name of this corpus in the records of an output folder."""
        name = self.given_path
        if os.path.exists(name):
            name = os.path.abspath(name)
        if self.settings.subset:
            return f"{name} ({self.settings.subset})"
        return name

    def with_given_path(self, text: str) -> str:
        """Return the text with the archive's own path in place of the folder that it was unpacked to."""
        if self.path == self.given_path:
            return text
        return text.replace(self.path, self.given_path)

    # Finding and reading files

    @cached_property
    def files(self) -> FileIndex:
        return FileIndex(self.path)

    @property
    def folder(self) -> str:
        """The folder that the paths in `files` start from. For a single file, this is the file's folder."""
        return self.files.folder

    def files_with_extension(self, extensions: Collection[str]) -> PathSelection:
        """Return the paths below `folder` that have one of these extensions, such as `("wav", "flac")`."""
        return PathSelection(self.files, extensions)

    def files_named(self, pattern: str, *extensions: str) -> list[str]:
        """List the paths below `folder` whose file name matches the regular expression, in any case.

        Only the files that have one of the `extensions` are looked at, which keeps a large corpus quick.
        """
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        return [path for path in self.files_with_extension(extensions) if matches(path.rpartition("/")[2])]

    def read_lines(self, path: str) -> Iterator[Line]:
        """Return the numbered lines of a text file, and mark the file as used. `path` includes `folder`."""
        self.files.mark_used(path)
        return read_lines(path, self.encoding)

    # Assigning splits

    @cached_property
    def own_split(self) -> str | None:
        """The split that the name of the corpus's own folder or archive states, if any."""
        if self.path != self.given_path:
            return splits.split_of_file(os.path.basename(self.given_path))
        return split_of_folders(os.path.basename(os.path.abspath(self.folder)) + "/")

    def split_of_path_or_corpus(self, path: str) -> str | None:
        """Return a file's split by its folders, in a layout where the corpus may be one split's folder."""
        return split_of_folders(path) or self.own_split

    def assign_splits(
        self, paths: Iterable[str], split_of: Callable[[str], str | None] = split_of_folders
    ) -> Iterator[tuple[str, str]]:
        """Yield `(split, path)` for each path that is to be read, which applies `--split`.

        `split_of` returns the split that a path states, or None. The split that is yielded is the value for
        `Utterance.split`. `paths` is iterated twice, so it must not be a generator.
        """
        stated_splits = list(dict.fromkeys(split_of(path) or "" for path in paths))
        output_splits = self._output_splits(stated_splits)
        named_splits = [split for split in stated_splits if split]
        has_several_outputs = len(set(output_splits.values())) > 1
        for path in paths:
            stated = split_of(path) or ""
            if stated in output_splits:
                output = output_splits[stated]
                if not stated and not output and has_several_outputs and not self._has_noted_unsplit_files:
                    self._has_noted_unsplit_files = True
                    self.add_note(
                        f"what lies in no split will load as train, such as {path or 'the top folder'}"
                    )
                yield output, path
            elif not stated and any(map(is_train, named_splits)):
                names = ", ".join(named_splits)
                reason = f"lying beside the splits {names} (give them as the source, with a --split)"
                self.leave_out(path, reason)
            else:
                self._mark_as_accounted_for(path)

    def _output_splits(self, stated_splits: Sequence[str]) -> dict[str, str]:
        """Map each stated split that is to be read to the split that it is written as.

        Among the keys, the empty string stands for the files that lie in no split. Among the values, it
        stands for the top of the output folder.
        """
        named_splits = [split for split in stated_splits if split]
        has_held_out = not all(map(is_train, named_splits))
        if splits.names_whole_source(self.split, stated_splits):
            if has_held_out and is_train(self.split or TRAIN):
                self.add_note(f"the source is {named_splits[0]} data, which will load as train: see --split")
            return dict.fromkeys(stated_splits, self.split or "")
        if not named_splits and self.own_split and not is_train(self.own_split):
            return {"": self.own_split}
        if not has_held_out and ("" in stated_splits or named_splits == [TRAIN]):
            # Everything is training data, so the splits need no folders of their own.
            return dict.fromkeys(stated_splits, self.split or "")
        if any(map(is_train, named_splits)):
            # Beside a training split, files in no split could be anything, so they are not read.
            return self.choose_splits(named_splits)
        return self.choose_splits(stated_splits)

    def choose_splits(self, stated_splits: Collection[str]) -> dict[str, str]:
        """Map each split that `--split` asks for to the value for `Utterance.split`.

        If only training data is asked for, the held-out splits are included as watched splits.
        """
        chosen = {}
        for split in stated_splits:
            if is_asked_for(self.split, split or TRAIN):
                chosen[split] = split or self.split or ""
        if not chosen:
            raise splits.no_such_split_error(self.path, self.split, stated_splits)
        unwanted = [split for split in stated_splits if split not in chosen]
        self._unwanted_splits.update(unwanted)
        if is_train(self.split or TRAIN):
            for split in unwanted:
                if split and not is_train(split):
                    chosen[split] = mark_watched(split)
        return chosen

    def is_in_wanted_split(self, path: str) -> bool:
        """Tell whether a file lies outside the splits that `--split` has excluded."""
        is_parquet = extension_of(path) == "parquet"
        split = splits.split_of_file(path) if is_parquet else split_of_folders(path)
        return (split or "") not in self._unwanted_splits

    # Telling the user what was not packed

    def add_note(self, text: str) -> None:
        """Keep a remark for the summary: something that the user should know, but that rejects no row."""
        self._notes[self.with_given_path(text)] = None

    def leave_out(self, name: str, reason: str, noun: str = "file") -> None:
        """Record that a file or a row is not packed, although nothing is wrong with it.

        The note reads "3 NOUNs not packed, REASON: NAME, ...", so a reason is like "having no segment".
        """
        if self.is_listed_again:
            return
        if noun == "file":
            self._mark_as_accounted_for(name)
        group = self._left_out_groups.setdefault((noun, reason), _LeftOutGroup())
        group.total += 1
        if len(group.first_names) < _MAX_NAMES_IN_A_NOTE:
            group.first_names.append(name)
        self.left_out.add("", {noun: self.with_given_path(name), "why": reason})

    def _mark_as_accounted_for(self, name: str) -> None:
        """Keep a file out of the note on unused files. A name that stands for a group of rows is ignored."""
        path = os.path.join(self.folder, name)
        if os.path.isfile(path):
            self.files.mark_used(path)

    def leave_out_unused_files(self) -> None:
        """Record each file that the listing has not used, so that no file is lost in silence."""
        for path in filter(self.is_in_wanted_split, self.files.unused_paths()):
            if extension_of(path) in fields.AUDIO:
                self.leave_out(path, "being in no row of the metadata")
            else:
                self.leave_out(path, "going with no packed recording")

    def list_notes(self, full_list: str) -> list[str]:
        """Return all notes for the summary. `full_list` says where all that was left out is listed."""
        notes = list(self._notes)
        for (noun, reason), group in self._left_out_groups.items():
            names = ", ".join(group.first_names)
            note = self.with_given_path(f"{count(group.total, noun)} not packed, {reason}: {names}")
            if group.total > len(group.first_names):
                note += f" and more (see {full_list})"
            notes.append(note)
        return notes
