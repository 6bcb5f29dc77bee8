"""Common Voice: a language's `clips/`, and tables beside it whose quotation marks are text."""

import os
import posixpath
from collections.abc import Iterator

from wdsproc.core.errors import UsageError
from wdsproc.corpus import tables
from wdsproc.corpus.gathering import gathered
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row
from wdsproc.corpus.splits import split_of_manifest
from wdsproc.corpus.utterances import Utterance, without_extension


def files(origin: Origin) -> list[str]:
    """`validated.tsv` has the clips of the three splits too, so it is read only in their absence."""
    if origin.root or origin.audio_columns:
        return []
    names = (r"(train|dev|test)\.tsv", r"validated\.tsv") if origin.files.whole_folder else (r".*\.tsv",)
    found = ([path for path in origin.named(name, "tsv") if _header(origin, path)] for name in names)
    return next(filter(None, found), [])


def rows(origin: Origin) -> Iterator[Row]:
    chosen = {path: split for split, path in origin.by_split(files(origin), split_of_manifest)}
    if origin.files.whole_folder and origin.named(r"validated\.tsv", "tsv") not in ([], list(chosen)):
        origin.note("only the splits are packed; for every validated clip, give validated.tsv as the source")
    if not origin.split and any(path.lower().endswith("validated.tsv") for path in chosen):
        origin.note("validated.tsv lists the clips of dev and test too, and all will load as train")
    for path in files(origin):
        listed = _utterances(origin, path, chosen.get(path, ""))
        if path in chosen:
            yield from gathered(origin, listed)
        for each in listed:
            origin.files.use(each.audio)


def _header(origin: Origin, name: str) -> tables.Heading | None:
    path = os.path.join(origin.folder, name)
    if not os.path.isdir(os.path.join(os.path.dirname(path), "clips")):
        return None
    top = tables.top_lines(tables.read_lines(path, origin.encoding))
    return tables.find_header(
        top, lambda cells: all(tables.find_column(cells, each) for each in ("client_id", "path")), False
    )


def _utterances(origin: Origin, name: str, split: str) -> Iterator[Utterance]:
    if not (header := _header(origin, name)):
        raise UsageError(f"{name} changed meanwhile: run the command again")
    path, folder = os.path.join(origin.folder, name), posixpath.dirname(name)
    audio = [tables.find_column(header.cells, "path") or ""]
    origin.require_columns(header.cells, path)
    for record in tables.table_records(origin.lines(path), header, path, audio, lambda c: c.endswith(".mp3")):
        clip = record.values.pop("path", "") or str(record.line)
        file = clip if "." in clip else f"{clip}.mp3"  # the first releases leave it out
        sound = os.path.join(origin.folder, folder, "clips", file)
        place, key = f"{name}, line {record.line}", posixpath.join(folder, without_extension(clip))
        yield Utterance(key, sound, record.values, fault=record.fault, place=place, split=split)
