"""Whole jobs whose shards are elsewhere: the real aws CLI against a local server, and signed URLs."""

# ruff: noqa: F811 - fixtures are imported by name

import hashlib
import json
import re
import tempfile
from pathlib import Path

from devkit.s3 import KEYS, s3  # noqa: F401
from devkit.shards import receipt, speech_members, tar_bytes, tars_of
from devkit.toy import TOY
from tests.support.aws import aws, newest_version, pauses  # noqa: F401
from tests.support.cluster import site  # noqa: F401
from tests.support.web import web  # noqa: F401
from wdsproc.storage.backends.aws import Aws

TOY_FLAGS = ("--codec", TOY, "--no-clip", "--json")


@newest_version
def test_from_s3_to_s3_with_two_accounts_a_broken_download_and_a_resume(
    site, s3, aws, pauses, cli, monkeypatch
):
    config, scratch = site.folder / "config", site.folder / "scratch"
    keys = "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items())
    config.write_text(f"[profile writer]\n{keys}")
    scratch.mkdir()
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for path in site.shards[:2]:
        s3.put(f"in/{path.name}", path.read_bytes())
    writing = "--profile writer --storage-class STANDARD_IA --checksum-algorithm SHA256"
    sides = ("--aws-input=--request-payer", f"--aws-output={writing}")
    command = ("tokenize", s3 / "in/*.tar", "-o", s3 / "out", *sides, *TOY_FLAGS)

    def put_receipt(aws, path, url):
        about = json.loads(Path(path).read_text())
        assert hashlib.sha256(s3.get(f"out/{about['name']}.tar")).hexdigest() == about["sha256"]
        assert len(s3.get(f"out/__wdsproc__/index/{about['name']}.jsonl")) == about["index_size"]
        return put_new(aws, path, url)

    put_new = Aws.put_new
    monkeypatch.setattr(Aws, "put_new", put_receipt)
    aws.spoil("restart")
    first = cli(*command)
    assert first.status == 0 and "trying again" in first.err
    assert s3.tars("out") == dict(list(site.undisturbed().items())[:2])
    assert json.loads(s3.get("out/sizes.json")) == {"000.tar": 4, "001.tar": 4}
    assert b"8 samples in 2 shards" in s3.get("out/README.md")
    noted = json.loads(s3.get("out/__wdsproc__/receipts/000.json"))
    assert (noted["status"], [each["code"] for each in noted["problems"]]) == ("done", ["transfer_retried"])
    for key in ("out/001.tar", "out/__wdsproc__/receipts/001.json"):
        assert s3.client.head_object(Bucket=s3.name, Key=key)["StorageClass"] == "STANDARD_IA"
    assert not [path for path in scratch.rglob("*") if path.is_file()]

    calls = aws.calls()
    assert all(("--request-payer" in call) != ("--profile=writer" in call) for call in calls)
    assert all(("--request-payer" in call) == (f"{s3}/in/" in call or "=in/" in call) for call in calls)
    # Three calls a shard. The retry asks for the size too, and one more receipt tests the server.
    of_shards = [call for call in calls if re.search(r"00\d\.(tar|json)|sha256", call) and "sync" not in call]
    kinds = [
        sum(kind in call for call in of_shards)
        for kind in ("cp s3:", "head-object", "--recursive", "put-object")
    ]
    assert kinds == [2 + 1, 1, 2, 2 + 1] and len(of_shards) == 9

    # What is left is decided from listings and the stored summary, without a call for any one shard.
    s3.delete("out/001.tar")
    s3.delete("out/__wdsproc__/receipts/001.json")
    plan = cli(*command, "--dry-run").json["run"]
    assert plan["would_write"] == [{"url": s3 / "in/001.tar", "output": "001.tar"}]
    calls = aws.calls()
    assert len(calls) <= 5 and not [call for call in calls if "receipts" in call]

    s3.delete("out/__wdsproc__/summary.json")
    status = cli("status", s3 / "out", "--json")
    assert (status.status, status.json["shards"]["done"], status.json["shards"]["left"]) == (1, 1, 1)
    assert len([call for call in aws.calls() if "receipts" in call]) == 1


def test_a_missing_aws_is_one_line_and_nothing_is_written(s3, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = cli("tokenize", s3 / "in/", "-o", tmp_path / "out", *TOY_FLAGS)
    assert result.status == 2 and result.err.count("\n") == 1 and "aws: command not found" in result.err
    assert not (tmp_path / "out").exists()


def test_signed_urls_leave_no_secret_and_a_new_signature_redoes_only_what_changed(site, web, cli, pauses):
    served = {f"/{path.name}": path.read_bytes() for path in site.shards[:2]}

    def answer(request):
        data = served.get(request.path.partition("?")[0])
        request.reply(data) if data else request.reply(status=503)

    def run(signature):
        urls = f"{web.url}/{{000..002}}.tar?X-Amz-Signature={signature}"
        return cli("tokenize", urls, "-o", site.out, *TOY_FLAGS)

    web.answer = answer
    first = run("SECRET")
    assert first.status == 1 and all("SECRET" in request.path for request in web.requests)
    assert receipt(site.out, "002")["status"] == "failed" and "503" in receipt(site.out, "002")["cause"]
    assert "SECRET" not in first.out + first.err
    assert not [path for path in site.out.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]

    served |= {"/001.tar": tar_bytes(speech_members(9, seed=1)), "/002.tar": site.shards[2].read_bytes()}
    second = run("ANOTHER")
    assert (second.status, second.json["run"]["skipped"], second.json["samples"]["written"]) == (0, 1, 17)


def test_a_shard_on_standard_input(site):
    job = site.start(site.words("--name", "003", shards=["-"]), stdin=site.shards[3])
    assert job.wait() == 0
    assert tars_of(site.out) == {"003.tar": site.undisturbed()["003.tar"]}
