"""Gathering the report's facts from an output folder, one shard at a time, so that memory stays small."""

import heapq
import math
import random
from functools import cache
from typing import NamedTuple

from wdsproc.core.errors import DataError, TransferError
from wdsproc.folder.filtering import find_repeated_sounds
from wdsproc.folder.state import FolderState
from wdsproc.folder.stored_samples import StoredSample
from wdsproc.folder.stored_shards import IndexRow, RecordingInfo
from wdsproc.inspecting.page.facts import (
    CLIPPED_SHARE,
    MAX_NAMED,
    SILENT_DB,
    Example,
    Facts,
    RankedCaption,
    Tally,
)
from wdsproc.samples.captions import (
    CLIP_FIELD,
    END_TOKEN,
    find_captions,
    find_recording_captions,
    main_caption,
    make_clip_ids,
    recording_name,
)
from wdsproc.samples.channels import parse_channel_field
from wdsproc.samples.choosing import chars_per_second
from wdsproc.samples.metadata import SPEAKER, get_nonblank_value

# The page totals the hours by these labels. The first key that a sample's metadata has gives its label.
_LABEL_KEYS_BY_TITLE = {"Speaker": (SPEAKER,), "Language": ("language", "lang", "locale")}
_MAX_LABEL_LENGTH = 60
_MAX_CAPTION_LENGTH = 300
_MAX_DB_BELOW_FULL_SCALE = 100
_MAX_HEAP_ENTRIES = MAX_NAMED // 2  # The two heaps share one list on the page.


class _Repeat(NamedTuple):
    """A sample that has the same sound as its original. A number is a sample's place in its shard.

    Repeats sort by these fields, so those across splits come first.
    """

    is_within_split: bool
    shard: str
    number: int
    original_shard: str
    original_number: int


def gather_facts(folder_state: FolderState, max_shards: int, seed: int) -> Facts:
    """Read the index of every finished shard, and the tars of at most `max_shards`, drawn at random."""
    facts = Facts()
    for name in folder_state.planned:
        damage = folder_state.find_damage(name, missing_too=False)
        if damage:
            facts.unreadable[name] = damage
    for name, rows in folder_state.read_indexes(folder_state.finished, IndexRow):
        facts.splits[folder_state.split_of(name)] += len(rows)
        for row in rows:
            _add_index_row(facts, name, row, folder_state.recipe.channels_apart)
    _add_repeats(facts, folder_state)
    _add_left_out(facts, folder_state)

    filled_names = [name for name, receipt in folder_state.finished.items() if receipt.counts.written]
    drawn_names = set(random.Random(seed).sample(filled_names, min(len(filled_names), max_shards)))
    for name in filled_names:
        if name in drawn_names:
            _add_tar(facts, folder_state, name)
    return facts


def _find_recordings(row: IndexRow, channels_apart: bool) -> dict[str, RecordingInfo]:
    """Return the shape of each of a sample's recordings by field, with its channels put together again."""
    if not channels_apart:
        return row.source
    recordings: dict[str, RecordingInfo] = {}
    for field, channel in row.source.items():
        audio_field = parse_channel_field(field).audio_field
        if audio_field not in recordings:
            recordings[audio_field] = RecordingInfo(samples=channel.samples, rate=channel.rate, channels=0)
        recordings[audio_field].channels += 1
    return recordings


def _add_index_row(facts: Facts, shard: str, row: IndexRow, channels_apart: bool) -> None:
    """Count the lengths, rates, channels and levels of one sample's recordings."""
    for recording in _find_recordings(row, channels_apart).values():
        facts.seconds[round(recording.samples / recording.rate, 2)] += 1
        facts.rates[recording.rate] += 1
        facts.channels[recording.channels] += 1
    lowest_db = math.inf
    highest_clipped_share = 0.0
    for recording in row.source.values():
        if recording.rms_db is not None:  # Only `tokenize` notes levels.
            db_below_full_scale = max(round(-recording.rms_db), 0)
            facts.levels[min(db_below_full_scale, _MAX_DB_BELOW_FULL_SCALE)] += 1
            lowest_db = min(lowest_db, recording.rms_db)
            highest_clipped_share = max(highest_clipped_share, recording.clipped or 0)
    if lowest_db <= SILENT_DB:
        facts.silent.add(shard, row.key, f"{lowest_db:g} dB")
    if highest_clipped_share > CLIPPED_SHARE:
        facts.clipped.add(shard, row.key, f"{highest_clipped_share:.1%} of its samples")
    if row.frames:
        facts.frames[max(row.frames.values())] += 1
        facts.token_fields.update(row.frames)


