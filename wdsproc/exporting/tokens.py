"""The finished shards of an output folder, as every format reads them."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import TypeVar

import msgspec

from wdsproc.core.errors import UsageError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import find_rank
from wdsproc.corpus.splits import TRAIN, is_asked_for
from wdsproc.exporting.parts import Part, apply_mask
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.streams import Stream
from wdsproc.samples.fields import ORIGINAL_KEY, json_field
from wdsproc.samples.ids import find_sample_id

T = TypeVar("T")


class KeyRow(msgspec.Struct, gc=False):
    """A row of a shard's index with nothing but the key, which is the quickest to read."""

    key: str


class TokenFolder:
    """The shards and streams that an export reads, and the notes that it gathers for the user.

    Attributes:
        has_all_splits: Whether `--split` was left out.
        shards: The names of the finished shards of the chosen splits.
        missing: The names of the shards of those splits that are not finished.
        all_streams: Every stream that the finished shards have.
        streams: The streams to export, as `--streams` chooses them. A format may narrow this list.
        notes: What the user should know about the export. A dict keeps each note once, and in order.
    """

    def __init__(self, folder_state: FolderState, split: str | None, stream_names: Sequence[str]) -> None:
        self.folder_state = folder_state
        self.has_all_splits = split is None
        self.notes: dict[str, None] = {}
        _refuse_training_data_as(split, folder_state)
        self.shards, self.missing = folder_state.choose_shards(split)

        # --split can name a folder, such as a language's, and must not merge the splits inside it.
        is_one_split = len(set(map(folder_state.split_of, self.shards))) == 1
        self._common_split: str | None = None
        if split and (is_one_split or split.lower() == TRAIN):
            self._common_split = split

        self.all_streams = folder_state.find_streams(self.shards)
        self.streams = self._choose_streams(stream_names)

    def split_of(self, shard: str) -> str:
        """Return the name that the shard's split has in the export."""
        return self._common_split or self.folder_state.split_of(shard)

    def read_samples(self, part: Part) -> Iterator[tuple[str, StoredSample]]:
        """Yield each sample of the part in order, after the name of its shard."""
        # Each index is read only to check it, since a folder with a wrong index is not to be trusted.
        for shard, _ in self.folder_state.read_indexes(part.shards, KeyRow):
            samples = apply_mask(self.folder_state.read_samples(shard), part.shards[shard])
            yield from zip(repeat(shard), samples)

    def read_index_rows(
        self, parts: Sequence[Part], row_type: type[T]
    ) -> Iterator[tuple[Part, str, list[T]]]:
        """Go through the shards in order, and yield `part, shard, rows` for each part that draws on one.

        `rows` are the rows of the shard's index for that part's samples. No tar is read.
        """
        parts_by_shard: dict[str, list[Part]] = {}
        for part in parts:
            for shard in part.shards:
                parts_by_shard.setdefault(shard, []).append(part)
        for shard, rows in self.folder_state.read_indexes(parts_by_shard, row_type):
            for part in parts_by_shard[shard]:
                yield part, shard, list(apply_mask(rows, part.shards[shard]))

    def note(self, text: str) -> None:
        """Tell the user something at the end of the export. Any worker of any rank may call this."""
        self.notes[text] = None

    def warn(self, text: str) -> None:
        """Add a note, and also print it at once, before hours are spent."""
        if find_rank().index == 0:
            notice(text)
        self.note(text)

    def _choose_streams(self, names: Sequence[str]) -> list[Stream]:
        if not names:
            return self.all_streams
        chosen: list[Stream] = []
        for name in names:
            matches = [
                stream
                for stream in self.all_streams
                if name in (stream.name, stream.kind, stream.recording, stream.field)
            ]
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


def read_sample_id(sample: StoredSample) -> str:
    """Return the sample's id. Its JSON is parsed only if that could make the id differ from the key."""
    if ORIGINAL_KEY.encode() in sample.members.get(json_field(sample.members), b""):
        return find_sample_id(sample.key, sample.metadata())
    return sample.key
