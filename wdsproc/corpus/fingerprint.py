"""A quick hash of a corpus's file names, sizes and times, and of the options for reading them."""

import os
from collections.abc import Iterable

import xxhash

from wdsproc.core.version import VERSION
from wdsproc.corpus.archives import is_archive
from wdsproc.corpus.files import files_below
from wdsproc.corpus.origin import CorpusSource


def fingerprint_of(origin: CorpusSource) -> str | None:
    """Return None unless the source is a folder or an archive. Any other may depend on files anywhere."""
    path = origin.given
    if origin.root or origin.settings.run_commands:
        return None
    files: Iterable[str]
    if os.path.isdir(path):
        files = (f"{path}/{name}" for name in files_below(path))
    elif is_archive(path) and os.path.isfile(path):
        files = [path]
    else:
        return None
    options = (VERSION, origin.known_as, path, origin.settings, origin.split, origin.encoding)
    total = xxhash.xxh3_128_intdigest(ascii(options).encode())
    for file in files:  # a sum, as the order of a folder's entries is not fixed
        total += xxhash.xxh3_128_intdigest(os.fsencode(f"{file}\0{_state_of(file)}"))
    return f"{total:x}"


def _state_of(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"
