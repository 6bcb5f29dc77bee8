"""From a corpus to shards of its own bytes: the runtime of `tokenize`, without decoding or a codec."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice

from wdsproc.core.errors import DataError
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.corpus.loading import Loader
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.registry import ARRAY_KINDS
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.streams import Axes, find_transposed
from wdsproc.folder.summary import Summary
from wdsproc.runtime.corpus_job import CorpusJob
from wdsproc.runtime.corpus_reader import CorpusReader
from wdsproc.runtime.driver import Announce, FolderJob
from wdsproc.runtime.publishing import Publisher, ShardOutcome
from wdsproc.runtime.sealed_job import open_corpus_job
from wdsproc.runtime.settings import RunSettings
from wdsproc.runtime.sharing import RankShare
from wdsproc.runtime.team import open_team
from wdsproc.runtime.windows import windows, with_drafts

_ROWS_TO_FIND_AXES = 1000


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    kind: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    shard_samples: int | None = None,
    shard_bytes: int | None = None,
    columns: Sequence[str] = (),
    audio_columns: Sequence[str] = (),
    drop_columns: Sequence[str] = (),
    speaker_from: str | None = None,
    encoding: str | None = None,
    run: RunSettings = RunSettings(),
    run_commands: bool = False,
    announce: Announce | None = None,
) -> Summary:
    """Copy a corpus, a folder, a table's recordings, parquet files or a Hub dataset into shards, in order.

    The options are the flags of the same names; `run.root` is where a table's paths start. Bad rows are
    in the summary and the receipts, and the summary's `run` has the source's `kind` and any `notes`.
    Under torchrun every rank returns the whole job's summary, and only the leader calls `announce`.
    """
    settings = CorpusSettings(
        kind=kind,
        subset=subset,
        columns=columns,
        audio_columns=audio_columns,
        drop_columns=drop_columns,
        speaker_from=speaker_from,
        run_commands=run_commands,
        shard_samples=shard_samples,
        shard_bytes=shard_bytes,
    )
    path = os.path.expanduser(source)
    origin = CorpusSource(path, path, settings, run.root, split, encoding)
    recipe = Recipe("pack", shard=asdict(settings.shard_size), drop_columns=sorted(settings.drop_columns))
    rank = find_rank(run.rank, run.world_size)
    with open_team(rank) as team, open_corpus_job(origin, out, run, team) as job:
        transposed = _transposed_fields(job)

        def work(share: RankShare, publisher: Publisher) -> Iterable[tuple[str, ShardOutcome]]:
            assert isinstance(job, CorpusJob)  # any other has no shard to write
            reader = CorpusReader(job.listing, Axes({}, transposed))
            read = share.claimed_sources().compose(reader, windows, with_drafts)
            return publisher.in_workers(read, _workers(run, job.listing.kind, len(share.expected())))

        return job.run(recipe, work, announce, transposed=transposed)


def _workers(run: RunSettings, kind: str, shards: int) -> int:
    """Each worker writes whole shards. A handler must be called in the caller's own process.

    From the Hub, two workers would each fetch a row group that their shards have in common.
    """
    usual = 0 if kind == "hub" else cores_per_rank()
    workers = min(usual if run.workers is None else run.workers, shards)
    return 0 if workers < 2 or run.handler else workers


def _transposed_fields(job: FolderJob) -> list[str]:
    """Shards that stay have settled which axis is time. Without any, the first rows show it."""
    if not isinstance(job, CorpusJob):
        return job.team.share(lambda: sorted(job.folder_state.axes.transposed))
    folder_state = job.folder_state
    replaced = job.layout.changed | job.layout.removed
    if job.settings.redo == "all":
        replaced |= {source.name for source in job.sources}
    if job.listing.kind not in ARRAY_KINDS or folder_state.finished.keys() - replaced:
        return sorted(folder_state.axes.transposed)
    with suppress(DataError):
        transposed = find_transposed(_first_arrays(job))
        for field in transposed:
            job.origin.note(
                f"time is taken to be the axis of {field} that varies, which is not the usual one"
            )
        return transposed
    return []


def _first_arrays(job: CorpusJob) -> Iterator[dict[str, bytes]]:
    loader = Loader(job.origin)
    rows = (row for source in job.sources for row in job.listing.spool[source.name].rows.values())
    for row in islice(rows, _ROWS_TO_FIND_AXES):
        with suppress(DataError):
            members = loader.load(row).members
            if not any(field.endswith("npy") for field in members):
                return
            yield members
