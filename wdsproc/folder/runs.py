"""What a run records before it begins."""

import hashlib
import time
import uuid
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from wdsproc.folder.records import dump_record
from wdsproc.storage.sources import Source


class Planned(Struct, gc=False):
    name: str
    url: str
    size: int | None


class Run(Struct, omit_defaults=True, kw_only=True):
    """`splits` are the folders that are splits whatever their names; `pack` of release 1 wrote none.

    `turned` are the fields whose time is on the other axis than is usual for their type. `retired` are the
    shards of `pack` whose tars and files the user has both deleted. `table` is the address of the one table
    of `--metadata`, or says that each shard had its own.
    """

    id: str = ""
    started: float = 0.0
    job: str
    root: str | None
    source: str | None = None
    split: str | None = None
    splits: list[str] | None = None
    turned: list[str] = []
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
    shards: list[Planned] = []

    def begin(self, sources: Sequence[Source]) -> None:
        """The id sorts by time, and ends alike for runs with the same shards."""
        self.shards, self.started = [Planned(s.name, s.shown, s.size) for s in sources], time.time()
        digest = hashlib.sha256(dump_record([self.shards, self.root], None).rstrip()).hexdigest()[:12]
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
