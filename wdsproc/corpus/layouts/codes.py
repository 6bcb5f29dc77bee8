"""A folder of `.pt` files, each a dict of tensors."""

import os
from collections.abc import Iterator

from wdsproc.corpus.files import Paths
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.utterances import TENSORS, FileLocation, Utterance


def files(origin: CorpusSource) -> Paths:
    return origin.with_extension(("pt", "pth"))


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    for split, path in origin.by_split(files(origin)):
        whole = os.path.join(origin.folder, path)
        yield Utterance(
            os.path.splitext(path)[0], whole, place=path, split=split, files=[FileLocation(whole, TENSORS)]
        )
