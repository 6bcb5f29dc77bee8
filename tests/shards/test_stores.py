"""Output folders and their temporary files. tests/jobs/test_s3.py has whole jobs on S3."""

# ruff: noqa: F811 - fixtures are imported by name

import os
import signal
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from forked import Job

from tests.support.aws import aws, pauses  # noqa: F401
from tests.support.s3 import s3  # noqa: F401
from wdsproc.core.errors import TransferError, UsageError
from wdsproc.shards.aws import Aws, Entry
from wdsproc.shards.sources import Transfer
from wdsproc.shards.staging import Staged, scratch_folder, sweep
from wdsproc.shards.stores import open_store


def die_while_staging(words):
    with scratch_folder(Path(words[0])) as scratch, closing(Staged(Path(words[0]))):
        (scratch / "download").touch()
        signal.raise_signal(signal.SIGKILL)


def test_a_sweep_takes_what_the_dead_left_and_nothing_live(tmp_path):
    with closing(Staged(tmp_path)), scratch_folder(tmp_path):
        live = set(tmp_path.iterdir())
        assert Job([tmp_path], main=die_while_staging).wait() == -9
        assert len(set(tmp_path.iterdir()) - live) == 3
        sweep(tmp_path)
        assert set(tmp_path.iterdir()) == live
    assert not list(tmp_path.iterdir())


def test_another_hosts_file_is_swept_only_once_it_has_gone_quiet(tmp_path):
    theirs = tmp_path / ".0therh05-1.tmp"
    theirs.touch()
    sweep(tmp_path)
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    sweep(tmp_path)
    assert not theirs.exists()


def test_a_writer_notices_that_its_tar_was_replaced_and_can_publish_it_again(tmp_path):
    store, digest = open_store(tmp_path, Transfer()), sha256(b"ours").hexdigest()
    with closing(Staged(store.staging)) as staged:
        staged.file.write(b"ours")
        assert not store.list(), "a temporary file is no part of the folder"
        store.publish(staged, "train/a.tar", digest)
        assert store.holds(staged, "train/a.tar", digest)
        store.write("train/a.tar", b"them")
        assert not store.holds(staged, "train/a.tar", digest)
        store.publish(staged, "train/a.tar", digest)
    assert store.read("train/a.tar") == b"ours"


def test_the_first_to_create_a_file_wins(tmp_path):
    store = open_store(tmp_path, Transfer())
    assert [store.create("a/recipe.json", data) for data in (b"1", b"2")] == [b"1", b"1"]


@pytest.mark.parametrize("url", ["gs://bucket/out", "https://host/out", "pipe:cat", "-", "", __file__])
def test_what_cannot_be_an_output_folder_is_refused(url):
    with pytest.raises(UsageError, match="folder"):
        open_store(url, Transfer())


def test_a_tar_on_s3_that_another_job_replaced_is_noticed(s3, tmp_path):
    s3.put("out/a.tar", b"them", Metadata={"sha256": sha256(b"them").hexdigest()})
    with closing(Staged(tmp_path)) as staged:
        assert not open_store(s3 / "out", Transfer()).holds(staged, "a.tar", sha256(b"ours").hexdigest())


def test_a_listing_takes_the_options_that_apply_to_it(s3, aws):
    url, payer = s3.put("in/a.tar", b"abc"), ["--request-payer", "requester"]
    listing = Aws([*payer, "--storage-class", "STANDARD_IA", "--region", "us-east-1"]).list(s3 / "in/")
    assert {url: entry.size for url, entry in listing.items()} == {url: 3}
    assert aws.calls()[0].endswith("json --request-payer=requester --region us-east-1")


def test_many_files_are_read_with_one_call_that_fetches_no_others(s3, aws, monkeypatch):
    files = {f"receipts/{split}/{n:02d}.json": b"%d" % n for split in ("a[1]", "b") for n in range(30)}
    for name, data in files.items():
        s3.put(f"out/{name}", data)
    wanted = [name for name in files if int(name[-7:-5]) % 2 and name != "receipts/b/29.json"]
    wanted = [name for name in wanted if not name.startswith("receipts/b/1")]
    said, real = [], Aws.s3
    monkeypatch.setattr(Aws, "s3", lambda aws, *words: said.append(real(aws, *words[:-1], "--no-progress")))
    listing = {name: Entry(len(data), "") for name, data in files.items()}
    read = dict(open_store(s3 / "out", Transfer()).read_many(wanted, listing))
    assert read == {name: files[name] for name in wanted}
    assert len(aws.calls()) == 1 and said[0].count(b"download:") == len(wanted)


def test_a_missing_bucket_is_said_at_once(s3, aws, pauses):
    with pytest.raises(TransferError, match="NoSuchBucket"):
        open_store(f"{s3}-not/out", Transfer()).list()
    assert not pauses
