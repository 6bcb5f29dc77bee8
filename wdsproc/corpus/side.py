"""`--metadata`: tables beside the shards, kept on disk and joined to the samples by name."""

import fcntl
import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from wdsproc.audio.recordings import outlasts
from wdsproc.core.errors import DataError, TransferError, UsageError
from wdsproc.core.problems import Problem
from wdsproc.corpus.side_rows import SideRow, side_rows
from wdsproc.corpus.utterances import Utterance, without_extension
from wdsproc.samples import fields
from wdsproc.samples.events import ROWS_UNUSED, ROWS_USED, Abort, Begin, Dropped, End, Event, Sample
from wdsproc.samples.pieces import give_pieces, put_json, without_captions
from wdsproc.samples.selection import Selection
from wdsproc.storage.scratch import scratch_folder, scratch_path, sweep, temporary_home
from wdsproc.storage.sources import Source, Transfer, redact
from wdsproc.storage.spill import Spill

_NO_ROW = "no row of the table has its name"


def fill(rows: Spill, url: str, selection: Selection, transfer: Transfer) -> Spill:
    for row in side_rows(url, selection.encoding, transfer):
        rows.add(posixpath.basename(row.audio), row)
    rows.finish()
    return rows


@contextmanager
def shared_table(source: Source, selection: Selection, transfer: Transfer) -> Iterator[Path]:
    """One table for all shards. A node's first rank reads it, and the others link to its file."""
    name = hashlib.sha256(
        ascii((source.table, source.table_version, selection.encoding)).encode()
    ).hexdigest()
    lock, made = (scratch_path(temporary_home(), f"{name}-{part}") for part in ("lock", "rows"))
    with scratch_folder() as folder, lock.open("a") as held:
        with suppress(OSError):
            fcntl.flock(held, fcntl.LOCK_EX)
        sweep(temporary_home())  # what a killed job left may be of an older table at the same address
        try:
            os.link(made, folder / "rows")
        except OSError:
            fill(Spill(folder / "rows"), source.table or "", selection, transfer)
            with suppress(OSError):
                os.link(folder / "rows", made)
        try:
            with (folder / "rows").open("rb") as in_use:
                with suppress(OSError):
                    fcntl.flock(in_use, fcntl.LOCK_SH)
                held.close()
                yield folder / "rows"
        finally:
            for path in (made, lock):
                path.unlink(missing_ok=True)


def join_table(
    events: Iterable[Event], selection: Selection, transfer: Transfer, shared: Path | None
) -> Iterator[Event]:
    """Without a `shared` table, each source names its own."""
    rows, join, failure = Spill(shared, finished=True) if shared else None, None, None
    for event in events:
        if isinstance(event, Begin):
            failure, url = None, event.source.table
            try:
                rows = fill(Spill(), url, selection, transfer) if url and not shared else rows
            except (TransferError, UsageError) as error:
                code = "transfer_failed" if isinstance(error, TransferError) else "bad_table"
                failure = Problem(code, f"its table {redact(url or '')}: {error}")
            join = None if rows is None else _Join(rows, selection)
        elif (failure := failure or (join.failure if join else None)) and not isinstance(event, Abort):
            yield from [Abort(failure)] * isinstance(event, End)
            continue
        elif join and isinstance(event, Sample):
            for sample in join.apart(event):
                yield from join.to_pieces(sample) if sample.pieces else join(sample)
            continue
        elif join and isinstance(event, End):
            event.tallies[ROWS_USED] = sum(len(join.named(name)) for name in join.used)
            for row in () if shared else (row for row in join.rows if row.audio not in join.used):
                event.tallies[ROWS_UNUSED] = event.tallies.get(ROWS_UNUSED, 0) + 1
                yield Problem(
                    "unused_row", f"{row.place}: {row.fault or 'no sample has this name'}", row.audio
                )
        yield event


