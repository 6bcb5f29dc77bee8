"""Checking that no row of a side table (`--metadata`) went to two sounds, and no piece was written twice.

No worker can tell, since the other shard may be another rank's or another run's. The indexes can tell: they
have each sample's row and the hash of its sound. A job that finds nothing notes in `joins.json` which indexes
it has read, so that `status` and readers need not read them again. If the job is killed before that, those
commands check for themselves.

Each stored sample claims up to two things that no other shard may have: its row of a shared side table, and
the piece of a recording that it is. A first pass over the indexes finds what several shards claim, and only
those claims are compared in a second pass.
"""

import hashlib
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wdsproc.core.errors import UsageError
from wdsproc.folder.records import JOINS, dump_record
from wdsproc.folder.stored_shards import SILENCE_DB, IndexRow
from wdsproc.storage.registry import make_absolute
from wdsproc.storage.sources import Source, redact

if TYPE_CHECKING:
    from wdsproc.folder.state import FolderState

_OWN_TABLES = "one for each shard"  # A run stores this in place of a table's address.
_WHOLE_RECORDING = (0.0, None)  # This is the span of a sample that is not a piece.
_ADVICE = (
    "give the rows their samples' whole names or a shard_id, or give each shard a table of its own, "
    "and run the command again; if the tables are right already, pass --redo all"
)


class RowClash(NamedTuple):
    """The names of two shards that cannot both be right, and the `cause` in words for the user."""

    shards: tuple[str, str]
    cause: str


class _Claim(NamedTuple):
    """A stored sample that took a row of a side table.

    Attributes:
        shard: The name of the sample's shard.
        recording: The name of its recording in the source.
        span: Its start in that recording, in seconds, and its channels.
        sound: The hashes of its sound.
        is_piece: Whether it was cut from the recording.
    """

    shard: str
    recording: str
    span: tuple[float, tuple[int, ...] | None]
    sound: tuple[str | None, ...]
    is_piece: bool


def name_side_table(source: Source, is_shared: bool) -> str | None:
    """Return the `Run.table` of a run with this source. `is_shared` says that one table serves all shards."""
    if source.table is None:
        return None
    if not is_shared:
        return _OWN_TABLES
    return redact(make_absolute(source.table))


def find_row_clash(folder_state: "FolderState") -> RowClash | None:
    """Return the first clash among the finished shards, if there is any."""
    tables = find_side_tables(folder_state)
    if len(tables) < 2 or _is_confirmed(folder_state, tables):
        return None
    return _search_indexes(folder_state, tables)


def confirm_joins(folder_state: "FolderState", awaited: Collection[str]) -> None:
    """Raise UsageError if there is a clash, and otherwise note in the folder that there is none.

    While any shard in `awaited` is unfinished, this is left to the job that finishes it.
    """
    tables = find_side_tables(folder_state)
    if len(tables) < 2:
        return
    if any(name not in folder_state.finished or name in folder_state.pending for name in awaited):
        return
    if _is_confirmed(folder_state, tables):
        return
    clash = _search_indexes(folder_state, tables)
    if clash:
        raise UsageError(f"{folder_state.url} is not complete: {clash.cause}")
    folder_state.store.write(JOINS, _make_confirmation(folder_state, tables))


def find_side_tables(folder_state: "FolderState") -> dict[str, str]:
    """Return, by finished shard, the side table of the latest run that lists it and has recorded one."""
    tables = {}
    for run in reversed(folder_state.runs):
        if run.table:
            for shard in run.shards:
                tables[shard.name] = run.table
    return {name: tables[name] for name in folder_state.finished if name in tables}


def _is_confirmed(folder_state: "FolderState", tables: Mapping[str, str]) -> bool:
    """Tell whether a job has checked these very indexes, and found no clash."""
    if JOINS not in folder_state.listing:
        return False
    return folder_state.store.read(JOINS) == _make_confirmation(folder_state, tables)


def _make_confirmation(folder_state: "FolderState", tables: Mapping[str, str]) -> bytes:
    """Return the content of `joins.json`: one digest of each shard's name, side table and index."""
    checked = []
    for name, table in tables.items():
        checked.append((name, table, folder_state.receipt_summaries[name].index_xxh3))
    digest = hashlib.sha256(dump_record(checked, indent=None)).hexdigest()
    return dump_record({"checked": digest})


def _search_indexes(folder_state: "FolderState", tables: Mapping[str, str]) -> RowClash | None:
    """Compare the samples that claim what a sample of another shard claims too."""
    contested = _find_contested_hashes(folder_state, tables)
    if not contested:
        return None
    first_claims: dict[Hashable, _Claim] = {}
    for shard, index in folder_state.read_indexes(tables, IndexRow):
        for claimed, claim in _list_claims(shard, tables[shard], index):
            if hash(claimed) not in contested:
                continue
            # A row must stay with one recording, and each span of that recording with one sound.
            for scope in (claimed, (claimed, claim.span)):
                first = first_claims.setdefault(scope, claim)
                conflict = _describe_conflict(first, claim)
                if conflict:
                    return RowClash(shards=(first.shard, shard), cause=f"{conflict}: {_ADVICE}")
    return None


def _find_contested_hashes(folder_state: "FolderState", tables: Mapping[str, str]) -> set[int]:
    """Return the hashes of what is claimed in several shards. This holds 8 bytes for each claim."""
    hashes_by_shard = []
    for shard, index in folder_state.read_indexes(tables, IndexRow):
        distinct_hashes = {hash(claimed) for claimed, _ in _list_claims(shard, tables[shard], index)}
        hashes_by_shard.append(np.fromiter(distinct_hashes, np.int64))
    hashes = np.concatenate(hashes_by_shard)
    hashes.sort()
    equals_previous = hashes[1:] == hashes[:-1]
    return set(hashes[1:][equals_previous].tolist())


def _list_claims(shard: str, table: str, index: list[IndexRow]) -> Iterator[tuple[Hashable, _Claim]]:
    """Yield what each sample must not share with another shard, with the sample's claim to it.

    That is the sample's row of a shared side table, and its piece unless that is silent.
    """
    for line in index:
        recordings = list(line.source.values())
        sound = tuple(recording.xxh3 for recording in recordings)
        if line.piece:
            # Dots in a recording's name move its end into the field, so key and field are joined again.
            member_name = f"{line.piece.key}.{line.piece.field or ''}"
            recording_name = member_name.rpartition(".")[0]
            start_seconds = round(line.piece.start / recordings[0].rate, 2)
            claim = _Claim(shard, recording_name, (start_seconds, line.piece.channel), sound, is_piece=True)
        else:
            claim = _Claim(shard, line.key, _WHOLE_RECORDING, sound, is_piece=False)
        if table != _OWN_TABLES:
            yield (table, line.row or claim.recording), claim
        if claim.is_piece and any(recording.peak_db != SILENCE_DB for recording in recordings):
            yield (claim.recording, claim.span, sound), claim


def _describe_conflict(first: _Claim, second: _Claim) -> str | None:
    """Say what is wrong with two claims to one thing, if anything. A corpus may have a whole clip twice."""
    if first.shard == second.shard:
        return None
    both = f"{first.recording} in {first.shard}.tar and {second.recording} in {second.shard}.tar"
    same_span = first.span == second.span
    if first.recording != second.recording or (same_span and first.sound != second.sound):
        return f"one row of --metadata went to both {both}"
    if same_span and second.is_piece:
        start_seconds, _ = second.span
        return f"the piece at {start_seconds:g} s was cut from both {both}"
    return None
