"""The pipeline stage that joins the rows of a side table, `--metadata`, to the samples of a shard.

A sample's rows either add fields to the sample, or list the pieces that are to be cut from its recording.
"""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from wdsproc.audio.recordings import is_longer_than, read_stated_shape
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.corpus.side_tables.matching import WHOLE_NAMES_ADVICE, RowMatcher, UnsureRow, row_identity
from wdsproc.corpus.side_tables.merging import (
    has_caption,
    merge_into_sample,
    merge_into_whole_piece,
    merge_row,
    without_overriding_blanks,
)
from wdsproc.corpus.side_tables.rows import SideRow
from wdsproc.corpus.side_tables.spans import with_spans
from wdsproc.corpus.side_tables.table import SideTable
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
from wdsproc.samples.pieces import attach_pieces, put_json, without_captions
from wdsproc.samples.selection import Selection
from wdsproc.storage.sources import Source, Transfer, redact

_NO_ROW = "no row of the table has its name"
_SKIPPED = "its row has _skipme"
_ROUNDING_SECONDS = 0.05  # At worst, tables round a length to tenths of a second.


def join_table(
    events: Iterable[Event], selection: Selection, transfer: Transfer, shared: Path | None
) -> Iterator[Event]:
    """Give each sample the fields or the pieces that its rows state.

    `shared` is the file of the one table for all shards. Without it, each source names its own table. If a
    table cannot be read or does not fit, the rest of that shard is passed over, and the shard is aborted.
    """
    shared_table = SideTable.open(shared) if shared else None
    join = None
    failure = None
    for event in events:
        if isinstance(event, ShardBegin):
            join, failure = _begin_shard(event.source, shared_table, selection, transfer)
            yield event
        elif failure:
            if isinstance(event, ShardEnd):
                yield ShardAbort(failure)
            elif isinstance(event, ShardAbort):
                yield event
        elif join and isinstance(event, Sample):
            try:
                yield from join.join_sample(event)
            except UnsureRow as error:
                failure = Problem("bad_table", str(error))
        elif join and isinstance(event, ShardEnd):
            event.tallies[ROWS_USED] = join.rows_used
            if shared_table is None:  # The rows of a shared table may still be used by other shards.
                yield from join.report_unused_rows(event)
            yield event
        else:
            yield event


