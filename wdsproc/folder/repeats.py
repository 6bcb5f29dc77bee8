"""Finding the samples of a new shard that the folder holds already, in a shard that the run leaves alone.

That happens when a source is renamed, cut into other shards, moved to another split or given another root.
Reading all those other shards would cost too much. So each rank gets a mark, which is a 64-bit hash, for
each of their samples, and reads only the suspects: the shards that share a mark with a new shard.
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

from wdsproc.folder.contents import (
    SampleDescription,
    describe_row,
    describe_stored_shard,
    parse_unchecked_index,
)
from wdsproc.folder.losses import REPEATS, SAMPLES, Loss, Pair, find_field_losses, make_loss, pair_by_sound
from wdsproc.folder.records import index_path
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.stores import Store

# A mark makes suspects of only this many shards, or a jingle that every shard has would get them all read.
_MAX_SUSPECTS_PER_MARK = 8


class OtherShard(Struct, frozen=True):
    """A stored shard that no source of the run stands for.

    Attributes:
        marks: The marks of its samples that are not silent, as uint64 `[samples]` in Base64.
        is_finished: Whether the shard is finished. Single samples can be taken only out of a finished one.
        has_source: Whether its own source is still where it was read, and as it was.
    """

    marks: str
    is_finished: bool
    has_source: bool


def describe_other_shards(
    folder_state: FolderState, names: Iterable[str], names_with_source: Collection[str]
) -> dict[str, OtherShard]:
    """Read these shards' indexes, and describe each shard that has any mark, by name."""
    names_by_path = {index_path(name): name for name in names}
    others = {}
    for path, index in folder_state.store.read_many(names_by_path, folder_state.listing):
        name = names_by_path[path]
        samples = map(describe_row, parse_unchecked_index(index))
        marks = [_mark_by_sound(sample) for sample in samples if not sample.is_silent]
        if marks:
            others[name] = OtherShard(
                marks=base64.b64encode(np.array(marks, np.uint64).data).decode(),
                is_finished=name in folder_state.finished,
                has_source=name in names_with_source,
            )
    return others


