"""The way of a sample: the one list of stages, of which `tokenize` runs all, and others run some."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import webdataset as wds

from wdsproc.audio.cutting import FindSpeech, cut_recordings
from wdsproc.audio.decoding import decode_members, filter_by_length
from wdsproc.codecs.encoder import Encoder, require_fit
from wdsproc.core.errors import DataError
from wdsproc.core.problems import Problem
from wdsproc.corpus.side import join_table
from wdsproc.folder.streams import token_field
from wdsproc.runtime.driver import ReadingStage
from wdsproc.runtime.publishing import Publisher
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.usage import DeviceMeter, WorkerClock
from wdsproc.runtime.windows import claimed, hand_out_tokens, in_bursts, join_waves, windows, with_drafts
from wdsproc.runtime.workers import Pipeline, in_workers
from wdsproc.samples.captions import add_captions
from wdsproc.samples.choosing import choose_by_metadata, measure_and_choose
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin, ShardEnd, each_sample
from wdsproc.samples.grouping import first_copies
from wdsproc.samples.pieces import listed_pieces
from wdsproc.samples.reading import ShardReader
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Transfer
from wdsproc.tokenizing.lanes import encode_windows

READING = ("scan_and_group", "listed_pieces", "join")
"""The stages that give each sample its whole JSON."""
DECODING = ("listed_pieces", "choose", "cut", "decode", "filter", "measure")


def pipeline(
    selection: Selection = Selection(),
    transfer: Transfer = Transfer(),
    encoder: Encoder | None = None,
    workers: int = 0,
    share: RankShare | None = None,
    publisher: Publisher | None = None,
    table: Path | None = None,
    find_speech: FindSpeech | None = None,
    reader: ReadingStage | None = None,
    meter: DeviceMeter | None = None,
) -> Pipeline:
    """`Pipeline.only` picks stages by name, and only those need their arguments.

    A corpus has a `reader` of its own, and goes the same way from there.
    """
    seconds, start_short = (encoder.window_seconds, encoder.starts_short) if encoder else (0, False)
    encoding = encoder if publisher is None or publisher.needs_tokens else None
    streams = [info.name for info in encoding.infos] if encoding else []
    clock = WorkerClock()
    return Pipeline(
        # In each loader worker:
        shard_list=share and share.shard_list(),
        split_by_node=wds.split_by_node,
        unfinished=share and share.unfinished,
        split_by_worker=wds.split_by_worker,
        help_others=share and share.then_others,
        scan_and_group=reader or ShardReader(transfer),
        time_reading=clock.time_reading,
        refuse_scattered=refuse_scattered,
        listed_pieces=partial(listed_pieces, selection=selection),
        join=partial(join_table, selection=selection, transfer=transfer, shared=table),
        choose=partial(choose_by_metadata, selection=selection),
        read_in_bursts=in_bursts,
        cut=partial(cut_recordings, selection=selection, find_speech=find_speech),
        decode=partial(decode_members, selection=selection),
        filter=partial(filter_by_length, selection=selection),
        measure=partial(measure_and_choose, selection=selection),
        decode_in_bursts=in_bursts,
        fit=encoder and partial(fit_for, encoder=encoder),
        clip=partial(add_captions, selection=selection),
        first_copies=first_copies,
        windows=partial(windows, seconds=seconds, start_short=start_short and share is not None),
        join_waves=join_waves,
        drafts=partial(with_drafts, streams=streams),
        time_windows=clock.stamp,
        # In the rank's own process:
        receive=partial(in_workers, workers=workers),
        claim=share and partial(claimed, share=share),
        encode=encoding and partial(encode_windows, encoder=encoding, meter=meter or DeviceMeter()),
        write=publisher,
    )


def some_stages(items: Iterable[Any], names: Sequence[str], **arguments: Any) -> Iterator[Any]:
    """Those stages as one."""
    return iter(pipeline(**arguments).only(items, *names))


def with_tokens(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    """Encode in this process, and give each sample its tokens in place of its sound."""
    encoded = some_stages(events, ("windows", "join_waves", "encode"), encoder=encoder)
    return hand_out_tokens(encoded, [info.name for info in encoder.infos])


def refuse_scattered(events: Iterable[Event]) -> Iterator[Event]:
    """Samples that went by before this shows may be halves, so none of the shard may be published."""
    found: Problem | None = None
    for event in events:
        if isinstance(event, ShardBegin):
            found = None
        elif isinstance(event, Problem) and event.code == "scattered_sample" and not found:
            detail = f"{event.detail}; regroup the shard with `wdsproc repair`"
            found = Problem(event.code, detail, event.key, event.offset)
        if found and isinstance(event, ShardEnd):
            yield ShardAbort(found)
        elif not found or isinstance(event, ShardAbort):
            yield event


def fit_for(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    """Reject the samples that a codec cannot take, or whose tokens would have no name of their own."""

    def change(sample: Sample) -> None:
        taken = set(sample.members)
        for info in encoder.infos:
            for field, clip in sample.clips.items():
                require_fit(info, clip, field)
                if (name := token_field(field, info.name)) in taken:
                    raise DataError("field_clash", f"{field} would be written as {name}, which is taken")
                taken.add(name)
        for field, member in sample.members.items():
            member.name = f"{sample.key}.{field}"

    return each_sample(events, change)
