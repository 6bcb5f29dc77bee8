"""A look at the shards' names before a job writes, which finds most rows that fit two samples.

Keys that restart in each shard show at the start of any two shards, so the look is short. What it misses,
`folder/joins.py` finds in the indexes when the job ends.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.side_matching import WHOLE_NAMES_ADVICE, RowMatcher, UnsureRow, row_identity
from wdsproc.corpus.side_rows import SideRow
from wdsproc.corpus.side_table import SideTable
from wdsproc.samples import fields
from wdsproc.samples.events import Sample
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.sources import Source, Transfer

_MANY_REMOTE_SHARDS = 32  # with fewer, a look would add noticeably to the job's transfers
_FIRST_LOOK_SHARDS = 8
_FIRST_LOOK_SAMPLES = 32
_FIRST_LOOK_BYTES = 4 << 20


def preview_join(
    table: SideTable, sources: Sequence[Source], todo: Sequence[Source], transfer: Transfer
) -> None:
    """Raise UsageError if the names show that one table cannot serve all `sources`.

    If rows lack their samples' folders, every header of the plain local tars in `todo` is read as well.
    Any other shard would have to be fetched or inflated whole for that.
    """
    if len(sources) < 2:
        return
    preview = _Preview(table, transfer)
    for source in dict.fromkeys([*_spread(sources), *_spread(todo)]):
        if is_local(source.url) or len(sources) >= _MANY_REMOTE_SHARDS:
            preview.look_at(source, whole=False)
    if preview.rows_lack_folders:
        for source in todo:
            if is_local(source.url) and source.url.endswith(".tar") and can_reread(source):
                preview.look_at(source, whole=True)


class _Taker(NamedTuple):
    """A sample that a row fits. `sizes` are those of its recordings, in bytes."""

    source: Source
    key: str
    sizes: list[int]

    def __str__(self) -> str:
        return f"{self.key} in {self.source.shown}"


class _Preview:
    """Matches the samples of some shards to their rows, and remembers which sample came first to each."""

    def __init__(self, table: SideTable, transfer: Transfer) -> None:
        self.rows_lack_folders = False
        self._table = table
        self._transfer = transfer
        self._takers = DiskMap()
        self._compared: set[str] = set()  # the shards of which a recording has been read

    def look_at(self, source: Source, whole: bool) -> None:
        matcher = RowMatcher(self._table, source)
        with closing(self._samples(source, content=False)) as samples:
            for sample in islice(samples, None if whole else _FIRST_LOOK_SAMPLES):
                try:
                    rows = matcher.rows_for(sample.key)
                except UnsureRow as error:
                    raise UsageError(f"--metadata does not fit {source.shown}: {error}") from error
                recordings = [sample.members[field] for field in fields.audio_among(sample.members)]
                if rows and recordings:
                    sizes = [member.size for member in recordings]
                    self._take(rows, _Taker(source, sample.key.removeprefix("./"), sizes))
                if not whole and sample.offset > _FIRST_LOOK_BYTES:
                    break

    def _take(self, rows: list[SideRow], taker: _Taker) -> None:
        if taker.key.endswith(f"/{rows[0].audio}"):
            self.rows_lack_folders = True
        identity = row_identity(rows[0])
        earlier = self._takers.get(identity)
        if not earlier:
            self._takers.add(identity, taker)
            return
        first = earlier[0]
        if (first.source, first.key) == (taker.source, taker.key):
            return
        place = rows[0].place
        if self._differ(first, taker):
            raise UsageError(f"--metadata: {place} fits both {first} and {taker}: {WHOLE_NAMES_ADVICE}")
        if any(each.is_piece for row in rows for each in row.utterances):
            raise UsageError(
                f"--metadata: {place} would be cut from both {first} and {taker}: "
                "give each row a shard_id, or give each shard a table of its own"
            )

    def _differ(self, first: _Taker, second: _Taker) -> bool:
        """Tell two sounds from a clip that the corpus has twice. Each shard is read for that only once."""
        if first.key != second.key or first.sizes != second.sizes:
            return True
        if second.source.name in self._compared:
            return False
        self._compared.add(second.source.name)
        return self._recordings(first) != self._recordings(second)

    def _recordings(self, taker: _Taker) -> list[bytes]:
        with closing(self._samples(taker.source, content=True)) as samples:
            for sample in samples:
                if sample.key.removeprefix("./") == taker.key:
                    return [sample.members[field].data for field in fields.audio_among(sample.members)]
        return []

    def _samples(self, source: Source, content: bool) -> Generator[Sample, None, None]:
        """Yield the samples that can be read. Damage and failed transfers are for the job to report."""
        reader = ShardReader(replace(self._transfer, retries=0), content=content)
        for event in reader([replace(source, sha256=None)]):
            if isinstance(event, Sample):
                yield event


def _spread(sources: Sequence[Source]) -> list[Source]:
    """Choose a few shards from first to last, among those that a look does not use up."""
    readable = [source for source in sources if can_reread(source)]
    if len(readable) <= _FIRST_LOOK_SHARDS:
        return readable
    step = (len(readable) - 1) / (_FIRST_LOOK_SHARDS - 1)
    return [readable[round(number * step)] for number in range(_FIRST_LOOK_SHARDS)]
