"""An HTTP server on loopback, whose answers a test scripts."""

import pytest

from devkit.web import serving


@pytest.fixture
def web(monkeypatch):
    """Set `web.answer` to a function of the request. `web.url` is the server's address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        yield server
