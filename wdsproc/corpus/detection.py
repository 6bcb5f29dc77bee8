"""Telling a corpus from WebDataset shards, for `tokenize`, which takes both as its input."""

import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from lzma import LZMAError

from wdsproc.core.errors import NoShards, UsageError
from wdsproc.core.notices import notice
from wdsproc.core.text import text_stream
from wdsproc.corpus.files import extension_of
from wdsproc.corpus.layouts import hub
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.corpus.source import CorpusSource
from wdsproc.samples import fields
from wdsproc.storage.lists import Shards, expand_shards
from wdsproc.storage.sources import TAR_SUFFIX, Transfer
from wdsproc.storage.stores import RECORDS_FOLDER

# A file with one of these extensions is always a corpus.
_CORPUS_EXTENSIONS = ("zip", "parquet", "arrow", *fields.AUDIO)
_TABLE_EXTENSIONS = ("csv", "tsv", "json", "jsonl", "ndjson")
_LINE_NAMES_SHARDS = re.compile(
    r"^(pipe|exact):|\.(tar(\.\w+)?|tgz|tbz2?|txz)[\"']?($|\?|\s+#)", re.IGNORECASE
)
_LINE_NAMES_RECORDING = re.compile(rf"\||\.({'|'.join(fields.AUDIO)})($|[\s,;])", re.IGNORECASE)
# The archives of LibriSpeech, LibriTTS, LJSpeech, MLS, Common Voice and Kaldi have members with such names,
# and no shard does.
_MEMBER_OF_A_CORPUS = re.compile(
    r"\.(trans\.(txt|tsv)|normalized\.txt)$"
    r"|(^|/)(metadata\.(csv|tsv|jsonl)|wav\.scp|transcripts\.txt|(train|dev|test|validated)\.tsv)$"
    r"|^(cv-corpus|LJSpeech-|VCTK-Corpus|mls_)[^/]*/"
)
_MAX_MEMBERS_SEEN = 200
_MAX_TARS_SEEN = 200
_MAX_TAR_BYTES_SEEN = 16 << 20
_MAX_CHARACTERS_SEEN = 4096


def find_corpus(given: Shards, settings: CorpusSettings, transfer: Transfer) -> str | None:
    """Return the path of the corpus that the user gave, or None if the user gave shards.

    If any of the `settings` differs from its default, the input is taken to be a corpus.
    """
    path = only_path(given)
    if settings != CorpusSettings():
        if path is None:
            raise UsageError(
                "flags such as --kind and --shard-samples are for one corpus, and not for shards"
            )
        return path
    if path is None:
        return None
    if os.path.isfile(path):
        return path if _is_corpus_file(path) else None
    if not os.path.isdir(path) and not hub.files(CorpusSource(path=path, given_path=path)):
        return None
    # A folder or a dataset on the Hub is a corpus unless it has tars.
    try:
        shards = expand_shards(path, transfer)
    except NoShards:
        return path
    if os.path.isdir(path):
        _warn_of_loose_recordings(path, [shard.url for shard in shards])
    return None


def only_path(given: Shards) -> str | None:
    """Return the one path that the user gave, or None if there is not exactly one."""
    if isinstance(given, (str, os.PathLike)):
        return os.path.expanduser(given)
    if isinstance(given, Sequence) and len(given) == 1:
        return os.path.expanduser(given[0])
    return None


def _is_corpus_file(path: str) -> bool:
    """Tell whether a file is a corpus or its table, rather than a shard or a list of shards."""
    if TAR_SUFFIX.search(path):
        member_names = islice(_first_member_names(path), _MAX_MEMBERS_SEEN)
        return any(map(_MEMBER_OF_A_CORPUS.search, member_names))
    extension = extension_of(path.removesuffix(".gz"))
    is_table = extension in _TABLE_EXTENSIONS
    if extension in _CORPUS_EXTENSIONS or (is_table and path.endswith(".gz")):
        return True
    if not is_table and extension not in ("txt", "list"):
        return False
    line = _read_first_line(path)
    if _LINE_NAMES_SHARDS.search(line):
        return False
    return is_table or line.startswith("{") or bool(_LINE_NAMES_RECORDING.search(line))


def _read_first_line(path: str) -> str:
    """Return the first line that is no comment. A file that cannot be read is left for the job to report."""
    with suppress(OSError), open(path, "rb") as file, text_stream(file) as text:
        for line in text.read(_MAX_CHARACTERS_SEEN).splitlines():
            line = line.strip()
            if line and not line.startswith("#"):
                return line
    return ""


def _first_member_names(path: str) -> Iterator[str]:
    """Yield the names at the start of a tar, as far as the tar can be read."""
    read_errors = (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, LZMAError)
    with suppress(*read_errors), tarfile.open(path, "r|*") as archive:
        for member in archive:
            yield member.name.removeprefix("./")
            if member.offset_data + member.size > _MAX_TAR_BYTES_SEEN:
                return


def _warn_of_loose_recordings(folder: str, tar_paths: Sequence[str]) -> None:
    """Tell the user of recordings that lie beside the tars in a folder, since only the tars will be read.

    Raise UsageError if one of the tars is a corpus's archive, as the recordings are then likely its content.
    """
    recording = next(_recordings_below(folder), None)
    if recording is None:
        return
    for path in tar_paths[:_MAX_TARS_SEEN]:
        if _is_corpus_file(path):
            raise UsageError(
                f"{folder} has both a corpus's archive, {path}, and recordings such as {recording}: "
                "give the archive itself, or the folder that it was unpacked to"
            )
    notice(f"only the shards in {folder} are read, and not recordings such as {recording}: see --kind")


def _recordings_below(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != RECORDS_FOLDER and not name.startswith(".")]
        for name in names:
            if extension_of(name) in fields.AUDIO:
                yield os.path.join(folder, name)
