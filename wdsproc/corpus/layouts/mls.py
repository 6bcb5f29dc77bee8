"""Multilingual LibriSpeech: `SPLIT/transcripts.txt` beside `SPLIT/audio/SPEAKER/BOOK/`.

Each line of the transcripts is an id of the form `SPEAKER_BOOK_NUMBER`, and a text.
"""

import codecs
import os
import posixpath
from collections.abc import Iterator

from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.tables.lines import split_name_and_value
from wdsproc.corpus.utterances import Utterance

_BYTES_TO_RECOGNIZE = 200


def files(corpus: CorpusSource) -> list[str]:
    paths = corpus.files_named(r"transcripts\.txt", "txt")
    return [path for path in paths if _is_mls(os.path.join(corpus.folder, path))]


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    for split, path in corpus.assign_splits(files(corpus), split_of=corpus.split_of_path_or_corpus):
        audio_folder = os.path.join(corpus.folder, posixpath.dirname(path), "audio")
        lines = corpus.read_lines(os.path.join(corpus.folder, path))
        for number, name, text in split_name_and_value(lines):
            speaker, _, rest = name.partition("_")
            book = rest.partition("_")[0]
            stem = os.path.join(audio_folder, speaker, book, name)
            audio = f"{stem}.opus"
            if not os.path.exists(audio):
                audio = f"{stem}.flac"
            yield Utterance(
                name=name,
                audio=audio,
                metadata={"text": text, "speaker": speaker, "book": book},
                place=f"{path}, line {number}",
                split=split,
            )


def _is_mls(transcripts_path: str) -> bool:
    """Tell whether the file begins with a speaker's number and an underscore, and has `audio/` beside it."""
    with open(transcripts_path, "rb") as file:
        first_line = file.readline(_BYTES_TO_RECOGNIZE).removeprefix(codecs.BOM_UTF8)
    speaker, underscore, _ = first_line.partition(b"_")
    if not underscore or not speaker.isdigit():
        return False
    return os.path.isdir(os.path.join(os.path.dirname(transcripts_path), "audio"))
