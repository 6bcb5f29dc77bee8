"""From a corpus to shards of its own bytes: the runtime of `tokenize`, without decoding or a codec."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice

from msgspec import Struct

from wdsproc.core.errors import DataError
from wdsproc.core.ranks import cores_per_rank, find_rank
from wdsproc.corpus.reading.loader import Loader
from wdsproc.corpus.registry import ARRAY_KINDS
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.source import CorpusSource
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
from wdsproc.runtime.windows import cut_windows, make_drafts

_ROWS_TO_FIND_AXES = 1000


class _StoredAxes(Struct, frozen=True):
    """The fields that the leader has found recorded as transposed in the folder."""

    transposed: list[str]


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

    The options are the flags of the same names, and `run.root` is where a table's paths start. Bad rows are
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
    corpus = CorpusSource(
        path, given_path=path, settings=settings, root=run.root, split=split, encoding=encoding
    )
    recipe = Recipe("pack", shard=asdict(settings.shard_size), drop_columns=sorted(settings.drop_columns))
    rank = find_rank(run.rank, run.world_size)
    with open_team(rank) as team, open_corpus_job(corpus, out, run, team) as job:
        transposed = _find_transposed_fields(job)

        def make_pipeline(share: RankShare, publisher: Publisher) -> Iterable[tuple[str, ShardOutcome]]:
            assert isinstance(job, CorpusJob)  # A sealed job has no shard to write.
            read_samples = CorpusReader(job.listing, axes=Axes({}, transposed))
            windows = share.make_claiming_pipeline().compose(read_samples, cut_windows, make_drafts)
            workers = _choose_workers(run, job.listing.kind, shard_count=len(share.list_expected()))
            return publisher.publish_in_workers(windows, workers)

        return job.run(recipe, make_pipeline, announce, transposed=transposed)


def _choose_workers(run: RunSettings, kind: str, shard_count: int) -> int:
    """Return the number of workers, each of which writes whole shards. With 0, this process does the work."""
    if run.handler:  # A handler must be called in the caller's own process.
        return 0
    if run.workers is not None:
        max_workers = run.workers
    elif kind == "hub":  # Two workers would each fetch a row group that their shards have in common.
        max_workers = 0
    else:
        max_workers = cores_per_rank()
    workers = min(max_workers, shard_count)
    return workers if workers > 1 else 0


def _find_transposed_fields(job: FolderJob) -> list[str]:
    """Name the array fields whose time is on the other axis than is usual for their type.

    Shards that stay in the folder have settled that. If there are none, the corpus's first rows show it.
    """
    if not isinstance(job, CorpusJob):  # In a sealed job, only the leader reads the folder.
        stored = job.team.share(lambda: _StoredAxes(sorted(job.folder_state.axes.transposed)), _StoredAxes)
        return stored.transposed
    folder_state = job.folder_state
    replaced = job.shard_layout.changed | job.shard_layout.removed
    if job.settings.redo == "all":
        replaced |= {source.name for source in job.sources}
    if job.listing.kind not in ARRAY_KINDS or folder_state.finished.keys() - replaced:
        return sorted(folder_state.axes.transposed)
    try:
        transposed = find_transposed(_load_first_arrays(job))
    except DataError:
        return []
    for field in transposed:
        job.corpus.add_note(
            f"time is taken to be the axis of {field} that varies, which is not the usual one"
        )
    return transposed


def _load_first_arrays(job: CorpusJob) -> Iterator[dict[str, bytes]]:
    """Yield the members of the corpus's first rows, until a row has no array. Bad rows are skipped."""
    loader = Loader(job.corpus)
    rows = (row for source in job.sources for row in job.listing.batches[source.name].rows.values())
    for row in islice(rows, _ROWS_TO_FIND_AXES):
        with suppress(DataError):
            members = loader.load(row).members
            if not any(field.endswith("npy") for field in members):
                return
            yield members
