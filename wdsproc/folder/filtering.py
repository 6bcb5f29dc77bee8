"""Applying a `--where` condition to stored samples, for `load` and `export`.

The index has each sample's measures, such as its length and its levels. So only a condition on the JSON or
on the caption reads a tar. The measure `repeated_sound` needs all indexes, and is worked out here too.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.splits import is_train
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import SILENCE_DB, IndexRow
from wdsproc.samples.captions import find_recording_captions, main_caption, recording_name
from wdsproc.samples.choosing import chars_per_second
from wdsproc.samples.expression import CAPTION, KEY, LEVEL_MEASURES, Expression, make_absent_fields_error

_UNKNOWN_SOUND = 0
_MEASURED_BY_TOKENIZE = LEVEL_MEASURES | {"repeated_sound"}


class RepeatedSound(NamedTuple):
    """A sample that has the sound of another sample, the original.

    Attributes:
        position: The sample's position in its own shard.
        original_shard: The name of the original's shard.
        original_position: The original's position in that shard.
    """

    position: int
    original_shard: str
    original_position: int


def find_repeated_sounds(folder_state: FolderState) -> dict[str, list[RepeatedSound]]:
    """Find, by shard, the samples whose sound another sample of the same folder has."""
    (repeats,) = _find_repeats_across([folder_state])
    return repeats


def _find_repeats_across(folder_states: Sequence[FolderState]) -> list[dict[str, list[RepeatedSound]]]:
    """Find, by folder and shard, the samples whose sound another has. This takes 24 bytes for each sample.

    Of several samples with one sound, the original is a held-out one if there is any, and else the first.
    """
    shards: list[tuple[int, str]] = []
    hashes_by_shard = []
    for wants_training in (False, True):
        for folder, folder_state in enumerate(folder_states):
            names = [
                name
                for name in folder_state.finished
                if is_train(folder_state.split_of(name)) == wants_training
            ]
            for name, rows in folder_state.read_indexes(names, IndexRow):
                shards.append((folder, name))
                hashes_by_shard.append(np.array(list(map(hash_sound, rows)), np.uint64))
    # All samples are numbered in that order. This has the number of each shard's first sample.
    shard_starts = np.cumsum([0, *map(len, hashes_by_shard)])
    hashes = np.concatenate([np.empty(0, np.uint64), *hashes_by_shard])

    # A stable sort puts the samples with one sound side by side, with the original first.
    sample_numbers = np.argsort(hashes, kind="stable")
    hashes = hashes[sample_numbers]
    repeat_places = np.flatnonzero((hashes[1:] == hashes[:-1]) & (hashes[1:] != _UNKNOWN_SOUND)) + 1
    original_places = np.searchsorted(hashes, hashes[repeat_places])

    def locate(numbers: np.ndarray) -> Iterator[tuple[int, str, int]]:
        """Yield the folder, the shard's name and the position in that shard for each sample's number."""
        shard_numbers = np.searchsorted(shard_starts, numbers, "right") - 1
        positions = numbers - shard_starts[shard_numbers]
        for shard_number, position in zip(shard_numbers.tolist(), positions.tolist(), strict=True):
            yield *shards[shard_number], position

    repeated = locate(sample_numbers[repeat_places])
    originals = locate(sample_numbers[original_places])
    repeats: list[dict[str, list[RepeatedSound]]] = [{} for _ in folder_states]
    for (folder, name, position), (_, original_shard, original_position) in zip(
        repeated, originals, strict=True
    ):
        repeats[folder].setdefault(name, []).append(
            RepeatedSound(position, original_shard, original_position)
        )
    return repeats


def hash_sound(row: IndexRow) -> int:
    """Return 64 bits that stand for the sample's sound, or `_UNKNOWN_SOUND`.

    Silence is left out, since it equals any other silence of its length.
    """
    recordings = row.source.values()
    hashes = tuple(int(sound.xxh3 or "0", 16) for sound in recordings if sound.rms_db != SILENCE_DB)
    if not any(hashes):
        return _UNKNOWN_SOUND
    return hash(hashes) % (1 << 64)


class RepeatedSounds:
    """The samples of some folders that repeat a sound. The indexes are read when they are first needed."""

    def __init__(self, folder_states: Sequence[FolderState]) -> None:
        self._folder_states = folder_states

    @cached_property
    def positions(self) -> list[dict[str, set[int]]]:
        """The positions of those samples in their shards, by folder and shard."""
        positions = []
        for repeats in _find_repeats_across(self._folder_states):
            positions.append({name: {each.position for each in repeats[name]} for name in repeats})
        return positions

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the `positions`."""
        digest = hashlib.sha256()
        for folder, folder_state in enumerate(self._folder_states):
            for name, receipt in folder_state.finished.items():
                facts = (folder, name, folder_state.split_of(name), receipt.sha256, receipt.index_xxh3)
                digest.update(ascii(facts).encode())
        return digest.hexdigest()


