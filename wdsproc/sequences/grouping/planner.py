"""Sort a folder's samples into groups, make their passages, and hand those out shard by shard.

Everything between the steps lies in a temporary SQLite file, so memory does not grow with the folder.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import msgspec
import numpy as np

from wdsproc.core.errors import UsageError, WdsprocError
from wdsproc.folder.state import FolderState
from wdsproc.sequences.grouping.members import Grouping, LeftOutMember, Member, PlannedPassage
from wdsproc.sequences.grouping.pairs import make_pairs
from wdsproc.sequences.grouping.passages import Guest, ShardPassages, StoredPassage
from wdsproc.sequences.grouping.turns import join_turns, make_sort_key
from wdsproc.sequences.outcomes import code_of_reason
from wdsproc.sequences.rows import PassageLimits
from wdsproc.sequences.survey import ShardSurvey

_SCHEMA = """
    PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-4000;
    CREATE TABLE survey(shard INTEGER PRIMARY KEY, outcomes BLOB, held_bits BLOB);
    CREATE TABLE member(split TEXT, is_held INT, label BLOB, turn REAL, start REAL, sort_key BLOB, data BLOB);
    CREATE TABLE outcome(shard INT, number INT, outcome INT, context INT, addresses BLOB);
    CREATE TABLE guest(shard INT, number INT, data BLOB, PRIMARY KEY(shard, number));
"""
_Address = tuple[int, int]
"""The place of a sample's shard among those that are grouped, and the sample's number in the shard's tar."""
_decode_member = msgspec.msgpack.Decoder(Member).decode
_decode_addresses = msgspec.msgpack.Decoder(list[_Address]).decode


