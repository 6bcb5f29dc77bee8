"""Ranks that share a real TCPStore, given torchrun's variables. test_torchrun.py has the real agent."""

# ruff: noqa: F811 - fixtures are imported by name

import os
import signal
import socket

import psutil
import pytest

from devkit.forked import LOOPBACK, free_port, rank_variables, wait_until
from devkit.shards import read_tar, speech_members, write_tar
from tests.support.cluster import SHARDS, site, statuses  # noqa: F401
from wdsproc.runtime.store_connection import host_store

IMPATIENT = {"WDSPROC_PATIENCE": 3}


def who_did(site):
    return [each["rank"] for each in site.receipts().values()]


def test_a_rank_takes_what_another_has_prefetched_but_not_begun(site):
    site.hold(0, after=0), site.hold(1, after=0)
    leader, slow = site.ranks(2)
    site.held(0), site.held(1)
    site.release(0)
    site.wait_for_receipts(SHARDS - 1)
    assert leader.running, "ranks leave together"
    site.release(1)
    assert statuses([leader, slow]) == [0, 0]
    assert who_did(site) == [0, 1, 0, 0, 0, 0, 0, 0]
    assert leader.json["run"]["shards"] == SHARDS
    assert f"{SHARDS}/{SHARDS} shards" in leader.err
    assert slow.out == slow.err == "", "there is one summary"
    site.assert_finished()


def test_a_resume_spreads_what_is_left_and_ignores_earlier_claims(site):
    assert statuses(site.ranks(2)) == [0, 0]
    for name in ("000", "002", "004"):  # all in the share of rank 0
        (site.out / f"{name}.tar").unlink()
    site.hold(0, after=0)
    jobs = site.ranks(2)
    wait_until(lambda: len(list(site.out.glob("*.tar"))) >= SHARDS - 1, "rank 1 to help")
    site.release(0)
    assert statuses(jobs) == [0, 0]
    assert (jobs[0].json["run"]["shards"], jobs[0].json["run"]["skipped"]) == (3, 5)
    assert [who_did(site)[n] for n in (2, 4)] == [1, 1]
    site.assert_finished()


def test_more_ranks_than_shards(site):
    for path in site.shards[2:]:
        path.unlink()
    assert statuses(site.ranks(5)) == [0] * 5
    site.assert_finished()


def test_rank_0_hosts_the_store_where_the_agent_does_not(site):
    port, own = free_port(), {"TORCHELASTIC_USE_AGENT_STORE": False}
    jobs = [site.start(env=rank_variables(rank, 2, port) | own) for rank in range(2)]
    assert statuses(jobs) == [0, 0]
    assert jobs[0].json["run"]["shards"] == SHARDS
    site.assert_finished()


def test_the_last_look_finds_what_a_dead_rank_had_claimed(site):
    site.hold(0, after=0)
    site.hold(1, after=1)
    leader, victim = site.ranks(2, env=IMPATIENT)
    site.held(1)
    site.wait_for_receipts(1)
    victim.kill()
    site.release(0)
    assert leader.wait() == 0
    assert who_did(site) == [0, 1, 0, 0, 0, 0, 0, 0]
    site.assert_finished()


def test_a_restarted_rank_joins_the_running_job_and_repeats_nothing(site):
    site.hold(0, after=0)
    site.hold(1, after=2)
    leader, victim = site.ranks(2)
    site.held(0), site.held(1)
    site.wait_for_receipts(2)
    before = site.receipts()
    victim.kill()
    site.release(1)
    again = site.rank(1, 2)
    site.wait_for_receipts(SHARDS - 2)  # all but the two that were begun
    site.release(0)
    assert statuses([leader, again]) == [0, 0]
    assert before.items() <= site.receipts().items()
    site.assert_finished()


def test_ranks_do_not_go_on_beside_a_restarted_leader(site):
    old, follower = site.hold_only_the_leader()
    old.kill()
    site.release(0)
    new = site.rank(0, 2)
    assert follower.wait() == 1
    assert "rank 0 was restarted" in follower.err
    assert statuses([new, site.rank(1, 2)]) == [0, 0]
    site.assert_finished()


def serve_store(words):
    store = host_store(LOOPBACK, int(words[0]))
    print(store.port, flush=True)
    signal.pause()


def test_ranks_finish_their_own_share_when_the_store_falls_silent(site):
    """A stopped process is like a machine that has vanished: its connections stay open and say nothing."""
    host = site.start([0], main=serve_store)
    wait_until(lambda: host.out.endswith("\n"), "the store")
    for rank in range(2):
        site.hold(rank, after=1)
    lost, other = (site.start(env=rank_variables(rank, 2, int(host.out)) | IMPATIENT) for rank in range(2))
    site.held(0), site.held(1)
    psutil.Process(host.pid).suspend()
    lost.kill()
    site.release(1)
    assert other.wait() == 1
    assert {"001", "003", "005", "007"} <= site.receipts().keys()
    assert other.json["shards"]["left"] >= 3
    assert other.err.count("goes on alone") == 1 and "silent for 3 s" in other.err
    site.rerun_finishes()