class _Join:
    """One attempt at one shard. `used` has, by a row's name, the name that it was found for."""

    def __init__(self, rows: Spill, selection: Selection) -> None:
        self.rows, self.selection = rows, selection
        self.used: dict[str, str] = {}
        self.failure: Problem | None = None

    def named(self, audio: str) -> list[SideRow]:
        return [row for row in self.rows.get(posixpath.basename(audio)) if row.audio == audio]

    def apart(self, sample: Sample) -> Iterator[Sample]:
        """`talk.0.flac` and `talk.1.flac` came as one sample. Their rows may say otherwise."""
        for field in filter(fields.stem, fields.audio_among(sample.members)):
            name, stem = without_extension(f"{sample.key}.{field}"), fields.stem(field)
            if field in sample.members and self.rows.get(posixpath.basename(name)):
                own = {
                    fields.extension(f): sample.members.pop(f)
                    for f in [*sample.members]
                    if fields.stem(f) == stem
                }
                part = Sample(name, own[fields.extension(field)].offset, own, sample.near_damage)
                part.cut_from = {"key": sample.key, "start": 0, "channel": None, "field": field}
                yield part
        yield from [sample] * bool(sample.members)

    def to_pieces(self, sample: Sample) -> Iterator[Event]:
        """Of a recording that `pack` has listed pieces in. A row is about one piece, or about them all."""
        shared, kept = self._find(sample.key), []
        for piece in sample.pieces:
            if not (found := self._find(piece.json.get(fields.ORIGINAL_KEY, piece.key))) and not shared:
                yield Dropped(Problem("no_metadata", _NO_ROW, piece.key, sample.offset))
                continue
            for each in (each for row in shared for each in row.utterances):
                piece.json |= without_captions(each.metadata, self.selection.caption_fields)
            for each in (each for row in found for each in row.utterances):
                piece.json = self._merged(piece.json, each.metadata)
            kept.append(piece)
        sample.pieces = kept
        yield from [sample] * bool(kept)

    def __call__(self, sample: Sample) -> Iterator[Event]:
        name, sample.key = sample.key, fields.safe_key(sample.key) if sample.cut_from else sample.key
        try:
            if not (found := self._find(name)):
                raise DataError("no_metadata", _NO_ROW)
            own = fields.metadata_of(sample.members, self.selection.encoding)
            if not (listed := [each for row in found for each in row.utterances]):
                raise DataError("no_segments", f"{found[0].place} lists no segment of it")
            if not (cut := _is_cut(sample, listed)) and any(each != listed[0] for each in listed):
                raise DataError("no_metadata", f"{found[0].place} and {found[-1].place} differ on it")
            if not cut and listed[0].fault:
                raise DataError("bad_row", f"{found[0].place}: {listed[0].fault}")
        except DataError as error:
            yield sample.drop(error.code, error.detail)
            return
        if not cut:
            renamed = {} if name == sample.key else {fields.ORIGINAL_KEY: name}
            put_json(sample, self._merged(_as_object(own), listed[0].metadata) | renamed)
            yield sample
            return
        keys: dict[str, Utterance] = {}
        for each in listed:
            key = fields.safe_key(each.name)
            if each.fault:
                yield Dropped(Problem("bad_row", f"{found[0].place}: {each.fault}", key, sample.offset))
            else:
                keys[f"{key}~{len(keys) + 1}" if key in keys else key] = each
        give_pieces(sample, [each.piece(key) for key, each in keys.items()], own, self.selection)
        yield from [sample] * bool(keys)

    def _merged(self, own: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
        """The row's caption wins, under whichever name."""
        names = self.selection.caption_fields
        return (own if without_captions(row, names) == row else without_captions(own, names)) | row

    def _find(self, name: str) -> list[SideRow]:
        """By the whole name. Failing that, one may lack the other's folders, if that leaves no doubt."""
        near, name = self.rows.get(posixpath.basename(name)), name.removeprefix("./")
        found = [row for row in near if row.audio == name]
        found = found or [r for r in near if r.audio.endswith(f"/{name}") or name.endswith(f"/{r.audio}")]
        for row in found:
            if row.audio != found[0].audio or self.used.setdefault(row.audio, name) != name:
                detail = (
                    f"{row.place} may or may not be about {name}: give the rows their samples' whole names"
                )
                self.failure = Problem("bad_table", detail)
        return found


def _is_cut(sample: Sample, listed: list[Utterance]) -> bool:
    if any(each.is_piece for each in listed) or len({each.name for each in listed}) > 1:
        return True
    sounds = (sample.members[field].data for field in fields.audio_among(sample.members))
    return outlasts(next(sounds, b""), listed[0].stated)


def _as_object(document: Any) -> dict[str, Any]:
    return document if isinstance(document, dict) else {"json": document}
