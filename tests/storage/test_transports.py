"""Every way in which a transfer can go wrong, told apart from a shard that is itself damaged."""

# ruff: noqa: F811 - fixtures are imported by name

import base64
import gzip
import os
import threading
from dataclasses import dataclass

import psutil
import pytest

from devkit.forked import alive, wait_until
from devkit.s3 import s3  # noqa: F401
from devkit.shards import speech_members, tar_bytes
from tests.support.aws import aws, pauses  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.core.errors import UsageError
from wdsproc.core.problems import Problem
from wdsproc.samples.events import Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.reading import ShardReader
from wdsproc.storage.sources import Source, Transfer

TAR = tar_bytes(speech_members(6))
HALF = len(TAR) // 2
KEYS = [f"s{n:02d}" for n in range(6)]


@dataclass
class Read:
    """`keys` and `damage` are of the last attempt; `aborts` are why the attempts before it failed."""

    keys: list
    damage: list
    aborts: list
    ended: bool

    @property
    def whole(self):
        return self.ended and self.keys == KEYS and not self.damage


def read(url, size=None, **transfer):
    events = list(ShardReader(Transfer(**transfer))([Source(url, size)]))
    last = events[max(n for n, event in enumerate(events) if isinstance(event, ShardBegin)) :]
    return Read(
        [event.key for event in last if isinstance(event, Sample)],
        [event.code for event in last if isinstance(event, Problem) and event.is_damage],
        [event.problem for event in events if isinstance(event, ShardAbort)],
        isinstance(events[-1], ShardEnd),
    )


@pytest.fixture
def tar(tmp_path):
    (tmp_path / "a.tar").write_bytes(TAR)
    return tmp_path / "a.tar"


def first_time(tar, fault):
    return f"pipe:if mkdir {tar}.tried 2>/dev/null; then {fault.format(tar)}; else cat {tar}; fi"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (f"head -c {HALF} {{}}; echo reset by peer >&2; exit 7", "status 7: reset by peer"),
        ("cat {}; exit 1", "status 1"),
        ("(cat {}; false) | cat", "status 1"),
        (f"head -c {HALF} {{}}", "not a whole tar"),
        ("true", "not a whole tar"),
        (f"head -c {HALF} {{0}}; cat {{0}}", "not a whole tar"),
        ("head -c 777 {0}; cat {0}", "not a whole tar"),
        ("cat {0} {0}", "not a whole tar"),
        ("echo '<html>busy</html>'; exit 22", "status 22"),
    ],
)
def test_a_command_that_fails_once_is_run_again(tar, pauses, fault, said):
    result = read(first_time(tar, fault))
    assert result.whole
    assert [problem.code for problem in result.aborts] == ["transfer_retried"]
    assert said in result.aborts[0].detail


def test_a_stalled_command_is_ended_with_its_children_and_run_again(tar, pauses):
    stall = f"head -c {HALF} {{0}}; sleep 600 & echo $! > {{0}}.pid; wait"
    result = read(first_time(tar, stall), stall_seconds=1, retries=20)
    assert result.whole and "no data came for 1 s" in result.aborts[0].detail
    pid = int(tar.with_name("a.tar.pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or not alive(psutil.Process(pid)), "the child to end")


def test_a_shard_that_is_cut_the_same_way_twice_is_damaged(tar, pauses):
    result = read(f"pipe:head -c {HALF} {tar}")
    assert result.ended and result.damage and len(result.aborts) == 1


def test_a_stream_that_is_cut_differently_each_time_is_a_failed_transfer(tar, pauses):
    result = read(f"pipe:echo >> {tar}.n; head -c $((9000 + $(wc -l < {tar}.n))) {tar}")
    assert not result.ended
    assert [problem.code for problem in result.aborts] == ["transfer_retried"] * 3 + ["transfer_failed"]
    assert pauses == [0, 1, 2]


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("pipe:no-such-tool a.tar", "not found"),
        ("pipe:cat /no/a.tar", "No such file"),
        ("/no/a.tar", "No such"),
    ],
)
def test_what_no_retry_can_mend_is_said_at_once(pauses, url, said):
    [problem] = read(url).aborts
    assert problem.code == "transfer_failed" and said in problem.detail and not pauses


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "a.tar")
    threading.Thread(target=(tmp_path / "a.tar").write_bytes, args=[TAR[:HALF]], daemon=True).start()
    result = read(str(tmp_path / "a.tar"))
    assert result.ended and result.damage and not result.aborts


