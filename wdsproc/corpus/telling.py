"""Telling a corpus from shards, for `tokenize`, which takes both."""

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
from wdsproc.corpus.files import file_type
from wdsproc.corpus.layouts import hub
from wdsproc.corpus.origin import CorpusSource
from wdsproc.corpus.settings import CorpusSettings
from wdsproc.samples import fields
from wdsproc.storage.lists import Shards, expand
from wdsproc.storage.sources import TAR_SUFFIX, Transfer
from wdsproc.storage.stores import META

_WHOLE_FILES = ("zip", "parquet", "arrow", *fields.AUDIO)
_TABLES = ("csv", "tsv", "json", "jsonl", "ndjson")
_NAMES_SHARDS = re.compile(r"^(pipe|exact):|\.(tar(\.\w+)?|tgz|tbz2?|txz)[\"']?($|\?|\s+#)", re.IGNORECASE)
_NAMES_RECORDING = re.compile(rf"\||\.({'|'.join(fields.AUDIO)})($|[\s,;])", re.IGNORECASE)
# No shard has these, and the archives of LibriSpeech, LibriTTS, LJSpeech, MLS, Common Voice and Kaldi do.
_OF_A_CORPUS = re.compile(
    r"\.(trans\.(txt|tsv)|normalized\.txt)$"
    r"|(^|/)(metadata\.(csv|tsv|jsonl)|wav\.scp|transcripts\.txt|(train|dev|test|validated)\.tsv)$"
    r"|^(cv-corpus|LJSpeech-|VCTK-Corpus|mls_)[^/]*/"
)
_MAX_MEMBERS_SEEN = 200
_MAX_BYTES_SEEN = 16 << 20
_LINE_LENGTH = 4096


def find_corpus(given: Shards, settings: CorpusSettings, transfer: Transfer) -> str | None:
    """Return the path of the corpus that was given, or None if those are shards.

    Any of the `settings` says that it is a corpus.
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
    if not os.path.isdir(path) and not hub.files(CorpusSource(path, path)):
        return None
    try:
        shards = expand(path, transfer)
    except NoShards:
        return path
    if os.path.isdir(path):
        _mind_loose_recordings(path, [shard.url for shard in shards])
    return None


def only_path(given: Shards) -> str | None:
    """Return the one thing that was given, if there is just one."""
    if isinstance(given, (str, os.PathLike)):
        return os.path.expanduser(given)
    if isinstance(given, Sequence) and len(given) == 1:
        return os.path.expanduser(given[0])
    return None


def _is_corpus_file(path: str) -> bool:
    if TAR_SUFFIX.search(path):
        return any(map(_OF_A_CORPUS.search, islice(_first_members(path), _MAX_MEMBERS_SEEN)))
    kind = file_type(path.removesuffix(".gz"))
    if kind in _WHOLE_FILES or (path.endswith(".gz") and kind in _TABLES):
        return True
    if kind not in (*_TABLES, "txt", "list"):
        return False
    line = _first_line(path)
    if _NAMES_SHARDS.search(line):
        return False
    return kind in _TABLES or line.startswith("{") or bool(_NAMES_RECORDING.search(line))


def _first_line(path: str) -> str:
    """Return the first line that is no comment. A file that cannot be read is for the job to report."""
    with suppress(OSError), open(path, "rb") as file, text_stream(file) as text:
        lines = (line.strip() for line in text.read(_LINE_LENGTH).splitlines())
        return next((line for line in lines if line and not line.startswith("#")), "")
    return ""


def _first_members(path: str) -> Iterator[str]:
    unreadable = (tarfile.TarError, OSError, EOFError, ValueError, zlib.error, LZMAError)
    with suppress(*unreadable), tarfile.open(path, "r|*") as archive:
        for member in archive:
            yield member.name.removeprefix("./")
            if member.offset_data + member.size > _MAX_BYTES_SEEN:
                return


def _mind_loose_recordings(folder: str, shards: Sequence[str]) -> None:
    """A folder with tars is taken for shards, which passes over any recordings that lie beside those."""
    recording = next(_recordings_below(folder), None)
    if recording is None:
        return
    archive = next(filter(_is_corpus_file, shards[:_MAX_MEMBERS_SEEN]), None)
    if archive:
        raise UsageError(
            f"{folder} has both a corpus's archive, {archive}, and recordings such as {recording}: "
            "give the archive itself, or the folder that it was unpacked to"
        )
    notice(f"only the shards in {folder} are read, and not recordings such as {recording}: see --kind")


def _recordings_below(top: str) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != META and not name.startswith(".")]
        yield from (os.path.join(folder, name) for name in files if file_type(name) in fields.AUDIO)
