"""Two jobs that would write one shard from different sources: one is refused."""

# ruff: noqa: F811 - fixtures are imported by name

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import wdsproc
from devkit.forked import LONG_SECONDS
from devkit.s3 import s3  # noqa: F401
from devkit.shards import write_tar
from tests.support.reruns import corpus, held, killed_at, members, texts, tokenize
from tests.support.sources import write_files
from wdsproc.folder import leases, opening
from wdsproc.runtime.publishing import Publisher
from wdsproc.storage.backends.file import LocalStore


@pytest.fixture
def corpora(tmp_path):
    return [write_files(tmp_path / name, corpus(numbers)) for name, numbers in (("a", [1, 2]), ("b", [3, 4]))]


def outcome(job, *arguments, **options):
    try:
        return job(*arguments, **options).exit_code
    except wdsproc.UsageError as error:
        return str(error)


def meeting_before(monkeypatch, owner, name):
    """The first two calls of that function wait for each other."""
    barrier, real = threading.Barrier(2), getattr(owner, name)

    def together(*arguments):
        barrier.wait(LONG_SECONDS)
        return real(*arguments)

    monkeypatch.setattr(owner, name, together)


@pytest.mark.parametrize("remote", [False, True])
def test_of_two_packs_that_begin_together_just_one_goes_on(corpora, tmp_path, monkeypatch, request, remote):
    bucket = request.getfixturevalue("s3") if remote else None
    out = bucket / "out" if remote else tmp_path / "out"
    meeting_before(monkeypatch, leases, "_wait_for_rivals")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda source: outcome(wdsproc.pack, source, out), corpora))
    winner = results.index(0)
    assert "000000.tar from another source: wait for it to end" in results[1 - winner]
    folder = write_files(tmp_path / "copy", bucket.tars("out")) if remote else out
    assert held(folder) == texts([[1, 2], [3, 4]][winner]) and wdsproc.status(out).complete


def test_a_pack_is_refused_while_another_has_yet_to_write_its_first_shard(corpora, tmp_path, monkeypatch):
    def write(publisher, *arguments):
        monkeypatch.undo()
        results.append(outcome(wdsproc.pack, corpora[1], tmp_path / "out"))
        results.append(outcome(wdsproc.pack, corpora[1], tmp_path / "out", split="dev"))
        return publisher.publish_in_workers(*arguments)

    results = []
    monkeypatch.setattr(Publisher, "publish_in_workers", write)
    assert wdsproc.pack(corpora[0], tmp_path / "out").exit_code == 0
    assert (
        "from another source" in results[0]
        and results[1] == 0
        and held(tmp_path / "out") == texts([1, 2, 3, 4])
    )


def test_a_pack_that_comes_and_goes_while_another_plans_keeps_its_shards(corpora, tmp_path, monkeypatch):
    def hold_lease(*arguments):
        monkeypatch.undo()
        wdsproc.pack(corpora[1], tmp_path / "out")
        return leases.hold_lease(*arguments)

    monkeypatch.setattr(opening, "hold_lease", hold_lease)
    assert "2 samples (s3, s4) would go" in outcome(wdsproc.pack, corpora[0], tmp_path / "out")
    assert held(tmp_path / "out") == texts([3, 4]) and wdsproc.status(tmp_path / "out").complete


def test_of_two_streams_that_end_together_under_one_name_one_is_refused(tmp_path, monkeypatch):
    streams = [f"pipe:cat {write_tar(tmp_path / f'{n}.tar', members([n]))}" for n in (1, 2)]
    meeting_before(monkeypatch, LocalStore, "lock")
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda stream: outcome(tokenize, stream, tmp_path / "out", name="a"), streams)
        )
    winner = results.index(0)
    assert "would go" in results[1 - winner] and held(tmp_path / "out") == texts([winner + 1])


def dead_lease(source, out):
    assert killed_at(4, lambda: wdsproc.pack(source, out)) and not held(out)
    (path,) = out.glob("__wdsproc__/runs/*.lease")
    return path


def test_a_killed_job_holds_nobody_up(corpora, tmp_path, notices):
    lease = dead_lease(corpora[0], tmp_path / "out")
    assert wdsproc.pack(corpora[1], tmp_path / "out").exit_code == 0 and not lease.exists() and not notices()


@pytest.mark.parametrize("renews", [False, True])
def test_a_job_on_another_machine_is_alive_while_it_renews_its_lease(corpora, tmp_path, monkeypatch, renews):
    def store(renewed):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"process": None, "renewed": renewed}))

    path = dead_lease(corpora[0], tmp_path / "out")
    store(time.time())
    monkeypatch.setattr(leases.time, "sleep", lambda _: store(time.time() - (0 if renews else 121)))
    result = outcome(wdsproc.pack, corpora[1], tmp_path / "out")
    assert "from another source" in result if renews else result == 0
