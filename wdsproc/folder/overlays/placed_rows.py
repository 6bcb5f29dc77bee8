"""Turning the rows that `folder/overlays/placing.py` has given to one shard into that shard's corrections.

The rows of one sample come together only here. So this is where a table is refused if it contradicts itself,
or if a text is not that of the whole sample.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from wdsproc.core.errors import UsageError
from wdsproc.corpus.side_tables.late_rows import describe_part, encode_values, sort_columns
from wdsproc.folder.overlays.amending import sort_names
from wdsproc.folder.overlays.sample_names import NamedShard
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.samples import fields
from wdsproc.samples.captions import find_captions, find_recording_captions, recording_name
from wdsproc.samples.metadata import get_speaker
from wdsproc.samples.selection import Selection

_PIECE_TIMES = ("start", "end")


class PlacedRow(msgspec.Struct, array_like=True, gc=False):
    """A row that is about the sample at `position` in its shard.

    Attributes:
        table: The position of the row's table among all tables.
        line: The number by which the user finds the row.
        values: The row's fields that are not empty, as JSON.
        has_times: Whether the row has a column such as start, end or channel.
    """

    position: int
    table: int
    line: int
    values: bytes
    has_times: bool


class ShardRows:
    """Checks and joins the rows of one shard. `tables` has the name of each table, for messages.

    `entries` has the `TableFile.entry` of each. The files of one pattern or folder come in no order that the
    user has chosen, so their rows must agree as those of one file must.

    Attributes:
        notes: What the user should know, as the keys of a dict.
    """

    def __init__(self, shard: NamedShard, tables: Sequence[str], entries: Sequence[int]) -> None:
        self.notes: dict[str, None] = {}
        self._shard = shard
        self._tables = tables
        self._entries = entries
        self._receipt = shard.folder_state.receipt_summaries[shard.name]
        self._caption_fields = tuple(shard.folder_state.recipe.caption_fields)

    def make_corrections(self, rows: Sequence[PlacedRow]) -> bytes:
        """Return the corrections as `corrections.py` reads them. Earlier tables' rows come first."""
        if self._shard.has_several_recordings:
            self._require_shared_captions(rows)
        rows_by_position: dict[int, list[PlacedRow]] = {}
        for row in rows:
            if row.has_times:
                self._check_times(row)
            earlier = rows_by_position.setdefault(row.position, [])
            if earlier and self._entries[earlier[-1].table] == self._entries[row.table]:
                self._merge_into(earlier[-1], row)
            else:
                earlier.append(row)

        lines = [b""] * self._receipt.counts.written
        for position, sample_rows in rows_by_position.items():
            lines[position] = b"[%b]" % b",".join([row.values for row in sample_rows])
        return b"\n".join(lines)

    @cached_property
    def _index(self) -> list[IndexRow]:
        return self._shard.read_index(IndexRow)

    def _locate(self, row: PlacedRow) -> str:
        return f"{self._tables[row.table]}, row {row.line}"

    def _find_captions(self, values: dict[str, Any]) -> list[str]:
        return find_captions({"json": values}, (*self._caption_fields, *Selection.caption_fields))

    def _has_caption(self, values: dict[str, Any]) -> bool:
        names = sort_names(tuple(values), self._caption_fields)
        if names.has_dots:
            return bool(self._find_captions(values))
        return bool(names.captions or names.usual_captions)

    def _merge_into(self, first: PlacedRow, second: PlacedRow) -> None:
        """Add the fields of a second row of the same entry. Raise UsageError if the two differ on any."""
        first_values = json.loads(first.values)
        second_values = json.loads(second.values)
        pairs = {
            "caption": (self._find_captions(first_values), self._find_captions(second_values)),
            "speaker": (get_speaker(first_values), get_speaker(second_values)),
        }
        differing = [name for name, value in second_values.items() if first_values.get(name, value) != value]
        for name, (one, other) in pairs.items():
            if one not in (None, []) and other not in (None, []) and one != other:
                differing.append(name)
        if differing and first.table != second.table:
            raise UsageError(
                f"{self._locate(first)} and {self._locate(second)} differ on the {differing[0]} of "
                f"{self._index[first.position].key}: delete a file that an earlier run has left, or name the "
                "files one by one, with the corrections last"
            )
        if differing:
            raise UsageError(
                f"{self._tables[first.table]}: rows {first.line} and {second.line} differ on the "
                f"{differing[0]} of {self._index[first.position].key}. Keep one row for each sample, with "
                "its segments joined, and put corrections into a table of their own that comes later"
            )
        first.values = encode_values(first_values | second_values)

    def _check_times(self, row: PlacedRow) -> None:
        """Refuse a text that is about a part of its sample, and leave a piece its own start and end."""
        values = json.loads(row.values)
        index_row = self._index[row.position]
        columns = sort_columns(tuple(values), None).times
        if columns and index_row.source and self._has_caption(values):
            recording = next(iter(index_row.source.values()))
            seconds = recording.samples / recording.rate
            channels = max(recording.channels, len(index_row.source))  # `--channels each` lists each alone.
            part = describe_part(values, columns, seconds, rate=recording.rate, channels=channels)
            if part:
                raise UsageError(
                    f"{self._locate(row)} is about {part} of {index_row.key}, and a table cannot cut tokens. "
                    "Join each sample's segments into one row, or remove the times and the channel if the "
                    "text is the whole sample's. To cut recordings by a table, give it to tokenize --metadata"
                )
        # A transcriber counts from the piece's own start, which would lose the order of a recording's pieces.
        if index_row.piece and any(name in values for name in _PIECE_TIMES):
            self.notes["pieces keep their own start and end, which say where they lie in their recording"] = (
                None
            )
            row.values = encode_values({name: values[name] for name in values if name not in _PIECE_TIMES})

    def _require_shared_captions(self, rows: Sequence[PlacedRow]) -> None:
        """Refuse one caption for a sample whose recordings have each their own, as translations do."""
        has_own_documents = any(
            fields.stem(field) and fields.extension(field) != "npy" for field in self._receipt.fields
        )
        if not has_own_documents:
            return
        row_by_position = {row.position: row for row in rows if self._has_caption(json.loads(row.values))}
        if not row_by_position:
            return
        for position, sample in enumerate(self._shard.folder_state.read_samples(self._shard.name)):
            if position not in row_by_position:
                continue
            recordings = list(map(recording_name, self._index[position].source))
            documents = sample.documents(self._caption_fields)
            captions = [find_recording_captions(documents, self._caption_fields, name) for name in recordings]
            if any(own != captions[0] for own in captions):
                columns = " and ".join(f"{name}.txt" for name in recordings if name)
                raise UsageError(
                    f"{self._locate(row_by_position[position])} has one caption, but the recordings of "
                    f"{sample.key} have each their own: give them in the columns {columns}"
                )
