"""Reading the rows of the tables that `folder/overlays/laying.py` lays over finished samples.

Such a row names one sample, and gives it fields. Unlike a row of `tokenize --metadata`, it cannot cut or
reject its sample. So a bad row stops the command, and times serve only to notice a row about a mere part.
"""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import xxhash

from wdsproc.core.errors import DataError, UsageError
from wdsproc.core.text import ENCODING_ADVICE
from wdsproc.corpus.side_tables.merging import is_blank
from wdsproc.corpus.side_tables.rows import fetch_unless_local, guess_file_name
from wdsproc.corpus.tables import time_columns
from wdsproc.corpus.tables.reader import Table
from wdsproc.corpus.tables.records import Record, find_column
from wdsproc.corpus.tables.time_columns import TimeColumns
from wdsproc.corpus.utterances import AUDIO_COLUMNS
from wdsproc.samples import fields
from wdsproc.samples.metadata import SPEAKER_KEYS, tidy_label
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.sources import Transfer

KEY_COLUMNS = ("__key__", "key")
NAME_COLUMNS = (*KEY_COLUMNS, "id", "sid", "utt_id", "utterance_id", "audio_id", *AUDIO_COLUMNS)
_HASH_BLOCK_BYTES = 1 << 20
# The reader's advice names flags that only `pack` and `tokenize` have.
_ADVICE_WITHOUT_FLAGS = {
    ENCODING_ADVICE: "save the table as UTF-8",
    "Name them in order, as in --columns audio,text,speaker": "Add a header, such as key|text|speaker",
}
# A row may leave this share of its sample uncovered, as silence at the ends, within these limits.
_SLACK_SHARE = 0.2
_MIN_SLACK_SECONDS = 0.3
_MAX_SLACK_SECONDS = 2.0
_ASR_WINDOW_SECONDS = 30.0  # Whisper pads a clip to this length, and may end a segment in the padding.
_encode_json = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class TableFile:
    """A table in a local file, which may be a temporary copy.

    Attributes:
        shown: What messages call the table.
        entry: The place, among the user's arguments, of the file, pattern or folder that names it.
    """

    path: str
    shown: str
    content_hash: str
    entry: int

    def require_unchanged(self) -> None:
        """Raise UsageError if the file has changed since it was hashed."""
        if _hash_file(self.path, self.shown) != self.content_hash:
            raise UsageError(f"{self.shown} changed while it was read: wait until it is completely written")


@contextmanager
def fetch_tables(tables: Shards, transfer: Transfer) -> Iterator[list[TableFile]]:
    """Yield the tables that these files, patterns, folders and lists name, in order, as local files."""
    entries = [tables] if isinstance(tables, str | os.PathLike) else tables
    with ExitStack() as stack:
        table_files = []
        for number, entry in enumerate(entries):
            for source in expand_shards([entry], transfer, tables=True):
                fetching = fetch_unless_local(source.url, guess_file_name(source.url), transfer)
                path = stack.enter_context(fetching)
                content_hash = _hash_file(path, source.shown)
                table_files.append(TableFile(path, source.shown, content_hash=content_hash, entry=number))
        yield table_files


