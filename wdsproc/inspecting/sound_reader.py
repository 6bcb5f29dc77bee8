"""Reading the sound of a folder's samples, from wherever it is.

The folder is from         The sound is in       The index says
tokenize                   the source            where each clip lies, and what it must be
tokenize --keep-audio      the folder's tars     the same
pack or repair             the folder's tars     nothing, as nothing was decoded; the JSON lists any pieces
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from wdsproc.audio.cutting import cut_recordings
from wdsproc.audio.decoding import read_member
from wdsproc.core.errors import DataError, UsageError
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.inspecting.sound_catalog import SourceRecording
from wdsproc.runtime.tokenized_sound import TokenizedSound, read_folder_samples
from wdsproc.samples import fields
from wdsproc.samples.captions import recording_name
from wdsproc.samples.channels import parse_channel_field
from wdsproc.samples.events import Clip, DroppedSample, Sample
from wdsproc.samples.pieces import attach_listed_pieces
from wdsproc.samples.selection import Selection
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import Transfer

_SOURCES_ADVICE = "if the source has moved, or you have a copy of it as it was, name it with sources="


class SoundReader:
    """Reads one clip for each sample. `field` and `channel` choose it where a sample has several."""

    def __init__(
        self,
        folder_state: FolderState,
        field: str | None,
        channel: int | None,
        moved_sources: Shards | None,
        transfer: Transfer,
    ) -> None:
        self._folder_state = folder_state
        self._field = field
        self._channel = channel
        recipe = folder_state.recipe
        if channel is not None and not recipe.channels_apart:
            raise UsageError(f"{folder_state.url} was not made with --channels each: leave out channel=")
        self._tokenized = None
        if recipe.job == "tokenize":
            self._tokenized = TokenizedSound(folder_state, moved_sources, transfer, advice=_SOURCES_ADVICE)

    def require_choice(self, key_by_fields: Mapping[tuple[str, ...], str]) -> None:
        """Raise UsageError now, and not hours into a loop, if a sample has no one wanted recording.

        `key_by_fields` has a sample for each set of audio fields in the indexes. Only `tokenize` notes those.
        """
        if self._tokenized:
            for audio_fields, key in key_by_fields.items():
                self._choose_field(key, audio_fields)

    def prepare(self, shard_names: Sequence[str]) -> None:
        """Do the work for these shards that all of a loader's workers can share."""
        if self._tokenized:
            self._tokenized.prepare(shard_names)

    def read_shard(self, name: str, recordings: Sequence[SourceRecording]) -> Iterator[tuple[str, Clip]]:
        """Yield the key and the clip of each sample of these recordings, which are all in one shard."""
        if not self._tokenized:
            return self._read_packed(name, recordings)
        rows = {row.key: self._keep_one_recording(row) for recording in recordings for row in recording.rows}
        return self._tokenized.read_shard(name, rows)

    def _read_packed(self, name: str, recordings: Sequence[SourceRecording]) -> Iterator[tuple[str, Clip]]:
        """Decode the recordings that `pack` or `repair` has stored, and cut them as `tokenize` would."""
        planned_keys = {recording.rows[0].key: recording.keys for recording in recordings}
        for sample in read_folder_samples(self._folder_state, name, keys=set(planned_keys)):
            field = self._choose_field(sample.key, fields.find_audio_fields(sample.members))
            try:
                yield from _cut_packed_sample(sample, field, planned_keys[sample.key])
            except DataError as error:
                raise DataError(
                    error.code, f"{self._folder_state.shard(name).url}: {error.detail}"
                ) from error

    def _keep_one_recording(self, row: IndexRow) -> IndexRow:
        field = self._choose_field(row.key, list(row.source))
        return structs.replace(row, source={field: row.source[field]})

    def _choose_field(self, key: str, audio_fields: Sequence[str]) -> str:
        """Return the one audio field of a sample that is wanted, or raise UsageError."""
        sample = f"{key} in {self._folder_state.url}"
        if not audio_fields:
            raise UsageError(f"{sample} has no recording: read the folder that `tokenize` wrote")
        matches = list(filter(self._is_wanted, audio_fields))
        if len(matches) != 1:
            options = "field="
            if self._folder_state.recipe.channels_apart:
                options = "channel=, and its recording with field= if there are several"
            raise UsageError(f"{sample} has {', '.join(audio_fields)}: choose one of those with {options}")
        return matches[0]

    def _is_wanted(self, audio_field: str) -> bool:
        """Tell whether an audio field fits the user's choice. `en` is short for `en.flac`."""
        if self._folder_state.recipe.channels_apart:
            channel_of = parse_channel_field(audio_field)
            if self._channel not in (None, channel_of.channel):
                return False
            audio_field = channel_of.audio_field
        if self._field is None:
            return True
        return self._field.lower() in (audio_field.lower(), recording_name(audio_field).lower())


def _cut_packed_sample(sample: Sample, field: str, planned_keys: list[str]) -> Iterator[tuple[str, Clip]]:
    """Yield the key and clip of each piece that a sample's JSON lists, or else of the whole recording."""
    selection = Selection(audio_fields=(field,))
    (listed,) = attach_listed_pieces([sample], selection)
    if isinstance(listed, DroppedSample):
        raise DataError(listed.problem.code, listed.problem.detail)
    keys = [piece.key for piece in sample.pieces] or [sample.key]
    if sorted(keys) != sorted(planned_keys):
        detail = (
            f"{sample.key} lists pieces that the folder has not counted: tokenize it, and read the result"
        )
        raise DataError("count_mismatch", detail)

    if not sample.pieces:
        read_member(sample, field, as_audio=True)
        yield sample.key, sample.clips[field]
        return
    for event in cut_recordings([sample], selection):
        if isinstance(event, DroppedSample):
            raise DataError(event.problem.code, f"{event.problem.key}: {event.problem.detail}")
        if isinstance(event, Sample):
            yield event.key, event.clips[field]
