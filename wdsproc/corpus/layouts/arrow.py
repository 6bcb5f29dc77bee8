"""A folder that `save_to_disk` of Hugging Face datasets has written."""

import json
import os
import posixpath
from collections.abc import Iterator

from wdsproc.core.errors import DataError, UsageError
from wdsproc.corpus.layouts import parquet
from wdsproc.corpus.reading.content import read_file
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import Utterance


def files(corpus: CorpusSource) -> list[str]:
    """List the Arrow files that each `state.json` names. A folder can also hold the caches of later steps."""
    if not corpus.files_with_extension(("arrow",)):
        return []
    paths = []
    for state_path in corpus.files_named(r"state\.json", "json"):
        full_path = os.path.join(corpus.folder, state_path)
        try:
            state = json.loads(read_file(full_path))
            names = [data_file["filename"] for data_file in state["_data_files"]]
        except (DataError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{full_path} is not as save_to_disk writes it: {error!r}") from error
        paths += [posixpath.join(posixpath.dirname(state_path), name) for name in names]
    return paths


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    for path in corpus.files_named(r"(state|dataset_info|dataset_dict)\.json", "json"):
        corpus.files.mark_used(os.path.join(corpus.folder, path))
    if os.path.exists(os.path.join(corpus.folder, "dataset_dict.json")):
        # In a `DatasetDict`, each folder is a split, whatever its name.
        assigned = corpus.assign_splits(files(corpus), split_of=posixpath.dirname)
    else:
        assigned = corpus.assign_splits(files(corpus), split_of=corpus.split_of_path_or_corpus)
    splits_and_paths = [(split, os.path.join(corpus.folder, path)) for split, path in assigned]
    return parquet.list_rows(corpus, splits_and_paths)
