"""Multilingual LibriSpeech: `SPLIT/transcripts.txt` beside `SPLIT/audio/SPEAKER/BOOK/`."""

import os
import posixpath
from collections.abc import Iterator

from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.tables import pairs
from wdsproc.corpus.utterances import Utterance


def files(origin: CorpusSource) -> list[str]:
    paths = origin.named(r"transcripts\.txt", "txt")
    return [path for path in paths if _is_mls(origin, os.path.join(origin.folder, path))]


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    lists = origin.by_split(files(origin), origin.split_or_own)
    return (each for split, path in lists for each in _listed_in(origin, path, split))


def _is_mls(origin: CorpusSource, path: str) -> bool:
    with open(path, "rb") as file:
        speaker, *more = file.readline(200).removeprefix(b"\xef\xbb\xbf").split(b"_")
    return bool(more) and speaker.isdigit() and os.path.isdir(os.path.join(os.path.dirname(path), "audio"))


def _listed_in(origin: CorpusSource, name: str, split: str) -> Iterator[Utterance]:
    folder = posixpath.dirname(name)
    for number, key, text in pairs(origin.lines(os.path.join(origin.folder, name))):
        speaker, book, *_ = *key.split("_"), ""
        stem = os.path.join(origin.folder, folder, "audio", speaker, book, key)
        audio = f"{stem}.opus" if os.path.exists(f"{stem}.opus") else f"{stem}.flac"
        about = {"text": text, "speaker": speaker, "book": book}
        yield Utterance(key, audio, about, place=f"{name}, line {number}", split=split)
