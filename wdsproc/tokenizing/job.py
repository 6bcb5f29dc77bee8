"""The main job: a corpus, or shards of audio, to shards of tokens.

This module sets the job up. Its stages are in `pipeline.py`, and the steps of its run in `runtime/driver.py`.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from wdsproc.codecs import devices
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.registry import find_codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.ranks import find_rank
from wdsproc.corpus.detection import find_corpus
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.side_tables.preview import preview_join
from wdsproc.corpus.side_tables.table import SideTable, share_table
from wdsproc.corpus.source import CorpusSource
from wdsproc.folder.joins import name_side_table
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
from wdsproc.samples.captions import get_clip_tokenizer
from wdsproc.samples.selection import Selection
from wdsproc.storage.lists import Shards
from wdsproc.storage.sources import TAR_SUFFIX, Source
from wdsproc.tokenizing.capacity import workers_for_gpu
from wdsproc.tokenizing.conditions import check_condition_after, check_condition_before
from wdsproc.tokenizing.failed_engines import refuse_tokens_of_failed_engines
from wdsproc.tokenizing.pipeline import build_pipeline
from wdsproc.tokenizing.unused import note_unused_rows
from wdsproc.tokenizing.vad import Silero, load_speech_finder

Codecs = str | CodecSettings | Sequence[str | CodecSettings]
_ENCODING_CORES_PER_WORKER = 12


class _InputKind(Struct, frozen=True):
    """What the leader has found the input to be: the corpus at `corpus_path`, or shards if that is None."""

    corpus_path: str | None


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

    In place of shards, `shards` may be any source that `pack` takes, which is read as `corpus` says.
    `split` chooses one split of the input, or names all of it.
    `metadata` names one table for all shards, or one for each, in any form that `shards` takes.

    Bad data and failed transfers are in the summary and the receipts. A wrong call raises UsageError.
    Under torchrun every rank returns the whole job's summary, and only the leader calls `announce`.
    """
    codec_settings = list_codecs(codecs)
    with open_team(find_rank(run.rank, run.world_size)) as team, ExitStack() as stack:
        # The input comes first, so that a wrong call fails before any model is loaded.
        corpus_path = team.share(lambda: _find_input_kind(shards, out, corpus, run), _InputKind).corpus_path
        job: FolderJob
        if corpus_path is None:
            job = ShardJob(shards, out, run, team, tables=metadata, split=split)
        else:
            source = CorpusSource(
                path=corpus_path,
                given_path=corpus_path,
                settings=corpus,
                root=run.root,
                split=split,
                encoding=selection.encoding,
            )
            needs_rows = selection.where is not None  # The rows show whether the condition's fields exist.
            opened_job = open_corpus_job(source, out, run, team, table=metadata, needs_rows=needs_rows)
            job = stack.enter_context(opened_job)

        encoder = Encoder(codec_settings, try_plugins=False, check_weights=True)
        team.check_on_leader(lambda: _try_plugins_once(encoder, job))
        team.check_on_leader(lambda: refuse_tokens_of_failed_engines(job, encoder))
        if selection.clip:
            get_clip_tokenizer()  # It is loaded before the fork, so that the workers share it.
        speech_finder = load_speech_finder(selection, encoder.device)
        if speech_finder:
            stack.callback(speech_finder.close)

        recipe = _make_recipe(
            selection=selection,
            encoder=encoder,
            speech_finder=speech_finder,
            has_side_table=metadata is not None,
            corpus=corpus if corpus_path else None,
        )
        return _run_job(
            job,
            recipe,
            selection=selection,
            encoder=encoder,
            speech_finder=speech_finder,
            announce=announce,
            stack=stack,
        )


def list_codecs(codecs: Codecs) -> list[CodecSettings]:
    """Return the settings of each codec in any form that `tokenize` takes. An unknown name is refused."""
    if isinstance(codecs, str):
        codecs = codecs.split(",")
    elif isinstance(codecs, CodecSettings):
        codecs = [codecs]
    codec_settings = [CodecSettings(codec) if isinstance(codec, str) else codec for codec in codecs]
    for settings in codec_settings:
        find_codec(settings.name)
    return codec_settings


