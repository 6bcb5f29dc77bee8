"""One `.npy` for each sample: in `semantic/` and `acoustic/` as Pheme reads them, or else as stored."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from wdsproc.core.text import count
from wdsproc.exporting.delivery import Delivery, PartFiles
from wdsproc.exporting.formats.base import BySplit, Format, Made
from wdsproc.exporting.tokens import KeyRow, Part
from wdsproc.folder.members import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.tar.writer import npy_bytes

_RENAMED = "renamed.jsonl"
_LONGEST_NAME = 220  # in bytes, leaving room below 255 for what we add


class Npy(Format):
    def settle(self, parts: Sequence[Part], looks: Iterator[Any]) -> list[dict[str, dict[str, str]]]:
        """For each part, by shard and key, the names that differ from their keys."""
        taken: Counter[str] = Counter()
        renamed: list[dict[str, dict[str, str]]] = [{} for _ in parts]
        for part, shard, rows in self.tokens.index_rows(parts, KeyRow):
            names = ((row.key, _free_name(row.key, taken)) for row in rows)
            renamed[part.number][shard] = {key: name for key, name in names if name != key}
        return renamed

    def write(self, part: Part, files: PartFiles) -> Made:
        streams = self.tokens.streams
        # Only a split that --holdout has made is none of its shards' own.
        apart = "" if part.split == self.tokens.split_of(next(iter(part.shards))) else part.split
        for shard, sample in self.tokens.samples(part):
            name = self.settled[part.number][shard].get(sample.key, sample.key)
            for stream in (stream for stream in streams if stream.field in sample.members):
                for below, array in _arrays(stream, sample, several=len(streams) > 1):
                    files.file(os.path.join(apart, below, f"{name}.npy")).write_bytes(npy_bytes(array))
        return Made(part.samples)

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

    def find_leftovers(self, names: list[str], of_any_split: bool) -> list[str]:
        """Return those of these files that are named for a sample of the shards, exported or not.

        With `of_any_split`, so is any array that lies where this export puts its samples.
        """
        leftovers = [name for name in names if of_any_split and name == _RENAMED]
        arrays = [name for name in names if name.endswith(".npy")]
        if not arrays:
            return leftovers
        samples: set[str] = set()
        for _, rows in self.tokens.survey.indexes(self.tokens.shards, KeyRow):
            samples.update(_plain_key(row.key) for row in rows)
        sample_folders = set(map(os.path.dirname, samples))
        prefixes = self._possible_prefixes()
        for name in arrays:
            stems = {
                name.removeprefix(each).removesuffix(".npy") for each in prefixes if name.startswith(each)
            }
            stems |= {re.sub(r"~\d+$", "", stem) for stem in stems}
            lies_among_samples = any(os.path.dirname(stem) in sample_folders for stem in stems)
            if stems & samples or (of_any_split and lies_among_samples):
                leftovers.append(name)
        return leftovers

    def _possible_prefixes(self) -> list[str]:
        """List what can come before a sample's name in a path, with any --streams and --holdout."""
        splits = ["", self.VALIDATION]
        streams = ["", *(_plain(stream.name) for stream in self.tokens.all_streams)]
        kinds = ["", "semantic", "acoustic"]
        return [os.path.join(*folders, "") for folders in product(splits, streams, kinds)]


def _arrays(stream: Stream, sample: StoredSample, several: bool) -> Iterator[tuple[str, np.ndarray]]:
    """The folders to write to, each with its array."""
    below = _plain(stream.name) if several else ""
    if stream.facts and (first := stream.facts.semantic_codebooks):
        codes = stream.by_frame(sample).T.astype(np.int64)
        semantic = codes[:first]
        yield os.path.join(below, "semantic"), semantic[0] if len(semantic) == 1 else semantic
        yield os.path.join(below, "acoustic"), codes[first:]
    elif stream.kind in ("semantic_codes", "acoustic_codes") and stream.is_codes:  # packed apart already
        codes = stream.by_frame(sample).T.astype(np.int64)
        yield stream.subject, codes[0] if stream.subject == "semantic" and len(codes) == 1 else codes
    else:
        yield below, stream.array(sample)


def _free_name(key: str, taken: Counter[str]) -> str:
    """Names are compared without case, as they are on the disks that the files may be copied to."""
    name = first = _plain_key(key)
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