def _begin_shard(
    source: Source, table: SideTable | None, selection: Selection, transfer: Transfer
) -> tuple["_ShardJoin | None", Problem | None]:
    """Return the join for one attempt at a shard, or else why its table cannot be read.

    Both are None for a shard that has no table.
    """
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
        self._sample_name_by_row: dict[str, str] = {}  # The keys are the identities of the rows taken.

    def join_sample(self, sample: Sample) -> Iterator[Event]:
        """Yield the sample with its rows joined, and a `DroppedSample` for whatever of it is left out.

        Raise UnsureRow if it is in doubt which rows are about the sample.
        """
        for separated in self._separate_recordings(sample):
            if separated.pieces:
                yield from self._join_listed_pieces(separated)
            else:
                yield from self._join_recording(separated)

    def report_unused_rows(self, end: ShardEnd) -> Iterator[Problem]:
        """Yield a warning for each row that no sample took, and count that row in the tallies of `end`."""
        for row in self._table:
            if row_identity(row) not in self._sample_name_by_row:
                end.tallies[ROWS_UNUSED] = end.tallies.get(ROWS_UNUSED, 0) + 1
                cause = row.fault or "no sample has this name"
                yield Problem("unused_row", f"{row.place}: {cause}", key=row.audio)

    def _take_rows(self, name: str) -> list[SideRow]:
        """Return the rows about this name. Raise UnsureRow if another name has taken one of those rows."""
        name = name.removeprefix("./")
        rows = self._matcher.find_rows(name)
        identities = [row_identity(row) for row in rows]
        # Several rows can share an identity, so they are all counted before any is marked as taken.
        for identity in identities:
            if identity not in self._sample_name_by_row:
                self.rows_used += 1
        for row, identity in zip(rows, identities, strict=True):
            first_name = self._sample_name_by_row.setdefault(identity, name)
            if first_name != name:
                raise UnsureRow(f"{row.place} may or may not be about {name}: {WHOLE_NAMES_ADVICE}")
        return rows

    def _separate_recordings(self, sample: Sample) -> Iterator[Sample]:
        """Yield a sample of its own for each recording that has its own rows, and then what is left.

        WebDataset ends a key at its first dot, so `talk.0.flac` and `talk.1.flac` come as one sample.
        """
        for field in filter(fields.stem, fields.find_audio_fields(sample.members)):
            if field not in sample.members:  # It has left with another recording of the same stem.
                continue
            name = without_extension(f"{sample.key}.{field}")
            if not any(self._table.rows_ending_in(posixpath.basename(name))):
                continue
            members = {}
            for other_field in list(sample.members):
                if fields.stem(other_field) == fields.stem(field):
                    members[fields.extension(other_field)] = sample.members.pop(other_field)
            offset = members[fields.extension(field)].offset
            separated = Sample(key=name, offset=offset, members=members, near_damage=sample.near_damage)
            separated.cut_from = {"key": sample.key, "start": 0, "channel": None, "field": field}
            yield separated
        if sample.members:
            yield sample

    def _join_listed_pieces(self, sample: Sample) -> Iterator[Event]:
        """Join the pieces that `pack` has listed in a recording. A row is about one piece, or about all."""
        recording_rows = self._take_rows(sample.key)
        if recording_rows:
            sample.row = row_identity(recording_rows[0])
        kept_pieces = []
        for piece in sample.pieces:
            piece_rows = self._take_rows(piece.json.get(fields.ORIGINAL_KEY, piece.key))
            if not piece_rows and not recording_rows:
                yield _drop_piece(sample, piece.key, "no_metadata", _NO_ROW)
            elif any(map(_is_skipped, _utterances_of(piece_rows or recording_rows))):
                yield _drop_piece(sample, piece.key, "skipped_row", _SKIPPED)
            else:
                self._merge_into_piece(piece, recording_rows, piece_rows)
                kept_pieces.append(piece)
                if piece_rows:
                    sample.piece_rows[piece.key] = row_identity(piece_rows[0])
        sample.pieces = kept_pieces
        if kept_pieces:
            yield sample

    def _merge_into_piece(
        self, piece: Piece, recording_rows: list[SideRow], piece_rows: list[SideRow]
    ) -> None:
        """Add the fields of both kinds of row. A whole recording's caption is not true of one piece."""
        for utterance in _utterances_of(recording_rows):
            inherited = without_captions(utterance.metadata, self._selection.caption_fields)
            piece.json = merge_row(piece.json, inherited, self._selection)
        for utterance in _utterances_of(piece_rows):
            piece.json = merge_row(piece.json, utterance.metadata, self._selection)

    def _join_recording(self, sample: Sample) -> Iterator[Event]:
        """Join a sample that has no pieces yet. Its rows either cut it, or add their fields to it."""
        name = sample.key
        if sample.cut_from:  # The name of a separated recording has a dot, which no key may have.
            sample.key = fields.safe_key(name)
        rows = self._take_rows(name)
        try:
            if not rows:
                raise DataError("no_metadata", self._explain_missing_row(name))
            place = rows[0].place
            own_json = fields.parse_metadata(sample.members, self._selection.encoding)
            listed = _utterances_of(rows)
            if not listed:
                raise DataError("no_segments", f"{place} lists no segment of it")
            listed = with_spans(listed, _first_recording(sample), place)
        except DataError as error:
            yield sample.drop(error.code, error.detail)
            return
        sample.row = row_identity(rows[0])

        wanted = []
        for utterance in listed:
            if _is_skipped(utterance):
                key = sample.key if len(listed) == 1 else fields.safe_key(utterance.name)
                yield _drop_piece(sample, key, "skipped_row", _SKIPPED)
            else:
                wanted.append(utterance)
        if not wanted:
            return

        first = wanted[0]
        if _must_be_cut(sample, listed, first):
            yield from self._give_pieces(sample, own_json, wanted, place)
        elif any(utterance != first for utterance in wanted):
            yield sample.drop("no_metadata", f"{place} and {rows[-1].place} differ on it")
        elif first.fault:
            yield sample.drop("bad_row", f"{place}: {first.fault}")
        else:
            metadata = merge_into_sample(sample, own_json, first.metadata, self._selection)
            if name != sample.key:
                metadata[fields.ORIGINAL_KEY] = name
            put_json(sample, metadata)
            yield sample

    def _explain_missing_row(self, name: str) -> str:
        row_of_other_shard = next(self._table.rows_named(name), None)
        if row_of_other_shard:
            return f"its rows have the shard_id of another shard, as {row_of_other_shard.place}"
        return _NO_ROW

    def _give_pieces(
        self, sample: Sample, own_json: Any, utterances: list[Utterance], place: str
    ) -> Iterator[Event]:
        """Give the recording one piece for each utterance. `own_json` is the JSON that it came with."""
        pieces: dict[str, Piece] = {}
        for utterance in utterances:
            key = fields.safe_key(utterance.name)
            if utterance.fault:
                yield _drop_piece(sample, key, "bad_row", f"{place}: {utterance.fault}")
                continue
            if key in pieces:
                key = f"{key}~{len(pieces) + 1}"
            pieces[key] = utterance.to_piece(key)
        for piece in pieces.values():
            is_whole_recording = len(utterances) == 1 and _fills_recording(piece, sample)
            if is_whole_recording and not has_caption(piece.json, self._selection):
                piece.json = merge_into_whole_piece(sample, own_json, piece.json, self._selection)
                own_json = {}  # The one piece has all those fields, so none are left to inherit.
            elif isinstance(own_json, dict):
                inherited = without_captions(own_json, self._selection.caption_fields)
                piece.json = without_overriding_blanks(piece.json, inherited)
        attach_pieces(sample, list(pieces.values()), own_json, self._selection)
        if pieces:
            yield sample


