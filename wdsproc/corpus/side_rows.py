"""The rows of a table for `--metadata`, in whichever form its corpus has them."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus import rows
from wdsproc.corpus.table_reader import Table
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
    records = Table(path, shown, encoding, _name_column, lambda cell: len(cell.split()) == 1).records()
    if records is None:
        raise UsageError(
            f"{shown} needs a header with a column that names the sample: {', '.join(_NAME_COLUMNS)}"
        )
    return records


def _name_column(cells: Collection[str]) -> list[str]:
    column = find_column(cells, *_NAME_COLUMNS)
    return [column] if column else []


def _row(record: Record, place: str) -> SideRow:
    values: dict[str, Any] = record.values
    if rows.is_cut(values):
        return SideRow(str(values.get("id")), place, rows.from_lhotse(values, in_shar=True))
    if rows.is_yodas(values):
        return SideRow(str(values["audio_id"]), place, list(rows.from_yodas(values)))
    column = find_column(
        (name for name, value in values.items() if type(value) in (str, int)), *_NAME_COLUMNS
    )
    if column is None:
        return SideRow(place, place, [], record.fault or f"it has none of {', '.join(_NAME_COLUMNS)}")
    audio = name = without_extension(str(values[column]).strip().replace("\\", "/").removeprefix("./"))
    if column == "audio_filepath" and "shard_id" in values:  # NeMo's name for a further cut of one member
        audio = re.sub(r"-sub[0-9]+$", "", name)
    nemo = rows.is_nemo(values, column)
    utterance = rows.from_nemo(values, audio, name) if nemo else Utterance(name, audio, values)
    utterance.fault = record.fault or utterance.fault
    return SideRow(audio, place, [utterance], utterance.fault)
