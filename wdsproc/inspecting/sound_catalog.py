"""The samples whose sound `recordings` gives, their names, and their division between ranks and workers.

The chosen samples are numbered from 0, shard after shard, and a share is a stretch of those numbers. So a
reader needs few shards, and several readers can still work on one. The pieces of one recording stay
together, in the share that has their middle, so that the recording is decoded once.

    shards        |--------- 0 ---------|------ 1 ------|
    recordings    |-- a --|----- b -----|- c -|--- d ---|
    shares        |--- a and b ---|------ c and d ------|
"""

import warnings
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import xxhash

from wdsproc.core.errors import UsageError
from wdsproc.core.text import count
from wdsproc.folder.filtering import StoredSampleFilter, require_fields
from wdsproc.folder.packed_rows import read_packed_rows
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.runtime.originals import source_key_of
from wdsproc.samples.events import PIECES_LISTED

# A share ends with a shard if that changes its size by no more than this part, which spares a transfer.
_MAX_UNEVENNESS = 0.05
_STACKLEVEL_OF_USER = 4


class Share(NamedTuple):
    """The samples with numbers from `start` up to `stop`. Neither need be a whole number."""

    start: float
    stop: float


class SourceRecording(NamedTuple):
    """The samples that one sample of the source gives: itself, or its pieces.

    Attributes:
        rows: Their rows of the index. A recording that `pack` has stored has one row for all its pieces.
        keys: Their keys.
    """

    rows: list[IndexRow]
    keys: list[str]


