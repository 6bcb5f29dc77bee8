"""Hugging Face's parquet and Arrow files.

Listing their rows reads the ids and any column `split`. If there is such a column or a held-out split,
`parquet_leaks.py` also reads the paths in the audio cells, and the sound of the rows whose name occurs in
both training and held-out data. Where the names start again in each split, that is all held-out sound.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from wdsproc.core.errors import DataError, require
from wdsproc.corpus.parquet_leaks import LeakFinder
from wdsproc.corpus.reading.content import stat_file, version_of_file
from wdsproc.corpus.reading.parquet_files import ParquetReader
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import (
    TRAIN,
    is_asked_for,
    is_train,
    is_watched,
    plain_split_name,
    split_of_cell,
    split_of_file,
    split_of_folders,
)
from wdsproc.corpus.utterances import IN_PARQUET, FileLocation, Utterance, make_rejected_row
from wdsproc.samples.fields import json_bytes


def files(corpus: CorpusSource) -> list[str]:
    return list(corpus.files_with_extension(("parquet",)))


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    assigned = corpus.assign_splits(files(corpus), split_of=split_of_file)
    return list_rows(corpus, [(split, os.path.join(corpus.folder, path)) for split, path in assigned])


def list_rows(corpus: CorpusSource, splits_and_urls: Sequence[tuple[str, str]]) -> Iterator[Utterance]:
    """Yield the rows of parquet or Arrow files, each given by its split and its path or address.

    A row without an id is named by its number within its split. A training row whose recording is also in a
    held-out split is left out.
    """
    require("pyarrow.parquet", "datasets", "reading parquet files")
    leaks = LeakFinder(corpus, splits_and_urls, partial(_split_for_leaks, corpus)).find_leaks()
    rows_in_split: Counter[str] = Counter()
    for file_split, url in splits_and_urls:
        corpus.files.mark_used(url)
        if is_watched(file_split):  # Such a file is needed only to find the leaks.
            continue
        try:
            reader = ParquetReader(corpus, url)
            ids = reader.read_column(reader.id_column)
            stated_splits = map(split_of_cell, reader.read_column(reader.split_column))
            file_version = _describe_version(url)
        except DataError as error:
            # It is unknown how many rows are lost, so this counts as damage and not as one bad row.
            name = os.path.splitext(os.path.basename(url))[0]
            yield make_rejected_row(
                name=name, place=url, split=file_split, fault=error.detail, code="truncated"
            )
            continue
        rows = zip(reader.row_positions(), ids, stated_splits, strict=False)
        for row_number, ((group, position), row_id, stated_split) in enumerate(rows):
            split = _split_of_row(corpus, file_split, stated_split)
            if split is None:
                continue
            is_numbered = row_id is None or row_id == ""
            utterance = Utterance(
                name=str(rows_in_split[split] if is_numbered else row_id),
                audio="",
                metadata=_id_as_metadata(reader.id_column, row_id),
                place=f"{url}, row {row_number}",
                split=split,
                is_numbered=is_numbered,
                files=[FileLocation(url, IN_PARQUET, at=(group, position))],
                size=reader.groups[group].bytes // reader.groups[group].rows,
                version=f"({file_version}, {row_number})",
            )
            rows_in_split[split] += 1  # A leak counts too, so that it shifts no other row's number.
            held_out_split = leaks.get((url, group, position))
            # A file may be listed under several splits, and only its training copy is left out.
            if held_out_split and is_train(plain_split_name(split)):
                reason = f"being in the held-out split {held_out_split} too"
                corpus.leave_out(f"{utterance.name} ({utterance.place})", reason, "row")
            else:
                yield utterance


def _split_of_row(corpus: CorpusSource, file_split: str, stated_split: str | None) -> str | None:
    """Return the split that a row is written to, or None if `--split` asks for other rows.

    Many datasets have all their rows in `train`, with a column that says which of them are held out.
    """
    if stated_split is None:
        return file_split
    flag_names_a_split = corpus.split and split_of_folders(f"{corpus.split}/")
    if flag_names_a_split:
        return file_split if is_asked_for(corpus.split, stated_split) else None
    if is_train(file_split or TRAIN) and not is_train(stated_split):
        return stated_split
    return file_split


def _split_for_leaks(corpus: CorpusSource, file_split: str, stated_split: str | None) -> str:
    """Return the plain name of a row's split, even for a row that `--split` does not ask for."""
    if is_watched(file_split):
        return plain_split_name(file_split)
    split = _split_of_row(corpus, file_split, stated_split)
    if split is None:
        split = stated_split
    return plain_split_name(split or "")


def _describe_version(url: str) -> str:
    """Return a text that changes when the file does. A remote address names its commit, so it is enough."""
    if "://" in url:
        return ascii(url)
    return ascii([version_of_file(stat_file(url))])


def _id_as_metadata(id_column: str | None, row_id: Any) -> dict[str, Any]:
    if id_column is None:
        return {}
    if type(row_id) in (str, int):
        return {id_column: row_id}
    return json.loads(json_bytes({id_column: row_id}))  # This turns any other type into plain data.
