"""Tables that name recordings: `metadata.csv`, JSON lines, and the lists of NeMo, WeNet and fairseq."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from wdsproc.core.errors import UsageError
from wdsproc.corpus import tables
from wdsproc.corpus.files import file_type
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.splits import split_of_file
from wdsproc.corpus.table_rows import TableRows
from wdsproc.corpus.table_splits import utterances_of
from wdsproc.corpus.utterances import (
    Utterance,
    without_extension,
)

_TABLES = ("csv", "tsv", "jsonl", "ndjson", "json", "txt", "list")
_MANIFESTS = (
    r".*manifest.*\.jsonl?(\.gz)?|(train|dev|valid|val|test|eval)([-_.].*)?\.jsonl?(\.gz)?|data\.list"
)


def files(origin: CorpusSource) -> list[str]:
    if not origin.files.whole_folder:
        return [path for path in origin.files.of_kinds() if _type_of(path) in _TABLES]
    found = origin.named(r"metadata\.(csv|tsv|jsonl)", "csv", "tsv", "jsonl")
    if not found:
        named = origin.named(_MANIFESTS, "json", "jsonl", "gz", "list") + list(
            origin.with_extension(("tsv",))
        )
        found = [path for path in named if _is_manifest(os.path.join(origin.folder, path))]
    return list(dict.fromkeys([*found, *_tables_of_splits(origin)]))


def utterances(origin: CorpusSource) -> Iterator[Utterance]:
    paths = files(origin)
    own = (path for path in paths if posixpath.basename(path).lower().startswith("metadata."))
    for folder, number in Counter(map(posixpath.dirname, own)).items():
        if number > 1:
            place = os.path.join(origin.folder, folder)
            raise UsageError(f"{place} has {number} metadata files: give the one to use as the source")
    return utterances_of(origin, paths, TableRows)


def _tables_of_splits(origin: CorpusSource) -> list[str]:
    """Find the tables that are named for a split, such as `metadata_eval.csv`, and list recordings."""
    found = []
    for path in origin.with_extension(("csv", "tsv", "jsonl")):
        if split_of_file(posixpath.basename(path)):
            with suppress(UsageError):  # it is some other table, and a note will name it
                if TableRows(origin, path).has_recordings():
                    found.append(path)
    return found


def _type_of(path: str) -> str:
    return file_type(path.removesuffix(".gz"))


def _is_manifest(path: str) -> bool:
    """NeMo's, WeNet's, or fairseq's with its transcripts."""
    if file_type(path) == "tsv":
        return os.path.isfile(f"{path[:-4]}.wrd")
    row = tables.first_object(path) if _type_of(path) in ("json", "jsonl", "list") else {}
    audio = row.get("wav" if file_type(path) == "list" else "audio_filepath")
    # A recording's own JSON can look like a manifest of one row.
    return (
        isinstance(audio, str) and without_extension(os.path.basename(audio)) != os.path.basename(path)[:-5]
    )
