"""What is asked of an HTTP server, and what is made of its answers. test_transports.py has plain faults."""

# ruff: noqa: F811 - fixtures are imported by name

import gzip
import logging

import pytest

from devkit.web import ranged, serving
from tests.storage.test_transports import HALF, TAR, read
from tests.support.aws import pauses  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.core.errors import TransferError, UsageError
from wdsproc.core.version import VERSION
from wdsproc.storage.lists import expand_shards
from wdsproc.storage.registry import backend_for
from wdsproc.storage.sources import Transfer

pytestmark = pytest.mark.usefixtures("pauses")
PAST, LATER = "Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 06 Nov 1994 08:50:17 GMT"
OLD, NEW = b"a" * 1000, b"b" * 1000


def in_turn(web, *answers):
    """The last goes on answering."""
    web.answer = lambda request: answers[min(len(web.requests), len(answers)) - 1](request)


def fetch(web, retries=3):
    return backend_for(web.url, Transfer(retries)).fetch(f"{web.url}/a")


def test_it_names_itself_follows_a_308_and_logs_no_secret(web, caplog):
    caplog.set_level(logging.INFO)
    in_turn(web, lambda r: r.reply(status=308, Location="/b.tar?sig=SECRET"), lambda r: r.reply(TAR))
    assert read(web.url.replace("//", "//me:SECRET@") + "/a.tar").whole
    assert [request.headers["User-Agent"] for request in web.requests] == [f"wdsproc/{VERSION}"] * 2
    assert "b.tar" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("location", ["/a.tar", "ftp://127.0.0.1/a.tar"])
def test_a_redirect_that_leads_nowhere_is_said_at_once(web, location):
    web.answer = lambda request: request.reply(status=302, Location=location)
    assert [problem.code for problem in read(f"{web.url}/a.tar").aborts] == ["transfer_failed"]


def test_an_encoded_body_arrives_as_it_was_sent(web):
    web.answer = lambda request: request.reply(gzip.compress(OLD, mtime=0), Content_Encoding="gzip")
    assert fetch(web) == gzip.compress(OLD, mtime=0)
    assert web.requests[0].headers["Accept-Encoding"] == "identity"


def test_each_hop_takes_the_proxy_that_the_environment_gives_it(web, monkeypatch):
    web.answer = lambda request: request.reply(status=307, Location="http://localhost:9/b")
    with serving(lambda request: request.reply(request.path.encode())) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:9")
        assert fetch(web) == b"http://localhost:9/b" and len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("status", "after", "wanted"),
    [(429, "40", [40]), (503, "40", [40]), (503, LATER, [40]), (429, "Sun Nov  6 08:50:17 1994", [40])]
    + [(503, "soon", []), (403, "40", [])],
)
def test_it_waits_as_asked_which_costs_no_retry(web, monkeypatch, status, after, wanted):
    waits = []
    monkeypatch.setattr("wdsproc.storage.retrying.pause_as_asked", lambda seconds, _: waits.append(seconds))
    monkeypatch.setattr("devkit.web.Handler.date_time_string", lambda _: PAST)  # the server's clock is wrong
    in_turn(web, lambda r: r.reply(status=status, Retry_After=after), lambda r: r.reply(TAR))
    assert read(f"{web.url}/a.tar", retries=0).whole == bool(wanted) and waits == wanted


def test_a_server_that_always_asks_to_wait_is_given_up(web, monkeypatch):
    monkeypatch.setattr("wdsproc.storage.retrying.pause_as_asked", lambda *_: None)
    web.answer = lambda request: request.reply(status=429, Retry_After="1")
    assert not read(f"{web.url}/a.tar").ended and len(web.requests) == 12 + 4


@pytest.mark.parametrize("version", [{"ETag": '"1"'}, {"Last_Modified": PAST}])
def test_a_stream_that_keeps_breaking_goes_on_from_where_it_broke(web, version):
    def some_more(request):
        start = int(request.headers["Range"][6:-1])
        span = f"bytes {start}-{len(TAR) - 1}/{len(TAR)}"
        request.reply(TAR[start : start + 5000], 206, len(TAR) - start, Content_Range=span, **version)

    in_turn(web, lambda r: r.reply(TAR[:HALF], length=len(TAR), **version), some_more)
    result = read(f"{web.url}/a.tar", retries=1)
    assert result.whole and not result.aborts
    asked = [(request.headers["Range"], request.headers["If-Range"]) for request in web.requests[1:]]
    assert asked == [(f"bytes={start}-", *version.values()) for start in range(HALF, len(TAR), 5000)]


TAGGED, DATED = {"ETag": '"1"'}, {"Last_Modified": PAST}
NO_RESUMING = {
    "it ignores Range": (TAGGED, lambda r: r.reply(NEW, **TAGGED)),
    "it obeys If-Range": (TAGGED, lambda r: r.reply(NEW, ETag='"2"')),
    "it ignores If-Range": (TAGGED, lambda r: ranged(r, NEW, ETag='"2"')),
    "it ignores If-Range with a date": (DATED, lambda r: ranged(r, NEW, Last_Modified=LATER)),
    "it no longer says which version": (TAGGED, lambda r: ranged(r, NEW)),
    "it sends another part": (
        TAGGED,
        lambda r: r.reply(NEW, 206, Content_Range="bytes 0-999/1000", **TAGGED),
    ),
    "it refuses a range": (TAGGED, lambda r: r.reply(status=416) if r.headers["Range"] else r.reply(NEW)),
    "its tag is weak": ({"ETag": 'W/"1"'}, lambda r: ranged(r, NEW, ETag='W/"1"')),
    "its date is of this second": ({"Last_Modified": LATER}, lambda r: ranged(r, NEW, Last_Modified=LATER)),
    "it has no version": ({}, lambda r: ranged(r, NEW)),
}


@pytest.mark.parametrize("case", NO_RESUMING)
def test_halves_of_two_files_are_never_joined(web, case, monkeypatch):
    monkeypatch.setattr("devkit.web.Handler.date_time_string", lambda _: LATER)
    version, then = NO_RESUMING[case]
    in_turn(web, lambda r: r.reply(OLD[:500], length=1000, **version), then)
    assert fetch(web, retries=1) == NEW


LIST = b"0.tar\n1.tar\n"


@pytest.mark.parametrize(
    "fault",
    [
        lambda r: r.reply(status=503),
        lambda r: r.reply(LIST[:6], length=12),
        lambda r: r.reply(LIST[:6], length=False),
    ],
    ids=["busy", "cut", "cut without a length"],
)
def test_a_list_is_fetched_again(web, fault):
    in_turn(web, fault, lambda request: request.reply(LIST))
    assert [source.url for source in expand_shards(f"{web.url}/a.txt", Transfer())] == [
        f"{web.url}/{n}.tar" for n in "01"
    ]


@pytest.mark.parametrize(("status", "error"), [(503, TransferError), (404, UsageError), (403, UsageError)])
def test_a_list_out_of_reach_is_a_wrong_call_only_if_that_will_last(web, status, error):
    web.answer = lambda request: request.reply(status=status)
    with pytest.raises(error, match=f"cannot read the list {web.url}/a.txt: .*{status}"):
        expand_shards(f"{web.url}/a.txt?sig=SECRET", Transfer())
