"""Common Voice: a language's `clips/`, and tables beside it whose quotation marks are text."""

import os
import posixpath
from collections.abc import Collection, Iterator

from wdsproc.corpus.origin import CorpusSource, named_split, watched
from wdsproc.corpus.splits import is_train, split_of_file
from wdsproc.corpus.table_reader import Table
from wdsproc.corpus.tables import find_column
from wdsproc.corpus.utterances import Utterance, without_extension


def files(origin: CorpusSource) -> list[str]:
    """`validated.tsv` has the clips of the three splits too, so it is read only in their absence."""
    if origin.root or origin.settings.audio_columns or origin.settings.columns:
        return []
    names = (r"(train|dev|test)\.tsv", r"validated\.tsv") if origin.files.whole_folder else (r".*\.tsv",)
    found = ([path for path in origin.named(name, "tsv") if _is_common_voice(origin, path)] for name in names)
    return next(filter(None, found), [])


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    names = files(origin)
    if origin.files.whole_folder and origin.named(r"validated\.tsv", "tsv") not in ([], names):
        origin.note("only the splits are packed; for every validated clip, give validated.tsv as the source")
    chosen = {name: split for split, name in origin.by_split(names, split_of_file)}
    for name in names:
        if name not in chosen:
            for each in _listed_in(origin, name, ""):
                origin.files.use(each.audio)
            continue
        yield from _listed_in(origin, name, chosen[name])
        if is_train(named_split(chosen[name])):
            yield from _held_out_beside(origin, name, chosen)


def _held_out_beside(origin: CorpusSource, name: str, chosen: Collection[str]) -> Iterator[Utterance]:
    """`validated.tsv` and the like list the clips of `dev.tsv` and `test.tsv` too."""
    for split in ("dev", "test"):
        other = posixpath.join(posixpath.dirname(name), f"{split}.tsv")
        is_there = os.path.isfile(os.path.join(origin.folder, other))
        if other not in chosen and is_there and _is_common_voice(origin, other):
            yield from _listed_in(origin, other, watched(split))


def _table(origin: CorpusSource, name: str) -> Table:
    path = os.path.join(origin.folder, name)
    return Table(path, path, origin.encoding, _clip_column, lambda cell: cell.endswith(".mp3"))


def _clip_column(cells: Collection[str]) -> list[str]:
    path = find_column(cells, "path")
    return [path] if path and find_column(cells, "client_id") else []


def _is_common_voice(origin: CorpusSource, name: str) -> bool:
    clips = os.path.join(origin.folder, posixpath.dirname(name), "clips")
    return os.path.isdir(clips) and _table(origin, name).header is not None


def _listed_in(origin: CorpusSource, name: str, split: str) -> Iterator[Utterance]:
    folder = posixpath.dirname(name)
    origin.files.use(os.path.join(origin.folder, name))
    for record in _table(origin, name).records() or ():
        clip = record.values.pop("path", "") or str(record.line)
        file = clip if "." in clip else f"{clip}.mp3"  # the first releases leave it out
        yield Utterance(
            name=posixpath.join(folder, without_extension(clip)),
            audio=os.path.join(origin.folder, folder, "clips", file),
            metadata=record.values,
            fault=record.fault,
            place=f"{name}, line {record.line}",
            split=split,
        )