class RepeatFinder:
    """Looks for the samples of new shards in the `others`. Several threads may share one.

    It searches each of those shards in one reading, and then keeps the shard's samples on disk.
    """

    def __init__(self, store: Store, others: Mapping[str, OtherShard]) -> None:
        self._store = store
        self._others = others
        self._lock = threading.Lock()
        # A sound's hash gives each sample that has it, as its shard, its position and its description.
        self._samples_by_hash = DiskMap()
        # This has the number of different sounds in each shard that has been read.
        self._sound_counts: dict[str, int] = {}

    def find_suspects(self, rows: Iterable[IndexRow]) -> list[str]:
        """Name the other shards that share a mark with these rows of a new shard's index."""
        # A new sample gets both kinds of mark, since a stored shard's index may have no hashes.
        both_marks = []
        for sample in map(describe_row, rows):
            both_marks += [_mark_by_sound(sample), _mark_by_key(sample)]
        new_marks = np.array(both_marks, np.uint64)

        marks, owners = self._sorted_marks
        starts = marks.searchsorted(new_marks, side="left")
        ends = marks.searchsorted(new_marks, side="right")
        is_shared = starts < ends
        shard_numbers: set[int] = set()
        for start, end in zip(starts[is_shared].tolist(), ends[is_shared].tolist(), strict=True):
            shard_numbers.update(owners[start:end][:_MAX_SUSPECTS_PER_MARK].tolist())
        names = list(self._others)
        return [names[number] for number in sorted(shard_numbers)]

    def find_losses(
        self, suspects: Collection[str], gained: Iterable[SampleDescription], source: str
    ) -> Iterator[Loss]:
        """Yield the samples that would be written again, and what would go if they moved to the new shard.

        `gained` are the new shard's samples that were not in the shard which it replaces.
        """
        new_samples = [sample for sample in gained if _has_known_sound(sample)]
        for name, old_samples in sorted(self._find_same_sounds(new_samples, suspects).items()):
            pairs = pair_by_sound(old_samples, new_samples).pairs
            if not self._are_repeats(name, pairs, old_samples, new_samples):
                continue
            repeated = [old for old, _ in pairs]
            yield make_loss(name, REPEATS, repeated, source=source)
            yield from find_field_losses(name, source, pairs)
            if not self._others[name].is_finished:
                yield from self._find_loss_of_rest(name, {sample.key for sample in repeated})

    def _are_repeats(
        self,
        name: str,
        pairs: Sequence[Pair],
        old_samples: Sequence[SampleDescription],
        new_samples: Sequence[SampleDescription],
    ) -> bool:
        """Tell samples that would be written again from a clip that the corpus just happens to have twice."""
        # The same sound under the same key, apart from its folders, is the same sample.
        if any(posixpath.basename(old.key) == posixpath.basename(new.key) for old, new in pairs):
            return True

        shared = {(_identify_sound(old), _identify_sound(new)) for old, new in pairs}
        times_in_old = Counter(map(_identify_sound, old_samples))
        times_in_new = Counter(map(_identify_sound, new_samples))
        if self._others[name].has_source:
            # Nothing has moved, but the source may have been copied under other keys. Then most of the
            # smaller shard's sounds recur.
            smaller_count = min(self._sound_counts[name], len(times_in_new))
            return len(shared) > 1 and len(shared) > smaller_count / 2
        # A sound that comes several times within one shard, as a jingle does, identifies no sample.
        return any(times_in_old[old] == 1 and times_in_new[new] == 1 for old, new in shared)

    def _find_same_sounds(
        self, new_samples: Iterable[SampleDescription], names: Collection[str]
    ) -> dict[str, list[SampleDescription]]:
        """Find, by shard and in order, the samples of these shards that have the sound of a new sample."""
        by_shard_and_position: dict[str, dict[int, SampleDescription]] = defaultdict(dict)
        with self._lock:
            for name in set(names) - self._sound_counts.keys():
                self._read_shard(name)
            new_hashes = {sound_hash for sample in new_samples for sound_hash in _list_hashes(sample)}
            for sound_hash in new_hashes:
                for name, position, sample in self._samples_by_hash.get(sound_hash):
                    by_shard_and_position[name][position] = sample

        by_shard = {}
        for name in names:
            if name in by_shard_and_position:
                by_position = by_shard_and_position[name]
                by_shard[name] = [by_position[position] for position in sorted(by_position)]
        return by_shard

    def _read_shard(self, name: str) -> None:
        """Note the shard's samples under the hashes of their sounds."""
        all_samples = describe_stored_shard(self._store, name) or []
        samples = [sample for sample in all_samples if _has_known_sound(sample)]
        self._sound_counts[name] = len(set(map(_identify_sound, samples)))
        for position, sample in enumerate(samples):
            for sound_hash in _list_hashes(sample):
                self._samples_by_hash.add(sound_hash, (name, position, sample))

    def _find_loss_of_rest(self, name: str, moved_keys: Collection[str]) -> Iterator[Loss]:
        """Yield the loss of an unfinished shard's other samples, which would go with the moved ones."""
        samples = describe_stored_shard(self._store, name) or []
        rest = [sample for sample in samples if sample.key not in moved_keys]
        if rest:
            yield make_loss(name, SAMPLES, rest, cause="an unfinished shard can only go whole")

    @cached_property
    def _sorted_marks(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all marks in order, as uint64 `[marks]`, and the number of each one's shard, as int32."""
        marks_by_shard = []
        for other in self._others.values():
            shard_marks = np.frombuffer(base64.b64decode(other.marks), np.uint64)
            marks_by_shard.append(np.unique(shard_marks))  # A shard must count only once for each mark.
        marks = np.concatenate(marks_by_shard)
        shard_numbers = np.arange(len(marks_by_shard), dtype=np.int32)
        owners = np.repeat(shard_numbers, [len(shard_marks) for shard_marks in marks_by_shard])
        order = marks.argsort(kind="stable")
        return marks[order], owners[order]


def _list_hashes(sample: SampleDescription) -> list[str]:
    return [sound_hash for sound_hash in (sample.decoded_xxh3, sample.stored_xxh3) if sound_hash]


def _identify_sound(sample: SampleDescription) -> tuple[str | None, str]:
    return sample.decoded_xxh3 or sample.stored_xxh3, sample.span


def _has_known_sound(sample: SampleDescription) -> bool:
    """Tell whether the sample's sound can show where the sample came from.

    Silence cannot, since it equals any other silence of its length.
    """
    return not sample.is_silent and bool(_list_hashes(sample))


def _mark_by_sound(sample: SampleDescription) -> int:
    """Return a mark made from the sound's hash, or from the key if no hash is known."""
    sound_hash = sample.decoded_xxh3 or sample.stored_xxh3
    if not sound_hash:
        return _mark_by_key(sample)
    return xxhash.xxh3_64_intdigest(sound_hash.encode())


def _mark_by_key(sample: SampleDescription) -> int:
    """Return a mark made from key and lengths. It can only hint that a tar holds the same sample."""
    identity = ascii((posixpath.basename(sample.key), sample.lengths))
    return xxhash.xxh3_64_intdigest(identity.encode())
