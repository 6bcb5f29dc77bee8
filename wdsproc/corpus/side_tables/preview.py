"""A look at the names in some shards before a job writes, which finds most rows that fit two samples.

Keys that restart in each shard show at the start of any two shards, so the look can be short. Whatever it
misses, `folder/joins.py` finds in the indexes when the job ends.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.side_tables.matching import WHOLE_NAMES_ADVICE, RowMatcher, UnsureRow, row_identity
from wdsproc.corpus.side_tables.rows import SideRow
from wdsproc.corpus.side_tables.table import SideTable
from wdsproc.samples import fields
from wdsproc.samples.events import Sample
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.disk_map import DiskMap
from wdsproc.storage.registry import can_reread, is_local
from wdsproc.storage.sources import Source, Transfer

_MANY_REMOTE_SHARDS = 32  # With fewer shards, a look would add noticeably to the job's transfers.
_FIRST_LOOK_SHARDS = 8
_FIRST_LOOK_SAMPLES = 32
_FIRST_LOOK_BYTES = 4 << 20


def preview_join(
    table: SideTable, sources: Sequence[Source], todo: Sequence[Source], transfer: Transfer
) -> None:
    """Raise UsageError if the names show that one table cannot serve all `sources`.

    If rows lack their samples' folders, every header of the plain local tars in `todo` is read as well.
    Any other shard would have to be fetched or decompressed whole for that.
    """
    if len(sources) < 2:
        return
    preview = _Preview(table, transfer)
    for source in dict.fromkeys([*_choose_evenly(sources), *_choose_evenly(todo)]):
        if is_local(source.url) or len(sources) >= _MANY_REMOTE_SHARDS:
            preview.check_shard(source, to_the_end=False)
    if preview.rows_lack_folders:
        for source in todo:
            if is_local(source.url) and source.url.endswith(".tar") and can_reread(source):
                preview.check_shard(source, to_the_end=True)


class _MatchedSample(NamedTuple):
    """A sample that a row fits. `sizes` are those of its recordings, in bytes."""

    source: Source
    key: str
    sizes: list[int]

    def __str__(self) -> str:
        return f"{self.key} in {self.source.shown}"


class _Preview:
    """Matches the samples of some shards to their rows, and remembers which sample came first to each row."""

    def __init__(self, table: SideTable, transfer: Transfer) -> None:
        self.rows_lack_folders = False
        self._table = table
        self._transfer = transfer
        self._first_sample_by_row = DiskMap()
        self._compared_shards: set[str] = set()

    def check_shard(self, source: Source, to_the_end: bool) -> None:
        """Match the shard's first samples, or all of them, without reading their content."""
        matcher = RowMatcher(self._table, source)
        max_samples = None if to_the_end else _FIRST_LOOK_SAMPLES
        with closing(self._read_samples(source, with_content=False)) as samples:
            for sample in islice(samples, max_samples):
                try:
                    rows = matcher.find_rows(sample.key)
                except UnsureRow as error:
                    raise UsageError(f"--metadata does not fit {source.shown}: {error}") from error
                sizes = [sample.members[field].size for field in fields.find_audio_fields(sample.members)]
                if rows and sizes:
                    key = sample.key.removeprefix("./")
                    self._record_match(rows, _MatchedSample(source=source, key=key, sizes=sizes))
                if not to_the_end and sample.offset > _FIRST_LOOK_BYTES:
                    break

    def _record_match(self, rows: list[SideRow], sample: _MatchedSample) -> None:
        """Remember that the rows fit this sample. Raise UsageError if they cannot also fit an earlier one."""
        if sample.key.endswith(f"/{rows[0].audio}"):
            self.rows_lack_folders = True
        identity = row_identity(rows[0])
        earlier_samples = self._first_sample_by_row.get(identity)
        if not earlier_samples:
            self._first_sample_by_row.add(identity, sample)
            return
        first = earlier_samples[0]
        if first.source == sample.source and first.key == sample.key:
            return
        place = rows[0].place
        if self._are_different_sounds(first, sample):
            raise UsageError(f"--metadata: {place} fits both {first} and {sample}: {WHOLE_NAMES_ADVICE}")
        if any(utterance.is_piece for row in rows for utterance in row.utterances):
            raise UsageError(
                f"--metadata: {place} would be cut from both {first} and {sample}: "
                "give each row a shard_id, or give each shard a table of its own"
            )

    def _are_different_sounds(self, first: _MatchedSample, second: _MatchedSample) -> bool:
        """Tell two sounds from one clip that the corpus has twice. Each shard is read for that only once."""
        if first.key != second.key or first.sizes != second.sizes:
            return True
        if second.source.name in self._compared_shards:
            return False
        self._compared_shards.add(second.source.name)
        return self._read_recordings(first) != self._read_recordings(second)

    def _read_recordings(self, wanted: _MatchedSample) -> list[bytes]:
        with closing(self._read_samples(wanted.source, with_content=True)) as samples:
            for sample in samples:
                if sample.key.removeprefix("./") == wanted.key:
                    return [sample.members[field].data for field in fields.find_audio_fields(sample.members)]
        return []

    def _read_samples(self, source: Source, with_content: bool) -> Generator[Sample, None, None]:
        """Yield the samples that can be read. Damage and failed transfers are left for the job to report."""
        reader = ShardReader(replace(self._transfer, retries=0), content=with_content)
        for event in reader([replace(source, sha256=None)]):
            if isinstance(event, Sample):
                yield event


def _choose_evenly(sources: Sequence[Source]) -> list[Source]:
    """Choose a few shards from the first to the last. A stream is not chosen, as a look would use it up."""
    rereadable = [source for source in sources if can_reread(source)]
    if len(rereadable) <= _FIRST_LOOK_SHARDS:
        return rereadable
    step = (len(rereadable) - 1) / (_FIRST_LOOK_SHARDS - 1)
    return [rereadable[round(number * step)] for number in range(_FIRST_LOOK_SHARDS)]
