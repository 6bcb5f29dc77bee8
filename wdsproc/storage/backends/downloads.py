"""What `http://` and `hf://` share: the meaning of a status, and a download that goes on where it broke."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import timezone
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import Download, make_chunk_reader
from wdsproc.storage.retrying import call_with_retries

Headers = Mapping[str, str]
SendRequest = Callable[[Headers], Any]
"""Sends a GET with these extra headers, and returns httpx's streamed response or raises for its status."""
TranslateErrors = Callable[[], AbstractContextManager[None]]
"""Makes a context that turns the HTTP client's exceptions into TransferErrors."""

_PASSING_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_MISSING_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


def make_status_error(message: str, status: int, headers: Headers) -> TransferError:
    """Make the error for a failed request, with the wait that a `Retry-After` header asks for."""
    permanent = status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _PASSING_CLIENT_ERRORS
    error = TransferError(message, permanent=permanent, missing=status in _MISSING_STATUSES)
    retry_after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after):
        error.wait = float(retry_after)
        return error
    retry_time = _parse_date(retry_after)
    if retry_time:
        # The date is by the server's clock, which may differ from this machine's.
        now = _parse_date(headers.get("Date", "")) or time.time()
        error.wait = retry_time - now
    return error


@contextmanager
def open_resumable(
    send_request: SendRequest, translate_errors: TranslateErrors, retries: int, pinned: bool = False
) -> Iterator[Download]:
    """Open a download that asks for the rest of the file if its connection breaks.

    A `pinned` address names bytes that cannot change. If the rest cannot be had, or might belong to another
    version of the file, the download fails, and the caller's next attempt begins anew.
    """
    with ExitStack() as stack:
        transfer = _ResumableTransfer(
            send_request, translate_errors, retries=retries, pinned=pinned, stack=stack
        )
        yield transfer.download


class _ResumableTransfer:
    """Joins the bodies of one or more responses into a single `download`. `stack` holds the open response."""

    def __init__(
        self,
        send_request: SendRequest,
        translate_errors: TranslateErrors,
        retries: int,
        pinned: bool,
        stack: ExitStack,
    ) -> None:
        self._send_request = send_request
        self._translate_errors = translate_errors
        self._retries = retries
        self._pinned = pinned
        self._stack = stack

        response, read_body = self._request({})
        self._first_headers: Headers = response.headers
        self._size = _find_stated_size(response.headers)
        # These headers make a request for the rest safe. None means that no such request is safe.
        self._condition: Headers | None = {}
        if not pinned:
            self._condition = _make_if_range(response.headers)
        # This is the body of the open response, or None after its connection has broken.
        self._body: Download | None = Download(read_body, size=self._size)
        stamp = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if stamp:
            stamp = stamp.strip('"')
        self.download = Download(self._read_or_resume, size=self._size, stamp=stamp)

    def _read_or_resume(self, size: int) -> bytes:
        if not self._size or self._condition is None:
            return self._read_once(size)
        try:
            return call_with_retries(lambda: self._read_once(size), self._retries)
        except TransferError as error:
            raise TransferError(f"the transfer broke after {self.download.received} bytes: {error}") from None

    def _read_once(self, size: int) -> bytes:
        body = self._body or self._request_rest()
        self._body = None  # If the read fails, the next one must ask for the rest.
        data = body.read(size)
        self._body = body
        return data

    def _request_rest(self) -> Download:
        """Ask for the bytes that have not come yet, and make sure that the answer is exactly those bytes."""
        received = self.download.received
        response, read_body = self._request({"Range": f"bytes={received}-", **(self._condition or {})})
        if not self._pinned and not self._is_same_version(response.headers):
            raise TransferError("the file has changed", permanent=True)
        match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        is_the_rest = match is not None and match.groups() == (str(received), str(self._size))
        if response.status_code != HTTPStatus.PARTIAL_CONTENT or not is_the_rest:
            raise TransferError("the server did not send the rest", permanent=True)
        return Download(read_body, size=self._size, received=received)

    def _is_same_version(self, headers: Headers) -> bool:
        """Compare a later response with the first one, because some servers ignore `If-Range`."""
        version_header = "ETag" if "ETag" in self._first_headers else "Last-Modified"
        names = (version_header, "Content-Encoding")
        return all(headers.get(name) == self._first_headers.get(name) for name in names)

    def _request(self, headers: Headers) -> tuple[Any, Callable[[int], bytes]]:
        """Close the open response and send a request. Return its response, and a reader of its body."""
        self._stack.close()
        with self._translate_errors():
            response = self._send_request({"Accept-Encoding": "identity", **headers})
            self._stack.enter_context(closing(response))
        chunks = response.iter_raw()  # Unlike `iter_bytes`, this undoes no Content-Encoding.

        def next_chunk() -> bytes:
            with self._translate_errors():
                return next(chunks, b"")

        return response, make_chunk_reader(next_chunk)


def _find_stated_size(headers: Headers) -> int | None:
    length = headers.get("Content-Length", "")
    if "Transfer-Encoding" in headers or not length.isdecimal():
        return None
    return int(length)


def _make_if_range(headers: Headers) -> Headers | None:
    """Return the header that asks for this same version of the file, or None if a change might not show.

    A weak tag may hide a change, and so may a date that lies in the very second of the response.
    """
    tag = headers.get("ETag")
    if tag:
        if tag.startswith("W/") or not tag.isascii():
            return None
        return {"If-Range": tag}
    modified = _parse_date(headers.get("Last-Modified", ""))
    now = _parse_date(headers.get("Date", ""))
    if modified and now and modified < now:
        return {"If-Range": headers["Last-Modified"]}
    return None


def _parse_date(date: str) -> float | None:
    """Return an HTTP date in seconds since 1970, or None if the text is no date."""
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
