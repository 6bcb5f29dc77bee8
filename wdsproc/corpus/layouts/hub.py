"""A dataset on the Hugging Face Hub, or a clone of one. `datasets` finds the parquet files of a subset."""

import os
import re
from collections.abc import Iterator

from wdsproc.core.errors import TransferError, UsageError, first_line, require
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.layouts import parquet
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.utterances import Utterance

_DATASET_NAME = re.compile(r"(?P<scheme>hf://datasets/)?(?P<name>\w[\w.-]*/\w[\w.-]*)")
_FILE_EXTENSIONS = ("csv", "tsv", "jsonl", "json", "txt", "parquet", "pt", "wav", "flac", "tar", "zip")
_MAX_ERROR_SHOWN = 600


def files(corpus: CorpusSource) -> list[str]:
    """Return the dataset's name or the clone's folder, in place of files.

    `OWNER/NAME` also looks like a relative path, so it does not count if it is more likely a mistyped path.
    """
    has_subset = corpus.settings.subset is not None
    if has_subset and os.path.isdir(corpus.path):
        return [corpus.path]
    match = _DATASET_NAME.fullmatch(corpus.path)
    if not match or os.path.exists(corpus.path):
        return []
    if match["scheme"] or has_subset:
        return [match["name"]]
    if os.path.isdir(os.path.dirname(corpus.path)) or extension_of(corpus.path) in _FILE_EXTENSIONS:
        return []
    return [match["name"]]


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    """List the rows of the wanted splits. Raise UsageError unless the dataset is stored as parquet."""
    urls_by_split = _find_data_files(corpus)
    corpus.files.is_folder = False  # This keeps a clone's other subsets out of the note on unused files.
    for urls in urls_by_split.values():
        for url in urls:
            if extension_of(url) != "parquet":
                raise UsageError(
                    f"{corpus.path} is not stored as parquet (it has {os.path.basename(url)}): fetch it with "
                    "`hf download --repo-type dataset --local-dir FOLDER`, and pack or tokenize that folder"
                )
    output_splits = corpus.choose_splits(urls_by_split)
    if corpus.split is None and list(urls_by_split) == ["train"]:
        output_splits = {"train": ""}  # Training data alone needs no folder of its own.
    splits_and_urls = []
    for stated_split, output_split in output_splits.items():
        for url in urls_by_split[stated_split]:
            splits_and_urls.append((output_split, url))
    return parquet.list_rows(corpus, splits_and_urls)


def _find_data_files(corpus: CorpusSource) -> dict[str, list[str]]:
    """Ask `datasets` for the addresses of the subset's files, by split."""
    datasets = require("datasets", "datasets", "packing a dataset from the Hub")
    (name,) = files(corpus)
    try:
        builder = datasets.load_dataset_builder(name, corpus.settings.subset)
        data_files = builder.config.data_files or {}
    except (ValueError, FileNotFoundError) as error:
        detail = " ".join(str(error).split())[:_MAX_ERROR_SHOWN]
        raise UsageError(
            f"{name} is no local path, and no dataset and --subset that load: {detail}"
        ) from error
    except Exception as error:  # The Hub's client has errors of its own for every fault of the network.
        raise TransferError(
            f"{name} is no local path, and the Hub could not be asked for it: {first_line(error)}"
        ) from error
    return {str(split): list(urls) for split, urls in data_files.items()}
