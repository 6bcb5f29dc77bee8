"""LJSpeech, and corpora in its form: `wavs/`, and `ID|text|spoken text` with no header or quoting."""

import os
import posixpath
from collections.abc import Iterator

from wdsproc.corpus import tables
from wdsproc.corpus.gathering import gathered
from wdsproc.corpus.origin import Origin
from wdsproc.corpus.rows import Row
from wdsproc.corpus.utterances import AUDIO_COLUMNS, Utterance, without_extension


def files(origin: Origin) -> list[str]:
    paths = [] if origin.audio_columns else origin.named(r"metadata\.csv", "csv")
    return [path for path in paths if _is_ljspeech(origin, path)]


def rows(origin: Origin) -> Iterator[Row]:
    lists = origin.by_split(files(origin))
    return gathered(origin, (each for split, path in lists for each in _utterances(origin, path, split)))


def _recording(origin: Origin, table: str, name: str) -> str:
    folder = origin.root or os.path.join(origin.folder, posixpath.dirname(table), "wavs")
    return os.path.join(folder, f"{without_extension(name)}.wav")


def _is_ljspeech(origin: Origin, name: str) -> bool:
    top = tables.top_lines(tables.read_lines(os.path.join(origin.folder, name), origin.encoding))
    if tables.find_header(top, lambda cells: bool(tables.find_column(cells, *AUDIO_COLUMNS)), True):
        return False
    return any(os.path.isfile(_recording(origin, name, line.partition("|")[0].strip())) for _, line in top)


def _utterances(origin: Origin, name: str, split: str) -> Iterator[Utterance]:
    held, top = None, tables.top_lines(origin.lines(os.path.join(origin.folder, name)))
    rows = [
        cells
        for _, line in top
        if len(cells := line.rstrip().rstrip("|").split("|")) == 3 and cells[2].strip()
    ]
    if speakers := bool(rows) and all(len(text.split()) > len(last.split()) == 1 for _, text, last in rows):
        origin.note(f"the third column of {name} is taken for the speaker, and not for the spoken text")
    for number, line in origin.lines(os.path.join(origin.folder, name)):
        if tables.is_blank(line):
            continue
        key, *texts = (cell.strip() for cell in line.rstrip().rstrip("|").split("|"))
        if held and (not texts or " " in key):
            held.fault = f"line {number} is no row, so its text may go on there; remove the line break"
        yield from [held] if held else ()
        fault = None if 0 < len(texts) < 3 else "it is not an id and one or two texts"
        about = {"text": texts[-1] or texts[0], "text_original": texts[0]} if texts else {}
        if speakers and len(texts) == 2:
            about = {"text": texts[0], "speaker": texts[1]}
        audio, place = _recording(origin, name, key), f"{name}, line {number}"
        held = Utterance(without_extension(key), audio, about, fault=fault, place=place, split=split)
    yield from [held] if held else ()
