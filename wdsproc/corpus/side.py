"""The stage that joins the rows of `--metadata` to the samples of a shard."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wdsproc.audio.recordings import outlasts, stated_shape
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.corpus.side_fields import (
    has_caption,
    joined_json,
    merge_row,
    whole_piece_json,
    without_blanks_over,
)
from wdsproc.corpus.side_matching import WHOLE_NAMES_ADVICE, RowMatcher, UnsureRow, row_identity
from wdsproc.corpus.side_rows import SideRow
from wdsproc.corpus.side_table import SideTable
from wdsproc.corpus.side_times import with_times
from wdsproc.corpus.utterances import Utterance, without_extension
from wdsproc.samples import fields
from wdsproc.samples.events import (
    ROWS_UNUSED,
    ROWS_USED,
    DroppedSample,
    Event,
    Piece,
    Sample,
    ShardAbort,
    ShardBegin,
    ShardEnd,
)
from wdsproc.samples.pieces import give_pieces, put_json, without_captions
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Source, Transfer, redact

_NO_ROW = "no row of the table has its name"
_SKIPPED = "its row has _skipme"
_ROUNDING_SECONDS = 0.05  # tables round a length to tenths at worst


def join_table(
    events: Iterable[Event], selection: Selection, transfer: Transfer, shared: Path | None
) -> Iterator[Event]:
    """Give each sample the fields or the pieces that its rows state.

    `shared` is the file of the one table for all shards. Without it, each source names its own table.
    """
    shared_rows = SideTable.open(shared) if shared else None
    join = None
    failure = None
    for event in events:
        if isinstance(event, ShardBegin):
            join, failure = _begin(event.source, shared_rows, selection, transfer)
            yield event
        elif failure:
            if isinstance(event, ShardEnd):
                yield ShardAbort(failure)
            elif isinstance(event, ShardAbort):
                yield event
        elif join and isinstance(event, Sample):
            try:
                yield from join.joined(event)
            except UnsureRow as error:
                failure = Problem("bad_table", str(error))
        elif join and isinstance(event, ShardEnd):
            event.tallies[ROWS_USED] = join.rows_used
            if shared_rows is None:
                yield from join.unused_rows(event)
            yield event
        else:
            yield event


def _begin(
    source: Source, table: SideTable | None, selection: Selection, transfer: Transfer
) -> tuple["_ShardJoin | None", Problem | None]:
    """Return the join for one attempt at a shard, or else why its table cannot be read."""
    if table is None and source.table:
        try:
            table = SideTable.read(source.table, selection.encoding, transfer)
        except (TransferError, UsageError) as error:
            code = "transfer_failed" if isinstance(error, TransferError) else "bad_table"
            return None, Problem(code, f"its table {redact(source.table)}: {error}")
    if table is None:
        return None, None
    return _ShardJoin(table, source, selection), None


class _ShardJoin:
    """Joins the samples of one attempt at one shard, and remembers which rows they took."""

    def __init__(self, table: SideTable, shard: Source, selection: Selection) -> None:
        self.rows_used = 0
        self._table = table
        self._matcher = RowMatcher(table, shard)
        self._selection = selection
        self._taken_by: dict[str, str] = {}  # by a row's identity, the name of its sample

    def joined(self, sample: Sample) -> Iterator[Event]:
        """Yield the sample with its rows joined, and whatever of it is left out. Raises UnsureRow."""
        for part in self._apart(sample):
            if part.pieces:
                yield from self._join_listed_pieces(part)
            else:
                yield from self._join_recording(part)

    def unused_rows(self, end: ShardEnd) -> Iterator[Problem]:
        """Yield a warning for each row that no sample took, and count it in the tallies of `end`."""
        for row in self._table:
            if row_identity(row) not in self._taken_by:
                end.tallies[ROWS_UNUSED] = end.tallies.get(ROWS_UNUSED, 0) + 1
                cause = row.fault or "no sample has this name"
                yield Problem("unused_row", f"{row.place}: {cause}", row.audio)

    def _take_rows(self, name: str) -> list[SideRow]:
        """Return the rows about this name. Raises UnsureRow if another name has taken one of them."""
        name = name.removeprefix("./")
        rows = self._matcher.rows_for(name)
        identities = [row_identity(row) for row in rows]
        self.rows_used += sum(identity not in self._taken_by for identity in identities)
        for row, identity in zip(rows, identities, strict=True):
            if self._taken_by.setdefault(identity, name) != name:
                raise UnsureRow(f"{row.place} may or may not be about {name}: {WHOLE_NAMES_ADVICE}")
        return rows

    def _apart(self, sample: Sample) -> Iterator[Sample]:
        """Part `talk.0.flac` from `talk.1.flac`, which came as one sample, if they have rows of their own."""
        for field in filter(fields.stem, fields.audio_among(sample.members)):
            name = without_extension(f"{sample.key}.{field}")
            if field not in sample.members or not any(self._table.ending_in(posixpath.basename(name))):
                continue
            own_fields = [each for each in sample.members if fields.stem(each) == fields.stem(field)]
            members = {fields.extension(each): sample.members.pop(each) for each in own_fields}
            part = Sample(name, members[fields.extension(field)].offset, members, sample.near_damage)
            part.cut_from = {"key": sample.key, "start": 0, "channel": None, "field": field}
            yield part
        if sample.members:
            yield sample

    def _join_listed_pieces(self, sample: Sample) -> Iterator[Event]:
        """Join the pieces that `pack` has listed in a recording. A row is about one piece, or them all."""
        about_all = self._take_rows(sample.key)
        if about_all:
            sample.row = row_identity(about_all[0])
        kept = []
        for piece in sample.pieces:
            rows = self._take_rows(piece.json.get(fields.ORIGINAL_KEY, piece.key))
            if not rows and not about_all:
                yield DroppedSample(Problem("no_metadata", _NO_ROW, piece.key, sample.offset))
            elif any(map(_is_skipped, _utterances(rows or about_all))):
                yield DroppedSample(Problem("skipped_row", _SKIPPED, piece.key, sample.offset))
            else:
                self._add_fields(piece, about_all, rows)
                kept.append(piece)
                if rows:
                    sample.piece_rows[piece.key] = row_identity(rows[0])
        sample.pieces = kept
        if kept:
            yield sample

    def _add_fields(self, piece: Piece, about_all: list[SideRow], about_piece: list[SideRow]) -> None:
        for each in _utterances(about_all):
            inherited = without_captions(each.metadata, self._selection.caption_fields)
            piece.json = merge_row(piece.json, inherited, self._selection)
        for each in _utterances(about_piece):
            piece.json = merge_row(piece.json, each.metadata, self._selection)

    def _join_recording(self, sample: Sample) -> Iterator[Event]:
        name = sample.key
        if sample.cut_from:
            sample.key = fields.safe_key(name)
        rows = self._take_rows(name)
        try:
            if not rows:
                raise DataError("no_metadata", self._why_no_row(name))
            own = fields.metadata_of(sample.members, self._selection.encoding)
            listed = _utterances(rows)
            if not listed:
                raise DataError("no_segments", f"{rows[0].place} lists no segment of it")
            listed = with_times(listed, _first_sound(sample), rows[0].place)
        except DataError as error:
            yield sample.drop(error.code, error.detail)
            return
        sample.row = row_identity(rows[0])
        wanted = []
        for each in listed:
            if _is_skipped(each):
                key = sample.key if len(listed) == 1 else fields.safe_key(each.name)
                yield DroppedSample(Problem("skipped_row", _SKIPPED, key, sample.offset))
            else:
                wanted.append(each)
        if not wanted:
            return
        if _is_cut(sample, listed, wanted[0]):
            yield from self._cut(sample, own, wanted, rows[0].place)
        elif any(each != wanted[0] for each in wanted):
            yield sample.drop("no_metadata", f"{rows[0].place} and {rows[-1].place} differ on it")
        elif wanted[0].fault:
            yield sample.drop("bad_row", f"{rows[0].place}: {wanted[0].fault}")
        else:
            metadata = joined_json(sample, own, wanted[0].metadata, self._selection)
            if name != sample.key:
                metadata[fields.ORIGINAL_KEY] = name
            put_json(sample, metadata)
            yield sample

    def _why_no_row(self, name: str) -> str:
        elsewhere = next(self._table.named(name), None)
        return f"its rows have the shard_id of another shard, as {elsewhere.place}" if elsewhere else _NO_ROW

    def _cut(self, sample: Sample, own: Any, utterances: list[Utterance], place: str) -> Iterator[Event]:
        """Give the recording one piece for each utterance."""
        pieces: dict[str, Piece] = {}
        for each in utterances:
            key = fields.safe_key(each.name)
            if each.fault:
                yield DroppedSample(Problem("bad_row", f"{place}: {each.fault}", key, sample.offset))
                continue
            if key in pieces:
                key = f"{key}~{len(pieces) + 1}"
            pieces[key] = each.piece(key)
        for piece in pieces.values():
            is_whole = len(utterances) == 1 and _fills_recording(piece, sample)
            if is_whole and not has_caption(piece.json, self._selection):
                piece.json = whole_piece_json(sample, own, piece.json, self._selection)
                own = {}  # the one piece has all of it now
            elif isinstance(own, dict):
                inherited = without_captions(own, self._selection.caption_fields)
                piece.json = without_blanks_over(inherited, piece.json)
        give_pieces(sample, list(pieces.values()), own, self._selection)
        if pieces:
            yield sample


def _utterances(rows: list[SideRow]) -> list[Utterance]:
    return [each for row in rows for each in row.utterances]


def _is_skipped(utterance: Utterance) -> bool:
    """Read NeMo's `_skipme`, which is a boolean, a number or a reason, and is text in a CSV."""
    value = utterance.metadata.get("_skipme")
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "nan")


def _is_cut(sample: Sample, listed: list[Utterance], first_wanted: Utterance) -> bool:
    if any(each.is_piece for each in listed) or len({each.name for each in listed}) > 1:
        return True
    return outlasts(_first_sound(sample), first_wanted.stated)


def _fills_recording(piece: Piece, sample: Sample) -> bool:
    """Tell whether a piece lasts from the recording's start to its end, as the file's header gives that."""
    if piece.start != 0:
        return False
    if piece.end is None:
        return True
    shape = stated_shape(_first_sound(sample))
    return shape is not None and shape[0] / shape[1] <= piece.end + _ROUNDING_SECONDS


def _first_sound(sample: Sample) -> bytes:
    sounds = (sample.members[field].data for field in fields.audio_among(sample.members))
    return next(sounds, b"")