HTTP_FAULTS = {
    "short of its length": lambda request: request.reply(TAR[:HALF], length=len(TAR)),
    "short without a length": lambda request: request.reply(TAR[:HALF], length=False),
    "dropped": lambda request: None,
    "busy": lambda request: request.reply(status=503),
    "throttled": lambda request: request.reply(status=429),
}


@pytest.mark.parametrize("fault", HTTP_FAULTS)
def test_an_http_transfer_that_fails_once_is_made_again(web, pauses, fault):
    web.answer = lambda request: HTTP_FAULTS[fault](request) if len(web.requests) == 1 else request.reply(TAR)
    result = read(f"{web.url}/a.tar")
    assert result.whole and len(result.aborts) == 1


def test_a_stalled_http_transfer_is_made_again(web, pauses):
    def answer(request):
        request.reply(TAR[:HALF] if len(web.requests) == 1 else TAR, length=len(TAR))
        request.rfile.read()  # until the client hangs up

    web.answer = answer
    result = read(f"{web.url}/a.tar", stall_seconds=1, retries=20)
    assert result.whole and "timed out" in result.aborts[0].detail


def test_a_cut_shard_that_arrives_at_its_full_length_is_damaged(web):
    web.answer = lambda request: request.reply(TAR[:HALF])
    result = read(f"{web.url}/a.tar")
    assert result.ended and result.damage and not result.aborts


@pytest.mark.parametrize("status", [403, 404])
def test_an_http_refusal_is_said_at_once(web, status):
    web.answer = lambda request: request.reply(status=status)
    [problem] = read(f"{web.url}/a.tar").aborts
    assert problem.code == "transfer_failed" and str(status) in problem.detail


def test_a_password_is_sent_but_not_past_a_redirect(web):
    def answer(request):
        if request.path == "/a%20b.tgz?sig=1":
            request.reply(status=302, Location="/moved.tgz")
        else:
            request.reply(gzip.compress(TAR))

    web.answer = answer
    assert read(web.url.replace("//", "//me:p%40ss@") + "/a b.tgz?sig=1").whole
    sent = [request.headers["Authorization"] for request in web.requests]
    assert sent == [f"Basic {base64.b64encode(b'me:p@ss').decode()}", None]


def test_each_fault_of_an_s3_download_is_retried(s3, aws, pauses):
    aws.spoil("break", "short", "restart", "late")
    result = read(s3.put("a b;$(x).tar", TAR), len(TAR), retries=4)  # a name that no shell would survive
    assert result.whole and pauses == [0, 1, 2, 3]
    said = ["Connection reset by peer", f"after {HALF} of {len(TAR)} bytes", "restarted", "checksum mismatch"]
    for words, problem in zip(said, result.aborts, strict=True):
        assert words in problem.detail


def test_a_stalled_s3_download_is_given_up(s3, aws):
    aws.spoil("stall")
    [problem] = read(s3.put("a.tar", TAR), len(TAR), retries=0, stall_seconds=3).aborts
    assert problem.code == "transfer_failed" and "no data came for 3 s" in problem.detail


def test_a_missing_key_and_denied_access_are_said_at_once(s3, aws):
    [missing] = read(s3 / "a.tar").aborts
    [denied] = read(s3.put("private.tar", TAR), len(TAR), aws_input=("--no-sign-request",)).aborts
    assert "(404)" in missing.detail and "(403)" in denied.detail
    assert missing.code == denied.code == "transfer_failed" and len(aws.calls()) == 2


def test_a_missing_aws_is_a_wrong_call(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="aws: command not found"):
        read(s3 / "a.tar")
