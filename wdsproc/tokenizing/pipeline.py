"""The way of a sample from a source to a shard of tokens.

`build_pipeline` is the one list of stages. `tokenize` runs all of them, and others pick some by name.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import webdataset as wds

from wdsproc.audio.cutting import FindSpeech, cut_recordings
from wdsproc.audio.decoding import decode_members, filter_by_length
from wdsproc.codecs.encoder import Encoder, require_valid_length
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.corpus.side_tables.joining import join_table
from wdsproc.folder.streams import token_field
from wdsproc.runtime.driver import ReadingStage
from wdsproc.runtime.publishing import Publisher
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.table_lookups import note_lookups
from wdsproc.runtime.usage import DeviceMeter, WorkerClock
from wdsproc.runtime.windows import (
    claim_shards,
    cut_windows,
    hand_out_tokens,
    join_waves,
    make_drafts,
    run_in_bursts,
)
from wdsproc.runtime.workers import Pipeline, run_in_workers
from wdsproc.samples.captions import add_captions
from wdsproc.samples.choosing import choose_by_metadata, measure_and_choose
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin, ShardEnd, apply_to_samples
from wdsproc.samples.grouping import drop_repeated_keys
from wdsproc.samples.pieces import attach_listed_pieces
from wdsproc.samples.reading import ShardReader
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Transfer
from wdsproc.tokenizing.keeping import ENCODING_REDO_VALUES, keep_stored_tokens
from wdsproc.tokenizing.lanes import encode_windows

READING = ("read_samples", "find_listed_pieces", "join_side_table")
"""The stages that give each sample its whole JSON."""
DECODING = (
    "find_listed_pieces",
    "choose_by_metadata",
    "cut_recordings",
    "decode",
    "filter_by_length",
    "measure_and_choose",
)
"""The stages that turn a sample's members into clips, and leave out the samples that are not wanted."""


def build_pipeline(
    *,
    selection: Selection = Selection(),
    transfer: Transfer = Transfer(),
    share: RankShare | None = None,
    reader: ReadingStage | None = None,
    table: Path | None = None,
    find_speech: FindSpeech | None = None,
    workers: int = 0,
    encoder: Encoder | None = None,
    meter: DeviceMeter | None = None,
    publisher: Publisher | None = None,
) -> Pipeline:
    """Return the whole main job as a pipeline. Each stage is a generator over the items of the one before.

    A caller that picks stages with `Pipeline.select` gives only the arguments that those stages need.
    A corpus has a `reader` of its own, and goes the same way as shards from there. `table` is the side table
    that all sources share, if there is one.
    """
    window_seconds = encoder.window_seconds if encoder else 0
    start_short = encoder is not None and share is not None and encoder.starts_short
    # A dry run takes the same samples through the same windows, but does not encode them.
    is_dry_run = publisher is not None and not publisher.needs_tokens
    encode = None
    streams = []
    if encoder and not is_dry_run:
        encode = partial(encode_windows, encoder=encoder, meter=meter or DeviceMeter())
        streams = [info.name for info in encoder.infos]
    keep_tokens = None
    if encoder and publisher and not is_dry_run and publisher.settings.redo not in ENCODING_REDO_VALUES:
        keep_tokens = partial(keep_stored_tokens, guard=publisher.guard, infos=encoder.infos)
    clock = WorkerClock()

    return Pipeline(
        # Each loader worker chooses its sources.
        list_shards=share.make_shard_list() if share else None,
        split_by_node=wds.split_by_node,
        skip_finished=share.skip_finished if share else None,
        split_by_worker=wds.split_by_worker,
        help_other_ranks=share.help_other_ranks if share else None,
        # The worker reads each source as events: its begin, its samples and problems, and its end.
        read_samples=reader or ShardReader(transfer),
        time_reading=clock.time_reading,
        refuse_scattered=refuse_scattered,
        find_listed_pieces=partial(attach_listed_pieces, selection=selection),
        note_lookups=partial(note_lookups, table=table) if table and not is_dry_run else None,
        join_side_table=partial(join_table, selection=selection, transfer=transfer, shared=table),
        choose_by_metadata=partial(choose_by_metadata, selection=selection),
        read_in_bursts=run_in_bursts,
        # The worker decodes the recordings to clips, and leaves out the samples that are not wanted.
        cut_recordings=partial(cut_recordings, selection=selection, find_speech=find_speech),
        decode=partial(decode_members, selection=selection),
        filter_by_length=partial(filter_by_length, selection=selection),
        measure_and_choose=partial(measure_and_choose, selection=selection),
        decode_in_bursts=run_in_bursts,
        reject_unfit=partial(reject_unfit, encoder=encoder) if encoder else None,
        add_clip_ids=partial(add_captions, selection=selection),
        drop_repeated_keys=drop_repeated_keys,
        # In a shard that is made again, a clip whose tokens are stored already will not go to the codecs.
        keep_stored_tokens=keep_tokens,
        # The worker packs the samples into windows, each one array of sound and one draft of the output.
        cut_windows=partial(cut_windows, seconds=window_seconds, start_short=start_short),
        join_waves=join_waves,
        make_drafts=partial(make_drafts, streams=streams),
        time_windows=clock.time_windows,
        # The rank's own process takes the windows of all its workers, encodes them, and writes the shards.
        receive=partial(run_in_workers, workers=workers),
        claim_shards=partial(claim_shards, share=share) if share else None,
        encode=encode,
        publish=publisher,
    )


def run_stages(items: Iterable[Any], names: Sequence[str], **arguments: Any) -> Iterator[Any]:
    """Take the items through just the named stages. The `arguments` are those of `build_pipeline`."""
    return iter(build_pipeline(**arguments).select(items, names))


def encode_samples(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    """Encode in this process, and give each sample its tokens in place of its sound."""
    windows = run_stages(events, ("cut_windows", "join_waves", "encode"), encoder=encoder)
    return hand_out_tokens(windows, [info.name for info in encoder.infos])


def refuse_scattered(events: Iterable[Event]) -> Iterator[Event]:
    """Abort a shard in which a sample's members lie apart.

    The samples that went by before this shows may be halves, so nothing of the shard may be published.
    """
    failure: Problem | None = None
    for event in events:
        if isinstance(event, ShardBegin):
            failure = None
        elif isinstance(event, Problem) and event.code == "scattered_sample" and not failure:
            detail = f"{event.detail}; regroup the shard with `wdsproc repair`"
            failure = Problem(event.code, detail, key=event.key, offset=event.offset)
        if not failure or isinstance(event, ShardAbort):
            yield event
        elif isinstance(event, ShardEnd):
            yield ShardAbort(failure)


def reject_unfit(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    """Reject the samples that a codec cannot take, or whose tokens would have no field of their own.

    The members of the other samples get the names that they will have in the output.
    """

    def check_sample(sample: Sample) -> None:
        taken_fields = set(sample.members)
        for info in encoder.infos:
            for field, clip in sample.clips.items():
                require_valid_length(info, clip, field)
                new_field = token_field(field, info.name)
                if new_field in taken_fields:
                    raise DataError("field_clash", f"{field} would be written as {new_field}, which is taken")
                taken_fields.add(new_field)
        for field, member in sample.members.items():
            member.name = f"{sample.key}.{field}"

    return apply_to_samples(events, check_sample)
