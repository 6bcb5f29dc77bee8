"""What a run records before it begins."""

import hashlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct, field

from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.splits import TRAIN
from wdsproc.folder.records import dump_record
from wdsproc.storage.sources import Source


class PlannedShard(Struct, omit_defaults=True, gc=False):
    """The `split` is settled here, for all later commands. See `migration` for a record that has none."""

    name: str
    url: str
    size: int | None
    split: str | None = None


class CorpusRecord(Struct, omit_defaults=True):
    """How `tokenize` read a corpus, so that `verify` and `report` can find its recordings again."""

    path: str
    settings: CorpusSettings
    root: str | None = None
    encoding: str | None = None

    @classmethod
    def of(cls, origin: CorpusSource) -> "CorpusRecord":
        path = os.path.abspath(origin.given) if os.path.exists(origin.given) else origin.given
        return cls(path, origin.settings, origin.root and os.path.abspath(origin.root), origin.encoding)

    def origin(self, moved: str | None, split: str | None) -> CorpusSource:
        """Commands in the corpus are not run: a folder must not decide what we run."""
        path = moved or self.path
        return CorpusSource(
            path, path, replace(self.settings, run_commands=False), self.root, split, self.encoding
        )


class Run(Struct, omit_defaults=True, kw_only=True):
    """`source` and `split` are a corpus and its `--split`. `splits` is read only by `migration`.

    `transposed` are the fields whose time is on the other axis than is usual for their type. `retired` are
    the shards of a corpus whose tars and files the user has both deleted. `table` is the address of the one
    table of `--metadata`, or says that each shard had its own.
    """

    id: str = ""
    started: float = 0.0
    job: str
    root: str | None
    source: str | None = None
    split: str | None = None
    corpus: CorpusRecord | None = None
    splits: list[str] | None = None
    transposed: list[str] = field(default_factory=list, name="turned")  # the key of format version 1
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
        """The id sorts by time, and ends alike for runs with the same shards."""
        self.shards = [PlannedShard(s.name, s.shown, s.size, s.split or TRAIN) for s in sources]
        self.started = time.time()
        listed = [PlannedShard(shard.name, shard.url, shard.size) for shard in self.shards]
        digest = hashlib.sha256(dump_record([listed, self.root], None).rstrip()).hexdigest()[:12]
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(self.started)) + f"{self.started % 1:.3f}"[1:]
        self.id = f"{stamp}-{uuid.uuid4().hex[:6]}-{digest}"


def list_digest(run: str) -> str:
    """Return the end of a run's id, or of the path of its record, which stands for its list of shards."""
    return run.rpartition("-")[2].partition(".")[0]


class SameResult(Struct, frozen=True):
    """A source that has changed since that run read it, but gives the very same shard."""

    run: str
    size: int | None
    stamp: str | None
    table_version: str | None

    @classmethod
    def of(cls, run: str, source: Source) -> "SameResult":
        return cls(run=run, size=source.size, stamp=source.stamp, table_version=source.table_version)


class Comparison(Struct, frozen=True):
    """What a rerun found of finished shards, by name. It holds while their receipts are those of that run.

    `outdated` has the run of each that is corrupt, and so no longer finished. `confirmed` has the run of each
    whose source has a new stamp and the same content, with that stamp. `pending` has the run of each whose
    source has changed: it can be read until it is replaced, but counts as work that is left. None takes back
    what an earlier comparison said of that shard. `same` has the sources whose change alters no sample.
    """

    outdated: dict[str, str] = {}
    confirmed: dict[str, tuple[str, str | None]] = {}
    pending: dict[str, str | None] = {}
    same: dict[str, SameResult] = {}
