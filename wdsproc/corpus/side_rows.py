"""The rows of a table for `--metadata`, in whichever form its corpus has them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError, first_line, require
from wdsproc.corpus import tables, utterances
from wdsproc.corpus.json_lists import json_items
from wdsproc.corpus.tables import Record, find_column
from wdsproc.corpus.utterances import AUDIO_COLUMNS, Utterance, without_extension
from wdsproc.storage.registry import can_reread, is_local, location, open_source
from wdsproc.storage.retrying import retried
from wdsproc.storage.scratch import scratch_folder
from wdsproc.storage.sources import Source, Transfer, redact

# GigaSpeech's rows also have a `path`, which is that of the recording they were cut from.
_NAME_COLUMNS = ("__key__", "key", "sid", *AUDIO_COLUMNS, "id", "utt_id", "utterance_id", "audio_id")


class SideRow(NamedTuple):
    """`audio` is the name of the member that it is about, without its extension."""

    audio: str
    place: str
    utterances: list[Utterance]
    fault: str | None = None


def side_rows(url: str, encoding: str | None, transfer: Transfer) -> Iterator[SideRow]:
    name = (
        (location(url) or "table.jsonl").rpartition("/")[2]
        if not url.startswith("pipe:")
        else _in_command(url)
    )
    with _as_file(url, name, transfer) as path:
        for record in _records(path, redact(url), encoding):
            yield _row(record, f"{name}, row {record.line}")


def _in_command(url: str) -> str:
    found = re.search(r"[\w.-]+\.(jsonl?|ndjson|[ct]sv|txt|parquet)(\.gz)?\b", url)
    return found[0] if found else "table.jsonl"


@contextmanager
def _as_file(url: str, name: str, transfer: Transfer) -> Iterator[str]:
    if is_local(url) and Path(url).is_file():
        yield url
        return
    with scratch_folder() as folder:

        def attempt() -> None:
            with open_source(Source(url), transfer) as incoming, (folder / name).open("wb") as file:
                file.writelines(incoming.blocks())

        retried(attempt, transfer.retries * can_reread(Source(url)))
        yield str(folder / name)


def _records(path: str, shown: str, encoding: str | None) -> Iterator[Record]:
    if path.lower().endswith(".parquet"):
        yield from _parquet_records(path, shown)
        return
    if tables.first_character(path, encoding) == "[":  # a list may be one line, far longer than a row
        for number, item in enumerate(json_items(path, shown=shown, encoding=encoding), 1):
            yield Record(number, item if isinstance(item, dict) else {})
        return
    lines = partial(tables.read_lines, path, encoding)
    top = tables.top_lines(lines())
    start, kind = top[0][1].lstrip()[:1] if top else "", path.lower().removesuffix(".gz").rpartition(".")[2]
    if start == "{" or kind in ("json", "jsonl", "ndjson"):
        yield from tables.json_records(lines())
    elif header := tables.find_header(
        top if kind in ("csv", "tsv") else top[:1], partial(_is_header, kind), kind == "csv"
    ):
        named = [find_column(header.cells, *_NAME_COLUMNS) or ""]
        yield from tables.table_records(lines(), header, shown, named, lambda c: len(c.split()) == 1)
    elif kind in ("csv", "tsv"):
        raise UsageError(
            f"{shown} needs a header with a column that names the sample: {', '.join(_NAME_COLUMNS)}"
        )
    else:
        for number, name, text, fault in tables.pairs(lines()):
            yield Record(number, {"key": name, "text": text}, fault)


def _is_header(kind: str, cells: list[str]) -> bool:
    """In a text file, a transcript with commas is none."""
    return bool(find_column(cells, *_NAME_COLUMNS)) and (kind in ("csv", "tsv") or " " not in "".join(cells))


def _parquet_records(path: str, shown: str) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", "datasets", "a table in parquet")
    try:
        with open(path, "rb") as file:
            rows = (
                row for batch in parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist()
            )
            yield from (Record(number, row) for number, row in enumerate(rows))
    except Exception as error:  # pyarrow has a kind of error for each part of a file
        raise UsageError(f"cannot read {shown} as parquet: {first_line(error)}") from error


def _row(record: Record, place: str) -> SideRow:
    values: dict[str, Any] = record.values
    if utterances.is_cut(values):
        return SideRow(str(values.get("id")), place, utterances.from_lhotse(values, in_shar=True))
    if utterances.is_yodas(values):
        return SideRow(str(values["audio_id"]), place, list(utterances.from_yodas(values)))
    column = find_column(
        (name for name, value in values.items() if type(value) in (str, int)), *_NAME_COLUMNS
    )
    if column is None:
        return SideRow(place, place, [], record.fault or f"it has none of {', '.join(_NAME_COLUMNS)}")
    audio = name = without_extension(str(values[column]).strip().replace("\\", "/").removeprefix("./"))
    if column == "audio_filepath" and "shard_id" in values:  # NeMo's name for a further cut of one member
        audio = re.sub(r"-sub[0-9]+$", "", name)
    nemo = utterances.is_nemo(values, column)
    utterance = utterances.from_nemo(values, audio, name) if nemo else Utterance(name, audio, values)
    utterance.fault = record.fault or utterance.fault
    return SideRow(audio, place, [utterance], utterance.fault)
