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
from wdsproc.runtime.publishing import ask_handler
from wdsproc.runtime.settings import Handler
from wdsproc.samples.events import Event, Sample, ShardAbort, ShardBegin
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Source, Transfer
from wdsproc.tokenizing.job import Codecs, list_codecs
from wdsproc.tokenizing.pipeline import DECODING, encode_samples, run_stages
from wdsproc.tokenizing.vad import load_speech_finder

__all__ = ["clip_ids", "decode", "encode", "read_shards", "to_dicts"]

Stage = Callable[[Iterable[Any]], Iterable[Any]]


def read_shards(transfer: Transfer = Transfer()) -> Stage:
    """Return the stage that reads the shards of `{"url": ...}` items.

    It takes the place of webdataset's `tarfile_to_samples`, and misses no damage.
    """
    return partial(_read_shards, transfer=transfer)


def decode(selection: Selection = Selection()) -> Stage:
    """Return the stage that decodes recordings to mono, cuts them, and parses JSON and text.

    With `channels="each"`, the channels of `flac` come apart, as `ch0.flac`, `ch1.flac` and so on.
    The stage also leaves out the samples that the selection's limits or its `where` do not allow.
    """
    return partial(run_stages, names=DECODING, selection=selection, find_speech=load_speech_finder(selection))


def clip_ids(selection: Selection = Selection()) -> Stage:
    """Return the stage that adds `clip.npy`, which holds CLIP's ids for a sample's captions."""
    return partial(run_stages, names=("add_clip_ids",), selection=replace(selection, clip=True))


def encode(codecs: Codecs) -> Stage:
    """Return the stage that replaces each recording by its tokens.

    The models are loaded by this call, on the local device.
    """
    return partial(_encode, encoder=Encoder(list_codecs(codecs), check_weights=True))


def _reraise(error: Exception) -> bool:
    raise error


def to_dicts(handler: Handler = _reraise) -> Stage:
    """Return the stage that gives webdataset's dicts, with each key once a shard.

    A recording that has not been encoded is `(wave, rate)`, where `wave` is mono float32 `[samples]`.
    `handler` gets a DataError for each rejected sample and each fault of a shard or its transfer.
    """
    return partial(_to_dicts, handler=handler)


def _read_shards(shards: Iterable[dict[str, Any]], transfer: Transfer) -> Iterator[Event]:
    sources = (Source(shard["url"]) for shard in shards)
    return run_stages(sources, ("read_samples", "refuse_scattered"), transfer=transfer)


def _encode(events: Iterable[Event], encoder: Encoder) -> Iterator[Event]:
    fitting = run_stages(events, ("reject_unfit",), encoder=encoder)
    return encode_samples(fitting, encoder)


def _to_dicts(events: Iterable[Event], handler: Handler) -> Iterator[dict[str, Any]]:
    """Yield a dict for each sample. A retried transfer starts its shard anew, but gives no sample twice."""
    source = Source("")
    yielded_keys: set[str] = set()
    is_retry = False
    for event in events:
        if not ask_handler(handler, event, source):
            return
        if isinstance(event, ShardBegin):
            source = event.source
            if not is_retry:
                yielded_keys = set()
        elif isinstance(event, Problem) and event.code in CAUTION:
            notice(f"{source.shown}: {event}")
        elif isinstance(event, Sample) and event.key not in yielded_keys:
            yielded_keys.add(event.key)
            raw_members = {field: member.data for field, member in event.members.items()}
            waves = {
                field: (clip.wave, clip.rate) for field, clip in event.clips.items() if clip.wave is not None
            }
            yield {
                "__key__": event.key,
                "__url__": source.shown,
                **raw_members,
                **event.parsed,
                **waves,
                # A view would keep its whole window, which from a GPU lies in pinned memory.
                **{field: array.copy() for field, array in event.arrays.items()},
            }
        is_retry = isinstance(event, ShardAbort) and not event.final
