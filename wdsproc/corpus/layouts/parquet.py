"""Hugging Face parquet and Arrow files. Listing their rows reads only the ids and any `split`."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from wdsproc.core.errors import DataError, require
from wdsproc.corpus.content import file_status, version_of_file
from wdsproc.corpus.origin import CorpusSource, is_watched
from wdsproc.corpus.parquet_files import ParquetRows
from wdsproc.corpus.splits import TRAIN, is_asked_for, is_train, split_in, split_of_file, stated_split
from wdsproc.corpus.utterances import IN_PARQUET, FileLocation, Utterance, rejected
from wdsproc.samples.fields import json_bytes


def files(origin: CorpusSource) -> list[str]:
    return list(origin.with_extension(("parquet",)))


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    chosen = origin.by_split(files(origin), split_of_file)
    return utterances_in(origin, [(split, os.path.join(origin.folder, path)) for split, path in chosen])


def utterances_in(origin: CorpusSource, urls: Iterable[tuple[str, str]]) -> Iterator[Utterance]:
    """`urls` are pairs of a split and a path or an address. Rows are numbered within each split."""
    require("pyarrow.parquet", "datasets", "reading parquet files")
    numbers = Counter[str]()
    for folder, url in urls:
        origin.files.use(url)
        if is_watched(folder):  # its sound is its own, and no other split's
            continue
        try:
            table = ParquetRows(origin, url)
            ids = table.cells_of(table.id_column)
            stated = map(stated_split, table.cells_of(table.split_column))
            version = _version(table)
        except DataError as error:  # the number of rows lost is unknown, so this is damage
            yield rejected(os.path.splitext(os.path.basename(url))[0], url, folder, error.detail, "truncated")
            continue
        places = (
            (group, position) for group, (length, _) in enumerate(table.groups) for position in range(length)
        )
        for number, ((group, position), given, own) in enumerate(zip(places, ids, stated, strict=False)):
            split = _folder_of(origin, folder, own)
            if split is None:
                continue
            length, size = table.groups[group]
            is_numbered = given is None or given == ""
            yield Utterance(
                name=str(numbers[split] if is_numbered else given),
                audio="",
                metadata=_id_cell(table.id_column, given),
                place=f"{url}, row {number}",
                split=split,
                is_numbered=is_numbered,
                files=[FileLocation(url, IN_PARQUET, at=(group, position))],
                size=size // length,
                version=f"({version}, {number})",
            )
            numbers[split] += 1


def _folder_of(origin: CorpusSource, folder: str, stated: str | None) -> str | None:
    """Return where a row goes whose file goes to `folder`, or None if `--split` asks for other rows.

    Many datasets have all their rows in `train`, with a column that says which are held out.
    """
    if stated is None:
        return folder
    if origin.split and split_in(f"{origin.split}/"):
        return folder if is_asked_for(origin.split, stated) else None
    return stated if is_train(folder or TRAIN) and not is_train(stated) else folder


def _version(table: ParquetRows) -> str:
    """Spell out what changes with a file. A remote address names its commit."""
    return ascii(table.url if "://" in table.url else [version_of_file(file_status(table.url))])


def _id_cell(column: str | None, given: Any) -> dict[str, Any]:
    if column is None:
        return {}
    return {column: given} if type(given) in (str, int) else json.loads(json_bytes({column: given}))
