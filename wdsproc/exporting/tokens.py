"""The finished shards of an output folder, as every format reads them."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import find_rank
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.members import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.folder.survey import Survey
from wdsproc.samples.fields import ORIGINAL_KEY

T = TypeVar("T")


class KeyRow(msgspec.Struct, gc=False):
    key: str


class Part(NamedTuple):
    """Some samples of one split, which one worker exports. `number` counts among all parts.

    `shards` has for each name which samples are meant, as `as_marks` gives it, or None for all.
    """

    number: int
    split: str
    shards: dict[str, str | None]
    samples: int


def as_marks(chosen: Sequence[bool] | np.ndarray) -> str | None:
    return None if np.all(chosen) else base64.b64encode(np.packbits(np.asarray(chosen, bool)).data).decode()


def bits_of(marks: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(marks), np.uint8))


def marked(items: Iterable[T], marks: str | None) -> Iterator[T]:
    return iter(items) if marks is None else compress(items, bits_of(marks).tolist())


class Tokens:
    """`shards` are the finished ones of the chosen splits, and `missing` those that are not finished.

    `notes` gathers, each once, what the user should know about the export.
    """

    def __init__(self, survey: Survey, split: str | None, wanted: Sequence[str]) -> None:
        self.survey, self._split = survey, split
        self.has_all_splits = split is None
        self.notes: dict[str, None] = {}
        # Shards that lie in no folder are whatever split the user calls them.
        flat = not any("/" in name for name in survey.planned)
        self.shards, self.missing = survey.choose(TRAIN if flat else split)
        self.all_streams = survey.streams(self.shards)
        self.streams = self._choose(wanted)

    def split_of(self, shard: str) -> str:
        return self._split or self.survey.split_of(shard)

    def samples(self, part: Part) -> Iterator[tuple[str, StoredSample]]:
        """Each with its shard's name, in order. A folder whose index is wrong is not to be trusted."""
        for name, _ in self.survey.indexes(part.shards, KeyRow):
            yield from zip(repeat(name), marked(self.survey.samples(name), part.shards[name]))

    def index_rows(self, parts: Sequence[Part], kind: type[T]) -> Iterator[tuple[Part, str, list[T]]]:
        """For each part of each shard, in the order of the shards."""
        by_shard: dict[str, list[Part]] = {}
        for part in parts:
            for name in part.shards:
                by_shard.setdefault(name, []).append(part)
        for name, rows in self.survey.indexes(by_shard, kind):
            yield from ((part, name, list(marked(rows, part.shards[name]))) for part in by_shard[name])

    def note(self, text: str) -> None:
        self.notes[text] = None

    def warn(self, text: str) -> None:
        """A note that is also said at once, before hours are spent."""
        if not find_rank().index:
            notice(text)
        self.note(text)

    def _choose(self, wanted: Sequence[str]) -> list[Stream]:
        chosen = [] if wanted else self.all_streams
        for name in wanted:
            matches = [s for s in self.all_streams if name in (s.name, s.kind, s.recording, s.field)]
            if not matches:
                known = ", ".join(stream.name for stream in self.all_streams)
                raise UsageError(f"{self.survey.url} has no stream {name}, only {known}")
            chosen += [stream for stream in matches if stream not in chosen]
        return chosen


def identity(sample: StoredSample) -> str:
    """The name that the user knows a sample by, which is its key unless `pack` had to change it."""
    if ORIGINAL_KEY.encode() in sample.members.get("json", b""):
        metadata = sample.documents()["json"]
        if isinstance(metadata, dict) and isinstance(metadata.get(ORIGINAL_KEY), str):
            return metadata[ORIGINAL_KEY]
    return sample.key
