"""Opening the next shard early changes when a transfer starts, and nothing else."""

# ruff: noqa: F811 - fixtures are imported by name

from contextlib import closing

import psutil
import pytest

from devkit.forked import alive, wait_until
from devkit.shards import speech_members, tar_bytes
from tests.support.aws import pauses  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.samples.events import Sample, ShardAbort, ShardBegin, ShardEnd
from wdsproc.samples.reading import ShardReader
from wdsproc.storage import prefetch
from wdsproc.storage.sources import Source, Transfer

TAR = tar_bytes(speech_members(12))


@pytest.fixture
def tar(tmp_path):
    (tmp_path / "a.tar").write_bytes(TAR)
    return tmp_path / "a.tar"


def reading(*urls, retries=3, **options):
    return closing(ShardReader(Transfer(retries), **{"prefetch": True, **options})(map(Source, urls)))


def until(kind, events):
    return next(event for event in events if isinstance(event, kind))


def endless(tar):
    """A command that notes its id, and a function that waits for that and gives its process."""

    def started():
        wait_until(tar.with_suffix(".pid").exists, "the command to start")
        return psutil.Process(int(tar.with_suffix(".pid").read_text()))

    return f"pipe:echo $$ > {tar}.new; mv {tar}.new {tar.with_suffix('.pid')}; exec sleep 600", started


def test_the_next_request_is_made_while_a_shard_is_read_and_only_once(web):
    web.answer = lambda request: request.reply(TAR)
    urls = [f"{web.url}/{name}.tar" for name in "abc"]
    with reading(*urls) as events:
        seen = [next(events) for _ in range(13)]
        assert isinstance(seen[-1], Sample)
        wait_until(lambda: len(web.requests) == 2, "the second request")
        seen += events
    assert [request.path for request in web.requests] == ["/a.tar", "/b.tar", "/c.tar"]
    with reading(*urls, prefetch=False) as events:
        assert seen == list(events)


@pytest.mark.parametrize("enabled", [True, False])
def test_nothing_is_taken_early_while_much_is_left_or_unless_asked(web, enabled, monkeypatch):
    monkeypatch.setattr(prefetch, "_LEAD_SECONDS", 0)
    web.answer = lambda request: request.reply(TAR + bytes(2 << 20))
    sources = iter([Source(f"{web.url}/a.tar"), Source(f"{web.url}/b.tar")])
    with closing(ShardReader(prefetch=enabled)(sources)) as events:
        until(Sample if enabled else ShardEnd, events)
        assert len(list(sources)) == 1


def test_a_command_that_was_started_early_ends_with_the_reader(tar):
    command, started = endless(tar)
    with reading(f"pipe:cat {tar}", command) as events:
        until(ShardEnd, events)
        process = started()
    wait_until(lambda: not alive(process), "the command to end")


def test_a_shard_that_another_rank_took_meanwhile_is_not_begun(tar):
    command, started = endless(tar)
    with reading(str(tar), command, str(tar), wanted=lambda source: source.url != command) as events:
        until(ShardEnd, events)
        process = started()
        assert next(events) == ShardBegin(Source(str(tar)))
        wait_until(lambda: not alive(process), "the command to end")


@pytest.mark.parametrize(
    ("stale_after", "retries", "codes"),
    [(1e6, 0, ["transfer_failed"]), (1e6, 1, ["transfer_retried"]), (-1, 0, ["transfer_retried"])],
)
def test_an_early_failure_counts_against_its_own_shard_unless_it_had_to_wait_long(
    web, pauses, stale_after, retries, codes, monkeypatch
):
    monkeypatch.setattr(prefetch, "_STALE_SECONDS", stale_after)
    web.answer = lambda request: request.reply(status=503) if len(web.requests) == 2 else request.reply(TAR)
    with reading(f"{web.url}/a.tar", f"{web.url}/b.tar", retries=retries) as events:
        assert isinstance(until((ShardEnd, ShardAbort), events), ShardEnd)
        rest = list(events)
    assert [event.problem.code for event in rest if isinstance(event, ShardAbort)] == codes
    assert isinstance(rest[-1], ShardEnd) == (codes == ["transfer_retried"])
