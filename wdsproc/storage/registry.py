"""The backend of each scheme, and what can be asked of any address."""

import os
import re
from contextlib import AbstractContextManager

from wdsproc.core.errors import UsageError
from wdsproc.storage.backend import Backend, Download, FolderBackend
from wdsproc.storage.backends import cloud, file, http, hub, pipe, s3
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer, for_output, redact
from wdsproc.storage.stores import Store

BACKENDS: dict[str, type[Backend]] = {
    "s3://": s3.S3,
    "hf://": hub.Hub,
    "gs://": cloud.Cloud,
    "az://": cloud.Cloud,
    "http://": http.Http,
    "https://": http.Http,
    "pipe:": pipe.Pipe,
}
_DEFAULTS = Transfer()
_SCHEME = re.compile(r"\w+:(//)?")


def backend_for(url: str, transfer: Transfer = _DEFAULTS) -> Backend:
    if url == "-":
        return pipe.Stdin(transfer)
    scheme = _SCHEME.match(url)
    return BACKENDS.get(scheme[0] if scheme else "", file.Files)(transfer)


def is_local(url: str) -> bool:
    return isinstance(backend_for(url), file.Files)


def absolute(url: str) -> str:
    """Make a local path independent of the working folder. A remote address is returned as it is."""
    return os.path.abspath(url) if is_local(url) else url


def has_folders(url: str) -> bool:
    return isinstance(backend_for(url), FolderBackend)


def top_of(url: str) -> str:
    """Return the bucket or dataset of an address that has folders, and an empty string for any other."""
    backend = backend_for(url)
    return backend.top(url) if isinstance(backend, FolderBackend) else ""


def location(url: str) -> str | None:
    """Return where the shard lives. For a command, that is where the first tar that it names lives."""
    backend = backend_for(url)
    if not isinstance(backend, pipe.Pipe):
        return backend.location(url)
    for argument in backend.arguments(url):
        place = location(argument)
        if place and TAR_SUFFIX.search(place):
            return place
    return None


def can_reread(source: Source) -> bool:
    return backend_for(source.url).rereads(source.url)


def open_source(source: Source, transfer: Transfer) -> AbstractContextManager[Download]:
    return backend_for(source.url, transfer).open(source)


def open_store(url: str | os.PathLike[str], transfer: Transfer) -> Store:
    """Open an output folder. A backend can name a `store` class of its own, which needs fewer calls."""
    url = os.fspath(url)
    backend = backend_for(url, for_output(transfer))
    if not isinstance(backend, FolderBackend) or not url or (is_local(url) and "://" in url):
        schemes = [scheme for scheme, kind in BACKENDS.items() if issubclass(kind, FolderBackend)]
        raise UsageError(
            f"{redact(url)!r} cannot be an output folder: use a local path or {', '.join(schemes)}"
        )
    return getattr(backend, "store", Store)(backend.pin(url, (), {}), backend)
