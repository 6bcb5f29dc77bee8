"""What a run records before it writes any shard: what it will make, and what it found of finished shards."""

import hashlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct, field

from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.records import dump_record
from wdsproc.storage.sources import Source


class PlannedShard(Struct, omit_defaults=True, gc=False):
    """A shard that a run has set out to make.

    Attributes:
        name: The shard's name in the output folder.
        url: The address of its source, without secrets.
        size: The source's size in bytes, if that was known beforehand.
        split: The shard's split, which is settled here for all later commands. Earlier releases stored
            none, and `folder/migration.py` works it out for their records.
    """

    name: str
    url: str
    size: int | None
    split: str | None = None


class CorpusRecord(Struct, omit_defaults=True):
    """How `tokenize` read a corpus, so that `verify` and `report` can find its recordings again.

    Attributes:
        path: The corpus as the user named it, made absolute if it is a local path.
        settings: The options with which it was listed and cut into shards.
        root: The value of `--root`, made absolute.
        encoding: The value of `--encoding`.
    """

    path: str
    settings: CorpusSettings
    root: str | None = None
    encoding: str | None = None

    @classmethod
    def from_source(cls, corpus: CorpusSource) -> "CorpusRecord":
        """Describe a corpus in a way that does not depend on the working directory."""
        path = corpus.given_path
        if os.path.exists(path):
            path = os.path.abspath(path)
        root = corpus.root
        if root:
            root = os.path.abspath(root)
        return cls(path=path, settings=corpus.settings, root=root, encoding=corpus.encoding)

    def to_source(self, moved: str | None, split: str | None) -> CorpusSource:
        """Return the corpus as a source to read again. `moved` is its new path, if it has one.

        Commands in the corpus are not run, because a stored record must not decide what wdsproc runs.
        """
        path = moved or self.path
        return CorpusSource(
            path=path,
            given_path=path,
            settings=replace(self.settings, run_commands=False),
            root=self.root,
            split=split,
            encoding=self.encoding,
        )


class Run(Struct, omit_defaults=True, kw_only=True):
    """One launch of a job: the shards that it is to make, and the machine and software that make them.

    Attributes:
        id: The start time, a random part, and the digest of the list of shards. Ids sort by time.
        started: The start time, in seconds since the epoch.
        job: `tokenize`, `pack` or `repair`.
        root: The folder from which the names of the input shards start.
        source: The corpus, if the input is one.
        split: The `--split` that was given with that corpus.
        corpus: How `tokenize` read that corpus.
        splits: The folders that an earlier release took for splits. Only `folder/migration.py` reads this.
        transposed: The fields whose time is on the other axis than is usual for their type.
        retired: The shards of a corpus whose tars and files the user has both deleted.
        table: The address of the one side table (`--metadata`), or a note that each shard had its own.
        codecs: For each stream, where its codec's weights came from and how the codec was run.
        engine: The engine that ran the codecs.
        device: The device on which they ran.
        gpus_on_host: The number of GPUs that the machine showed.
        threads: The number of threads that torch used.
        host: The name of the machine that wrote this record.
        launcher: What started the ranks, as in `Rank.launcher`.
        world_size: The number of ranks.
        versions: The versions of wdsproc, Python and the main libraries.
        shards: All shards that the run's sources stand for, including those that were finished already.
    """

    id: str = ""
    started: float = 0.0
    job: str
    root: str | None
    source: str | None = None
    split: str | None = None
    corpus: CorpusRecord | None = None
    splits: list[str] | None = None
    transposed: list[str] = field(default_factory=list, name="turned")  # Format version 1 has this key.
    retired: list[str] = []
    table: str | None = None
    codecs: dict[str, dict[str, Any]] = {}
    engine: str | None = None
    device: str | None = None
    gpus_on_host: int | None = None
    threads: int | None = None
    host: str = ""
    launcher: str = ""
    world_size: int = 0
    versions: dict[str, str] = {}
    shards: list[PlannedShard] = []

    def begin(self, sources: Sequence[Source]) -> None:
        """Set the run's `shards`, `started` and `id`. Runs with the same shards get ids that end alike."""
        self.shards = [
            PlannedShard(name=source.name, url=source.shown, size=source.size, split=source.split or TRAIN)
            for source in sources
        ]
        self.started = time.time()

        without_splits = [PlannedShard(shard.name, shard.url, shard.size) for shard in self.shards]
        shard_list = dump_record([without_splits, self.root], indent=None).rstrip()
        digest = hashlib.sha256(shard_list).hexdigest()[:12]

        whole_seconds = time.strftime("%Y%m%dT%H%M%S", time.gmtime(self.started))
        # Rounding up could give 1000, and spoil the order of ids.
        milliseconds = int(self.started % 1 * 1000)
        random_part = uuid.uuid4().hex[:6]
        self.id = f"{whole_seconds}.{milliseconds:03d}-{random_part}-{digest}"


def shard_list_digest(id_or_path: str) -> str:
    """Return the digest of a run's list of shards, from the run's id or the path of its record or lease."""
    last_part = id_or_path.rpartition("-")[2]
    return last_part.partition(".")[0]


class SameResult(Struct, frozen=True):
    """A version of a source that differs from the one that was read, but gives the very same shard.

    Attributes:
        run: The id of the run that wrote the shard.
        size: The size of this version of the source.
        stamp: Its stamp.
        table_version: The version of its side table.
    """

    run: str
    size: int | None
    stamp: str | None
    table_version: str | None

    @classmethod
    def from_source(cls, run: str, source: Source) -> "SameResult":
        return cls(run=run, size=source.size, stamp=source.stamp, table_version=source.table_version)


class Comparison(Struct, frozen=True):
    """What a rerun found when it compared finished shards with their receipts and their sources.

    Every field goes by shard name. An entry holds the id of the run that wrote the shard, and counts only
    while the shard's receipt is still that run's. So writing a shard again cancels all entries about it.

    Attributes:
        outdated: The shards that are corrupt, and so no longer finished.
        confirmed: The shards whose sources have a new stamp but the same content. The run's id comes with
            that stamp.
        pending: The shards whose sources have changed. Such a shard can be read until it is replaced, but
            counts as work that is left. None takes back what an earlier comparison said of the shard.
        same: The shards whose sources have changed in a way that alters no sample.
    """

    outdated: dict[str, str] = {}
    confirmed: dict[str, tuple[str, str | None]] = {}
    pending: dict[str, str | None] = {}
    same: dict[str, SameResult] = {}
