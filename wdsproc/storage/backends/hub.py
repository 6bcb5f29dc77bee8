"""The backend of `hf://datasets/OWNER/NAME[@REV]/PATH`.

It goes through huggingface_hub, which heeds `HF_TOKEN` and `HF_ENDPOINT`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from wdsproc.core.errors import TransferError, UsageError, WdsprocError, first_line
from wdsproc.core.version import VERSION
from wdsproc.storage.backend import Download, FileInfo, FolderBackend
from wdsproc.storage.backends.downloads import Headers, make_status_error, open_resumable
from wdsproc.storage.retrying import call_with_retries
from wdsproc.storage.sources import Source, redact

T = TypeVar("T")

_ADDRESS = re.compile(
    r"(?P<dataset_url>hf://datasets/(?P<repository>[\w.-]+/[\w.-]+))"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<path>.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SLASHES_BEFORE_PATH = 5  # `hf://datasets/OWNER/NAME/` has this many.
_DEFAULT_WAIT_SECONDS = 10


class _Address(NamedTuple):
    """The parts of an `hf://` address.

    Attributes:
        dataset_url: `hf://datasets/OWNER/NAME`.
        repository: `OWNER/NAME`.
        revision: A branch, a tag or a commit. It is empty if the address names none.
        path: The path inside the dataset, which may be empty.
    """

    dataset_url: str
    repository: str
    revision: str
    path: str


class Hub(FolderBackend):
    """Reads datasets on the Hugging Face Hub. It never writes there."""

    def pin(self, url: str, earlier_urls: Iterable[str], pins: dict[str, str]) -> str:
        """Return the address with a commit as its revision, so that the dataset cannot change under a job."""
        address = _parse_address(url)
        requested = f"{address.dataset_url}@{address.revision}"
        if requested not in pins:
            revision = address.revision or _find_earlier_revision(address.dataset_url, earlier_urls)
            if not _COMMIT.fullmatch(revision):
                revision = self._look_up_commit(url, address.repository, revision)
            pins[requested] = revision
        return f"{address.dataset_url}@{pins[requested]}/{address.path}"

    def location(self, url: str) -> str:
        """Return the address without its revision, so that a shard has the same name in every revision."""
        if not _ADDRESS.fullmatch(url):
            return url
        address = _parse_address(url)
        return f"{address.dataset_url}/{address.path}"

    def top(self, url: str) -> str:
        return "/".join(url.split("/")[:_SLASHES_BEFORE_PATH])

    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        if not _ADDRESS.fullmatch(source.url):
            raise TransferError("it lies in no dataset", missing=True)
        revision = _parse_address(source.url).revision
        with open_resumable(
            send_request=partial(self._send_request, source.url),
            translate_errors=partial(_translate_hub_errors, source.url),
            retries=self.transfer.retries,
            pinned=_COMMIT.fullmatch(revision) is not None,
        ) as download:
            if download.size is None:
                download.size = source.size
            download.stamp = source.stamp  # Later runs compare it with a listing's stamp, not with an ETag.
            yield download

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        if prefix.count("/") < _SLASHES_BEFORE_PATH:
            prefix += "/"
        address = _parse_address(prefix)
        folder = address.path.rpartition("/")[0]

        def list_tree(api: Any) -> tuple[Any, ...]:
            entries = api.list_repo_tree(
                address.repository,
                folder or None,
                recursive=recursive,
                revision=address.revision or None,
                repo_type="dataset",
            )
            return tuple(entries)  # The client fetches lazily, and its failures must come inside the retries.

        try:
            entries = self._call_api(prefix, list_tree)
        except TransferError as error:
            if error.missing:
                return {}
            raise
        base_url = prefix.removesuffix(address.path)
        listing = {}
        for entry in entries:
            is_file = hasattr(entry, "size")
            if is_file and entry.path.startswith(address.path):
                listing[base_url + entry.path] = FileInfo(size=entry.size, stamp=entry.blob_id)
        return listing

    def put(self, path: str, url: str) -> None:
        raise _make_read_only_error(url)

    def delete(self, url: str) -> None:
        raise _make_read_only_error(url)

    def _look_up_commit(self, url: str, repository: str, revision: str) -> str:
        """Ask the Hub which commit a revision stands for. An empty revision is the default branch."""
        timeout = self.transfer.stall_seconds
        dataset_info = self._call_api(
            url, lambda api: api.dataset_info(repository, revision=revision or None, timeout=timeout)
        )
        return dataset_info.sha

    def _call_api(self, url: str, operation: Callable[[Any], T]) -> T:
        """Run `operation` on an `HfApi`, with retries, and translate its errors."""
        from huggingface_hub import HfApi

        def attempt() -> T:
            with _translate_hub_errors(url):
                return operation(HfApi())

        return call_with_retries(attempt, self.transfer.retries)

    def _send_request(self, url: str, headers: Headers) -> Any:
        """Send a GET with these extra headers, and return the streamed response if it is a success."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        address = _parse_address(url)
        http_url = hf_hub_url(
            address.repository, address.path, repo_type="dataset", revision=address.revision or None
        )
        headers = {**build_hf_headers(library_name="wdsproc", library_version=VERSION), **headers}
        request = get_session().build_request(
            "GET", http_url, headers=headers, timeout=self.transfer.stall_seconds
        )
        response = get_session().send(request, stream=True, follow_redirects=True)
        if not response.is_success:
            with closing(response):
                hf_raise_for_status(response)
        return response


