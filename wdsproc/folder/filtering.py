"""Applying a `--where` condition to stored samples, for `load` and `export`.

The index has each sample's measures, such as its length and its levels. So only a condition on the JSON or
on the caption reads a tar. The measure `repeated_sound` needs all indexes, and is worked out here too.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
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
from wdsproc.samples.expression import LEVEL_MEASURES, Expression, make_absent_fields_error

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
    """Find, by shard, the samples whose sound another sample has. This takes 24 bytes for each sample.

    Of several samples with one sound, the original is a held-out one if there is any, and else the first.
    """
    held_out_first = sorted(folder_state.finished, key=lambda name: is_train(folder_state.split_of(name)))
    hashes_by_shard = []
    for _, rows in folder_state.read_indexes(held_out_first, IndexRow):
        hashes_by_shard.append(np.array(list(map(_hash_sound, rows)), np.uint64))
    # All samples are numbered in that order. This has the number of each shard's first sample.
    shard_starts = np.cumsum([0, *map(len, hashes_by_shard)])
    hashes = np.concatenate([np.empty(0, np.uint64), *hashes_by_shard])

    # A stable sort puts the samples with one sound side by side, with the original first.
    sample_numbers = np.argsort(hashes, kind="stable")
    hashes = hashes[sample_numbers]
    repeat_places = np.flatnonzero((hashes[1:] == hashes[:-1]) & (hashes[1:] != _UNKNOWN_SOUND)) + 1
    original_places = np.searchsorted(hashes, hashes[repeat_places])

    def locate(numbers: np.ndarray) -> Iterator[tuple[str, int]]:
        """Yield the shard's name and the position in that shard for each sample's number."""
        shard_numbers = np.searchsorted(shard_starts, numbers, "right") - 1
        names = (held_out_first[shard_number] for shard_number in shard_numbers)
        positions = numbers - shard_starts[shard_numbers]
        return zip(names, positions.tolist(), strict=True)

    repeated = locate(sample_numbers[repeat_places])
    originals = locate(sample_numbers[original_places])
    repeats: dict[str, list[RepeatedSound]] = {}
    for (name, position), (original_shard, original_position) in zip(repeated, originals, strict=True):
        repeats.setdefault(name, []).append(RepeatedSound(position, original_shard, original_position))
    return repeats


def _hash_sound(row: IndexRow) -> int:
    """Return 64 bits that stand for the sample's sound, or `_UNKNOWN_SOUND`.

    Silence is left out, since it equals any other silence of its length.
    """
    recordings = row.source.values()
    hashes = tuple(int(sound.xxh3 or "0", 16) for sound in recordings if sound.rms_db != SILENCE_DB)
    if not any(hashes):
        return _UNKNOWN_SOUND
    return hash(hashes) % (1 << 64)


class StoredSampleFilter:
    """Applies the condition `text` to the samples of one folder.

    Attributes:
        where: The parsed condition.
        absent_fields: The condition's JSON fields that no sample has had so far.
        reads_samples: Whether the condition needs the samples themselves, and not only the index.
    """

    def __init__(self, folder_state: FolderState, text: str) -> None:
        self.folder_state = folder_state
        self.where = Expression(text)
        self.absent_fields = set(self.where.fields)
        self.reads_samples = bool(self.where.fields) or "chars_per_second" in self.where.measures
        self._repeats: dict[str, list[RepeatedSound]] = {}
        if "repeated_sound" in self.where.measures:
            self._repeats = find_repeated_sounds(folder_state)

    def evaluate_shard(self, name: str, rows: list[IndexRow], samples: Iterable[StoredSample]) -> list[bool]:
        """Tell, for each sample of the shard `name`, whether it meets the condition.

        `samples` is not touched unless `reads_samples` is set, so a lazy one costs nothing.
        """
        repeated_positions = {repeated.position for repeated in self._repeats.get(name, ())}
        needed_samples: Iterable[StoredSample | None] = samples
        if not self.reads_samples:
            needed_samples = repeat(None, len(rows))
        return [
            self._passes(row, sample, is_repeated=position in repeated_positions)
            for position, (row, sample) in enumerate(zip(rows, needed_samples, strict=True))
        ]

    def search_other_shards(self, seen: Collection[str]) -> None:
        """Look for the absent fields outside the shards `seen`, as it is legal for a split to lack one."""
        for name in sorted(self.folder_state.finished.keys() - seen):
            if not self.absent_fields:
                return
            for sample in self.folder_state.read_samples(name):
                self.absent_fields.difference_update(self.where.find_present_fields(sample.metadata()))

    def _passes(self, row: IndexRow, sample: StoredSample | None, is_repeated: bool) -> bool:
        """Tell whether one sample meets the condition. With several recordings, each of them must."""
        where = self.where
        metadata = None
        if sample:
            metadata = sample.metadata()
        if self.absent_fields:
            self.absent_fields.difference_update(where.find_present_fields(metadata))
        if not where.measures:
            return self._evaluate(row, metadata, {})

        needed_levels = where.measures & _MEASURED_BY_TOKENIZE
        lacks_levels = needed_levels and any(recording.xxh3 is None for recording in row.source.values())
        if not row.source or lacks_levels:
            measure = min(needed_levels or where.measures)
            raise UsageError(
                f"{self.folder_state.url} has no record of the {measure} of {row.key}: "
                "only `tokenize` measures it, and 0.1.0 did not; tokenize again with --redo all"
            )

        caption_fields = self.folder_state.recipe.caption_fields
        documents = {}
        if sample:
            documents = sample.documents(caption_fields)
        for field, recording in row.source.items():
            caption = main_caption(find_recording_captions(documents, caption_fields, recording_name(field)))
            seconds = recording.samples / recording.rate
            measures: dict[str, Any] = {name: getattr(recording, name) for name in LEVEL_MEASURES}
            measures["seconds"] = seconds
            measures["repeated_sound"] = is_repeated
            measures["chars_per_second"] = chars_per_second(caption, seconds)
            if not self._evaluate(row, metadata, measures):
                return False
        return True

    def _evaluate(self, row: IndexRow, metadata: Any, measures: dict[str, Any]) -> bool:
        try:
            return bool(self.where(metadata, measures))
        except DataError as error:
            raise UsageError(f"{row.key} in {self.folder_state.url}: {error.detail}") from error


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
