"""`http://` and `https://`, through httpx2."""

import logging
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from wdsproc.core.errors import TransferError, first_line
from wdsproc.core.version import VERSION
from wdsproc.storage.backend import Backend, Download
from wdsproc.storage.backends.downloads import Headers, resumable, status_error
from wdsproc.storage.sources import Source, redact


class Http(Backend):
    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        with resumable(partial(self._get, source.url), _client_errors, self.transfer.retries) as incoming:
            yield incoming

    def location(self, url: str) -> str:
        parts = urlsplit(url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}"

    def _whole(self, url: str, max_bytes: int | None) -> bytes:
        """Without a stated length, a list that was cut looks like a shorter one. So it is asked for twice."""
        with self.open(Source(url)) as incoming:
            data = incoming.read_all(max_bytes)
        return max(data, super()._whole(url, max_bytes), key=len) if incoming.size is None else data

    def _get(self, url: str, headers: Headers) -> Any:
        import httpx2

        parts = urlsplit(url)
        url = parts._replace(path=quote(parts.path, safe="/%:@!$&'()*+,;=~")).geturl()
        client = httpx2.Client(
            transport=_Route(),  # type: ignore[arg-type]
            headers={"User-Agent": f"wdsproc/{VERSION}", "Connection": "close"},
            timeout=self.transfer.stall_seconds,
            follow_redirects=True,
            # A password goes with the first request only: a signed address further on would refuse it.
            event_hooks={"response": [lambda response: response.request.headers.pop("Authorization", None)]},
        )
        response = client.send(client.build_request("GET", url, headers=headers), stream=True)
        if not response.is_success:
            response.close()
            status = response.status_code
            raise status_error(f"HTTP Error {status}: {response.reason_phrase}", status, response.headers)
        return response


class _Route:
    """A connection for each request, by the proxy that Python would choose.

    Left to itself, the client also takes ALL_PROXY, and fails every request if that names a SOCKS server.
    """

    def handle_request(self, request: Any) -> Any:
        import httpx2

        direct = urllib.request.proxy_bypass(request.url.netloc.decode())
        proxy = None if direct else urllib.request.getproxies().get(request.url.scheme)
        proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        return httpx2.HTTPTransport(verify=_certificates(), proxy=proxy).handle_request(request)


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


@contextmanager
def _client_errors() -> Iterator[None]:
    """The client's own can quote an address, so none is chained."""
    import httpx2

    try:
        yield
    except (ValueError, httpx2.InvalidURL):
        raise TransferError("the address, or that of its proxy, is not a valid URL", permanent=True) from None
    except (httpx2.HTTPError, OSError, ImportError) as error:
        lasting = isinstance(error, (httpx2.TooManyRedirects, httpx2.UnsupportedProtocol, ImportError))
        raise TransferError(redact(first_line(error)), lasting) from None


def _without_secrets(record: logging.LogRecord) -> bool:
    """The client logs each address in full."""
    record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("httpx2").addFilter(_without_secrets)
