"""Signals, deaths, a full disk and a second job. tools/chaos.py does the same at random moments."""

# ruff: noqa: F811 - fixtures are imported by name

import functools
import json
import os
import re
import signal
import sys
import time

import pytest

from devkit.forked import rank_variables, wait_until, wdsproc
from devkit.shards import audio, read_tar, speech_members, tars_of, write_tar
from tests.support.cluster import SHARDS, site, statuses, wait_until_gone  # noqa: F401
from wdsproc.core.errors import TransferError
from wdsproc.storage.backends.file import LocalStore


@functools.cache
def long_members():
    clip = audio(10)
    return {f"s{n:02d}.flac": clip for n in range(24)}


def slow_source(site):
    """Delivers most of a long shard, then waits for the gate: a tar is half written by then."""
    for path in site.shards[1:]:
        path.unlink()
    path = write_tar(site.shards[0], long_members())
    half, gate = path.stat().st_size * 3 // 4, site.folder / "gate"
    wait = f"while [ ! -e {gate} ]; do sleep 0.05; done"
    return f"pipe:head -c {half} {path} ; {wait}; tail -c +{half + 1} {path}", gate


def staged(site):
    return set(site.out.glob("__wdsproc__/tmp/.*"))


def start_half_written(site, source):
    before = staged(site)
    job = site.start(site.words(shards=[source]))

    def growing():
        try:
            return any(path.stat().st_size > 8192 for path in staged(site) - before)
        except FileNotFoundError:
            return False

    wait_until(growing, "a half-written tar")
    return job


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_a_signal_in_mid_shard_leaves_no_tar_and_no_process(site, number, status):
    job = start_half_written(site, slow_source(site)[0])
    family = job.family()
    assert len(family) >= 4, "the job, its worker, the command and its guard"
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)  # Ctrl-C reaches the whole group
    assert job.wait() == status
    wait_until_gone(family)
    assert not tars_of(site.out)
    if number == signal.SIGKILL:
        assert staged(site)
    else:
        assert not staged(site)
        assert job.json == {"error": f"stopped by {number.name}", "exit_code": status}
        assert "Traceback" not in job.err
    site.rerun_finishes()


def test_a_signal_does_not_wait_for_the_codec(site):
    site.hold(0, after=3)
    job = site.start()
    site.held(0)
    site.wait_for_receipts(3)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 143
    assert site.rerun_finishes()["run"]["skipped"] == 3


def swallow_the_stop(_words):
    from wdsproc.cli.signals import stop_on_signals

    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with stop_on_signals():
        Finalized()
        print("went on", flush=True)


def test_a_signal_during_a_finalizer_still_stops_the_process(site):
    job = site.start(main=swallow_the_stop)
    assert (job.wait(), job.out) == (143, "")


def test_a_dead_loader_worker_ends_the_job(site):
    job = start_half_written(site, slow_source(site)[0])
    family = job.family()
    family[0].children()[0].kill()
    assert job.wait() == 1
    assert "a loader worker was killed by SIGKILL" in job.json["error"]
    wait_until_gone(family)
    assert not tars_of(site.out) and not staged(site)
    site.rerun_finishes()


def test_a_full_disk_keeps_what_is_finished(site):
    write_tar(site.shards[5], speech_members(40))
    job = site.start(max_bytes=40_000)
    assert job.wait() == 1
    assert f"cannot write {site.out}" in job.json["error"] and "Traceback" not in job.err
    assert "000.tar" in tars_of(site.out) and "005.tar" not in tars_of(site.out)
    site.assert_nothing_partial()
    site.rerun_finishes()


def test_slow_uploads_hold_the_job_back_and_a_failed_one_leaves_no_receipt(site, cli, monkeypatch):
    on_disk, publish = [], LocalStore.publish

    def slowly(store, file, name, *rest):
        time.sleep(0.2)
        on_disk.append(len(staged(site)))
        if name == "006.tar":
            raise TransferError("Access Denied")
        publish(store, file, name, *rest)

    monkeypatch.setattr(LocalStore, "publish", slowly)
    monkeypatch.setenv("HOLD", str(site.folder))
    result = cli(*site.words("--workers", 1))
    monkeypatch.undo()
    assert len(on_disk) == SHARDS and max(on_disk) <= 5
    assert result.status == 1 and "Access Denied" in result.err and "006" not in site.receipts()
    assert site.rerun_finishes()["run"]["shards"] == 1


def with_uploads_refused(words):
    """Those of the files that match `$REFUSED`, once the job has begun."""

    def put(store, staged, name):
        if re.fullmatch(os.environ["REFUSED"], name):
            print(f"refused {name}", file=sys.stderr, flush=True)
            raise TransferError("Access Denied")
        real(store, staged, name)

    real, LocalStore.put = LocalStore.put, put
    wdsproc(words)


