"""Output folders and their temporary files. tests/tokenizing/test_s3.py has whole jobs on S3."""

# ruff: noqa: F811 - fixtures are imported by name

import json
import os
import signal
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from devkit.forked import Job
from devkit.s3 import s3  # noqa: F401
from tests.support.aws import aws, pauses  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.core.errors import TransferError, UsageError
from wdsproc.folder.guard import Guard, GuardPlan
from wdsproc.folder.sink import ShardSink, WriterIdentity
from wdsproc.samples.events import ShardEnd
from wdsproc.storage.backend import FileInfo
from wdsproc.storage.backends.aws import Aws
from wdsproc.storage.registry import open_store
from wdsproc.storage.scratch import StagedFile, delete_abandoned_files, scratch_folder
from wdsproc.storage.sources import Source, Transfer


def die_while_staging(words):
    with scratch_folder(Path(words[0])) as scratch, closing(StagedFile(Path(words[0]))):
        (scratch / "download").touch()
        signal.raise_signal(signal.SIGKILL)


def test_a_sweep_takes_what_the_dead_left_and_nothing_live(tmp_path):
    with closing(StagedFile(tmp_path)), scratch_folder(tmp_path):
        live = set(tmp_path.iterdir())
        assert Job([tmp_path], main=die_while_staging).wait() == -9
        assert len(set(tmp_path.iterdir()) - live) == 3
        delete_abandoned_files(tmp_path)
        assert set(tmp_path.iterdir()) == live
    assert not list(tmp_path.iterdir())


def test_another_hosts_file_is_swept_only_once_it_has_gone_quiet(tmp_path):
    theirs = tmp_path / ".0therh05-1.tmp"
    theirs.touch()
    delete_abandoned_files(tmp_path)
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    delete_abandoned_files(tmp_path)
    assert not theirs.exists()


def test_a_writer_notices_that_its_tar_was_replaced_and_can_publish_it_again(tmp_path):
    store, digest = open_store(tmp_path, Transfer()), sha256(b"ours").hexdigest()
    with closing(StagedFile(store.staging)) as staged:
        staged.file.write(b"ours")
        assert not store.list(), "a temporary file is no part of the folder"
        store.publish(staged, "train/a.tar", digest, {})
        assert store.holds(staged, "train/a.tar", digest)
        store.write("train/a.tar", b"them")
        assert not store.holds(staged, "train/a.tar", digest)
        store.publish(staged, "train/a.tar", digest, {})
    assert store.read("train/a.tar") == b"ours"


def test_the_first_to_create_a_file_wins(tmp_path):
    store = open_store(tmp_path, Transfer())
    assert [store.create("a/recipe.json", data) for data in (b"1", b"2")] == [b"1", b"1"]


@pytest.mark.parametrize("url", ["ftp://host/out", "https://host/out", "pipe:cat", "-", "", __file__])
def test_what_cannot_be_an_output_folder_is_refused(url):
    with pytest.raises(UsageError, match="folder"):
        open_store(url, Transfer())


def test_a_tar_on_s3_that_another_job_replaced_is_noticed(s3, tmp_path):
    s3.put("out/a.tar", b"them", Metadata={"sha256": sha256(b"them").hexdigest()})
    with closing(StagedFile(tmp_path)) as staged:
        assert not open_store(s3 / "out", Transfer()).holds(staged, "a.tar", sha256(b"ours").hexdigest())


def test_a_receipt_on_s3_matches_its_tar_when_another_job_finishes_in_between(s3, monkeypatch):
    def write_first(*arguments):
        if rivals:
            s3.put("out/a.tar", rivals.pop(), Metadata={"sha256": "theirs"})
            s3.put("out/__wdsproc__/receipts/a.json", b'{"sha256": "theirs"}')
        return real(*arguments)

    store, rivals = open_store(s3 / "out", Transfer()), [b"their tar"]
    real = store.write_first
    monkeypatch.setattr(store, "write_first", write_first)
    with closing(ShardSink(store, Source("a.tar", 0, "a"), WriterIdentity("run", 0), 0)) as sink:
        sink.publish(ShardEnd(0), Guard(store, GuardPlan()))
    receipt = json.loads(s3.get("out/__wdsproc__/receipts/a.json"))
    assert not rivals and receipt["sha256"] == sha256(s3.get("out/a.tar")).hexdigest()


@pytest.mark.parametrize(("status", "requests"), [(200, 2), (501, 1)], ids=["ignores it", "refuses it"])
def test_a_server_without_conditional_writes_is_found_out_once(s3, web, status, requests):
    def answer(request):
        request.reply(status=status)

    web.answer = answer
    store = open_store(s3 / "out", Transfer(aws_output=("--endpoint-url", web.url)))
    assert [store.write_first(name, b"1") for name in "ab"] == [False, False]
    assert [request.headers["If-None-Match"] for request in web.requests] == ["*"] * requests


def test_a_conditional_write_keeps_the_options_or_is_not_tried(s3, aws):
    options = ("--sse", "aws:kms", "--region", "us-east-1", "--sse-kms-key-id=key")
    assert open_store(s3 / "out", Transfer(aws_output=options)).write_first("a", b"1")
    stored = s3.client.head_object(Bucket=s3.name, Key="out/a")
    assert (stored["ServerSideEncryption"], stored["SSEKMSKeyId"]) == ("aws:kms", "key") and aws.calls()
    assert not open_store(s3 / "out", Transfer(aws_output=("--grants", "x"))).write_first("b", b"1")
    assert not aws.calls()


def test_a_listing_takes_the_options_that_apply_to_it(s3, aws):
    url, payer = s3.put("in/a.tar", b"abc"), ["--request-payer", "requester"]
    listing = Aws([*payer, "--storage-class", "STANDARD_IA", "--region", "us-east-1"]).list(s3 / "in/")
    assert {url: entry.size for url, entry in listing.items()} == {url: 3}
    assert aws.calls()[0].endswith("json --request-payer=requester --region=us-east-1")


def test_many_files_are_read_with_one_call_that_fetches_no_others(s3, aws, monkeypatch):
    files = {f"receipts/{split}/{n:02d}.json": b"%d" % n for split in ("a[1]", "b") for n in range(30)}
    for name, data in files.items():
        s3.put(f"out/{name}", data)
    wanted = [name for name in files if int(name[-7:-5]) % 2 and name != "receipts/b/29.json"]
    wanted = [name for name in wanted if not name.startswith("receipts/b/1")]
    said, real = [], Aws._run
    monkeypatch.setattr(
        Aws, "_run", lambda aws, words: said.append(real(aws, [*words[:-1], "--no-progress"]))
    )
    listing = {name: FileInfo(len(data), "") for name, data in files.items()}
    read = dict(open_store(s3 / "out", Transfer()).read_many(wanted, listing))
    assert read == {name: files[name] for name in wanted}
    assert len(aws.calls()) == 1 and said[0].count(b"download:") == len(wanted)


def test_a_missing_bucket_is_said_at_once(s3, aws, pauses):
    with pytest.raises(TransferError, match="NoSuchBucket"):
        open_store(f"{s3}-not/out", Transfer()).list()
    assert not pauses
