"""Tables that name recordings: `metadata.csv`, JSON lines, and the lists of NeMo, WeNet and fairseq.

This module only finds the tables. The package `corpus/tables/` reads them.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from wdsproc.core.errors import UsageError
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.source import CorpusSource
from wdsproc.corpus.splits import split_of_file
from wdsproc.corpus.tables import fairseq
from wdsproc.corpus.tables.json_lines import read_first_object
from wdsproc.corpus.tables.row_splits import list_table_utterances
from wdsproc.corpus.tables.rows import TableRows, is_metadata_file
from wdsproc.corpus.utterances import Utterance, without_extension

_TABLE_EXTENSIONS = ("csv", "tsv", "jsonl", "ndjson", "json", "txt", "list")
_MANIFEST_NAMES = (
    r".*manifest.*\.jsonl?(\.gz)?|(train|dev|valid|val|test|eval)([-_.].*)?\.jsonl?(\.gz)?|data\.list"
)


def files(corpus: CorpusSource) -> list[str]:
    """List the table that the user named, or the tables in a folder.

    In a folder those are the `metadata.*` files, or else the manifests, and also any tables named for splits.
    """
    if not corpus.files.is_folder:
        return [path for path in corpus.files.paths() if _extension_under_gzip(path) in _TABLE_EXTENSIONS]
    paths = corpus.files_named(r"metadata\.(csv|tsv|jsonl)", "csv", "tsv", "jsonl")
    if not paths:
        candidates = corpus.files_named(_MANIFEST_NAMES, "json", "jsonl", "gz", "list")
        candidates += corpus.files_with_extension(("tsv",))
        paths = [path for path in candidates if _is_manifest(os.path.join(corpus.folder, path))]
    paths += _find_tables_named_for_splits(corpus)
    return list(dict.fromkeys(paths))


def utterances(corpus: CorpusSource) -> Iterator[Utterance]:
    """List the rows of all tables. Raise UsageError if one folder has several `metadata.*` files."""
    paths = files(corpus)
    metadata_files_by_folder = Counter(posixpath.dirname(path) for path in paths if is_metadata_file(path))
    for folder, number in metadata_files_by_folder.items():
        if number > 1:
            full_folder = os.path.join(corpus.folder, folder)
            raise UsageError(f"{full_folder} has {number} metadata files: give the one to use as the source")
    return list_table_utterances(corpus, paths)


def _find_tables_named_for_splits(corpus: CorpusSource) -> list[str]:
    """Find the tables that are named for a split, such as `metadata_eval.csv`, and that list recordings."""
    paths = []
    for path in corpus.files_with_extension(("csv", "tsv", "jsonl")):
        if split_of_file(posixpath.basename(path)):
            with suppress(UsageError):  # The file is some other table, and a note will name it.
                if TableRows(corpus, path).has_recordings():
                    paths.append(path)
    return paths


def _extension_under_gzip(path: str) -> str:
    return extension_of(path.removesuffix(".gz"))


def _is_manifest(path: str) -> bool:
    """Tell whether a file is NeMo's manifest, WeNet's list, or fairseq's manifest with its transcripts."""
    if extension_of(path) == "tsv":
        return os.path.isfile(fairseq.transcripts_path(path))
    if _extension_under_gzip(path) not in ("json", "jsonl", "list"):
        return False
    audio_key = "wav" if extension_of(path) == "list" else "audio_filepath"
    audio = read_first_object(path).get(audio_key)
    if not isinstance(audio, str):
        return False
    # A recording's own JSON can look like a manifest of one row, but it has that recording's name.
    own_stem = os.path.basename(path)[: -len(".json")]
    return without_extension(os.path.basename(audio)) != own_stem