@dataclass(frozen=True)
class PassagePlanner:
    """Makes the passages of some shards of one folder.

    Attributes:
        names: The shards, of which each has a survey.
        stream_fields: The fields of the codes that the rows need.
    """

    folder_state: FolderState
    names: Sequence[str]
    grouping: Grouping
    limits: PassageLimits
    stream_fields: Sequence[str]

    def plan(self, surveys: Iterable[ShardSurvey]) -> Iterator[ShardPassages]:
        """Yield the passages of each shard in turn, once all surveys have been taken in."""
        try:
            with closing(sqlite3.connect("")) as database:  # A file without a name vanishes by itself.
                database.executescript(_SCHEMA)
                self._store_members(database, surveys)
                for result in self._make_passages(database):
                    self._store_result(database, result)
                self._copy_guests(database)
                database.execute("CREATE INDEX by_shard ON outcome(shard)")
                for shard in range(len(self.names)):
                    yield self._gather(database, shard)
        except sqlite3.OperationalError as error:
            raise WdsprocError(f"{self.grouping.flag} needs room under TMPDIR: {error}") from error

    def _store_members(self, database: sqlite3.Connection, surveys: Iterable[ShardSurvey]) -> None:
        """Store the samples that fit a passage by themselves, and the outcomes of all the others."""
        has_members = False
        has_groups = False
        for shard, (name, survey) in enumerate(zip(self.names, surveys, strict=True)):
            outcomes = survey.find_lone_outcomes(self.limits)
            split = ascii(self.folder_state.split_of(name))
            is_held = survey.is_held.tolist()
            rows = []
            for member in survey.members:
                has_members = True
                has_groups = has_groups or bool(member.group)
                if outcomes[member.number] < 0:
                    continue
                member.shard = shard
                sort_key = make_sort_key(member.key) if self.grouping.is_turns else None
                order = (member.turn, member.start, sort_key)
                rows.append(
                    (split, is_held[member.number], member.group, *order, msgspec.msgpack.encode(member))
                )
            database.executemany("INSERT INTO member VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            left_out = np.minimum(outcomes, 0).tobytes()
            database.execute("INSERT INTO survey VALUES (?, ?, ?)", (shard, left_out, survey.held_bits))
        if has_members and not has_groups:
            raise UsageError(
                f"no sample of {self.folder_state.url} has the field that {self.grouping.flag} asks for: "
                "correct its spelling, or add it with --metadata"
            )

    def _make_passages(self, database: sqlite3.Connection) -> Iterator[PlannedPassage | LeftOutMember]:
        """Go through the groups. None has samples of two splits, or of both sides of a holdout."""
        rows = database.execute(
            "SELECT split, is_held, label, data FROM member "
            "ORDER BY split, is_held, label, turn, start, sort_key, rowid"
        )
        for (_, _, label), group_rows in groupby(rows, itemgetter(0, 1, 2)):
            members = (_decode_member(row[-1]) for row in group_rows)
            if label and self.grouping.is_turns:
                yield from join_turns(members, self.limits, self.grouping)
            elif label:
                yield from make_pairs(members, self.limits)
            elif self.grouping.is_turns:  # A sample of no conversation is one by itself.
                yield from (PlannedPassage([member], context=0) for member in members)
            else:
                yield from (LeftOutMember(member, "no_prompt") for member in members)

    def _store_result(self, database: sqlite3.Connection, result: PlannedPassage | LeftOutMember) -> None:
        """Store a passage with the shard of its first sample that bears a loss, and note its guests."""
        insert = "INSERT INTO outcome VALUES (?, ?, ?, ?, ?)"
        if isinstance(result, LeftOutMember):
            member = result.member
            database.execute(insert, (member.shard, member.number, code_of_reason(result.reason), 0, None))
            return
        host = result.members[result.context]
        length = self.limits.overhead + sum(member.length for member in result.members)
        addresses = [(member.shard, member.number) for member in result.members]
        database.execute(
            insert, (host.shard, host.number, length, result.context, msgspec.msgpack.encode(addresses))
        )
        for shard, number in addresses:
            if shard != host.shard:
                database.execute("INSERT OR IGNORE INTO guest VALUES (?, ?, NULL)", (shard, number))

    def _copy_guests(self, database: sqlite3.Connection) -> None:
        """Read, once each, the shards of which other shards' passages need a sample."""
        caption_fields = self.folder_state.recipe.caption_fields
        for shard, name in enumerate(self.names):
            numbers = {
                row[0] for row in database.execute("SELECT number FROM guest WHERE shard = ?", (shard,))
            }
            if not numbers:
                continue
            for number, sample in enumerate(self.folder_state.read_samples(name)):
                if number in numbers:
                    data = msgspec.msgpack.encode(Guest.copy(sample, self.stream_fields, caption_fields))
                    update = "UPDATE guest SET data = ? WHERE shard = ? AND number = ?"
                    database.execute(update, (data, shard, number))

    def _gather(self, database: sqlite3.Connection, shard: int) -> ShardPassages:
        """Return one shard's passages, with their guests."""
        query = "SELECT outcomes, held_bits FROM survey WHERE shard = ?"
        outcome_bytes, held_bits = database.execute(query, (shard,)).fetchone()
        outcomes = np.frombuffer(outcome_bytes, np.int32).copy()
        passages = {}
        guest_places: dict[_Address, int] = {}
        rows = database.execute(
            "SELECT number, outcome, context, addresses FROM outcome WHERE shard = ?", (shard,)
        )
        for number, outcome, context, addresses in rows:
            outcomes[number] = outcome
            if outcome < 0:
                continue
            samples = []
            for address in _decode_addresses(addresses):
                if address[0] == shard:
                    samples.append(address[1])
                else:
                    samples.append(-1 - guest_places.setdefault(address, len(guest_places)))
            passages[number] = StoredPassage(samples=samples, context=context)

        guests = []
        for address in guest_places:
            (data,) = database.execute(
                "SELECT data FROM guest WHERE shard = ? AND number = ?", address
            ).fetchone()
            guests.append(msgspec.msgpack.decode(data, type=Guest))
        return ShardPassages(
            outcome_bytes=outcomes.tobytes(), held_bits=held_bits, passages=passages, guests=guests
        )
