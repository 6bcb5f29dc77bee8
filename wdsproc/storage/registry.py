"""The backend of each scheme, and the questions that can be asked about an address of any scheme."""

import os
import re
from contextlib import AbstractContextManager

from wdsproc.core.errors import UsageError
from wdsproc.storage.backend import Backend, Download, FolderBackend
from wdsproc.storage.backends import cloud, file, http, hub, pipe, s3
from wdsproc.storage.sources import TAR_SUFFIX, Source, Transfer, make_output_transfer, redact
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
_DEFAULT_TRANSFER = Transfer()
_SCHEME = re.compile(r"\w+:(//)?")


def backend_for(url: str, transfer: Transfer = _DEFAULT_TRANSFER) -> Backend:
    """Return the backend for an address. An address without a known scheme is taken for a local path."""
    if url == "-":
        return pipe.Stdin(transfer)
    match = _SCHEME.match(url)
    scheme = match[0] if match else ""
    backend_class = BACKENDS.get(scheme, file.Files)
    return backend_class(transfer)


def is_local(url: str) -> bool:
    return isinstance(backend_for(url), file.Files)


def make_absolute(url: str) -> str:
    """Make a local path independent of the working folder. A remote address is returned as it is."""
    if is_local(url):
        return os.path.abspath(url)
    return url


def has_folders(url: str) -> bool:
    """Tell whether the scheme of the address can list its files."""
    return isinstance(backend_for(url), FolderBackend)


def find_bucket(url: str) -> str:
    """Return the bucket or dataset of an address that has folders, and an empty string for any other."""
    backend = backend_for(url)
    if isinstance(backend, FolderBackend):
        return backend.top(url)
    return ""


def find_location(url: str) -> str | None:
    """Return where the shard lives. For a command, that is where the first tar that it names lives."""
    backend = backend_for(url)
    if not isinstance(backend, pipe.Pipe):
        return backend.location(url)
    for argument in backend.list_arguments(url):
        argument_location = find_location(argument)
        if argument_location and TAR_SUFFIX.search(argument_location):
            return argument_location
    return None


def can_reread(source: Source) -> bool:
    """Tell whether the source can be read a second time, which standard input and a named pipe cannot."""
    return backend_for(source.url).can_reread(source.url)


def open_source(source: Source, transfer: Transfer) -> AbstractContextManager[Download]:
    """Begin one attempt at reading the source."""
    return backend_for(source.url, transfer).open(source)


def open_store(url: str | os.PathLike[str], transfer: Transfer) -> Store:
    """Open an output folder.

    A backend can name a subclass of `Store` in its attribute `store`, to do the same work in fewer calls.
    """
    url = os.fspath(url)
    backend = backend_for(url, make_output_transfer(transfer))
    has_unknown_scheme = is_local(url) and "://" in url
    if not isinstance(backend, FolderBackend) or not url or has_unknown_scheme:
        schemes = [scheme for scheme in BACKENDS if issubclass(BACKENDS[scheme], FolderBackend)]
        raise UsageError(
            f"{redact(url)!r} cannot be an output folder: use a local path or {', '.join(schemes)}"
        )
    store_class = getattr(backend, "store", Store)
    pinned_url = backend.pin(url, earlier_urls=(), pins={})
    return store_class(pinned_url, backend)
