"""The backend of `http://` and `https://`, through httpx2."""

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
from wdsproc.storage.backends.downloads import Headers, make_status_error, open_resumable
from wdsproc.storage.sources import Source, redact

# These characters stay as they are in a path. `%` is among them, so that no path is encoded twice.
_SAFE_IN_PATH = "/%:@!$&'()*+,;=~"


class Http(Backend):
    """Reads files from a web server."""

    @contextmanager
    def open(self, source: Source) -> Iterator[Download]:
        send_request = partial(self._send_request, source.url)
        with open_resumable(send_request, _translate_client_errors, self.transfer.retries) as download:
            yield download

    def location(self, url: str) -> str:
        """Return the URL without its user, password and query, and with its path decoded."""
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{unquote(parts.path)}"

    def _fetch_once(self, url: str, max_bytes: int | None) -> bytes:
        """Fetch a small file. If the server states no length, fetch it twice and keep the longer copy.

        Without a length, a list of shards that was cut would look like a shorter list.
        """
        with self.open(Source(url)) as download:
            data = download.read_all(max_bytes)
        if download.size is not None:
            return data
        second_copy = super()._fetch_once(url, max_bytes)
        return max(data, second_copy, key=len)

    def _send_request(self, url: str, headers: Headers) -> Any:
        """Send a GET with these extra headers, and return the streamed response if it is a success."""
        import httpx2

        parts = urlsplit(url)
        url = parts._replace(path=quote(parts.path, safe=_SAFE_IN_PATH)).geturl()
        client = httpx2.Client(
            transport=_ProxyTransport(),  # type: ignore[arg-type]
            headers={"User-Agent": f"wdsproc/{VERSION}", "Connection": "close"},
            timeout=self.transfer.stall_seconds,
            follow_redirects=True,
            event_hooks={"response": [_forget_password]},
        )
        request = client.build_request("GET", url, headers=headers)
        response = client.send(request, stream=True)
        if not response.is_success:
            response.close()
            status = response.status_code
            message = f"HTTP Error {status}: {response.reason_phrase}"
            raise make_status_error(message, status, response.headers)
        return response


class _ProxyTransport:
    """An httpx transport that makes a connection for each request, by the proxy that Python would choose.

    Left to itself, the client also takes ALL_PROXY, and fails every request if that names a SOCKS server.
    """

    def handle_request(self, request: Any) -> Any:
        import httpx2

        proxy = None
        if not urllib.request.proxy_bypass(request.url.netloc.decode()):
            proxy = urllib.request.getproxies().get(request.url.scheme)
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
        transport = httpx2.HTTPTransport(verify=_load_certificates(), proxy=proxy)
        return transport.handle_request(request)


def _forget_password(response: Any) -> None:
    """Keep the password from following a redirect, because a signed address further on would refuse it."""
    response.request.headers.pop("Authorization", None)


@cache
def _load_certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


@contextmanager
def _translate_client_errors() -> Iterator[None]:
    """Turn the client's exceptions into TransferErrors. None is chained, as they can quote an address."""
    import httpx2

    try:
        yield
    except (ValueError, httpx2.InvalidURL):
        raise TransferError("the address, or that of its proxy, is not a valid URL", permanent=True) from None
    except (httpx2.HTTPError, OSError, ImportError) as error:
        permanent = isinstance(error, (httpx2.TooManyRedirects, httpx2.UnsupportedProtocol, ImportError))
        raise TransferError(redact(first_line(error)), permanent=permanent) from None


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Remove the secrets from a record of the client's log, which gives each address in full."""
    record.msg = redact(record.getMessage())
    record.args = ()
    return True


logging.getLogger("httpx2").addFilter(_redact_log_record)
