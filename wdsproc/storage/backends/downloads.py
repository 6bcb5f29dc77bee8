"""What `http://` and `hf://` share: the meaning of a status, and a download that goes on where it broke."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import Any

from wdsproc.core.errors import TransferError
from wdsproc.storage.backend import Download, reader_of
from wdsproc.storage.retrying import retried

Headers = Mapping[str, str]


def status_error(message: str, status: int, headers: Headers) -> TransferError:
    error = TransferError(message, status < 500 and status not in (408, 429), status in (404, 410))
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        error.wait = float(after)
    elif moment := _time_of(after):
        error.wait = moment - (_time_of(headers.get("Date", "")) or time.time())  # by the server's clock
    return error


@contextmanager
def resumable(
    get: Callable[[Headers], Any],
    errors: Callable[[], AbstractContextManager[None]],
    retries: int,
    pinned: bool = False,
) -> Iterator[Download]:
    """`get` gives httpx's streamed response to a request with some more headers, or raises for its status.

    `errors` turns the client's into TransferErrors. A `pinned` address names bytes that cannot change.
    Where the rest cannot be had, or may be of another file, the attempt fails, and the next begins anew.
    """

    def request(headers: Headers) -> tuple[Any, Callable[[int], bytes]]:
        stack.close()
        with errors():
            response = stack.enter_context(closing(get({"Accept-Encoding": "identity", **headers})))
        chunks = response.iter_raw()  # which undoes no Content-Encoding

        def next_chunk() -> bytes:
            with errors():
                return next(chunks, b"")

        return response, reader_of(next_chunk)

    def rest() -> Download:
        response, read = request({"Range": f"bytes={whole.received}-", **(condition or {})})
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if not pinned and any(response.headers.get(name) != first.get(name) for name in telling):
            raise TransferError("the file has changed", permanent=True)
        if response.status_code != 206 or not span or span.groups() != (str(whole.received), str(size)):
            raise TransferError("the server did not send the rest", permanent=True)
        return Download(read, size, received=whole.received)

    def attempt(most: int) -> bytes:
        part = parts.pop() if parts else rest()
        data = part.read(most)
        parts.append(part)
        return data

    def read_on(most: int) -> bytes:
        if not size or condition is None:
            return attempt(most)
        try:
            return retried(lambda: attempt(most), retries)
        except TransferError as error:
            raise TransferError(f"the transfer broke after {whole.received} bytes: {error}") from None

    with ExitStack() as stack:
        response, read = request({})
        first = response.headers
        length = "" if "Transfer-Encoding" in first else first.get("Content-Length", "")
        size = int(length) if length.isdecimal() else None
        condition, stamp = {} if pinned else _if_range(first), first.get("ETag") or first.get("Last-Modified")
        # Some servers ignore If-Range, so each part must name the version itself.
        telling = ("ETag" if "ETag" in first else "Last-Modified", "Content-Encoding")
        parts = [Download(read, size)]
        whole = Download(read_on, size, stamp and stamp.strip('"'))
        yield whole


def _if_range(headers: Headers) -> Headers | None:
    """None unless a change would surely show. A weak tag may hide one, and so may a date of this second."""
    if tag := headers.get("ETag"):
        return None if tag.startswith("W/") or not tag.isascii() else {"If-Range": tag}
    modified, now = (_time_of(headers.get(name, "")) for name in ("Last-Modified", "Date"))
    return {"If-Range": headers["Last-Modified"]} if modified and now and modified < now else None


def _time_of(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
