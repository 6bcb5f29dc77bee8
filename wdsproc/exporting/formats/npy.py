"""Write one `.npy` for each sample: in `semantic/` and `acoustic/` as Pheme reads them, or else as stored.

An array's path is `[SPLIT/][STREAM/][semantic/ or acoustic/]NAME.npy`. Training samples lie at the top of the
export, and each held-out split in a folder of its name. Streams get folders only if there are several. NAME
is the sample's key, unless that is repeated or unsafe as a path.
"""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.corpus.splits import is_train
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import Format, PartResult, PartsBySplit
from wdsproc.exporting.parts import Part
from wdsproc.exporting.tasks import TaskRunner
from wdsproc.exporting.tokens import KeyRow
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.tar.writer import npy_bytes

_RENAMED_FILE = "renamed.jsonl"
_TOP_FOLDER = ""
_SEMANTIC = "semantic"
_ACOUSTIC = "acoustic"
_MAX_NAME_BYTES = 220  # This leaves room below the usual limit of 255 for a number and the extension.
_HASH_DIGITS = 8


class RenamedSample(NamedTuple):
    """A sample whose name differs from its key. `place` counts the part's samples of that shard."""

    shard: str
    place: int
    key: str
    name: str


class Npy(Format[None]):
    """A file for each array of each sample. The leader names all samples first, so that no two collide."""

    def prepare(self, parts: Sequence[Part], runner: TaskRunner) -> None:
        self._renamed_by_part = runner.settle(lambda: self._name_samples(parts), list[list[RenamedSample]])

    def write(self, part: Part, files: PartFiles) -> PartResult[None]:
        streams = self.tokens.streams
        split_folder = self._folder_of_part(part)
        new_names = {(each.shard, each.place): each.name for each in self._renamed_by_part[part.number]}
        places: Counter[str] = Counter()
        for shard, sample in self.tokens.read_samples(part):
            name = new_names.get((shard, places[shard]), sample.key)
            places[shard] += 1
            for stream in streams:
                if stream.field not in sample.members:
                    continue
                for subfolder, array in _lay_out_arrays(stream, sample, has_own_folder=len(streams) > 1):
                    path = os.path.join(split_folder, subfolder, f"{name}.npy")
                    files.file(path).write_bytes(npy_bytes(array))
        return PartResult(samples=part.samples)

    def finish(self, splits: PartsBySplit[None], delivery: Delivery, files: PartFiles) -> None:
        lines = []
        for renamed in self._renamed_by_part:
            for sample in renamed:
                lines.append(
                    json.dumps({"shard": sample.shard, "key": sample.key, "name": sample.name}) + "\n"
                )
        if lines:
            files.file(_RENAMED_FILE).write_text("".join(lines))
            self.tokens.note(
                f"{count(len(lines), 'repeated or unsafe key')} got another name: see {_RENAMED_FILE}"
            )

    def find_leftovers(self, names: list[str], has_unrecorded_export: bool) -> list[str]:
        """Return those of these files that are named for a sample of the shards, exported or not.

        An array among the training files that is named for any held-out sample counts too. So, with
        `has_unrecorded_export`, does any array of no known sample that lies where this export puts its own.
        """
        leftovers = []
        if has_unrecorded_export and self.tokens.has_all_splits and _RENAMED_FILE in names:
            leftovers.append(_RENAMED_FILE)
        array_paths = [name for name in names if name.endswith(".npy")]
        if array_paths:
            leftovers += self._find_leftover_arrays(array_paths, has_unrecorded_export)
        return leftovers

    def _find_leftover_arrays(self, paths: list[str], has_unrecorded_export: bool) -> list[str]:
        finished_shards = self.tokens.finished
        held_out_shards = {shard for shard in finished_shards if self._folder_of_shard(shard)}
        other_training_shards = finished_shards - held_out_shards - set(self.tokens.shards)
        own_samples = self._read_sample_names(self.tokens.shards)
        held_out_samples = self._read_sample_names(held_out_shards)
        other_training_samples = self._read_sample_names(other_training_shards)
        sample_folders = set(map(os.path.dirname, own_samples))

        own_folders = set(map(self._folder_of_shard, self.tokens.shards))
        if _TOP_FOLDER in own_folders and self.may_hold_out():
            own_folders.add(self.VALIDATION)
        own_prefixes = self._list_prefixes(own_folders)
        training_prefixes = self._list_prefixes([_TOP_FOLDER])

        leftovers = []
        for path in paths:
            owners = _guess_sample_names(path, own_prefixes)
            is_misplaced = _guess_sample_names(path, training_prefixes) & held_out_samples
            lies_among_samples = any(os.path.dirname(owner) in sample_folders for owner in owners)
            is_stray = has_unrecorded_export and lies_among_samples and not owners & other_training_samples
            if owners & own_samples or is_misplaced or is_stray:
                leftovers.append(path)
        return leftovers

    def _name_samples(self, parts: Sequence[Part]) -> list[list[RenamedSample]]:
        """Give every sample a name of its own in its split's folder, from the indexes alone."""
        held_out_folders = self._find_held_out_folders(parts)
        taken_by_folder: dict[str, Counter[str]] = defaultdict(Counter)
        renamed_by_part: list[list[RenamedSample]] = [[] for _ in parts]
        for part, shard, rows in self.tokens.read_index_rows(parts, KeyRow):
            folder = self._folder_of_part(part)
            taken = taken_by_folder[folder.casefold()]
            # A training sample with a key such as `test/a` would otherwise land in a held-out split.
            avoided_folders: Collection[str] = ()
            if folder == _TOP_FOLDER and self._has_no_subfolders():
                avoided_folders = held_out_folders
            for place, row in enumerate(rows):
                name = _take_free_name(row.key, taken, avoided_folders)
                if name != row.key:
                    renamed_by_part[part.number].append(RenamedSample(shard, place, row.key, name))
        return renamed_by_part

    def _folder_of_shard(self, shard: str) -> str:
        """Return the folder of a held-out shard's split, and the top folder for training data."""
        split = self.tokens.stored_split_of(shard)
        if is_train(split):
            return _TOP_FOLDER
        return _make_safe_name(split)

    def _folder_of_part(self, part: Part) -> str:
        first_shard = next(iter(part.shards))
        is_made_by_holdout = part.split != self.tokens.split_of(first_shard)
        if is_made_by_holdout:
            return part.split
        return self._folder_of_shard(first_shard)

    def _find_held_out_folders(self, parts: Sequence[Part]) -> set[str]:
        """Name the folders, in lower case, that no training file may lie in, whatever is exported."""
        folders = set(map(self._folder_of_shard, self.tokens.places))
        folders.update(map(self._folder_of_part, parts))
        held_out = {folder.casefold() for folder in folders if folder != _TOP_FOLDER}
        training_prefixes = self._list_prefixes([_TOP_FOLDER])
        training_folders = {prefix.partition("/")[0].casefold() for prefix in training_prefixes}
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
        return not others and not _count_semantic_codebooks(first) and not _is_packed_apart(first)

    def _read_sample_names(self, shards: Iterable[str]) -> set[str]:
        """Return the names of these shards' samples, without the numbers that tell repeats apart."""
        indexes = self.tokens.read_indexes(sorted(shards), KeyRow)
        return {_make_safe_path(row.key) for _, rows in indexes for row in rows}

    def _list_prefixes(self, split_folders: Iterable[str]) -> list[str]:
        """List what can come before a sample's name in a path of these splits, with any --streams."""
        stream_folders = ["", *(_make_safe_name(stream.name) for stream in self.tokens.all_streams)]
        combinations = product(split_folders, stream_folders, ["", _SEMANTIC, _ACOUSTIC])
        return [os.path.join(*folders, "") for folders in combinations]


