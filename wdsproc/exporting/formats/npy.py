"""One `.npy` for each sample: in `semantic/` and `acoustic/` as Pheme reads them, or else as stored.

Training samples lie at the top of the export, and each held-out split in a folder of its name.
"""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, Format, PartResult
from wdsproc.exporting.tokens import KeyRow, Part
from wdsproc.folder.members import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.tar.writer import npy_bytes

_RENAMED = "renamed.jsonl"
_KINDS = ("semantic", "acoustic")
_LONGEST_NAME = 220  # in bytes, leaving room below 255 for what we add


class Npy(Format):
    def settle(self, parts: Sequence[Part], looks: Iterator[Any]) -> list[dict[str, dict[str, str]]]:
        """For each part, by shard and key, the names that differ from their keys."""
        held_out = self._held_out_folders(parts)
        taken: dict[str, Counter[str]] = defaultdict(Counter)
        renamed: list[dict[str, dict[str, str]]] = [{} for _ in parts]
        for part, shard, rows in self.tokens.index_rows(parts, KeyRow):
            folder = self._folder_of_part(part)
            avoided = held_out if not folder and self._has_no_subfolders() else ()
            names = ((row.key, _free_name(row.key, taken[folder.casefold()], avoided)) for row in rows)
            renamed[part.number][shard] = {key: name for key, name in names if name != key}
        return renamed

    def write(self, part: Part, files: PartFiles) -> PartResult:
        streams = self.tokens.streams
        folder = self._folder_of_part(part)
        for shard, sample in self.tokens.samples(part):
            name = self.settled[part.number][shard].get(sample.key, sample.key)
            for stream in (stream for stream in streams if stream.field in sample.members):
                for below, array in _arrays(stream, sample, several=len(streams) > 1):
                    files.file(os.path.join(folder, below, f"{name}.npy")).write_bytes(npy_bytes(array))
        return PartResult(part.samples)

    def finish(self, splits: BySplit, delivery: Delivery, files: PartFiles) -> dict[str, Any]:
        lines = [
            json.dumps({"shard": shard, "key": key, "name": name}) + "\n"
            for shards in self.settled
            for shard, names in shards.items()
            for key, name in names.items()
        ]
        if lines:
            files.file(_RENAMED).write_text("".join(lines))
            self.tokens.note(
                f"{count(len(lines), 'repeated or unsafe key')} got another name: see {_RENAMED}"
            )
        return {}

    def find_leftovers(self, names: list[str], has_unrecorded_export: bool) -> list[str]:
        """Return those of these files that are named for a sample of the shards, exported or not.

        An array among the training files that is named for any held-out sample counts too. So, with
        `has_unrecorded_export`, does any array of no known sample that lies where this export puts its own.
        """
        replaces_all = has_unrecorded_export and self.tokens.has_all_splits
        leftovers = [name for name in names if replaces_all and name == _RENAMED]
        arrays = [name for name in names if name.endswith(".npy")]
        if not arrays:
            return leftovers
        finished = self.tokens.folder_state.finished
        held_out_shards = {shard for shard in finished if self._folder_of_shard(shard)}
        own_samples = self._sample_names(self.tokens.shards)
        held_out_samples = self._sample_names(held_out_shards)
        other_training_samples = self._sample_names(finished.keys() - held_out_shards - {*self.tokens.shards})
        sample_folders = set(map(os.path.dirname, own_samples))
        own_folders = set(map(self._folder_of_shard, self.tokens.shards))
        if "" in own_folders and self.may_hold_out():
            own_folders.add(self.VALIDATION)
        own_prefixes = self._prefixes(own_folders)
        training_prefixes = self._prefixes([""])
        for name in arrays:
            stems = _stems(name, own_prefixes)
            is_misplaced = _stems(name, training_prefixes) & held_out_samples
            lies_among_samples = any(os.path.dirname(stem) in sample_folders for stem in stems)
            is_stray = has_unrecorded_export and lies_among_samples and not stems & other_training_samples
            if stems & own_samples or is_misplaced or is_stray:
                leftovers.append(name)
        return leftovers

    def _folder_of_shard(self, shard: str) -> str:
        """Return the folder of a held-out shard's split, and nothing for training data."""
        split = self.tokens.folder_state.split_of(shard)
        return "" if is_train(split) else _plain(split)

    def _folder_of_part(self, part: Part) -> str:
        shard = next(iter(part.shards))
        is_made_by_holdout = part.split != self.tokens.split_of(shard)
        return part.split if is_made_by_holdout else self._folder_of_shard(shard)

    def _held_out_folders(self, parts: Sequence[Part]) -> set[str]:
        """Name the folders, in lower case, that no training file may lie in, whatever is exported."""
        folders = {
            *map(self._folder_of_shard, self.tokens.folder_state.planned),
            *map(self._folder_of_part, parts),
        }
        held_out = {folder.casefold() for folder in folders if folder}
        training_folders = {prefix.partition("/")[0].casefold() for prefix in self._prefixes([""])}
        clashes = held_out & training_folders
        if clashes:
            raise UsageError(
                f"the split {min(clashes)} is named like a folder of the training files: "
                "give it another name, or export another --format"
            )
        return held_out

    def _has_no_subfolders(self) -> bool:
        """Say whether a sample's name is all of its path in a split, with no folder for its stream."""
        first, *others = self.tokens.streams
        return not others and not _semantic_codebooks(first) and not _is_packed_apart(first)

    def _sample_names(self, shards: Iterable[str]) -> set[str]:
        indexes = self.tokens.folder_state.indexes(sorted(shards), KeyRow)
        return {_plain_key(row.key) for _, rows in indexes for row in rows}

    def _prefixes(self, split_folders: Iterable[str]) -> list[str]:
        """List what can come before a sample's name in a path of these splits, with any --streams."""
        streams = ["", *(_plain(stream.name) for stream in self.tokens.all_streams)]
        return [os.path.join(*folders, "") for folders in product(split_folders, streams, ["", *_KINDS])]


