"""Reading the rows of a side table, in whichever form its corpus has them, from any address."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from wdsproc.core.errors import UsageError
from wdsproc.corpus.tables import manifests
from wdsproc.corpus.tables.reader import Table
from wdsproc.corpus.tables.records import Record, find_column
from wdsproc.corpus.utterances import AUDIO_COLUMNS, Utterance, without_extension
from wdsproc.storage.registry import can_reread, find_location, is_local, open_source
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.scratch import scratch_folder
from wdsproc.storage.sources import Source, Transfer, redact

# The first of these columns that a row has names its sample. `sid` comes before the audio columns, because
# GigaSpeech's rows also have a `path`, which is that of the recording that they were cut from.
_NAME_COLUMNS = ("__key__", "key", "sid", *AUDIO_COLUMNS, "id", "utt_id", "utterance_id", "audio_id")
_TABLE_NAME_IN_COMMAND = re.compile(r"[\w.-]+\.(jsonl?|ndjson|[ct]sv|txt|parquet)(\.gz)?\b")
_DEFAULT_TABLE_NAME = "table.jsonl"


class SideRow(NamedTuple):
    """One row of a side table.

    Attributes:
        audio: The name of the member that the row is about, without its extension.
        place: Where the user finds the row.
        utterances: What the row says. A row of lhotse or YODAS can list several utterances.
        fault: Why the row is bad, if it is.
    """

    audio: str
    place: str
    utterances: list[Utterance]
    fault: str | None = None


def read_side_rows(url: str, encoding: str | None, transfer: Transfer) -> Iterator[SideRow]:
    """Yield the rows of the table at a path, an address or a `pipe:` command."""
    file_name = guess_file_name(url)
    with fetch_unless_local(url, file_name, transfer) as path:
        table = Table(
            path=path,
            shown_path=redact(url),
            encoding=encoding,
            find_audio_columns=_find_name_column,
            names_recording=_is_one_word,
        )
        records = table.read_records()
        if records is None:
            raise UsageError(
                f"{table.shown_path} needs a header with a column that names the sample: "
                f"{', '.join(_NAME_COLUMNS)}"
            )
        for record in records:
            yield _parse_row(record, place=f"{file_name}, row {record.line}")


def guess_file_name(url: str) -> str:
    """Return the name of a table's file, whose extension tells the table's form."""
    if url.startswith("pipe:"):
        match = _TABLE_NAME_IN_COMMAND.search(url)
        return match[0] if match else _DEFAULT_TABLE_NAME
    path = find_location(url) or _DEFAULT_TABLE_NAME
    return path.rpartition("/")[2]


@contextmanager
def fetch_unless_local(url: str, file_name: str, transfer: Transfer) -> Iterator[str]:
    """Yield the path of a local file with the table, since the reader has to open a table several times."""
    if is_local(url) and Path(url).is_file():
        yield url
        return
    source = Source(url)
    with scratch_folder() as folder:
        path = folder / file_name

        def download() -> None:
            with open_source(source, transfer) as incoming, path.open("wb") as file:
                file.writelines(incoming.blocks())

        retries = transfer.retries if can_reread(source) else 0
        call_with_retries(download, retries)
        yield str(path)


def _find_name_column(columns: Collection[str]) -> list[str]:
    column = find_column(columns, *_NAME_COLUMNS)
    return [column] if column else []


def _is_one_word(cell: str) -> bool:
    return len(cell.split()) == 1


def _parse_row(record: Record, place: str) -> SideRow:
    """Read a row as lhotse's or YODAS's, or else as one utterance that a column names."""
    cells = record.values
    if manifests.is_lhotse_cut(cells):
        utterances = manifests.parse_lhotse_cut(cells, in_shar=True)
        return SideRow(audio=str(cells.get("id")), place=place, utterances=utterances)
    if manifests.is_yodas_row(cells):
        utterances = list(manifests.parse_yodas_row(cells))
        return SideRow(audio=str(cells["audio_id"]), place=place, utterances=utterances)

    columns_fit_for_a_name = (column for column, cell in cells.items() if type(cell) in (str, int))
    name_column = find_column(columns_fit_for_a_name, *_NAME_COLUMNS)
    if name_column is None:
        fault = record.fault or f"it has none of {', '.join(_NAME_COLUMNS)}"
        return SideRow(audio=place, place=place, utterances=[], fault=fault)
    path = str(cells[name_column]).strip().replace("\\", "/").removeprefix("./")
    name = without_extension(path)
    audio = name
    if name_column == "audio_filepath" and "shard_id" in cells:
        # NeMo adds `-sub1` and so on to the names of further pieces of one member.
        audio = re.sub(r"-sub[0-9]+$", "", name)
    if manifests.is_nemo_row(cells, name_column):
        utterance = manifests.parse_nemo_row(cells, audio=audio, name=name)
    else:
        utterance = Utterance(name=name, audio=audio, metadata=cells)
    utterance.fault = record.fault or utterance.fault
    return SideRow(audio=audio, place=place, utterances=[utterance], fault=utterance.fault)
