"""The finished shards of one or more output folders, as every format reads them.

A shard goes by a label here. That is its name, after its folder's address if there are several folders.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar

import msgspec

from wdsproc.core.errors import UsageError
from wdsproc.core.notices import notice
from wdsproc.core.ranks import find_rank
from wdsproc.corpus.splits import TRAIN, is_asked_for, is_train
from wdsproc.exporting.parts import Part, apply_mask
from wdsproc.folder.bundles import make_bundles
from wdsproc.folder.mixing import FolderStreams, keep_codebooks, require_agreement, require_codebooks
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.folder.streams import Stream
from wdsproc.samples.fields import ORIGINAL_KEY, json_field
from wdsproc.samples.ids import find_sample_id
from wdsproc.sequences.grouping.passages import ShardPassages
from wdsproc.sequences.outcomes import name_reason
from wdsproc.sequences.rows import Passage

T = TypeVar("T")


class KeyRow(msgspec.Struct, gc=False):
    """A row of a shard's index with nothing but the key, which is the quickest to read."""

    key: str


class ShardPlace(NamedTuple):
    """The place of a shard's folder among the export's folders, and the shard's name in that folder."""

    folder: int
    name: str


class TokenFolders:
    """The shards and streams that an export reads, and the notes that it gathers for the user.

    Attributes:
        has_all_splits: Whether `--split` was left out.
        places: Where each shard lies that the folders are meant to have, in any split, by its label.
        shards: The labels of the finished shards of the chosen splits.
        missing: The labels of the shards of those splits that are not finished.
        all_streams: Every stream that the finished shards have.
        streams: The streams to export, as `--streams` chooses them. A format may narrow this list.
        notes: What the user should know about the export. A dict keeps each note once, and in order.
        read_shard_passages: Gives a shard's passages, once samples have been grouped into any.
    """

    def __init__(
        self,
        folder_states: Sequence[FolderState],
        split: str | None,
        stream_names: Sequence[str],
        codebooks: int | None,
        is_mix: bool,
    ) -> None:
        self.folder_states = folder_states
        self.has_all_splits = split is None
        self.notes: dict[str, None] = {}
        self.read_shard_passages: Callable[[str], ShardPassages] | None = None
        self._codebooks = codebooks
        self._is_mix = is_mix

        self.places: dict[str, ShardPlace] = {}
        self.shards: list[str] = []
        self.missing: list[str] = []
        self.all_streams: list[Stream] = []
        self._folder_streams: list[FolderStreams] = []
        for folder, folder_state in enumerate(folder_states):
            _refuse_training_data_as(split, folder_state)
            names, missing = folder_state.choose_shards(split)
            for name in (*folder_state.planned, *folder_state.finished):
                self.places[self._label(folder, name)] = ShardPlace(folder, name)
            self.shards += [self._label(folder, name) for name in names]
            self.missing += [self._label(folder, name) for name in missing]
            streams = folder_state.find_streams(names)
            self.all_streams += streams
            chosen = _choose_streams(streams, stream_names, folder_state.url)
            self._folder_streams.append(FolderStreams(folder_state, names, chosen))

        # --split can name a folder, such as a language's, and must not merge the splits inside it.
        is_one_split = len(set(map(self.stored_split_of, self.shards))) == 1
        self._common_split: str | None = None
        if split and (is_one_split or split.lower() == TRAIN):
            self._common_split = split

        self.streams = list(self._folder_streams[0].streams)
        if codebooks is not None:
            self.streams = keep_codebooks(self.streams, codebooks)

    def check_streams(self) -> None:
        """Refuse the streams that a format has settled on, unless they mean the same in every folder."""
        if self._codebooks is not None:
            require_codebooks(self.streams, self._codebooks)
        require_agreement(self._folder_streams, self.streams)

    # Facts about shards

    @property
    def url(self) -> str:
        """The addresses of the folders, for messages."""
        return " or ".join(folder_state.url for folder_state in self.folder_states)

    @property
    def finished(self) -> set[str]:
        """The labels of the finished shards of all splits."""
        return {label for label, place in self.places.items() if place.name in self.folder_of(label).finished}

    def folder_of(self, shard: str) -> FolderState:
        return self.folder_states[self.places[shard].folder]

    def shards_of(self, folder: int) -> list[str]:
        """Return those of `shards` that lie in the folder of this place."""
        return [shard for shard in self.shards if self.places[shard].folder == folder]

    def receipt_of(self, shard: str) -> ReceiptSummary:
        return self.folder_of(shard).receipt_summaries[self.places[shard].name]

    def digest_of(self, shard: str) -> str:
        """Return a hash of the shard's samples, as any table that is laid over them leaves them."""
        return self.folder_of(shard).shard(self.places[shard].name).content_digest

    def stored_split_of(self, shard: str) -> str:
        return self.folder_of(shard).split_of(self.places[shard].name)

    def split_of(self, shard: str) -> str:
        """Return the name that the shard's split has in the export. A mix is one set of training data."""
        split = self._common_split or self.stored_split_of(shard)
        if self._is_mix and is_train(split):
            return self._common_split or TRAIN
        return split

    def caption_fields(self, part: Part) -> Sequence[str]:
        """Return the fields in which the captions of the part's samples are looked for."""
        return self.folder_of(next(iter(part.shards))).recipe.caption_fields

    def make_bundles(self, wanted: Mapping[str, int], any_number: bool = False) -> list[list[str]]:
        """Group shards as `folder.bundles.make_bundles` does, one folder after another."""
        bundles = []
        for folder, folder_state in enumerate(self.folder_states):
            own = {
                self.places[shard].name: wanted[shard] for shard in self.shards_of(folder) if shard in wanted
            }
            for names in make_bundles(folder_state, own, any_number):
                bundles.append([self._label(folder, name) for name in names])
        return bundles

    # Reading

    def read_samples(self, part: Part) -> Iterator[tuple[str, StoredSample]]:
        """Yield each sample of the part in order, after the label of its shard."""
        for shard in self._check_indexes(part):
            for _ in range(part.copies):
                for sample in apply_mask(self._read_shard(shard), part.shards[shard]):
                    yield shard, sample

    def read_indexed_shards(
        self, part: Part
    ) -> Iterator[tuple[str, Iterator[tuple[IndexRow, StoredSample]]]]:
        """Yield each shard's label and the part's samples in it, with their index rows, once a copy."""
        for shard, rows in self.read_indexes(part.shards, IndexRow):
            for _ in range(part.copies):
                yield shard, apply_mask(zip(rows, self._read_shard(shard), strict=True), part.shards[shard])

    def read_passages(self, part: Part) -> Iterator[tuple[str, StoredSample, Passage | str]]:
        """Yield what `read_samples` does, with the passage that each sample begins, or why it has none."""
        if self.read_shard_passages is None:
            for shard, sample in self.read_samples(part):
                yield shard, sample, Passage([sample])
            return
        for shard in self._check_indexes(part):
            samples = list(self._read_shard(shard))
            passages = self.read_shard_passages(shard)
            outcomes = passages.outcomes.tolist()
            for number in list(apply_mask(range(len(samples)), part.shards[shard])) * part.copies:
                if outcomes[number] < 0:
                    yield shard, samples[number], name_reason(outcomes[number])
                else:
                    yield shard, samples[number], passages.read_passage(number, samples.__getitem__)

    def read_indexes(self, shards: Iterable[str], row_type: type[T]) -> Iterator[tuple[str, list[T]]]:
        """Yield each shard's label and the rows of its index, in the order given."""
        for folder, labels in groupby(shards, lambda shard: self.places[shard].folder):
            names = [self.places[label].name for label in labels]
            for name, rows in self.folder_states[folder].read_indexes(names, row_type):
                yield self._label(folder, name), rows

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
        for shard, rows in self.read_indexes(parts_by_shard, row_type):
            for part in parts_by_shard[shard]:
                yield part, shard, list(apply_mask(rows, part.shards[shard])) * part.copies

    # Notes

    def note(self, text: str) -> None:
        """Tell the user something at the end of the export. Any worker of any rank may call this."""
        self.notes[text] = None

    def warn(self, text: str) -> None:
        """Add a note, and also print it at once, before hours are spent."""
        if find_rank().index == 0:
            notice(text)
        self.note(text)

    def _label(self, folder: int, name: str) -> str:
        if len(self.folder_states) == 1:
            return name
        return f"{self.folder_states[folder].url.rstrip('/')}/{name}"

    def _check_indexes(self, part: Part) -> Iterator[str]:
        """Yield the part's shards. Each index is read only to check it, as a wrong one shows a bad folder."""
        return (shard for shard, _ in self.read_indexes(part.shards, KeyRow))

    def _read_shard(self, shard: str) -> Iterator[StoredSample]:
        return self.folder_of(shard).read_samples(self.places[shard].name)


def _choose_streams(streams: list[Stream], names: Sequence[str], url: str) -> list[Stream]:
    """Return the streams of a folder that `--streams` names, or all of them if it names none."""
    if not names:
        return streams
    chosen: list[Stream] = []
    for name in names:
        matches = [
            stream for stream in streams if name in (stream.name, stream.kind, stream.recording, stream.field)
        ]
        if not matches:
            known = ", ".join(stream.name for stream in streams)
            raise UsageError(f"{url} has no stream {name}, only {known}")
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
