"""Telling whether a clip that was read from the source again is the sound that a folder's index describes.

The index has a hash of the decoded sound, which settles nearly every case. But a lossy format such as MP3
decodes to slightly different values with another library or CPU. So a clip with another hash still passes if
it has the same length and levels, and the bytes that it comes from are proven to be those that the job read.
"""

from abc import ABC, abstractmethod
from functools import cached_property

from wdsproc.core.errors import TransferError
from wdsproc.core.problems import Problem
from wdsproc.folder.contents import hash_stored_sound
from wdsproc.folder.packed_rows import read_packed_rows
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import RecordingInfo
from wdsproc.samples.choosing import measure_levels
from wdsproc.samples.events import Clip, Sample, ShardAbort, ShardEnd
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.registry import can_reread
from wdsproc.storage.sources import Source, Transfer

_LEVEL_TOLERANCE_DB = 0.05


class SoundCheck(ABC):
    """Compares the clips of one shard with the index."""

    def passes(self, clip: Clip, recording: RecordingInfo, sample: Sample) -> bool:
        """Tell whether the clip, which was cut from the source's `sample`, is the index's `recording`."""
        if clip.samples != recording.samples or clip.rate != recording.rate:
            return False
        if recording.xxh3 is None:  # Release 0.1.0 measured no levels.
            return self._has_same_bytes(sample) is not False
        levels = measure_levels(clip.wave)
        if levels["xxh3"] == recording.xxh3:
            return True
        for name in ("peak_db", "rms_db"):
            if abs(levels[name] - getattr(recording, name)) > _LEVEL_TOLERANCE_DB:
                return False
        return self._has_same_bytes(sample) is True

    @abstractmethod
    def _has_same_bytes(self, sample: Sample) -> bool | None:
        """Tell whether the sample's recordings are the files that the job read. None means it is unknown."""


class ShardSoundCheck(SoundCheck):
    """The check for a source that is a tar. `xxh3` is the hash of that tar in the shard's receipt."""

    def __init__(self, source: Source, xxh3: str | None, transfer: Transfer) -> None:
        self._source = source
        self._recorded_xxh3 = xxh3
        self._transfer = transfer
        self._repeated_keys: set[str | None] = set()

    def _has_same_bytes(self, sample: Sample) -> bool | None:
        if self._recorded_xxh3 is None or not can_reread(self._source):
            return None
        if self._present_xxh3 != self._recorded_xxh3:
            return False
        if sample.key in self._repeated_keys:  # The job may have kept another sample with this key.
            return None
        return True

    @cached_property
    def _present_xxh3(self) -> str | None:
        """Hash the whole tar, which takes a transfer of its own, and note the keys that it repeats."""
        for event in ShardReader(self._transfer, content=False, hashed=True)([self._source]):
            if isinstance(event, ShardAbort) and event.problem and event.final:
                raise TransferError(f"{self._source.shown}: {event.problem.detail}")
            if isinstance(event, Problem) and event.code in ("repeated_key", "repeated_member"):
                self._repeated_keys.add(event.key)
            if isinstance(event, ShardEnd):
                return event.xxh3
        return None


class CorpusSoundCheck(SoundCheck):
    """The check for a shard that was made of a corpus, which has recorded a hash of each row's files."""

    def __init__(self, folder_state: FolderState, shard_name: str) -> None:
        self._folder_state = folder_state
        self._shard_name = shard_name

    def _has_same_bytes(self, sample: Sample) -> bool | None:
        recorded_hash = self._hash_by_key.get(sample.key)
        if recorded_hash is None:
            return None
        data_by_field = {field: member.data for field, member in sample.members.items()}
        return hash_stored_sound(data_by_field) == recorded_hash

    @cached_property
    def _hash_by_key(self) -> dict[str, str | None]:
        rows_by_shard = dict(read_packed_rows(self._folder_state, [self._shard_name]))
        return {row.key: row.sound for row in rows_by_shard[self._shard_name]}
