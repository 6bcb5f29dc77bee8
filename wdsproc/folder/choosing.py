"""`where` on stored samples. The index has their measures, so only a condition on the JSON reads a tar."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.splits import is_train
from wdsproc.folder.contents import SILENCE_DB
from wdsproc.folder.members import StoredSample
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.samples.captions import captions_of, main_caption, recording_name
from wdsproc.samples.choosing import chars_per_second
from wdsproc.samples.expression import LEVEL_MEASURES, Expression, absent_fields_error


def find_repeats(folder_state: FolderState) -> dict[str, list[tuple[int, str, int]]]:
    """By shard: the number of each sample whose sound another has, and that one's shard and number.

    The one that counts as the original is held out if any is, and else the first. It takes 24 bytes a sample.
    """
    names = sorted(folder_state.finished, key=lambda name: is_train(folder_state.split_of(name)))
    parts = [
        np.array(list(map(_sound, rows)), np.uint64) for _, rows in folder_state.indexes(names, IndexRow)
    ]
    edges, hashes = np.cumsum([0, *map(len, parts)]), np.concatenate([np.empty(0, np.uint64), *parts])
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    again = np.flatnonzero((hashes[1:] == hashes[:-1]) & (hashes[1:] != 0)) + 1

    def placed(numbers: np.ndarray) -> Iterator[tuple[str, int]]:
        shards = np.searchsorted(edges, numbers, "right") - 1
        return zip((names[n] for n in shards), (numbers - edges[shards]).tolist(), strict=True)

    found: dict[str, list[tuple[int, str, int]]] = {}
    firsts = placed(order[np.searchsorted(hashes, hashes[again])])
    for (name, number), first in zip(placed(order[again]), firsts, strict=True):
        found.setdefault(name, []).append((number, *first))
    return found


def _sound(row: IndexRow) -> int:
    """0 where it is not known. Silence is the same as any other of its length, which says nothing."""
    hashes = tuple(int(each.xxh3 or "0", 16) for each in row.source.values() if each.rms_db != SILENCE_DB)
    return hash(hashes) % (1 << 64) if any(hashes) else 0


class StoredSampleFilter:
    """Applies a condition to one folder. `absent` has the fields that no sample so far has had."""

    def __init__(self, folder_state: FolderState, text: str) -> None:
        self.folder_state, self.where = folder_state, Expression(text)
        self.absent = set(self.where.fields)
        self.reads_samples = bool(self.where.fields) or "chars_per_second" in self.where.measures
        self._repeats = find_repeats(folder_state) if "repeated_sound" in self.where.measures else {}

    def passing(self, name: str, rows: list[IndexRow], samples: Iterable[StoredSample]) -> list[bool]:
        """For each sample of that shard. `samples` is not touched unless `reads_samples`."""
        repeated = {number for number, *_ in self._repeats.get(name, ())}
        pairs = zip(rows, samples if self.reads_samples else repeat(None, len(rows)), strict=True)
        return [self._passes(row, sample, number in repeated) for number, (row, sample) in enumerate(pairs)]

    def look_elsewhere(self, seen: Collection[str]) -> None:
        """Look for the absent fields outside the shards `seen`, as it is legal for a split to lack one."""
        for name in sorted(self.folder_state.finished.keys() - seen):
            if not self.absent:
                return
            for sample in self.folder_state.samples(name):
                self.absent.difference_update(self.where.present(sample.metadata()))

    def _holds(self, row: IndexRow, metadata: Any, measures: dict[str, Any]) -> bool:
        try:
            return bool(self.where(metadata, measures))
        except DataError as error:
            raise UsageError(f"{row.key} in {self.folder_state.url}: {error.detail}") from error

    def _passes(self, row: IndexRow, sample: StoredSample | None, repeated: bool) -> bool:
        where, names = self.where, self.folder_state.recipe.caption_fields
        metadata = sample.metadata() if sample else None
        self.absent.difference_update(where.present(metadata) if self.absent else ())
        if not where.measures:
            return self._holds(row, metadata, {})
        levels = where.measures & (LEVEL_MEASURES | {"repeated_sound"})
        if not row.source or (levels and any(clip.xxh3 is None for clip in row.source.values())):
            raise UsageError(
                f"{self.folder_state.url} has no record of the {min(levels or where.measures)} of {row.key}: "
                "only `tokenize` measures it, and 0.1.0 did not; tokenize again with --redo all"
            )
        documents = sample.documents(names) if sample else {}
        for field, clip in row.source.items():
            caption = main_caption(captions_of(documents, names, recording_name(field)))
            measures: dict[str, Any] = {name: getattr(clip, name) for name in LEVEL_MEASURES}
            measures.update(seconds=clip.samples / clip.rate, repeated_sound=repeated)
            measures["chars_per_second"] = chars_per_second(caption, measures["seconds"])
            if not self._holds(row, metadata, measures):
                return False
        return True


def require_fields(choosers: Sequence[tuple[StoredSampleFilter, Collection[str]]]) -> None:
    """Refuse a field that no sample of any of these folders has. Each comes with the shards it has seen."""
    absent = set.intersection(*(chooser.absent for chooser, _ in choosers))
    for chooser, seen in choosers:
        chooser.absent = absent
        chooser.look_elsewhere(seen)
    if absent:
        raise absent_fields_error(absent, " or ".join(chooser.folder_state.url for chooser, _ in choosers))