def test_a_store_that_cannot_be_opened_is_named_with_its_cause(site):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        job = site.start(env=rank_variables(0, 2, port) | {"TORCHELASTIC_USE_AGENT_STORE": False})
        assert job.wait() == 1
    (said,) = [line for line in job.err.splitlines() if "rank 0 goes on alone" in line]
    assert f"{LOOPBACK}:{port}" in said and "Address already in use" in said
    assert list(site.receipts()) == ["000", "002", "004", "006"]


def test_a_failed_shard_ends_no_rank_early_and_gives_all_the_same_status(site):
    write_tar(site.shards[1], {"a.flac": b"not audio"})
    jobs = site.hold_only_the_leader()
    site.wait_for_receipts(SHARDS - 1)
    assert all(job.running for job in jobs)
    site.release(0)
    assert statuses(jobs) == [1, 1]
    assert jobs[0].json["shards"] == {"total": 8, "done": 7, "damaged": 0, "failed": 1, "left": 0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--root", "/elsewhere"], "outside the root"), (["--device", "tpu"], "--device tpu")],
    ids=["met by the leader", "met by every rank"],
)
def test_a_wrong_call_is_said_once(site, flags, message):
    jobs = site.ranks(3, site.words(*flags))
    assert statuses(jobs) == [2, 2, 2]
    assert "".join(job.err for job in jobs).count(message) == 1
    assert message in jobs[0].json["error"] and jobs[1].out == jobs[2].out == ""
    assert not site.out.exists()


def test_standard_input_is_left_to_its_owner(site):
    """Ranks inherit one stream, so a second reader would take bytes from the first."""
    site.store = host_store(LOOPBACK, 0)
    stream, words = site.folder / "stream", site.words("--name", "000", shards=["-"])
    stream.write_bytes(b"what rank 1 must not read")
    jobs = [
        site.start(words, rank_variables(rank, 2, site.store.port), stdin=path)
        for rank, path in enumerate([site.shards[0], stream])
    ]
    assert statuses(jobs) == [0, 0]
    assert (site.out / "000.tar").read_bytes() == site.undisturbed()["000.tar"]


def test_check_gives_one_report_of_every_shard(site):
    site.shards[3].write_bytes(site.shards[3].read_bytes()[:9000])
    jobs = site.ranks(3, ["check", site.source, "--json"])
    assert statuses(jobs) == [1, 1, 1]
    assert [shard["status"] for shard in jobs[0].json["shards"]] == ["ok"] * 3 + ["damaged"] + ["ok"] * 4
    assert jobs[1].out == jobs[2].out == ""


def test_check_reads_again_what_a_dead_rank_had_read(site):
    gate = site.folder / "gate"
    wait = f"touch {gate}-$RANK; while [ ! -e {gate} ]; do sleep 0.05; done"
    words = ["check", *(f"pipe:{wait}; cat {path}" for path in site.shards[:3]), "--json", "--workers", 1]
    leader, victim = site.ranks(2, words, IMPATIENT)
    wait_until((site.folder / "gate-1").exists, "rank 1 to begin")
    victim.kill()
    gate.touch()
    assert leader.wait() == 0
    assert [shard["samples"] for shard in leader.json["shards"]] == [4, 4, 4]


def test_repair_gives_one_summary(site):
    members = speech_members()
    write_tar(site.shards[2], members | {"s01.flac": b"not audio"})
    jobs = site.ranks(3, ["repair", site.source, "-o", site.out, "--json"])
    assert statuses(jobs) == [0, 0, 0]
    assert jobs[0].json["complete"] and jobs[0].json["run"]["shards"] == SHARDS
    assert [(each["shard"], each["key"]) for each in jobs[0].json["lost"]] == [("002", "s01")]
    assert read_tar(site.out / "002.tar") == {k: v for k, v in members.items() if not k.startswith("s01")}


def test_a_name_that_is_not_utf_8_reaches_every_rank(site):
    site.shards[1].rename(site.shards[1].with_name(os.fsdecode(b"001\xe9.tar")))
    assert statuses(site.ranks(2, ["check", site.source, "--json"])) == [0, 0]
    jobs = site.ranks(2)
    assert statuses(jobs) == [0, 0]
    assert jobs[0].json["run"]["shards"] == SHARDS