class SoundCatalog:
    """The samples of a folder that are in `split` and meet `where`. No index is kept in memory.

    Attributes:
        shard_names: The shards that have any of those samples.
        key_by_fields: For each set of audio fields that their index rows have, the first such sample's key.
        whole: The share that has all of those samples.
    """

    def __init__(self, folder_state: FolderState, split: str | None, where: str | None) -> None:
        self._folder_state = folder_state
        names_in_split, unfinished_names = folder_state.choose_shards(split)
        _require_finished(folder_state, unfinished_names)
        sample_filter = None
        if where is not None:
            sample_filter = StoredSampleFilter(folder_state, where)

        self.shard_names: list[str] = []
        self.key_by_fields: dict[tuple[str, ...], str] = {}
        self._shard_starts = [0]  # This has each shard's first number, and then the number of all samples.
        self._chosen_bits: dict[str, np.ndarray] = {}  # With `where`, this has a bit for each row.
        key_hashes = array("Q")
        wanted_names = set(names_in_split)
        # A table is laid over the whole folder, so the keys of all splits count.
        for name, rows in folder_state.read_indexes(folder_state.finished, IndexRow):
            keys = self._list_keys(name, rows)
            key_hashes.extend(map(_hash_key, keys))
            if name not in wanted_names:
                continue
            sample_count = len(keys)
            if sample_filter:
                rows = self._apply_filter(sample_filter, name, rows)
                sample_count = len(rows)
            for row in rows:
                self.key_by_fields.setdefault(tuple(row.source), row.key)
            if sample_count:
                self.shard_names.append(name)
                self._shard_starts.append(self._shard_starts[-1] + sample_count)

        if sample_filter:
            require_fields([(sample_filter, names_in_split)])
        if not self.shard_names:
            raise UsageError(f"no sample of {folder_state.url} meets the condition {where!r}")
        self.whole = Share(start=0, stop=self._shard_starts[-1])
        self._repeated_key_hashes = _find_repeated(key_hashes)

    def name_sample(self, shard_name: str, key: str) -> str:
        """Return the name by which a table finds a sample: its key, or `SHARD/KEY` if the key is not unique.

        Keys are compared by hash. Two keys that share one get the longer names, which are right too.
        """
        key_hash = np.uint64(_hash_key(key))
        place = np.searchsorted(self._repeated_key_hashes, key_hash)
        if key_hash in self._repeated_key_hashes[place : place + 1]:
            return f"{shard_name}/{key}"
        return key

    def divide(self, share: Share, part: int, parts: int) -> Share:
        """Divide a share into `parts` that are about equal, and return the one with the number `part`."""
        start = self._find_border(share, part, parts)
        stop = self._find_border(share, part + 1, parts)
        return Share(start=start, stop=stop)

    def list_shards(self, share: Share) -> list[str]:
        """Name the shards that may have samples of a share."""
        return [self.shard_names[number] for number in self._find_shard_numbers(share)]

    def count_samples(self, share: Share) -> int:
        """Count the samples of a share. This reads the indexes of only the shards at its two ends."""
        total = 0
        for number in self._find_shard_numbers(share):
            shard_start, shard_stop = self._shard_starts[number : number + 2]
            if share.start <= shard_start and shard_stop <= share.stop:
                total += shard_stop - shard_start
            else:
                total += sum(len(recording.keys) for recording in self._list_recordings(number, share))
        return total

    def read_share(self, share: Share) -> Iterator[tuple[str, list[SourceRecording]]]:
        """Yield the name of each shard that has samples of a share, with the recordings of those samples."""
        for number in self._find_shard_numbers(share):
            recordings = self._list_recordings(number, share)
            if recordings:
                yield self.shard_names[number], recordings

    def _find_border(self, share: Share, part: int, parts: int) -> float:
        """Return the number at which one of a share's `parts` begins."""
        if part == 0:
            return share.start
        if part == parts:
            return share.stop
        part_size = (share.stop - share.start) / parts
        border = share.start + part * part_size
        place = bisect_left(self._shard_starts, border)
        for shard_start in self._shard_starts[max(place - 1, 0) : place + 1]:
            if abs(shard_start - border) <= _MAX_UNEVENNESS * part_size:
                return shard_start
        return border

    def _find_shard_numbers(self, share: Share) -> list[int]:
        starts = self._shard_starts
        numbers = range(len(self.shard_names))
        return [
            number for number in numbers if starts[number] < share.stop and starts[number + 1] > share.start
        ]

    def _list_recordings(self, shard_number: int, share: Share) -> list[SourceRecording]:
        """List the recordings of one shard that belong to a share, each with its chosen samples."""
        name = self.shard_names[shard_number]
        rows = dict(self._folder_state.read_indexes([name], IndexRow))[name]
        if name in self._chosen_bits:
            rows = list(compress(rows, np.unpackbits(self._chosen_bits[name])))

        recordings = []
        first_number = self._shard_starts[shard_number]
        for recording in self._group_by_recording(name, rows):
            middle = first_number + len(recording.keys) / 2
            if share.start <= middle < share.stop:
                recordings.append(recording)
            first_number += len(recording.keys)
        return recordings

    def _group_by_recording(self, shard_name: str, rows: Sequence[IndexRow]) -> Iterable[SourceRecording]:
        piece_keys = self._read_packed_piece_keys(shard_name)
        recording_by_key: dict[str, SourceRecording] = {}
        for row in rows:
            recording = recording_by_key.setdefault(source_key_of(row), SourceRecording(rows=[], keys=[]))
            recording.rows.append(row)
            recording.keys.extend(piece_keys.get(row.key) or [row.key])
        return recording_by_key.values()

    def _list_keys(self, shard_name: str, rows: Sequence[IndexRow]) -> list[str]:
        piece_keys = self._read_packed_piece_keys(shard_name)
        return [key for row in rows for key in piece_keys.get(row.key) or [row.key]]

    def _has_packed_pieces(self, shard_name: str) -> bool:
        tallies = self._folder_state.receipt_summaries[shard_name].tallies
        return self._folder_state.recipe.job == "pack" and PIECES_LISTED in tallies

    def _read_packed_piece_keys(self, shard_name: str) -> dict[str, list[str]]:
        """Return the keys of the pieces that `pack` has listed, by the key of their recording."""
        if not self._has_packed_pieces(shard_name):
            return {}
        receipt = dict(self._folder_state.read_whole_receipts([shard_name]))[shard_name]
        rejected_keys = {problem.key for problem in receipt.problems if problem.outcome}
        piece_keys = {}
        for row in dict(read_packed_rows(self._folder_state, [shard_name]))[shard_name]:
            piece_keys[row.key] = [key for key in row.pieces if key not in rejected_keys]
        return piece_keys

    def _apply_filter(
        self, sample_filter: StoredSampleFilter, name: str, rows: list[IndexRow]
    ) -> list[IndexRow]:
        """Note which rows of a shard meet the condition, and return those rows."""
        if self._has_packed_pieces(name):
            raise UsageError(
                f"{self._folder_state.url} holds whole recordings, so `where` cannot see their pieces: "
                "leave it out, or tokenize the folder and read the result"
            )
        is_chosen = sample_filter.evaluate_shard(name, rows, self._folder_state.read_samples(name))
        self._chosen_bits[name] = np.packbits(is_chosen)
        return list(compress(rows, is_chosen))


def _require_finished(folder_state: FolderState, unfinished_names: Sequence[str]) -> None:
    """Refuse a folder whose job has shards to go, and warn of the shards that have failed.

    Ranks that open a growing folder at different moments would divide different lists, and miss samples.
    """
    for name in unfinished_names:
        receipt = folder_state.receipt_summaries.get(name)
        if receipt is None or receipt.status != "failed":
            raise UsageError(
                f"{folder_state.url} is not finished, as it lacks the shard {name}: "
                "wait for its job, or run that job again (see `wdsproc status`)"
            )
    if unfinished_names:
        failed = f"{count(len(unfinished_names), 'failed shard')}, such as {min(unfinished_names)}"
        message = f"{folder_state.url} is read without {failed}: see `wdsproc status`"
        warnings.warn(message, stacklevel=_STACKLEVEL_OF_USER)


def _hash_key(key: str) -> int:
    """Hash a key, without the `./` that tables ignore."""
    return xxhash.xxh3_64_intdigest(key.removeprefix("./").encode(errors="surrogatepass"))


def _find_repeated(key_hashes: "array[int]") -> np.ndarray:
    """Return, in order, each further copy of a hash that occurs more than once. This sorts `key_hashes`."""
    hashes = np.frombuffer(key_hashes, np.uint64)
    hashes.sort()
    return hashes[1:][hashes[1:] == hashes[:-1]]
