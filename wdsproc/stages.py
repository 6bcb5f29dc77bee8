"""The stages of `tokenize`, for a `DataPipeline` of your own.

    pipeline = wds.DataPipeline(
        wds.SimpleShardList("audio-{000..099}.tar"),
        wds.split_by_node,
        wds.split_by_worker,
        stages.read_shards(),
        stages.decode(),
        stages.clip_ids(),
        stages.encode("mimi"),
        stages.to_dicts(handler=wds.warn_and_continue),
    )

Between `read_shards` and `to_dicts` flow wdsproc's own events, whose types are not public.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from wdsproc.codecs.encoder import Encoder
from wdsproc.core.notices import notice
from wdsproc.core.problems import CAUTION, Problem
from wdsproc.runtime.publishing import consult
from wdsproc.runtime.settings import Handler
from wdsproc.samples.events import Event, Sample, ShardBegin
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Source, Transfer
from wdsproc.tokenizing.job import Codecs, codec_list
from wdsproc.tokenizing.pipeline import DECODING, some_stages, with_tokens
from wdsproc.tokenizing.vad import finder_for

__all__ = ["clip_ids", "decode", "encode", "read_shards", "to_dicts"]

Stage = Callable[[Iterable[Any]], Iterable[Any]]


def read_shards(transfer: Transfer = Transfer()) -> Stage:
    """In place of `tarfile_to_samples`: takes `{"url": ...}` items, and misses no damage."""
    return partial(_read, transfer=transfer)


def decode(selection: Selection = Selection()) -> Stage:
    """Decode the recordings to mono, cut them, parse JSON and text, and apply the limits and `where`."""
    return partial(some_stages, names=DECODING, selection=selection, find_speech=finder_for(selection))


def clip_ids(selection: Selection = Selection()) -> Stage:
    """Add `clip.npy`."""
    return partial(some_stages, names=("clip",), selection=replace(selection, clip=True))


def encode(codecs: Codecs) -> Stage:
    """Replace each recording by its tokens. The models are loaded now, on the local device."""
    return partial(_encode, encoder=Encoder(codec_list(codecs)))


def _reraise(error: Exception) -> bool:
    raise error


def to_dicts(handler: Handler = _reraise) -> Stage:
    """Give webdataset's dicts, each key once a shard. A recording is `(wave, rate)` until it is encoded.

    `handler` gets a DataError for each rejected sample and each fault of a shard or its transfer.
    """
    return partial(_to_dicts, handler=handler)


def _read(shards: Iterable[dict[str, Any]], transfer: Transfer) -> Iterator[Event]:
    sources = (Source(shard["url"]) for shard in shards)
    return some_stages(sources, ("scan_and_group", "refuse_scattered"), transfer=transfer)


def _encode(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    return with_tokens(some_stages(events, ("fit",), encoder=encoder), encoder)


def _to_dicts(events: Iterable[Event], handler: Handler) -> Iterator[dict[str, Any]]:
    source, retrying = Source(""), False
    given: set[str] = set()
    for event in events:
        if not consult(handler, event, source):
            return
        if isinstance(event, ShardBegin):
            source, given = event.source, given if retrying else set()
        elif isinstance(event, Problem) and event.code in CAUTION:
            notice(f"{source.shown}: {event}")
        elif isinstance(event, Sample) and event.key not in given:
            given.add(event.key)
            raw = {field: member.data for field, member in event.members.items()}
            waves = {field: (c.wave, c.rate) for field, c in event.clips.items() if c.wave is not None}
            yield {
                "__key__": event.key,
                "__url__": source.shown,
                **raw,
                **event.parsed,
                **waves,
                # A view would keep its whole window, which from a GPU lies in pinned memory.
                **{field: array.copy() for field, array in event.arrays.items()},
            }
        retrying = not getattr(event, "final", True)