def _add_repeats(facts: Facts, folder_state: FolderState) -> None:
    """Count the samples that have the same sound as another, and name first those that cross splits."""
    split_of = cache(folder_state.split_of)
    repeats = []
    for shard, shard_repeats in find_repeated_sounds(folder_state).items():
        for number, original_shard, original_number in shard_repeats:
            repeat = _Repeat(
                is_within_split=split_of(shard) == split_of(original_shard),
                shard=shard,
                number=number,
                original_shard=original_shard,
                original_number=original_number,
            )
            repeats.append(repeat)

    # Only the repeats that the page names need their keys looked up.
    named_repeats = heapq.nsmallest(MAX_NAMED, repeats)
    shards = {repeat.shard for repeat in named_repeats} | {repeat.original_shard for repeat in named_repeats}
    keys_by_shard = {}
    for name, rows in folder_state.read_indexes(sorted(shards), IndexRow):
        keys_by_shard[name] = [row.key for row in rows]
    examples = []
    for repeat in named_repeats:
        key = keys_by_shard[repeat.shard][repeat.number]
        original_key = keys_by_shard[repeat.original_shard][repeat.original_number]
        examples.append(Example(repeat.shard, key, f"{original_key} in {repeat.original_shard}"))
    facts.repeated = Tally(len(repeats), examples)
    facts.repeats_across_splits = sum(1 for repeat in repeats if not repeat.is_within_split)


def _add_left_out(facts: Facts, folder_state: FolderState) -> None:
    """Count the rejected and filtered samples, from the receipts of the shards that have any."""
    finished = folder_state.finished
    names = [name for name, receipt in finished.items() if receipt.counts.read != receipt.counts.written]
    for name, receipt in folder_state.read_whole_receipts(names):
        for problem in receipt.problems:
            if problem.outcome:
                facts.left_out[problem.outcome, problem.code].add(name, problem.key or "", problem.detail)


def _add_tar(facts: Facts, folder_state: FolderState, shard: str) -> None:
    """Count the content of every sample in a shard's tar, or note why the shard is unreadable."""
    try:
        rows = dict(folder_state.read_indexes([shard], IndexRow))[shard]
        for row, sample in zip(rows, folder_state.read_samples(shard), strict=False):
            _add_sample(facts, folder_state, shard, sample=sample, row=row)
        facts.shards_read += 1
    except (DataError, TransferError) as error:
        facts.unreadable[shard] = str(error)


def _add_sample(
    facts: Facts, folder_state: FolderState, shard: str, sample: StoredSample, row: IndexRow
) -> None:
    """Count one stored sample's codes, captions, speaker and language."""
    for token_field in sorted(facts.token_fields.intersection(sample.members)):
        stream = folder_state.axes.describe_stream(token_field, is_codes=True)
        array = stream.array(sample)
        if array.dtype.kind in "iu" and array.ndim in (1, 2):
            # The recordings of a sample share a codec's codebooks. Streams of no known codec stay apart.
            stream_name = stream.kind if stream.recipe else token_field.removesuffix(".npy")
            facts.code_counts[stream_name].add(stream.by_frame(sample).T)

    caption_fields = folder_state.recipe.caption_fields
    documents = sample.documents(caption_fields)
    captions = find_captions(documents, caption_fields)
    facts.samples_read += 1
    facts.captions += len(captions)
    if not captions:
        facts.uncaptioned_samples += 1

    recordings = _find_recordings(row, folder_state.recipe.channels_apart)
    durations = [recording.samples / recording.rate for recording in recordings.values()]
    metadata = sample.metadata()
    if durations:
        for title, keys in _LABEL_KEYS_BY_TITLE.items():
            for key in keys:
                value = get_nonblank_value(metadata, key)
                if value is not None:
                    label = str(value)[:_MAX_LABEL_LENGTH]
                    facts.seconds_by_label[title][label] += sum(durations)  # type: ignore[assignment]
                    break

    if captions and len(durations) == 1:
        (audio_field,) = recordings
        caption = main_caption(
            find_recording_captions(documents, caption_fields, recording_name(audio_field))
        )
        speed = chars_per_second(caption, durations[0])
        facts.speeds[speed] += 1
        for heap, score in ((facts.slowest, -speed), (facts.fastest, speed)):
            entry = RankedCaption(score, shard, sample.key, caption[:_MAX_CAPTION_LENGTH])
            if len(heap) < _MAX_HEAP_ENTRIES:
                heapq.heappush(heap, entry)
            else:
                heapq.heappushpop(heap, entry)

    # A full row of CLIP ids can also be a caption that just fits, so only tokenizing again can tell.
    if folder_state.recipe.clip and END_TOKEN in sample.array(CLIP_FIELD)[:, -1]:
        _, cut_captions = make_clip_ids(captions)
        for caption in cut_captions:
            facts.cut_captions.add(shard, sample.key, caption)