@pytest.mark.parametrize("refused", [r".*\.tar", r"(?!.*/runs/).*"], ids=["tars", "everything"])
def test_a_job_stops_when_its_uploads_keep_failing(site, refused):
    for number in range(SHARDS, 20):
        site.shards[0].with_stem(f"{number:03d}").hardlink_to(site.shards[0])
    job = site.start(site.words("--workers", 1), {"REFUSED": refused}, main=with_uploads_refused)
    assert job.wait() == 1 and 3 <= len(re.findall(r"refused \S*\d+\.(?:tar|jsonl)", job.err)) <= 6
    [said] = job.json.get("notes") or [job.json["error"]]
    assert f"3 shards in a row could not be written to {site.out}: Access Denied" in said


def test_failed_uploads_between_good_ones_stop_nothing(site):
    job = site.start(site.words("--workers", 1), {"REFUSED": r"00[013467]\.tar"}, main=with_uploads_refused)
    assert job.wait() == 1 and not job.json["notes"]
    assert [job.json["shards"][state] for state in ("done", "failed", "left")] == [2, 6, 0]


def test_a_rank_that_cannot_upload_leaves_its_share_to_the_others_and_does_not_end_them(site):
    for number in range(SHARDS, 20):
        site.shards[0].with_stem(f"{number:03d}").hardlink_to(site.shards[0])
    site.hold(0, after=0)
    words = site.words("--workers", 1)
    leader, variables = site.rank(0, 2, words), rank_variables(1, 2, site.store.port)
    cut_off = site.start(words, variables | {"REFUSED": ".*"}, main=with_uploads_refused)
    wait_until(lambda: "rank 1 stopped" in cut_off.err or not cut_off.running, "rank 1 to give up")
    site.release(0)
    assert statuses([leader, cut_off]) == [1, 1] and "rank 1 stopped" in leader.json["notes"][0]
    shards = leader.json["shards"]
    assert shards["left"] == 0 and 3 <= shards["failed"] <= 6 and shards["done"] == 20 - shards["failed"]


def test_the_table_that_a_killed_job_had_fetched_is_not_taken_for_todays(site):
    def start(text):
        table.write_text("".join(f"s{n:02d} {text}\n" for n in range(4)))
        words = site.words("--metadata", f"pipe:cat {table}", shards=site.shards[:1])
        return site.start(words, {"TMPDIR": scratch})

    table, scratch = site.folder / "table.txt", site.folder / "scratch"
    scratch.mkdir()
    site.hold(0, after=0)
    killed = start("old")
    site.held(0)
    family = killed.family()
    killed.kill()
    wait_until_gone(family)
    site.release(0)
    assert start("new").wait() == 0
    assert json.loads(read_tar(site.out / "000.tar")["s00.json"])["text"] == "new"
    assert not list(scratch.glob("*/.*"))


def test_a_second_job_leaves_the_live_files_of_the_first(site):
    source, gate = slow_source(site)
    first = start_half_written(site, source)
    live = staged(site)
    assert site.start().wait() == 0
    assert staged(site) == live
    gate.touch()
    assert first.wait() == 0
    site.assert_finished()


def test_jobs_that_race_for_every_shard_agree(site):
    assert statuses([site.start() for _ in range(3)]) == [0, 0, 0]
    site.assert_finished()


def test_a_failed_transfer_does_not_undo_the_work_of_another_job(site):
    gate = site.folder / "gate"
    source = f"pipe:touch {gate}ed; while [ ! -e {gate} ]; do sleep 0.05; done; false {site.shards[0]}"
    unlucky = site.start(site.words("--retries", 0, shards=[source]))
    wait_until((site.folder / "gateed").exists, "the transfer to begin")
    assert site.start().wait() == 0
    gate.touch()
    assert unlucky.wait() == 1
    site.assert_finished()


def test_a_rerun_does_only_what_has_changed_gone_or_is_new(site):
    site.rerun_finishes()
    before, meta = site.receipts(), site.out / "__wdsproc__"
    write_tar(site.shards[0], speech_members(9))
    write_tar(site.source / "008.tar", speech_members(2))
    (site.out / "001.tar").unlink()
    for path in (site.out / "002.tar", meta / "receipts/003.json", meta / "index/004.jsonl"):
        os.truncate(path, 100)
    summary = site.rerun_finishes()
    assert [name for name, each in site.receipts().items() if each == before.get(name)] == [
        "005",
        "006",
        "007",
    ]
    assert summary["shards"]["done"] == SHARDS + 1
    assert len((meta / "index/004.jsonl").read_text().splitlines()) == 4


def test_a_rerun_with_nothing_to_do_writes_the_card_that_a_kill_prevented(site):
    site.rerun_finishes()
    for name in ("README.md", "sizes.json", "__wdsproc__/summary.json"):
        (site.out / name).unlink()
    assert site.rerun_finishes()["run"]["shards"] == 0
