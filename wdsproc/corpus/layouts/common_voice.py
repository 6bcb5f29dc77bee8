"""Common Voice: each language has a folder `clips/`, and beside it tables whose quotation marks are text."""

import os
import posixpath
from collections.abc import Collection, Iterator

from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import is_train, mark_watched, plain_split_name, split_of_file
from wdsproc.corpus.tables.reader import Table
from wdsproc.corpus.tables.records import find_column
from wdsproc.corpus.utterances import Utterance, without_extension

_SPLIT_TABLES = r"(train|dev|test)\.tsv"
_VALIDATED_TABLE = r"validated\.tsv"


def files(corpus: CorpusSource) -> list[str]:
    """List the tables of the splits, or in their absence `validated.tsv`, which has the same clips too."""
    if corpus.root or corpus.settings.audio_columns or corpus.settings.columns:
        return []  # These flags ask for the general reader of tables.
    if not corpus.files.is_folder:
        return _find_tables(corpus, r".*\.tsv")
    return _find_tables(corpus, _SPLIT_TABLES) or _find_tables(corpus, _VALIDATED_TABLE)


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    """Yield the clips of each wanted table, and the held-out clips that must stay out of training."""
    paths = files(corpus)
    validated_paths = corpus.files_named(_VALIDATED_TABLE, "tsv")
    if corpus.files.is_folder and validated_paths and validated_paths != paths:
        corpus.add_note(
            "only the splits are packed; for every validated clip, give validated.tsv as the source"
        )
    split_by_path = {path: split for split, path in corpus.assign_splits(paths, split_of=split_of_file)}
    for path in paths:
        if path not in split_by_path:
            # All splits share `clips/`, so the clips of a split that is not wanted would be noted as unused.
            for utterance in _list_table(corpus, path, split=""):
                corpus.files.mark_used(utterance.audio)
            continue
        split = split_by_path[path]
        yield from _list_table(corpus, path, split)
        if is_train(plain_split_name(split)):
            yield from _list_held_out_neighbours(corpus, path, listed_paths=split_by_path)


def _list_held_out_neighbours(
    corpus: CorpusSource, path: str, listed_paths: Collection[str]
) -> Iterator[Utterance]:
    """Yield `dev.tsv` and `test.tsv` as watched splits, since `validated.tsv` lists their clips too."""
    for split in ("dev", "test"):
        neighbour = posixpath.join(posixpath.dirname(path), f"{split}.tsv")
        exists = os.path.isfile(os.path.join(corpus.folder, neighbour))
        if neighbour not in listed_paths and exists and _is_common_voice(corpus, neighbour):
            yield from _list_table(corpus, neighbour, mark_watched(split))


def _find_tables(corpus: CorpusSource, pattern: str) -> list[str]:
    return [path for path in corpus.files_named(pattern, "tsv") if _is_common_voice(corpus, path)]


def _is_common_voice(corpus: CorpusSource, path: str) -> bool:
    clips_folder = os.path.join(corpus.folder, posixpath.dirname(path), "clips")
    return os.path.isdir(clips_folder) and _make_table(corpus, path).header is not None


def _make_table(corpus: CorpusSource, path: str) -> Table:
    full_path = os.path.join(corpus.folder, path)
    return Table(
        path=full_path,
        shown_path=full_path,
        encoding=corpus.encoding,
        find_audio_columns=_find_clip_column,
        names_recording=lambda cell: cell.endswith(".mp3"),
    )


def _find_clip_column(columns: Collection[str]) -> list[str]:
    """Return the column `path`, but only beside a `client_id`, which marks the table as Common Voice's."""
    clip_column = find_column(columns, "path")
    if clip_column and find_column(columns, "client_id"):
        return [clip_column]
    return []


def _list_table(corpus: CorpusSource, path: str, split: str) -> Iterator[Utterance]:
    language_folder = posixpath.dirname(path)
    corpus.files.mark_used(os.path.join(corpus.folder, path))
    for record in _make_table(corpus, path).read_records() or ():
        clip = record.values.pop("path", "") or str(record.line)
        file_name = clip if "." in clip else f"{clip}.mp3"  # The first releases leave out the extension.
        yield Utterance(
            name=posixpath.join(language_folder, without_extension(clip)),
            audio=os.path.join(corpus.folder, language_folder, "clips", file_name),
            metadata=record.values,
            fault=record.fault,
            place=f"{path}, line {record.line}",
            split=split,
        )
