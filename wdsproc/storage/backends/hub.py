"""`hf://datasets/OWNER/NAME[@REV]/PATH`, through huggingface_hub, with `HF_TOKEN` and `HF_ENDPOINT`."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

from wdsproc.core.errors import TransferError, UsageError, WdsprocError, first_line
from wdsproc.core.version import VERSION
from wdsproc.storage.backend import Download, FileInfo, FolderBackend
from wdsproc.storage.backends.downloads import Headers, resumable, status_error
from wdsproc.storage.retrying import retried
from wdsproc.storage.sources import Source, redact

_ADDRESS = re.compile(
    r"(hf://datasets/([\w.-]+/[\w.-]+))(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?", re.S
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_WAIT_SECONDS = 10


class Hub(FolderBackend):
    def pin(self, url: str, earlier: Iterable[str], pins: dict[str, str]) -> str:
        top, repository, revision, path = _parts(url)
        if (asked := f"{top}@{revision}") not in pins:
            held = () if revision else (_parts(each)[2] for each in earlier if each.startswith(f"{top}@"))
            revision = next(iter(held), revision)
            if not _COMMIT.fullmatch(revision):
                timeout = self.transfer.stall_seconds
                info = self._ask(
                    url, lambda api: api.dataset_info(repository, revision=revision or None, timeout=timeout)
                )
                revision = info.sha
            pins[asked] = revision
        return f"{top}@{pins[asked]}/{path}"

    def location(self, url: str) -> str:
        """Without the revision, so that a shard keeps its name from one to the next."""
        return f"{found[1]}/{found[4] or ''}" if (found := _ADDRESS.fullmatch(url)) else url

    def top(self, url: str) -> str:
        return "/".join(url.split("/")[:5])

    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        if not _ADDRESS.fullmatch(source.url):
            raise TransferError("it lies in no dataset", missing=True)
        get, errors = partial(self._get, source.url), partial(_hub_errors, source.url)
        pinned = bool(_COMMIT.fullmatch(_parts(source.url)[2]))
        with resumable(get, errors, self.transfer.retries, pinned) as incoming:
            incoming.size, incoming.stamp = (
                source.size if incoming.size is None else incoming.size,
                source.stamp,
            )
            yield incoming

    def list(self, prefix: str, recursive: bool = True) -> dict[str, FileInfo]:
        _, repository, revision, path = _parts(prefix := prefix + "/" * (prefix.count("/") < 5))
        top, folder = prefix.removesuffix(path), path.rpartition("/")[0]
        options = {"recursive": recursive, "revision": revision or None, "repo_type": "dataset"}
        try:
            found = self._ask(
                prefix, lambda api: [*api.list_repo_tree(repository, folder or None, **options)]
            )
        except TransferError as error:
            if error.missing:
                return {}
            raise
        files = (each for each in found if hasattr(each, "size") and each.path.startswith(path))
        return {top + each.path: FileInfo(each.size, each.blob_id) for each in files}

    def put(self, path: str, url: str) -> None:
        raise UsageError(
            f"{url}: the Hub is only read from; write to a folder, and upload it with `hf upload`"
        )

    def delete(self, url: str) -> None:
        self.put("", url)

    def _ask(self, url: str, call: Callable[[Any], Any]) -> Any:
        from huggingface_hub import HfApi

        def attempt() -> Any:
            with _hub_errors(url):
                return call(HfApi())

        return retried(attempt, self.transfer.retries)

    def _get(self, address: str, headers: Headers) -> Any:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        _, repository, revision, path = _parts(address)
        url = hf_hub_url(repository, path, repo_type="dataset", revision=revision or None)
        headers = {**build_hf_headers(library_name="wdsproc", library_version=VERSION), **headers}
        request = get_session().build_request(
            "GET", url, headers=headers, timeout=self.transfer.stall_seconds
        )
        response = get_session().send(request, stream=True, follow_redirects=True)
        if not response.is_success:
            with closing(response):
                hf_raise_for_status(response)
        return response


def _parts(url: str) -> tuple[str, str, str, str]:
    """The dataset's address, its name, the revision if any, and the path in it."""
    if not (found := _ADDRESS.fullmatch(url)):
        raise UsageError(f"{url} is not of the form hf://datasets/OWNER/NAME[@REV]/PATH")
    return found[1], found[2], unquote(found[3] or ""), found[4] or ""


@contextmanager
def _hub_errors(url: str) -> Iterator[None]:
    """The client's own messages can quote a request, so none is chained, and the token is blotted out."""
    from huggingface_hub import get_token

    try:
        yield
    except WdsprocError:
        raise
    except Exception as error:  # the client's errors share no base class across its versions
        response, name = getattr(error, "response", None), _parts(url)[1]
        status, headers = (response.status_code, response.headers) if response is not None else (0, {})
        code = headers.get("X-Error-Code", "")
        if status in (401, 403) or code in ("GatedRepo", "RepoNotFound"):
            raise TransferError(
                f"the Hub refuses {name} ({status}). If it is gated, accept its terms at "
                f"https://huggingface.co/datasets/{name}, and set HF_TOKEN or run `hf auth login` "
                "as that user; otherwise check its name",
                permanent=True,
            ) from None
        said = f"the Hub answered {status} {code}".strip() if status else redact(first_line(error))
        token = (get_token() or "").strip()
        said = said.replace(token, "***") if token else said
        fault = status_error(said, status, headers) if status >= 400 else TransferError(said)
        fault.missing = status == 404 and code != "RevisionNotFound"
        if status == 429 and fault.wait is None:
            limit = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
            fault.wait = float(limit[1]) if limit else _USUAL_WAIT_SECONDS
        raise fault from None