def _utterances_of(rows: list[SideRow]) -> list[Utterance]:
    return [utterance for row in rows for utterance in row.utterances]


def _drop_piece(sample: Sample, key: str, code: str, detail: str) -> DroppedSample:
    return DroppedSample(Problem(code, detail, key=key, offset=sample.offset))


def _is_skipped(utterance: Utterance) -> bool:
    """Read NeMo's `_skipme`, which is a boolean, a number or a reason, and is text in a CSV."""
    value = utterance.metadata.get("_skipme")
    return bool(value) and str(value).strip().lower() not in ("", "0", "0.0", "false", "nan")


def _must_be_cut(sample: Sample, listed: list[Utterance], first_wanted: Utterance) -> bool:
    """Tell whether the rows name parts of the recording, or a duration that is shorter than the recording."""
    if any(utterance.is_piece for utterance in listed):
        return True
    if len({utterance.name for utterance in listed}) > 1:
        return True
    return is_longer_than(_first_recording(sample), first_wanted.stated_duration)


def _fills_recording(piece: Piece, sample: Sample) -> bool:
    """Tell whether a piece lasts from the recording's start to the end that the file's header states."""
    if piece.start != 0:
        return False
    if piece.end is None:
        return True
    shape = read_stated_shape(_first_recording(sample))
    if shape is None:
        return False
    samples, rate, _ = shape
    return samples / rate <= piece.end + _ROUNDING_SECONDS


def _first_recording(sample: Sample) -> bytes:
    """Return the bytes of the sample's first recording, or no bytes if it has none."""
    recordings = (sample.members[field].data for field in fields.find_audio_fields(sample.members))
    return next(recordings, b"")