def _guess_sample_names(path: str, prefixes: Iterable[str]) -> set[str]:
    """Return the names of the samples that an array of this path could belong to."""
    names = {path.removeprefix(prefix).removesuffix(".npy") for prefix in prefixes if path.startswith(prefix)}
    without_numbers = {re.sub(r"~\d+$", "", name) for name in names}
    return names | without_numbers


def _count_semantic_codebooks(stream: Stream) -> int:
    return stream.recipe.semantic_codebooks if stream.recipe else 0


def _is_packed_apart(stream: Stream) -> bool:
    """Say whether the stream is the semantic or the acoustic half of codes that were packed separately."""
    return stream.kind in ("semantic_codes", "acoustic_codes") and stream.is_codes


def _lay_out_arrays(
    stream: Stream, sample: StoredSample, has_own_folder: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the folder and the content of each file that one stream of a sample becomes.

    Pheme's codes are int64 `[codebooks, frames]`, or `[frames]` for a single semantic codebook.
    """
    stream_folder = _make_safe_name(stream.name) if has_own_folder else ""
    semantic_codebooks = _count_semantic_codebooks(stream)
    if semantic_codebooks:
        codes = stream.by_frame(sample).T.astype(np.int64)
        semantic = codes[:semantic_codebooks]
        if len(semantic) == 1:
            semantic = semantic[0]
        yield os.path.join(stream_folder, _SEMANTIC), semantic
        yield os.path.join(stream_folder, _ACOUSTIC), codes[semantic_codebooks:]
    elif _is_packed_apart(stream):
        codes = stream.by_frame(sample).T.astype(np.int64)
        if stream.subject == _SEMANTIC and len(codes) == 1:
            codes = codes[0]
        yield stream.subject, codes
    else:
        yield stream_folder, stream.array(sample)


def _take_free_name(key: str, taken: Counter[str], avoided_folders: Collection[str] = ()) -> str:
    """Take a name that no other sample has, and that does not lead into one of `avoided_folders`.

    A repeat of `a` becomes `a~2`, and `taken` has the last number tried for each name. Names are compared
    without case, as they are on the disks that the files may be copied to.
    """
    folder, slash, rest = _make_safe_path(key).partition("/")
    while slash and folder.casefold() in avoided_folders:
        folder += "_"
    base_name = folder + slash + rest
    name = base_name
    while taken[name.casefold()]:
        taken[base_name.casefold()] += 1
        name = f"{base_name}~{taken[base_name.casefold()]}"
    taken[name.casefold()] = 1
    return name


def _make_safe_path(key: str) -> str:
    """Turn a key into a path that stays inside the export."""
    return "/".join(_make_safe_name(name) for name in key.split("/") if name not in ("", "."))


def _make_safe_name(name: str) -> str:
    """Return a name for a folder or a file that stays where it is put, and cannot be that of another file."""
    name = "".join(char if char.isprintable() and char != "\\" else "_" for char in name)
    if name == ".." or name.lower().endswith((".npy", ".jsonl")):
        name = name.replace(".", "_")
    if len(name.encode()) > _MAX_NAME_BYTES:
        name_hash = hashlib.sha256(name.encode()).hexdigest()[:_HASH_DIGITS]
        start = name.encode()[: _MAX_NAME_BYTES - _HASH_DIGITS - 1].decode(errors="ignore")
        name = f"{start}-{name_hash}"
    return name