def _parse_address(url: str) -> _Address:
    match = _ADDRESS.fullmatch(url)
    if not match:
        raise UsageError(f"{url} is not of the form hf://datasets/OWNER/NAME[@REV]/PATH")
    return _Address(
        dataset_url=match["dataset_url"],
        repository=match["repository"],
        revision=unquote(match["revision"] or ""),
        path=match["path"] or "",
    )


def _find_earlier_revision(dataset_url: str, earlier_urls: Iterable[str]) -> str:
    """Return the revision that the dataset has among the earlier addresses, or an empty string."""
    for url in earlier_urls:
        if url.startswith(f"{dataset_url}@"):
            return _parse_address(url).revision
    return ""


def _make_read_only_error(url: str) -> UsageError:
    return UsageError(f"{url}: the Hub is only read from; write to a folder, and upload it with `hf upload`")


@contextmanager
def _translate_hub_errors(url: str) -> Iterator[None]:
    """Turn the client's exceptions into TransferErrors. None is chained, as they can quote a request."""
    try:
        yield
    except WdsprocError:
        raise
    except Exception as error:  # The client's errors share no base class across its versions.
        raise _make_transfer_error(error, _parse_address(url).repository) from None


def _make_transfer_error(client_error: Exception, repository: str) -> TransferError:
    """Describe a failure of the client, with the user's token blotted out."""
    from huggingface_hub import get_token

    status = 0  # It stays 0 if no response came.
    headers: Headers = {}
    response = getattr(client_error, "response", None)
    if response is not None:
        status = response.status_code
        headers = response.headers
    code = headers.get("X-Error-Code", "")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) or code in ("GatedRepo", "RepoNotFound"):
        return TransferError(
            f"the Hub refuses {repository} ({status}). If it is gated, accept its terms at "
            f"https://huggingface.co/datasets/{repository}, and set HF_TOKEN or run `hf auth login` "
            "as that user; otherwise check its name",
            permanent=True,
        )

    message = redact(first_line(client_error))
    if status:
        message = f"the Hub answered {status} {code}".strip()
    token = (get_token() or "").strip()
    if token:
        message = message.replace(token, "***")
    if status < HTTPStatus.BAD_REQUEST:
        return TransferError(message)

    error = make_status_error(message, status, headers)
    error.missing = status == HTTPStatus.NOT_FOUND and code != "RevisionNotFound"
    if status == HTTPStatus.TOO_MANY_REQUESTS and error.wait is None:
        seconds_until_reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        if seconds_until_reset:
            error.wait = float(seconds_until_reset[1])
        else:
            error.wait = _DEFAULT_WAIT_SECONDS
    return error
