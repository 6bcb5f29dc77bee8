"""A folder that `save_to_disk` of Hugging Face datasets has written."""

import json
import os
import posixpath
from collections.abc import Iterator

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.content import read_file
from wdsproc.corpus.layouts.parquet import utterances_in
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.utterances import Utterance


def files(origin: CorpusSource) -> list[str]:
    """The folder can also hold the caches of later steps, so its `state.json` says which files count."""
    found = []
    for state in origin.named(r"state\.json", "json") if origin.with_extension(("arrow",)) else ():
        try:
            names = [
                each["filename"]
                for each in json.loads(read_file(os.path.join(origin.folder, state)))["_data_files"]
            ]
        except (DataError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{os.path.join(origin.folder, state)} is not as save_to_disk writes it: {error!r}"
            ) from error
        found += [posixpath.join(posixpath.dirname(state), name) for name in names]
    return found


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    for path in origin.named(r"(state|dataset_info|dataset_dict)\.json", "json"):
        origin.files.use(os.path.join(origin.folder, path))
    is_dict = os.path.exists(os.path.join(origin.folder, "dataset_dict.json"))  # whose splits have any name
    chosen = origin.by_split(files(origin), posixpath.dirname if is_dict else origin.split_or_own)
    return utterances_in(origin, [(split, os.path.join(origin.folder, path)) for split, path in chosen])