def _hash_file(path: str, shown: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(_HASH_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"cannot read {shown}: {error.strerror}") from error
    return digest.hexdigest()


def read_records(table: TableFile, encoding: str | None, is_name: Callable[[str], bool]) -> Iterator[Record]:
    """Yield a table's rows. Raise UsageError at a bad one. `is_name` tells a sample's name from a text."""
    if not os.path.getsize(table.path):
        return
    reader = Table(
        path=table.path,
        shown_path=table.shown,
        encoding=encoding,
        find_audio_columns=lambda columns: find_name_columns(columns)[:1],
        names_recording=is_name,
    )
    try:
        records = reader.read_records()
        if records is None:
            raise UsageError(
                f"{table.shown} needs a header, with a column `key` or `id` that names the sample"
            )
        for record in records:
            if record.fault:
                raise UsageError(f"{table.shown}, row {record.line}: {record.fault}")
            yield record
    except UsageError as error:
        for advice, replacement in _ADVICE_WITHOUT_FLAGS.items():
            if advice in str(error):
                raise UsageError(str(error).replace(advice, replacement)) from error
        raise


def find_name_columns(columns: Collection[str]) -> list[str]:
    """Return the columns that may name a row's sample, the likeliest first."""
    # `find_column` takes `__key__` and `key` for one name, so it would miss the second of them.
    found = [name for name in KEY_COLUMNS if name in columns]
    for wanted in NAME_COLUMNS:
        column = find_column(columns, wanted)
        if column and column not in found:
            found.append(column)
    return found


def parse_name(cell: Any) -> str:
    """Return the name in a cell, or an empty string. A spreadsheet may have turned `7` into `7.0`."""
    if type(cell) is str:
        return cell
    if type(cell) in (int, float) and not is_blank(cell):
        return str(tidy_label(cell))
    return ""


class Columns(NamedTuple):
    """What the columns of a row are for. Each attribute is None or empty if there is no such column.

    Attributes:
        name: The column that names the sample.
        holds_keys: Whether that column is called a key, so that it means an id only where no key fits.
        folder: The column that says which output folder the sample is in.
        url: The column that says which tar it is in, as the reader's `__url__` does.
        split: The column that says which split it is in.
        fields: Each other column, with the field that it sets.
        times: The columns of start, end and channel.
    """

    name: str | None
    holds_keys: bool
    folder: str | None
    url: str | None
    split: str | None
    fields: tuple[tuple[str, str], ...]
    times: TimeColumns | None


@lru_cache(4096)  # Most rows have the same columns as the one before.
def sort_columns(columns: tuple[str, ...], name_column: str | None) -> Columns:
    """Work out what each column is for. `name_column` is the one by which the table names its samples."""
    if name_column not in columns:
        name_column = next(iter(find_name_columns(columns)), None)
    folder = find_column(columns, "folder")
    url = "__url__" if "__url__" in columns else None
    split = find_column(columns, "split")

    field_by_column = {column: column for column in columns}
    # A sample's id rests on its `original_key`, and must stay what the user knows.
    for column in (name_column, folder, url, split, "__key__", fields.ORIGINAL_KEY):
        field_by_column.pop(column or "", None)
    for speaker_key in SPEAKER_KEYS:
        column = find_column(field_by_column, speaker_key)
        if column and speaker_key not in columns:
            field_by_column[column] = speaker_key

    times = time_columns.find_time_columns(dict.fromkeys(columns))
    offset = find_column(columns, "offset")
    if offset and not (times and times.start):
        # NeMo's rows have an offset and a duration, and no end.
        with_start = time_columns.find_time_columns(dict.fromkeys((*columns, "start")))
        times = with_start and with_start._replace(start=offset)
    return Columns(
        name=name_column,
        holds_keys=bool(name_column and find_column([name_column], *KEY_COLUMNS)),
        folder=folder,
        url=url,
        split=split,
        fields=tuple(field_by_column.items()),
        times=times,
    )


def is_text_member(name: str) -> bool:
    """Tell whether a column is named like the text of one recording out of several, as `fr.txt` is."""
    return name.endswith(".txt")


def encode_values(values: dict[str, Any]) -> bytes:
    """Return the values as one line of JSON, whatever their types."""
    try:
        return _encode_json(values)
    except (TypeError, ValueError):
        return fields.json_bytes(values)


def describe_part(
    cells: dict[str, Any], columns: TimeColumns, seconds: float, rate: int, channels: int
) -> str | None:
    """Say which part of a sample the row is evidently about, or return None if it may be about all of it.

    Only the span's length counts, since the span is often the sample's place in a longer recording.
    """
    if channels > 1 and time_columns.parse_channel(cells, columns) is not None:
        return f"one of the {channels} channels"
    try:
        span = time_columns.parse_span(cells, columns)
    except DataError:  # These columns hold something else, such as dates.
        return None
    if span is None or not rate:
        return None
    start, end = span

    units: Sequence[str] = (time_columns.SECONDS, time_columns.MILLISECONDS, time_columns.SAMPLES)
    if columns.unit:
        units = [columns.unit]
    if end is not None:
        lengths = [(end - start) / time_columns.units_per_second(unit, rate) for unit in units]
    else:
        duration = time_columns.parse_duration(cells, columns, rate)
        if duration is None:
            return None
        lengths = [duration]

    slack = min(max(_SLACK_SHARE * seconds, _MIN_SLACK_SECONDS), _MAX_SLACK_SECONDS)
    if any(abs(length - seconds) <= slack for length in lengths):
        return None
    if seconds < lengths[0] <= _ASR_WINDOW_SECONDS:
        return None
    likeliest = min(lengths, key=lambda length: (length > seconds, abs(length - seconds)))
    return f"{likeliest:g} s, and not about the {seconds:g} s"
