"""Finding the samples of a new shard that the folder holds already, in a shard that the run leaves alone.

That happens when a source is renamed, cut into other shards, moved to another split or given another root.
Reading all those shards would cost too much, so each rank gets one 64-bit mark for each of their samples,
and reads only the shards that share a mark with a new one.
"""

import base64
import posixpath
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import xxhash
from msgspec import Struct

from wdsproc.folder.contents import HeldSample, from_index, index_rows, read_contents
from wdsproc.folder.losses import REPEATS, SAMPLES, Loss, Pair, field_losses, loss_of, pair_up
from wdsproc.folder.records import index_path
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored import IndexRow
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.stores import Store


class OtherShard(Struct, frozen=True):
    """A shard that no source of the run stands for. Its `marks` are in Base64.

    It `has_source` if its own source is still where it was read, and as it was.
    """

    marks: str
    is_finished: bool
    has_source: bool


def describe_others(
    folder_state: FolderState, names: Iterable[str], with_source: Collection[str]
) -> dict[str, OtherShard]:
    by_path = {index_path(name): name for name in names}
    others = {}
    for path, index in folder_state.store.read_many(by_path, folder_state.listing):
        name = by_path[path]
        marks = [_mark(sample) for sample in map(from_index, index_rows(index)) if not sample.is_silent]
        if marks:
            others[name] = OtherShard(
                marks=base64.b64encode(np.array(marks, np.uint64).data).decode(),
                is_finished=name in folder_state.finished,
                has_source=name in with_source,
            )
    return others


class RepeatFinder:
    """Reads each of the `others` once at most, and keeps its samples on disk. Threads may share one."""

    def __init__(self, store: Store, others: Mapping[str, OtherShard]) -> None:
        self._store = store
        self._others = others
        self._lock = threading.Lock()
        self._by_sound = DiskMap()
        self._different_sounds: dict[str, int] = {}  # of each shard that has been read

    def suspects(self, rows: Iterable[IndexRow]) -> list[str]:
        """Name the other shards that share a mark with these lines of a new shard's index."""
        samples = map(from_index, rows)
        own = np.array([mark(sample) for sample in samples for mark in (_mark, _mark_by_key)], np.uint64)
        marks, owners = self._sorted_marks
        places = marks.searchsorted(own).clip(max=len(marks) - 1)
        shared = places[marks[places] == own]
        names = list(self._others)
        return [names[number] for number in np.unique(owners[shared])]

    def losses(self, suspects: Collection[str], gained: Iterable[HeldSample], source: str) -> Iterator[Loss]:
        """Yield the samples that would be written again, and what would go if they moved to the new shard."""
        gained = list(filter(_has_known_sound, gained))
        for name, held in sorted(self._with_sounds_of(gained, suspects).items()):
            pairs = [(old, new) for old, new in pair_up(held, gained)[0] if new]
            if not self._are_repeats(name, pairs, held, gained):
                continue
            yield loss_of(name, REPEATS, [old for old, _ in pairs], source)
            yield from field_losses(name, source, pairs)
            if not self._others[name].is_finished:
                yield from self._rest_of(name, {old.key for old, _ in pairs})

    def _are_repeats(
        self, name: str, pairs: Sequence[Pair], held: Sequence[HeldSample], gained: Sequence[HeldSample]
    ) -> bool:
        """Tell samples that would be written again from a clip that the corpus just happens to have twice."""
        if any(posixpath.basename(old.key) == posixpath.basename(new.key) for old, new in pairs):
            return True
        shared = {(_sound(old), _sound(new)) for old, new in pairs}
        times_held = Counter(map(_sound, held))
        times_gained = Counter(map(_sound, gained))
        if self._others[name].has_source:  # nothing has moved, but it may have been copied under other keys
            smaller = min(self._different_sounds[name], len(times_gained))
            return len(shared) > 1 and len(shared) > smaller / 2
        # A sound that comes several times within one shard, as a jingle does, marks no sample.
        return any(times_held[old] == times_gained[new] == 1 for old, new in shared)

    def _with_sounds_of(
        self, gained: Iterable[HeldSample], names: Collection[str]
    ) -> dict[str, list[HeldSample]]:
        """Find, by shard, the samples of those shards that have the sound of a gained one."""
        found: dict[str, dict[int, HeldSample]] = defaultdict(dict)
        with self._lock:
            for name in set(names) - self._different_sounds.keys():
                self._read(name)
            for sound in {sound for sample in gained for sound in _hashes(sample)}:
                for name, position, sample in self._by_sound.get(sound):
                    found[name][position] = sample
        return {
            name: [found[name][position] for position in sorted(found[name])]
            for name in names
            if name in found
        }

    def _read(self, name: str) -> None:
        held = list(filter(_has_known_sound, read_contents(self._store, name) or []))
        self._different_sounds[name] = len(set(map(_sound, held)))
        for position, sample in enumerate(held):
            for sound in _hashes(sample):
                self._by_sound.add(sound, (name, position, sample))

    def _rest_of(self, name: str, keys: Collection[str]) -> Iterator[Loss]:
        rest = [sample for sample in read_contents(self._store, name) or [] if sample.key not in keys]
        if rest:
            yield loss_of(name, SAMPLES, rest, cause="an unfinished shard can only go whole")

    @cached_property
    def _sorted_marks(self) -> tuple[np.ndarray, np.ndarray]:
        """All marks in order, and for each the number of its shard."""
        parts = [np.frombuffer(base64.b64decode(each.marks), np.uint64) for each in self._others.values()]
        marks = np.concatenate(parts)
        owners = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
        order = marks.argsort(kind="stable")
        return marks[order], owners[order]


def _hashes(sample: HeldSample) -> list[str]:
    return [each for each in (sample.decoded, sample.stored) if each]


def _sound(sample: HeldSample) -> tuple[str | None, str]:
    return sample.decoded or sample.stored, sample.span


def _has_known_sound(sample: HeldSample) -> bool:
    """Silence equals any other silence of its length, which says nothing about where it came from."""
    return not sample.is_silent and bool(_hashes(sample))


def _mark(sample: HeldSample) -> int:
    sound = sample.decoded or sample.stored
    return xxhash.xxh3_64_intdigest(sound.encode()) if sound else _mark_by_key(sample)


def _mark_by_key(sample: HeldSample) -> int:
    """An index without hashes can only hint that its tar holds the same sample."""
    return xxhash.xxh3_64_intdigest(ascii((posixpath.basename(sample.key), sample.lengths)).encode())