def _stems(path: str, prefixes: Iterable[str]) -> set[str]:
    """Return the names of the samples that an array of this path could belong to."""
    stems = {path.removeprefix(each).removesuffix(".npy") for each in prefixes if path.startswith(each)}
    return stems | {re.sub(r"~\d+$", "", stem) for stem in stems}


def _semantic_codebooks(stream: Stream) -> int:
    return stream.facts.semantic_codebooks if stream.facts else 0


def _is_packed_apart(stream: Stream) -> bool:
    """Say whether the stream is the semantic or the acoustic half of codes that were packed separately."""
    return stream.kind in ("semantic_codes", "acoustic_codes") and stream.is_codes


def _arrays(stream: Stream, sample: StoredSample, several: bool) -> Iterator[tuple[str, np.ndarray]]:
    """The folders to write to, each with its array."""
    below = _plain(stream.name) if several else ""
    first = _semantic_codebooks(stream)
    if first:
        codes = stream.by_frame(sample).T.astype(np.int64)
        semantic = codes[:first]
        yield os.path.join(below, "semantic"), semantic[0] if len(semantic) == 1 else semantic
        yield os.path.join(below, "acoustic"), codes[first:]
    elif _is_packed_apart(stream):
        codes = stream.by_frame(sample).T.astype(np.int64)
        yield stream.subject, codes[0] if stream.subject == "semantic" and len(codes) == 1 else codes
    else:
        yield below, stream.array(sample)


def _free_name(key: str, taken: Counter[str], avoided_folders: Collection[str] = ()) -> str:
    """Take a name that no other sample has, and that does not lead into one of `avoided_folders`.

    Names are compared without case, as they are on the disks that the files may be copied to.
    """
    first = _plain_key(key)
    folder, slash, rest = first.partition("/")
    while slash and folder.casefold() in avoided_folders:
        folder += "_"
    name = first = folder + slash + rest
    while taken[name.casefold()]:
        taken[first.casefold()] += 1
        name = f"{first}~{taken[first.casefold()]}"
    taken[name.casefold()] = 1
    return name


def _plain_key(key: str) -> str:
    """Turn a key into a path that stays inside the export."""
    return "/".join(_plain(part) for part in key.split("/") if part not in ("", "."))


def _plain(part: str) -> str:
    """A folder or file name that stays where it is put, and that cannot be one of our own files."""
    part = "".join(char if char.isprintable() and char != "\\" else "_" for char in part)
    if part == ".." or part.lower().endswith((".npy", ".jsonl")):
        part = part.replace(".", "_")
    if len(part.encode()) > _LONGEST_NAME:
        start = part.encode()[: _LONGEST_NAME - 9].decode(errors="ignore")
        part = f"{start}-{hashlib.sha256(part.encode()).hexdigest()[:8]}"
    return part
