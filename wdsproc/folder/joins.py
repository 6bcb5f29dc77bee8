"""The check that no row of `--metadata` has gone to two sounds, and that no piece was written twice.

No worker can tell, since the other shard may be another rank's or another run's. The indexes can: they have
each sample's row and the hash of its sound. A job that finds nothing notes which indexes it has read, so
that `status` and readers need not read them again. If the job is killed before that, they check themselves.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.folder.records import JOINS, dump_record
from wdsproc.folder.stored import IndexRow
from wdsproc.storage.registry import absolute
from wdsproc.storage.sources import Source, redact

if TYPE_CHECKING:
    from wdsproc.folder.state import FolderState

_OWN_TABLES = "one for each shard"
_SILENCE_DB = -200
_ADVICE = (
    "give the rows their samples' whole names or a shard_id, or give each shard a table of its own, "
    "and run the command again; if the tables are right already, pass --redo all"
)


class RowClash(NamedTuple):
    """Two shards that cannot both be right."""

    shards: tuple[str, str]
    cause: str


class _Claim(NamedTuple):
    """A stored sample that took a row. `span` is its start in seconds, and its channels."""

    shard: str
    recording: str
    span: tuple[float, tuple[int, ...] | None]
    sound: tuple[str | None, ...]
    is_piece: bool


def recorded_table(source: Source, is_shared: bool) -> str | None:
    """Return the `table` for the record of a run that has this source."""
    if source.table is None:
        return None
    return redact(absolute(source.table)) if is_shared else _OWN_TABLES


def find_row_clash(folder_state: "FolderState") -> RowClash | None:
    """Return the first clash among the finished shards, if there is any."""
    tables = joined_shards(folder_state)
    if len(tables) < 2 or _is_confirmed(folder_state, tables):
        return None
    return _search(folder_state, tables)


def confirm_joins(folder_state: "FolderState", awaited: Collection[str]) -> None:
    """Raise UsageError if there is a clash, and otherwise note in the folder that there is none.

    While any shard in `awaited` is unfinished, this is left to the job that finishes it.
    """
    tables = joined_shards(folder_state)
    if len(tables) < 2 or any(
        name not in folder_state.finished or name in folder_state.pending for name in awaited
    ):
        return
    if _is_confirmed(folder_state, tables):
        return
    clash = _search(folder_state, tables)
    if clash:
        raise UsageError(f"{folder_state.url} is not complete: {clash.cause}")
    folder_state.store.write(JOINS, _confirmation(folder_state, tables))


def joined_shards(folder_state: "FolderState") -> dict[str, str]:
    """Return, by finished shard, the table of the latest run that lists it and has recorded one."""
    tables = {}
    for run in reversed(folder_state.runs):
        if run.table:
            tables.update({shard.name: run.table for shard in run.shards})
    return {name: tables[name] for name in folder_state.finished if name in tables}


def _is_confirmed(folder_state: "FolderState", tables: Mapping[str, str]) -> bool:
    return JOINS in folder_state.listing and folder_state.store.read(JOINS) == _confirmation(
        folder_state, tables
    )


def _confirmation(folder_state: "FolderState", tables: Mapping[str, str]) -> bytes:
    checked = [
        (name, table, folder_state.receipt_summaries[name].index_xxh3) for name, table in tables.items()
    ]
    return dump_record({"checked": hashlib.sha256(dump_record(checked, None)).hexdigest()})


def _search(folder_state: "FolderState", tables: Mapping[str, str]) -> RowClash | None:
    """Compare the samples that claim what a sample of another shard claims too."""
    contested = _contested(folder_state, tables)
    if not contested:
        return None
    first_claims: dict[Hashable, _Claim] = {}
    for shard, index in folder_state.indexes(tables, IndexRow):
        for subject, claim in _claims(shard, tables[shard], index):
            if hash(subject) not in contested:
                continue
            # A row must stay with one recording, and each span of it with one sound.
            for place in (subject, (subject, claim.span)):
                first = first_claims.setdefault(place, claim)
                cause = _conflict(first, claim)
                if cause:
                    return RowClash((first.shard, shard), f"{cause}: {_ADVICE}")
    return None


def _contested(folder_state: "FolderState", tables: Mapping[str, str]) -> set[int]:
    """Return the hashes of what is claimed in several shards. This holds 8 bytes for each claim."""
    parts = []
    for shard, index in folder_state.indexes(tables, IndexRow):
        hashes = {hash(subject) for subject, _ in _claims(shard, tables[shard], index)}
        parts.append(np.fromiter(hashes, np.int64))
    marks = np.concatenate(parts)
    marks.sort()
    return set(marks[1:][marks[1:] == marks[:-1]].tolist())


def _claims(shard: str, table: str, index: list[IndexRow]) -> Iterator[tuple[Hashable, _Claim]]:
    """Yield what each sample must not share with another shard: its row of a shared table, and its piece."""
    for line in index:
        recordings = list(line.source.values())
        sound = tuple(each.xxh3 for each in recordings)
        claim = _Claim(shard, line.key, (0.0, None), sound, is_piece=False)
        if line.piece:
            field = line.piece.field or ""
            recording = f"{line.piece.key}.{field}".rpartition(".")[0]
            span = (round(line.piece.start / recordings[0].rate, 2), line.piece.channel)
            claim = _Claim(shard, recording, span, sound, is_piece=True)
        if table != _OWN_TABLES:
            yield (table, line.row or claim.recording), claim
        if claim.is_piece and recordings[0].peak_db != _SILENCE_DB:
            yield (claim.recording, claim.span, sound), claim


def _conflict(first: _Claim, second: _Claim) -> str | None:
    """Say what is wrong with two claims to one thing. A corpus may have a whole clip twice."""
    if first.shard == second.shard:
        return None
    both = f"{first.recording} in {first.shard}.tar and {second.recording} in {second.shard}.tar"
    same_span = first.span == second.span
    if first.recording != second.recording or (same_span and first.sound != second.sound):
        return f"one row of --metadata went to both {both}"
    if same_span and second.is_piece:
        return f"the piece at {second.span[0]:g} s was cut from both {both}"
    return None