class StoredSampleFilter:
    """Applies the condition `text` to the samples of one folder.

    If the folder is one of a mix, `repeats` are those of all folders, and `folder` is its place among them.

    Attributes:
        where: The parsed condition.
        absent_fields: The condition's JSON fields that no sample has had so far.
        reads_samples: Whether the condition needs the samples themselves, and not only the index.
    """

    def __init__(
        self, folder_state: FolderState, text: str, repeats: RepeatedSounds | None = None, folder: int = 0
    ) -> None:
        self.folder_state = folder_state
        self.where = Expression(text)
        self.absent_fields = set(self.where.fields)
        self._reads_caption = CAPTION in self.where.labels or "chars_per_second" in self.where.measures
        self.reads_samples = bool(self.where.fields or self.where.labels or self._reads_caption)
        self.asks_for_repeats = "repeated_sound" in self.where.measures
        self._repeats = repeats or RepeatedSounds([folder_state])
        self._folder = folder

    @property
    def digest(self) -> str:
        """A description of all that decides whether a sample passes, beside its own shard."""
        if self.asks_for_repeats:
            return ascii((self.where.text, self._repeats.digest, self._folder))
        return self.where.text

    def find_repeats(self) -> dict[str, set[int]]:
        """Return the positions of repeated sounds by shard, if the condition asks for them.

        Call this before forking, or each worker reads all indexes.
        """
        if self.asks_for_repeats:
            return self._repeats.positions[self._folder]
        return {}

    def evaluate_shard(self, name: str, rows: list[IndexRow], samples: Iterable[StoredSample]) -> list[bool]:
        """Tell, for each sample of the shard `name`, whether it meets the condition.

        `samples` is not touched unless `reads_samples` is set, so a lazy one costs nothing.
        """
        if not self.reads_samples:
            samples = repeat(StoredSample(key="", offset=0, members={}), len(rows))
        return [
            self.passes(name, position, row, sample)
            for position, (row, sample) in enumerate(zip(rows, samples, strict=True))
        ]

    def search_other_shards(self, seen: Collection[str]) -> None:
        """Look for the absent fields outside the shards `seen`, as it is legal for a split to lack one."""
        for name in sorted(self.folder_state.finished.keys() - seen):
            if not self.absent_fields:
                return
            for sample in self.folder_state.read_samples(name):
                self.absent_fields.difference_update(self.where.find_present_fields(sample.metadata()))

    def passes(self, name: str, position: int, row: IndexRow, sample: StoredSample) -> bool:
        """Tell whether one sample of a shard meets the condition. With several recordings, each must."""
        where = self.where
        metadata = sample.metadata()
        if self.absent_fields:
            self.absent_fields.difference_update(where.find_present_fields(metadata))
        if where.measures:
            self._require_measures(row)

        caption_fields = self.folder_state.recipe.caption_fields
        documents = {}
        if self._reads_caption:
            documents = sample.documents(caption_fields)
        for field in row.source or [""]:  # Packed codes have no recording.
            facts: dict[str, Any] = {KEY: row.key, CAPTION: ""}
            if documents:
                captions = find_recording_captions(documents, caption_fields, recording_name(field))
                facts[CAPTION] = main_caption(captions)
            if where.measures:
                recording = row.source[field]
                facts |= {measure: getattr(recording, measure) for measure in LEVEL_MEASURES}
                facts["seconds"] = recording.samples / recording.rate
                facts["chars_per_second"] = chars_per_second(facts[CAPTION], facts["seconds"])
                facts["repeated_sound"] = position in self.find_repeats().get(name, ())
            if not self._evaluate(row, metadata, facts):
                return False
        return True

    def _require_measures(self, row: IndexRow) -> None:
        needed_levels = self.where.measures & _MEASURED_BY_TOKENIZE
        lacks_levels = needed_levels and any(recording.xxh3 is None for recording in row.source.values())
        if not row.source or lacks_levels:
            measure = min(needed_levels or self.where.measures)
            raise UsageError(
                f"{self.folder_state.url} has no record of the {measure} of {row.key}: "
                "only `tokenize` measures it, and 0.1.0 did not; tokenize again with --redo all"
            )

    def _evaluate(self, row: IndexRow, metadata: Any, facts: dict[str, Any]) -> bool:
        try:
            return bool(self.where(metadata, facts))
        except DataError as error:
            raise UsageError(f"{row.key} in {self.folder_state.url}: {error.detail}") from error


def make_filters(folder_states: Sequence[FolderState], text: str) -> list[StoredSampleFilter]:
    """Return a filter for each folder of a mix, in which `repeated_sound` looks at all the folders."""
    repeats = RepeatedSounds(folder_states)
    return [
        StoredSampleFilter(folder_state, text, repeats, folder)
        for folder, folder_state in enumerate(folder_states)
    ]


def require_fields(filters: Sequence[tuple[StoredSampleFilter, Collection[str]]]) -> None:
    """Raise UsageError if the condition has a field that no sample of any of the folders has.

    `filters` has each folder's filter, with the names of the shards that the filter has seen.
    """
    absent = set.intersection(*(sample_filter.absent_fields for sample_filter, _ in filters))
    for sample_filter, seen in filters:
        # All filters share this one set, so a field that one of them finds is not looked for again.
        sample_filter.absent_fields = absent
        sample_filter.search_other_shards(seen)
    if absent:
        urls = " or ".join(sample_filter.folder_state.url for sample_filter, _ in filters)
        raise make_absent_fields_error(absent, urls)
