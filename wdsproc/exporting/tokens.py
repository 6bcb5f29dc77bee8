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
from wdsproc.corpus.splits import TRAIN, is_asked_for
from wdsproc.folder.members import StoredSample
from wdsproc.folder.state import FolderState
from wdsproc.folder.streams import Stream
from wdsproc.samples.fields import ORIGINAL_KEY, json_field
from wdsproc.samples.ids import id_of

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


class TokenFolder:
    """`shards` are the finished ones of the chosen splits, and `missing` those that are not finished.

    `notes` gathers, each once, what the user should know about the export.
    """

    def __init__(self, folder_state: FolderState, split: str | None, wanted: Sequence[str]) -> None:
        self.folder_state = folder_state
        self.has_all_splits = split is None
        self.notes: dict[str, None] = {}
        _refuse_training_data_as(split, folder_state)
        self.shards, self.missing = folder_state.choose(split)
        # --split can name a folder, such as a language's, and must not merge the splits inside it.
        is_one_split = len(set(map(folder_state.split_of, self.shards))) == 1
        self._split = split if is_one_split or (split or "").lower() == TRAIN else None
        self.all_streams = folder_state.streams(self.shards)
        self.streams = self._choose(wanted)

    def split_of(self, shard: str) -> str:
        return self._split or self.folder_state.split_of(shard)

    def samples(self, part: Part) -> Iterator[tuple[str, StoredSample]]:
        """Each with its shard's name, in order. A folder whose index is wrong is not to be trusted."""
        for name, _ in self.folder_state.indexes(part.shards, KeyRow):
            yield from zip(repeat(name), marked(self.folder_state.samples(name), part.shards[name]))

    def index_rows(self, parts: Sequence[Part], kind: type[T]) -> Iterator[tuple[Part, str, list[T]]]:
        """For each part of each shard, in the order of the shards."""
        by_shard: dict[str, list[Part]] = {}
        for part in parts:
            for name in part.shards:
                by_shard.setdefault(name, []).append(part)
        for name, rows in self.folder_state.indexes(by_shard, kind):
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
                raise UsageError(f"{self.folder_state.url} has no stream {name}, only {known}")
            chosen += [stream for stream in matches if stream not in chosen]
        return chosen


def _refuse_training_data_as(split: str | None, folder_state: FolderState) -> None:
    """Stop if another split is asked of a folder whose shards are all training data."""
    if set(map(folder_state.split_of, folder_state.planned)) != {TRAIN}:
        return
    if not any(is_asked_for(split, TRAIN, name) for name in folder_state.planned):
        raise UsageError(
            f"{folder_state.url} has no split {split!r}, only train: shards in no split are training data. "
            f"If they are the {split} set, tokenize or pack them with --split {split} into a new folder. "
            "To set a part of them aside, use --holdout"
        )


def identity(sample: StoredSample) -> str:
    """Return the sample's id. Its JSON is parsed only if that could make it differ from the key."""
    if ORIGINAL_KEY.encode() in sample.members.get(json_field(sample.members), b""):
        return id_of(sample.key, sample.metadata())
    return sample.key
