"""Finding the shards that a change to a shared side table does not concern, without reading their sources.

What a table does to a shard depends only on the rows that it has for the names of the shard's samples. So
each shard records those names, and a digest of their rows. A rerun asks the new table for the same names. If
it gets the same digest, the new table would give the very shard that the old one gave.
"""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from wdsproc.corpus.side_tables.matching import RowMatcher, UnsureRow
from wdsproc.corpus.side_tables.table import SideTable
from wdsproc.corpus.utterances import without_extension
from wdsproc.folder.lookups import read_lookups
from wdsproc.folder.state import FolderState
from wdsproc.samples import fields
from wdsproc.samples.events import Event, Sample, ShardBegin, ShardEnd, TableLookups
from wdsproc.storage.sources import Source

OpenTable = Callable[[], Path | None]
"""Returns the file of the side table that all sources share, or None if they share none."""


def note_lookups(events: Iterable[Event], table: Path) -> Iterator[Event]:
    """Give each `ShardEnd` the shard's lookups in the shared `table`. This stage comes before the join."""
    side_table = SideTable.open(table)
    source = Source("")
    names: list[str] = []
    for event in events:
        if isinstance(event, ShardBegin):
            source = event.source
            names = []
        elif isinstance(event, Sample):
            names += _list_names(event)
        elif isinstance(event, ShardEnd):
            digest = _digest_rows(side_table, source, names)
            if digest:
                event = replace(event, lookups=TableLookups(names=names, digest=digest))
        yield event


def select_with_same_rows(
    folder_state: FolderState, sources: Sequence[Source], open_table: OpenTable
) -> set[str]:
    """Select the finished shards for which the shared table has just the rows that they were given."""
    if not sources:
        return set()
    table = open_table()
    if table is None:
        return set()
    side_table = SideTable.open(table)
    source_by_name = {source.name: source for source in sources}
    selected = set()
    for name, lookups in read_lookups(folder_state, source_by_name):
        if _digest_rows(side_table, source_by_name[name], lookups.names) == lookups.digest:
            selected.add(name)
    return selected


def _list_names(sample: Sample) -> list[str]:
    """List every name under which `corpus/side_tables/joining.py` may look for a row about the sample."""
    names = [sample.key]
    for field in fields.find_audio_fields(sample.members):
        if fields.stem(field):  # Such a recording may have rows of its own.
            names.append(without_extension(f"{sample.key}.{field}"))
    for piece in sample.pieces:
        names.append(piece.json.get(fields.ORIGINAL_KEY, piece.key))
    return names


def _digest_rows(table: SideTable, source: Source, names: Iterable[str]) -> str | None:
    """Hash what the table says under these names, or return None if it leaves any of them in doubt.

    The rows' numbers are left out, since a new row shifts those of all later rows.
    """
    matcher = RowMatcher(table, source)
    digest = xxhash.xxh3_128()
    for name in names:
        try:
            rows = matcher.find_rows(name)
        except UnsureRow:
            return None
        # A recording such as `talk.0.flac` leaves its sample as soon as any row ends in its name.
        file_name = posixpath.basename(name)
        is_separated = "." in file_name and any(table.rows_ending_in(file_name))
        contents = [(row.audio, row.utterances, row.fault) for row in rows]
        digest.update(ascii((is_separated, contents)).encode())
    return digest.hexdigest()
