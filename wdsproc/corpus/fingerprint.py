"""A quick hash of a corpus, with which a rerun sees that nothing has changed and need not list the rows."""

import os
from collections.abc import Iterable

import xxhash

from wdsproc.core.version import VERSION
from wdsproc.corpus.archives import is_archive
from wdsproc.corpus.files import files_below
from wdsproc.corpus.source import CorpusSource


def fingerprint_of(corpus: CorpusSource) -> str | None:
    """Hash the names, sizes and times of the corpus's files, and the options for reading those files.

    Return None unless the corpus is a self-contained folder or archive. Any other corpus may depend on files
    that lie anywhere.
    """
    if corpus.root or corpus.settings.run_commands:
        return None
    top = corpus.given_path
    paths: Iterable[str]
    if os.path.isdir(top):
        paths = (f"{top}/{name}" for name in files_below(top))
    elif is_archive(top) and os.path.isfile(top):
        paths = [top]
    else:
        return None
    options = (VERSION, corpus.recorded_name, top, corpus.settings, corpus.split, corpus.encoding)
    # The hashes are added up, because the order of a folder's entries is not fixed.
    total = xxhash.xxh3_128_intdigest(ascii(options).encode())
    for path in paths:
        total += xxhash.xxh3_128_intdigest(os.fsencode(f"{path}\0{_describe_file(path)}"))
    return f"{total:x}"


def _describe_file(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"
