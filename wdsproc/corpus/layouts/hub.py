"""A dataset on the Hugging Face Hub, or a clone of one. `datasets` finds a subset's parquet files."""

import os
import re
from collections.abc import Iterator

from wdsproc.core.errors import TransferError, UsageError, first_line, require
from wdsproc.corpus.files import file_type
from wdsproc.corpus.layouts import parquet
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.utterances import Utterance

_NAME = re.compile(r"(hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)")
_FILES = ("csv", "tsv", "jsonl", "json", "txt", "parquet", "pt", "wav", "flac", "tar", "zip")


def files(origin: CorpusSource) -> list[str]:
    """The dataset's name, unless it is more likely a mistyped path."""
    name = _NAME.fullmatch(origin.path)
    if origin.settings.subset is not None and os.path.isdir(origin.path):
        return [origin.path]
    if not name or os.path.exists(origin.path):
        return []
    mistyped = os.path.isdir(os.path.dirname(origin.path)) or file_type(origin.path) in _FILES
    return [] if mistyped and not name[1] and origin.settings.subset is None else [name[2]]


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    splits, origin.files.whole_folder = _data_files(origin), False  # a clone's other subsets are no loss
    if others := [url for urls in splits.values() for url in urls if file_type(url) != "parquet"]:
        raise UsageError(
            f"{origin.path} is not stored as parquet (it has {os.path.basename(others[0])}): fetch it with "
            "`hf download --repo-type dataset --local-dir FOLDER`, and pack or tokenize that folder"
        )
    chosen = origin.chosen_splits(splits)
    flat = origin.split is None and list(splits) == ["train"]
    return parquet.utterances_in(
        origin, [("" if flat else folder, url) for split, folder in chosen.items() for url in splits[split]]
    )


def _data_files(origin: CorpusSource) -> dict[str, list[str]]:
    datasets = require("datasets", "datasets", "packing a dataset from the Hub")
    (name,) = files(origin)
    try:
        found = datasets.load_dataset_builder(name, origin.settings.subset).config.data_files or {}
    except (ValueError, FileNotFoundError) as error:
        detail = " ".join(str(error).split())[:600]
        raise UsageError(
            f"{name} is no local path, and no dataset and --subset that load: {detail}"
        ) from error
    except Exception as error:  # the Hub's client has errors of its own for every fault of the network
        raise TransferError(
            f"{name} is no local path, and the Hub could not be asked for it: {first_line(error)}"
        ) from error
    return {str(split): list(urls) for split, urls in found.items()}
