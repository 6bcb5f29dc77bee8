"""Listing the utterances of a corpus's tables, each in its split.

A row's split may be stated by a column, by the table's name, or by the folder of the row's recording.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from itertools import count

from wdsproc.core.errors import UsageError
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import TRAIN, is_train, mark_watched, split_of_file, split_of_folders
from wdsproc.corpus.tables.records import Record
from wdsproc.corpus.tables.rows import TableRows
from wdsproc.corpus.utterances import Utterance


def list_table_utterances(
    corpus: CorpusSource, paths: Sequence[str], table_class: type[TableRows] = TableRows
) -> Iterator[Utterance]:
    """Yield the utterances of the tables at these `paths` below the corpus's folder."""
    for path in paths:
        corpus.files.mark_used(os.path.join(corpus.folder, path))
    tables = [table_class(corpus, path) for path in paths]
    if len(tables) == 1 and not _states_splits(tables[0]):
        yield from _list_by_recording_folder(tables[0])
    else:
        yield from _list_by_group(corpus, tables)
    if not corpus.files.is_folder:
        yield from _list_held_out_neighbours(corpus, paths[0], table_class)


def _states_splits(table: TableRows) -> bool:
    """Tell whether a table's path or column states splits. `--split` overrides the table's own name."""
    split = table.split_of_path
    if table.corpus.split is not None:
        split = split_of_folders(table.path)
    return bool(split) or table.has_stated_splits()


def _list_held_out_neighbours(
    corpus: CorpusSource, path: str, table_class: type[TableRows]
) -> Iterator[Utterance]:
    """Yield the rows of a `val.txt` beside the given `train.txt`, to keep their sound out of training."""
    for name in sorted(os.listdir(corpus.folder or ".")):
        if name == path or extension_of(name) != extension_of(path):
            continue
        split = split_of_file(name)
        if split is None or is_train(split) or not os.path.isfile(os.path.join(corpus.folder, name)):
            continue
        try:
            table = table_class(corpus, name)
        except UsageError:  # The file is no table of recordings.
            continue
        for number, record in enumerate(table.read_records()):
            yield from table.make_utterance(record, number, mark_watched(split))


def _list_by_group(corpus: CorpusSource, tables: list[TableRows]) -> Iterator[Utterance]:
    """Yield the utterances of tables that state their splits, and empty the list of `tables` on the way.

    A group is all rows of one table that are in one split. `assign_splits` treats each group like a file.
    """
    stated_splits: dict[str, str | None] = {}
    for table in tables:
        if table.split_of_path and not table.split_column:
            stated_splits[table.path] = table.split_of_path  # The table need not be read to know that.
        else:
            stated_splits.update(_find_group(table, record) for record in table.read_records())
    assigned = corpus.assign_splits(list(stated_splits), split_of=stated_splits.get)
    output_splits = {group: split for split, group in assigned}

    numbers = count()
    while tables:
        table = tables.pop(0)  # This lets the collector free each table's caches.
        for record in table.read_records():
            group, _ = _find_group(table, record)
            if group in output_splits:
                yield from table.make_utterance(record, next(numbers), output_splits[group])


def _find_group(table: TableRows, record: Record) -> tuple[str, str | None]:
    """Return the name of a row's group, which notes show, and the split that is stated for that group.

    Where the table's name states a split, a column can only hold a row out, and never make it training data.
    """
    column_split = table.stated_split(record)
    if column_split and not (table.split_of_path and is_train(column_split)):
        return f"{table.path} ({column_split})", column_split
    if table.split_of_path:
        return table.path, table.split_of_path
    folder_split = split_of_folders(table.recording_folder(record))
    if folder_split:
        return f"{table.path} ({folder_split})", folder_split
    return table.path, None


def _list_by_recording_folder(table: TableRows) -> Iterator[Utterance]:
    """Yield the utterances of a corpus's only table, whose recordings may lie in the folders of splits."""
    all_folders = dict.fromkeys(map(table.recording_folder, table.read_records()))
    folders = [folder for folder in all_folders if folder]
    split_by_folder = _assign_folders_to_splits(table.corpus, table.path, folders)
    if not split_by_folder:
        ((only_split, _),) = table.corpus.assign_splits([""])
        for number, record in enumerate(table.read_records()):
            yield from table.make_utterance(record, number, only_split)
        return
    first_split = next(iter(split_by_folder.values()))
    for number, record in enumerate(table.read_records()):
        folder = table.recording_folder(record)
        if not folder:  # The row names no file, and needs some split in which to be rejected.
            yield from table.make_utterance(record, number, first_split)
        elif folder in split_by_folder:
            yield from table.make_utterance(record, number, split_by_folder[folder])


def _assign_folders_to_splits(
    corpus: CorpusSource, table_path: str, folders: Sequence[str]
) -> dict[str, str]:
    """Map the folders of a table's recordings to splits. Return an empty dict if all rows go to one split.

    A table that the user named as the source is one split if `--split` says so, wherever its recordings lie.
    """
    is_at_top_of_corpus = os.path.isdir(corpus.path) and "/" not in table_path
    common_folder = ""
    if not is_at_top_of_corpus:
        common_folder = os.path.commonprefix(list(folders)).rpartition("/")[0]
    folder_by_suffix = {folder[len(common_folder) :].lstrip("/"): folder for folder in folders}
    held_out = [split for split in map(split_of_folders, folder_by_suffix) if split and not is_train(split)]
    if is_at_top_of_corpus or (held_out and not corpus.split):
        assigned = corpus.assign_splits(list(folder_by_suffix))
        return {folder_by_suffix[suffix]: split for split, suffix in assigned}

    # If the recordings lie outside the table's folder, only the innermost folder that they share counts.
    if ".." in common_folder.split("/"):
        common_folder = posixpath.basename(common_folder)
    common_split = split_of_folders(f"{common_folder}/")
    if common_split and not is_train(common_split):
        if not corpus.split:
            return dict.fromkeys(folders, common_split)
        held_out = held_out or [common_split]
    if held_out and is_train(corpus.split or TRAIN):
        corpus.add_note(
            f"{table_path} seems to list {held_out[0]} clips, which will load as train: see --split"
        )
    return {}
