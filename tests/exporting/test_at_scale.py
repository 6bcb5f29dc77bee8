"""An export has the same bytes on any number of cores and ranks, after a kill, and on S3."""

# ruff: noqa: F811 - fixtures are imported by name
import errno
import json
import os
import time
from pathlib import Path

import pytest

import wdsproc
from devkit import forked
from devkit.s3 import s3  # noqa: F401
from tests.support import exporter
from tests.support.cluster import site  # noqa: F401
from tests.support.rows import small, small_parts, speech  # noqa: F401
from wdsproc.exporting.delivery import Delivery
from wdsproc.exporting.record import RECORDS_FOLDER

pytestmark = pytest.mark.usefixtures("small_parts")
FORMATS = {
    "npy": "--format npy",
    "parquet": "--format parquet --where speaker!='s1'",
    "megatron": "--format megatron --template tts --holdout speaker=0.2 --length 160",
    "packed": "--template tts --pack --length 300 --holdout speaker=0.2",
}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def hidden(folder):
    return {path.name for path in folder.rglob(".*")}


@pytest.fixture
def words(speech, small):
    def of(name, out, *more):
        flags = FORMATS[name].split() + ["--tokenizer", small] * ("tts" in FORMATS[name])
        return ["export", speech, "-o", out, "--json", *flags, *more]

    return of


@pytest.fixture
def alone(cli, words, tmp_path):
    def of(name):
        assert cli(*words(name, tmp_path / "alone", "--workers", 0)).status == 0
        return files(tmp_path / "alone")

    return of


@pytest.mark.parametrize("name", FORMATS)
def test_two_ranks_of_two_workers_give_the_same_bytes(name, words, alone, site):
    store = forked_store()
    variables = [forked.rank_variables(rank, 2, store.port) for rank in range(2)]
    site.jobs += [
        forked.Job(words(name, site.out, "--workers", 2), each, exporter.main) for each in variables
    ]
    assert [job.wait() for job in site.jobs] == [0, 0]
    assert files(site.out) == alone(name) and site.jobs[0].json["samples"] > 50 and not site.jobs[1].out
    assert hidden(site.folder) == {RECORDS_FOLDER}


def forked_store():
    from wdsproc.runtime.store_connection import host_store

    return host_store(forked.LOOPBACK, 0)


def test_under_torchrun(words, alone, site):
    flags = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"{forked.LOOPBACK}:0"]
    command = ["--local-addr", forked.LOOPBACK, *flags, "-m", "tests.support.exporter", "--"]
    job = site.start([*command, *words("megatron", site.out)], main=forked.torchrun)
    assert job.wait() == 0 and "7/7 shards" in job.err
    assert files(site.out) == alone("megatron") and job.json["left_out"]["too_long"] > 0


@pytest.mark.parametrize(("name", "remote"), [("npy", False), ("megatron", False), ("memmap", True)])
def test_a_killed_export_does_only_the_rest(name, remote, cli, words, alone, site, request, monkeypatch):
    bucket = request.getfixturevalue("s3") if remote else None
    out = f"{bucket.url}/out" if remote else site.out
    monkeypatch.setitem(FORMATS, "memmap", "--format memmap --template audio --split test")
    number = 1 if remote else 4  # each call of aws is slow
    killed = site.start(words(name, out, "--workers", 0), {"DIE_AT": f"write {number}"}, main=exporter.main)
    assert killed.wait() == -9 and not site.out.exists()
    done, task = [], Delivery.task
    monkeypatch.setattr(Delivery, "task", lambda self, *which: done.append(which) or task(self, *which))
    assert cli(*words(name, out, "--workers", 0)).status == 0
    assert done[0] == ("write", number) and done[-1] == ("finish", 0)
    wanted = alone(name)
    if remote:
        found = {key.removeprefix("out/"): bucket.get(key) for key in bucket.keys()}  # noqa: SIM118
        assert found == wanted
        refused = cli(*words(name, out, "--where", "speaker != 's3'"))
        assert refused.status == 2 and "--overwrite" in refused.err
    else:
        assert files(site.out) == wanted and hidden(site.folder) == {RECORDS_FOLDER}


def test_the_leader_finishes_what_a_dead_rank_had_begun(words, alone, site):
    store = forked_store()
    for rank, more in enumerate(
        [{"WAIT_FOR": site.folder / "died"}, {"DIE_AT": "write", "LEAVE": site.folder / "died"}]
    ):
        variables = forked.rank_variables(rank, 2, store.port) | {"WDSPROC_PATIENCE": 3} | more
        site.jobs.append(forked.Job(words("npy", site.out, "--workers", 0), variables, exporter.main))
    assert [job.wait() for job in site.jobs] == [0, -9]
    assert files(site.out) == alone("npy")


def test_other_settings_start_afresh_and_clear_what_was_left(cli, words, alone, site):
    assert (
        site.start(words("npy", site.out, "--workers", 0), {"DIE_AT": "write 2"}, main=exporter.main).wait()
        == -9
    )
    assert cli(*words("parquet", site.out)).status == 0
    assert files(site.out) == alone("parquet") and hidden(site.folder) == {RECORDS_FOLDER}


@pytest.mark.parametrize("locks", [True, False])
def test_exports_at_once_leave_each_other_alone(locks, speech, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def others(self, export):
        monkeypatch.setattr(type(self), "deliver", deliver)
        for path in Path(self.work.url).rglob("*"):
            os.utime(path, (time.time() - 3600,) * 2)
        for split in ("test", "train")[: 1 + locks]:
            wdsproc.export(speech, tmp_path, format="npy", split=split, workers=0)
        return deliver(self, export)

    from wdsproc.exporting.delivery import _LocalDelivery

    deliver = _LocalDelivery.deliver
    monkeypatch.setattr(_LocalDelivery, "deliver", others)
    if not locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    wdsproc.export(speech, tmp_path, format="npy", split="train", workers=0)
    assert len(list(tmp_path.rglob("*.npy"))) == 125 and len(files(tmp_path / RECORDS_FOLDER)) == 2


def test_an_export_whose_files_were_deleted_delivers_none(cli, words, site):
    assert (
        site.start(words("npy", site.out, "--workers", 0), {"DIE_AT": "write 2"}, main=exporter.main).wait()
        == -9
    )
    next(site.folder.glob(".wdsproc-export/*/files/**/*.npy")).unlink()
    result = cli(*words("npy", site.out))
    assert result.status == 1 and "something deleted" in result.err and not site.out.exists()
    assert json.loads(cli(*words("npy", site.out)).out)["samples"] == 125
