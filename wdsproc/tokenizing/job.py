"""The main job: a corpus, or shards of audio, to shards of tokens."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from wdsproc.codecs import devices
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.registry import find_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.ranks import find_rank
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.side_preview import preview_join
from wdsproc.corpus.side_table import SideTable, shared_table
from wdsproc.corpus.telling import find_corpus
from wdsproc.folder.joins import recorded_table
from wdsproc.folder.output import OutputFolder
from wdsproc.folder.recipe import Recipe, StreamRecipe
from wdsproc.folder.summary import Summary
from wdsproc.runtime.driver import Announce, FolderJob
from wdsproc.runtime.publishing import Publisher
from wdsproc.runtime.sealed_job import open_corpus_job
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.shard_job import ShardJob
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import open_team
from wdsproc.runtime.usage import DeviceMeter
from wdsproc.runtime.workers import Pipeline
from wdsproc.samples.captions import clip_tokenizer
from wdsproc.samples.selection import Selection
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import TAR_SUFFIX, Source
from wdsproc.tokenizing.capacity import workers_for_gpu
from wdsproc.tokenizing.conditions import check_outcome, find_fields_first
from wdsproc.tokenizing.pipeline import pipeline
from wdsproc.tokenizing.unused import unused_rows
from wdsproc.tokenizing.vad import finder_for

Codecs = str | CodecSettings | Sequence[str | CodecSettings]


def tokenize(
    shards: Shards,
    out: str | os.PathLike[str],
    codecs: Codecs = CodecSettings(),
    *,
    selection: Selection = Selection(),
    run: RunSettings = RunSettings(),
    announce: Announce | None = None,
    metadata: Shards | None = None,
    corpus: CorpusSettings = CorpusSettings(),
    split: str | None = None,
) -> Summary:
    """Write one shard of tokens for each input shard that `out` does not hold yet.

    In place of shards, it takes any source that `pack` takes, and reads it as `corpus` says.
    `split` chooses one split of the input, or names all of it.
    `metadata` names one table for all shards, or one for each, in any form that `shards` takes.
    Bad data and failed transfers are in the summary and the receipts; a wrong call raises UsageError.
    Under torchrun every rank returns the whole job's summary, and only the leader calls `announce`.
    """
    settings = codec_list(codecs)
    with open_team(find_rank(run.rank, run.world_size)) as team, ExitStack() as stack:
        path = team.share(lambda: _corpus_to_read(shards, out, corpus, run))
        job: FolderJob
        if path is None:
            job = ShardJob(shards, out, run, team, tables=metadata, split=split)
        else:
            origin = CorpusSource(path, path, corpus, run.root, split, selection.encoding)
            needs_rows = selection.where is not None  # to look for its fields
            job = stack.enter_context(open_corpus_job(origin, out, run, team, metadata, needs_rows))
        encoder = Encoder(settings)
        if selection.clip:
            clip_tokenizer()  # before the fork, so that the workers share it
        if silero := finder_for(selection, encoder.device):
            stack.callback(silero.close)
        pairs = zip(encoder.infos, settings, strict=True)
        recipe = Recipe.for_tokens(
            selection,
            {info.name: StreamRecipe.of(info, each) for info, each in pairs},
            cut=silero and {"method": selection.cut, "weights_sha256": silero.sha256},
            metadata=metadata is not None,
            **(_corpus_recipe(corpus) if path else {}),
        )
        most = _workers(encoder) if run.workers is None else run.workers

        job.meter = DeviceMeter(workers=most)

        @cache
        def table() -> Path | None:
            first = job.sources[0]
            return (
                stack.enter_context(shared_table(first, selection, run.transfer)) if job.one_table else None
            )

        def work(share: RankShare, publisher: Publisher) -> Pipeline:
            workers = min(most, len(share.expected()))
            reader = job.reader(share.wanted)
            return pipeline(
                selection,
                run.transfer,
                encoder,
                workers,
                share,
                publisher,
                table(),
                silero,
                reader,
                job.meter,
            )

        def preview(todo: Sequence[Source]) -> None:
            path = table() if todo and isinstance(job, ShardJob) else None
            if path:
                preview_join(SideTable.open(path), job.sources, todo, run.transfer)

        def conclude(summary: Summary) -> None:
            if not run.dry_run:
                check_outcome(job.folder, job.folder_state, selection)
            if announce:
                announce(summary)

        if selection.where is not None:
            team.share(lambda: find_fields_first(job, selection, table))
        joined = recorded_table(job.sources[0], job.one_table)
        notes = partial(unused_rows, table=table) if job.one_table else None
        return job.run(recipe, work, conclude, notes, preview, table=joined, **_facts(encoder))


def _corpus_to_read(
    shards: Shards, out: str | os.PathLike[str], settings: CorpusSettings, run: RunSettings
) -> str | None:
    """Return the path of the corpus, or None for shards. A folder that was begun from shards stays so."""
    path = find_corpus(shards, settings, run.transfer)
    if path and TAR_SUFFIX.search(path) and settings == CorpusSettings():
        stored = OutputFolder(out, run.transfer).read_state().recipe
        if stored.job and stored.shard is None:
            return None
    return path


def _corpus_recipe(settings: CorpusSettings) -> dict[str, Any]:
    return {"shard": asdict(settings.shard_size), "drop_columns": sorted(settings.drop_columns)}


def codec_list(codecs: Codecs) -> list[CodecSettings]:
    if isinstance(codecs, str):
        codecs = codecs.split(",")
    given = [codecs] if isinstance(codecs, CodecSettings) else codecs
    settings = [CodecSettings(each) if isinstance(each, str) else each for each in given]
    for each in settings:
        find_codec(each.name)
    return settings


def _workers(encoder: Encoder) -> int:
    """One worker decodes for many cores of encoding."""
    if encoder.on_gpu:
        return workers_for_gpu(torch.cuda.device_count())
    return max(1, torch.get_num_threads() // 12)


def _facts(encoder: Encoder) -> dict[str, Any]:
    codecs = {}
    for info, each, kernels in zip(encoder.infos, encoder.settings, encoder.kernels(), strict=True):
        given: dict[str, Any] = asdict(each)
        given.update(weights=each.weights or find_codec(each.name).weights, kernels=kernels.name)
        if kernels.designs:
            given["designs"] = list(kernels.designs)
        for key in ("weights", "kmeans"):
            if given[key] and os.path.exists(given[key]):
                given[key] = os.path.abspath(given[key])
        codecs[info.name] = given
    return {
        "codecs": codecs,
        "engine": encoder.settings[0].engine,
        "device": devices.describe(encoder.device),
        "gpus_on_host": torch.cuda.device_count(),
        "threads": torch.get_num_threads(),
    }