def _run_job(
    job: FolderJob,
    recipe: Recipe,
    *,
    selection: Selection,
    encoder: Encoder,
    speech_finder: Silero | None,
    announce: Announce | None,
    stack: ExitStack,
) -> Summary:
    """Run the job with the main pipeline. A shared side table stays open until the `stack` closes."""
    run = job.settings
    max_workers = _choose_workers(encoder) if run.workers is None else run.workers
    job.meter = DeviceMeter(workers=max_workers)

    @cache
    def open_table() -> Path | None:
        """Prepare the shared side table when it is first needed. A run with nothing to do never needs it."""
        if not job.has_shared_table:
            return None
        return stack.enter_context(share_table(job.sources[0], selection, run.transfer))

    job.open_table = open_table

    def make_pipeline(share: RankShare, publisher: Publisher) -> Pipeline:
        return build_pipeline(
            selection=selection,
            transfer=run.transfer,
            share=share,
            reader=job.make_reader(share.is_available),
            table=open_table(),
            find_speech=speech_finder,
            workers=min(max_workers, len(share.list_expected())),
            encoder=encoder,
            meter=job.meter,
            publisher=publisher,
        )

    def preview(unjoined: Sequence[Source]) -> None:
        if unjoined and isinstance(job, ShardJob):
            table = open_table()
            if table:
                preview_join(SideTable.open(table), job.sources, unjoined, run.transfer)

    def check_and_announce(summary: Summary) -> None:
        if not run.dry_run:
            check_condition_after(job.folder, job.folder_state, selection)
        if announce:
            announce(summary)

    if selection.where is not None:
        job.team.check_on_leader(lambda: check_condition_before(job, selection, open_table))
    return job.run(
        recipe,
        make_pipeline,
        announce=check_and_announce,
        make_notes=partial(note_unused_rows, open_table=open_table) if job.has_shared_table else None,
        preview=preview,
        table=name_side_table(job.sources[0], job.has_shared_table),
        **_describe_encoder(encoder),
    )


def _find_input_kind(
    shards: Shards, out: str | os.PathLike[str], settings: CorpusSettings, run: RunSettings
) -> _InputKind:
    """Tell a corpus from shards. A tar can be either, and a folder that took it for a shard keeps to that."""
    path = find_corpus(shards, settings, run.transfer)
    if path and TAR_SUFFIX.search(path) and settings == CorpusSettings():
        stored_recipe = OutputFolder(out, run.transfer).read_state().recipe
        was_begun_from_shards = stored_recipe.job and stored_recipe.shard is None
        if was_begun_from_shards:
            return _InputKind(corpus_path=None)
    return _InputKind(corpus_path=path)


def _try_plugins_once(encoder: Encoder, job: FolderJob) -> None:
    """Try the plug-ins before they give a folder its recipe. A later run may need no codec at all."""
    if not job.folder_state.recipe.job:
        encoder.try_plugins()


def _make_recipe(
    selection: Selection,
    encoder: Encoder,
    speech_finder: Silero | None,
    has_side_table: bool,
    corpus: CorpusSettings | None,
) -> Recipe:
    """Collect all that decides the folder's content. `corpus` is None if the input is shards."""
    streams = {
        info.name: StreamRecipe.from_codec(info, settings)
        for info, settings in zip(encoder.infos, encoder.settings, strict=True)
    }
    cut = None
    if speech_finder:
        cut = {"method": selection.cut, "weights_sha256": speech_finder.sha256}
    return Recipe.for_tokens(
        selection,
        streams,
        cut=cut,
        metadata=has_side_table,
        shard=asdict(corpus.shard_size) if corpus else None,
        drop_columns=sorted(corpus.drop_columns) if corpus else None,
    )


def _choose_workers(encoder: Encoder) -> int:
    """Return the default number of workers. On a CPU, one worker decodes enough for many cores to encode."""
    if encoder.on_gpu:
        return workers_for_gpu(torch.cuda.device_count())
    return max(1, torch.get_num_threads() // _ENCODING_CORES_PER_WORKER)


def _describe_encoder(encoder: Encoder) -> dict[str, Any]:
    """Return the fields of the run's record that say which codecs ran, how, and on what."""
    codecs = {}
    for info, settings, kernels in zip(encoder.infos, encoder.settings, encoder.list_kernels(), strict=True):
        description: dict[str, Any] = asdict(settings)
        description["weights"] = settings.weights or find_codec(settings.name).weights
        description["kernels"] = kernels.name
        if kernels.designs:
            description["designs"] = list(kernels.designs)
        for key in ("weights", "kmeans"):
            if description[key] and os.path.exists(description[key]):
                description[key] = os.path.abspath(description[key])
        codecs[info.name] = description
    return {
        "codecs": codecs,
        "engine": encoder.settings[0].engine,
        "device": devices.describe_device(encoder.device),
        "gpus_on_host": torch.cuda.device_count(),
        "threads": torch.get_num_threads(),
    }
