"""Finding the sizes and stamps of many files with few calls."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import FileInfo, FolderBackend
from wdsproc.storage.failures import NoCredentials
from wdsproc.storage.registry import backend_for, find_bucket, is_local
from wdsproc.storage.sources import Source, Transfer

# If the files lie in more folders of a bucket than this, one recursive listing covers them all.
_MAX_LISTINGS = 4


def make_local_sources(paths: Iterable[str]) -> Iterator[Source]:
    """Yield a source for each local path, with its size and stamp if it is a regular file."""
    for path in paths:
        if not is_local(path):
            path = f"./{path}"  # A file whose name begins with `pipe:` must not be run as a command.
        size, stamp = backend_for(path).size(path)
        yield Source(path, size=size, stamp=stamp)


def make_listed_source(url: str, info: FileInfo) -> Source:
    return Source(url, size=info.size, stamp=info.stamp)


def list_remote_files(prefix: str, transfer: Transfer, recursive: bool) -> dict[str, FileInfo]:
    """Return the files whose URLs start with `prefix`, by URL. The scheme must have folders."""
    backend = backend_for(prefix, transfer)
    assert isinstance(backend, FolderBackend)
    return backend.list(prefix, recursive)


def add_listed_sizes(sources: list[Source], transfer: Transfer) -> list[Source]:
    """Return the sources with the sizes and stamps that a few listings give, however many sources there are.

    If the user has no right to list, the sizes stay unknown, and each is asked for when its shard is read.
    """
    urls_by_bucket_and_folder: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        if source.size is None:
            bucket = find_bucket(source.url)
            if bucket:
                urls_by_bucket_and_folder[bucket][os.path.dirname(source.url)].append(source.url)

    listing: dict[str, FileInfo] = {}
    for urls_by_folder in urls_by_bucket_and_folder.values():
        if len(urls_by_folder) > _MAX_LISTINGS:
            all_urls = list(chain.from_iterable(urls_by_folder.values()))
            listing |= _list_if_allowed(all_urls, transfer, recursive=True)
        else:
            for urls in urls_by_folder.values():
                listing |= _list_if_allowed(urls, transfer, recursive=False)

    sized_sources = []
    for source in sources:
        if source.url in listing:
            sized_sources.append(make_listed_source(source.url, listing[source.url]))
        else:
            sized_sources.append(source)
    return sized_sources


def _list_if_allowed(urls: list[str], transfer: Transfer, recursive: bool) -> dict[str, FileInfo]:
    """List the files that share the common prefix of `urls`. Return no files if the server refuses."""
    try:
        return list_remote_files(os.path.commonprefix(urls), transfer, recursive)
    except TransferError as error:
        if not error.permanent or isinstance(error, NoCredentials):
            raise
        return {}
