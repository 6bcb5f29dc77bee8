"""The split of each row of a table: by a column, by the table's name, or by its recording's folder."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from wdsproc.core.errors import UsageError
from wdsproc.corpus.files import file_type
from wdsproc.corpus.origin import CorpusSource, watched
from wdsproc.corpus.splits import TRAIN, is_train, split_in, split_of_file
from wdsproc.corpus.table_rows import TableRows
from wdsproc.corpus.tables import Record
from wdsproc.corpus.utterances import Utterance


def utterances_of(
    origin: CorpusSource, paths: Sequence[str], read: Callable[[CorpusSource, str], TableRows]
) -> Iterator[Utterance]:
    """Yield the utterances of the tables at these `paths`, each with the folder that it is written to."""
    yield from _in_their_splits(origin, paths, read)
    if not origin.files.whole_folder:
        yield from _held_out_beside(origin, paths[0], read)


def _held_out_beside(
    origin: CorpusSource, path: str, read: Callable[[CorpusSource, str], TableRows]
) -> Iterator[Utterance]:
    """Yield the rows of a `val.txt` beside the given `train.txt`, to keep their sound out of training."""
    for name in sorted(os.listdir(origin.folder or ".")):
        split = split_of_file(name) if name != path and file_type(name) == file_type(path) else None
        if split is None or is_train(split) or not os.path.isfile(os.path.join(origin.folder, name)):
            continue
        try:
            rows = read(origin, name)
        except UsageError:  # it is no table of recordings
            continue
        for number, record in enumerate(rows.records()):
            yield from rows.utterance(record, number, watched(split))


def _in_their_splits(
    origin: CorpusSource, paths: Sequence[str], read: Callable[[CorpusSource, str], TableRows]
) -> Iterator[Utterance]:
    for path in paths:
        origin.files.use(os.path.join(origin.folder, path))
    if len(paths) == 1:
        rows = read(origin, paths[0])
        says_split = split_of_file(paths[0]) if origin.split is None else split_in(paths[0])
        if not says_split and not rows.states_splits():
            yield from _by_folder(rows)
            return
    splits: dict[str, str | None] = {}
    for path in paths:
        splits.update(_groups(read(origin, path)))
    folders = {group: folder for folder, group in origin.by_split(list(splits), splits.get)}
    numbers = count()
    for path in paths:
        rows = read(origin, path)
        for record in rows.records():
            group, _ = _group_of(rows, record)
            if group in folders:
                yield from rows.utterance(record, next(numbers), folders[group])


def _groups(rows: TableRows) -> Iterator[tuple[str, str | None]]:
    """Yield the groups of a table's rows. Only a table whose name settles the split is not read for that."""
    if rows.named_split and not rows.split_column:
        yield rows.path, rows.named_split
    else:
        yield from (_group_of(rows, record) for record in rows.records())


def _group_of(rows: TableRows, record: Record) -> tuple[str, str | None]:
    """Return what a note calls this row and all like it, and their split. One that is held out wins."""
    stated = rows.stated_split(record)
    if stated and not (rows.named_split and is_train(stated)):
        return f"{rows.path} ({stated})", stated
    if rows.named_split:
        return rows.path, rows.named_split
    split = split_in(rows.folder(record))
    return (f"{rows.path} ({split})" if split else rows.path), split


def _by_folder(rows: TableRows) -> Iterator[Utterance]:
    """Read one table for all recordings, which may lie in splits."""
    folders = list(filter(None, dict.fromkeys(map(rows.folder, rows.records()))))
    splits = _splits_of_folders(rows.origin, rows.path, folders)
    first = next(iter(splits.values()), None)  # in which a row that names no file is rejected
    if first is None:
        ((first, _),) = rows.origin.by_split([""])
    for number, record in enumerate(rows.records()):
        folder = rows.folder(record) if splits else ""
        if not folder or folder in splits:
            yield from rows.utterance(record, number, splits.get(folder, first))


def _splits_of_folders(origin: CorpusSource, table: str, folders: Sequence[str]) -> dict[str, str]:
    """Return the folder to write to, by that of a table's recordings. It is empty if they all go to one.

    A table that is named as the source is one split if `--split` says so, wherever its recordings lie.
    """
    is_in_source = os.path.isdir(origin.path) and "/" not in table
    top = "" if is_in_source else os.path.commonprefix(list(folders)).rpartition("/")[0]
    below = {folder[len(top) :].lstrip("/"): folder for folder in folders}
    held_out = [split for split in map(split_in, below) if split and not is_train(split)]
    if is_in_source or (held_out and not origin.split):
        return {below[folder]: split for split, folder in origin.by_split(list(below))}
    # Of the folders that all recordings share, those above the table's own say nothing.
    shared = split_in(f"{top}/") if ".." not in top.split("/") else split_in(f"{posixpath.basename(top)}/")
    if shared and not is_train(shared):
        if not origin.split:
            return dict.fromkeys(folders, shared)
        held_out = held_out or [shared]
    if held_out and is_train(origin.split or TRAIN):
        origin.note(f"{table} seems to list {held_out[0]} clips, which will load as train: see --split")
    return {}
