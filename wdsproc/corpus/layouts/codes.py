"""A folder of `.pt` files, each of which holds one sample as a dict of tensors."""

import os
from collections.abc import Iterator

from wdsproc.corpus.files import PathSelection
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import TENSORS, FileLocation, Utterance


def files(corpus: CorpusSource) -> PathSelection:
    return corpus.files_with_extension(("pt", "pth"))


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    for split, path in corpus.assign_splits(files(corpus)):
        full_path = os.path.join(corpus.folder, path)
        yield Utterance(
            name=os.path.splitext(path)[0],
            audio=full_path,
            place=path,
            split=split,
            files=[FileLocation(full_path, TENSORS)],
        )
