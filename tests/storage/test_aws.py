"""Both versions of the real aws CLI, as people have set them up, and with S3's other kinds of bucket."""

# ruff: noqa: F811 - fixtures are imported by name

import json
from contextlib import closing

import pytest

from devkit.s3 import s3  # noqa: F401
from tests.support.amazon import ACCOUNT, ZONE, front, instance  # noqa: F401
from tests.support.aws import aws, both_versions, newest_version, pauses  # noqa: F401
from tests.support.cluster import site, statuses  # noqa: F401
from wdsproc.core.errors import TransferError, UsageError
from wdsproc.folder.parent_folders import ParentFolders
from wdsproc.storage.backends.aws import Aws, split_url
from wdsproc.storage.backends.aws_options import for_api, for_download, for_upload
from wdsproc.storage.lists import expand_shards
from wdsproc.storage.registry import backend_for, open_store
from wdsproc.storage.scratch import StagedFile
from wdsproc.storage.sources import Transfer

SETTINGS = """[default]
cli_auto_prompt = on
cli_error_format = json
cli_pager = false
cli_binary_format = base64
cli_timestamp_format = iso8601
output = table
"""
POINT = f"arn:aws:s3:us-east-1:{ACCOUNT}:accesspoint"
OUTPOST = f"arn:aws:s3-outposts:us-east-1:{ACCOUNT}:outpost/op-01ac5d28a6a232904/accesspoint"


@both_versions
def test_a_folder_on_s3_express_whatever_the_settings_and_options(
    s3, aws, front, pauses, tmp_path, monkeypatch
):
    (tmp_path / "config").write_text(SETTINGS)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("PYTHONIOENCODING", "AWS_CLI_OUTPUT_ENCODING"):
        monkeypatch.setenv(name, "latin-1")
    options = (
        "--checksum-algorithm",
        "SHA256",
        "--checksum-mode",
        "ENABLED",
        "--metadata",
        "by=me",
        "--quiet",
    )
    store, files = open_store(f"{s3}{ZONE}/out", Transfer(aws_output=options)), {"r/1": b"1", "r/é": b"2"}
    with closing(StagedFile(tmp_path, b"tar")) as staged:
        store.publish(staged, "a.tar", "f00d", files)
    stored = s3.client.head_object(Bucket=s3.name, Key="out/a.tar", ChecksumMode="ENABLED")
    assert stored["Metadata"] == {"sha256": "f00d", "by": "me"} and "ChecksumSHA256" in stored

    s3.put("out/r-not", b"")
    assert list(store.backend.list(store.locate("r"))) == [store.locate(each) for each in ("r-not", *files)]
    assert dict(store.read_many(files, {})) == files
    assert store.read("absent") is None and not store.holds(staged, "absent", "")
    store.delete_folder("r")
    assert s3.keys() == ["out/a.tar", "out/r-not"] and not pauses


@both_versions
def test_a_wrong_option_is_said_at_once(s3, aws, pauses, tmp_path):
    with pytest.raises(TransferError, match="storage-class"):
        Aws(["--storage-class", "CHEAP"], retries=3).put(__file__, s3 / "a")
    assert not pauses


def test_each_call_gets_the_options_that_it_takes():
    words = ["--profile=p", "--sse-c", "--sse-c-key", "-k", "--checksum-mode", "ENABLED", "--acl", "private"]
    assert for_api(words) == ["--profile=p"]
    assert for_download(words) == [
        "--profile=p",
        "--sse-c=AES256",
        "--sse-c-key=-k",
        "--checksum-mode=ENABLED",
    ]
    assert for_upload(words) == ["--profile=p", "--sse-c=AES256", "--sse-c-key=-k", "--acl=private"]
    assert for_api(words, "head-object")[1:] == ["--sse-customer-algorithm=AES256", "--sse-customer-key=-k"]
    assert for_api(words, "put-object") == [*for_api(words, "head-object"), "--acl=private"]
    merged = for_upload(["--metadata", '{"a": "b,c"}'], "f00d")[-1].removeprefix("--metadata=")
    assert json.loads(merged) == {"a": "b,c", "sha256": "f00d"}
    with pytest.raises(UsageError, match="--no-overwrite"):
        for_upload(["--no-overwrite"])


@pytest.mark.parametrize(
    "bucket",
    [
        "b",
        f"{POINT}/p",
        f"{POINT}:p",
        f"{OUTPOST}/p",
        f"arn:aws:s3::{ACCOUNT}:accesspoint/mfzwi23gnjvgw.mrap",
    ],
)
def test_an_address_is_split_where_the_cli_splits_it(bucket, monkeypatch):
    from awscli.customizations.s3.utils import split_s3_bucket_key

    for key in ("", "/", "/accesspoint/a:b/0.tar"):
        assert split_url(url := f"s3://{bucket}{key}") == split_s3_bucket_key(url) == (bucket, key[1:])
    monkeypatch.setattr("wdsproc.storage.lists.add_listed_sizes", lambda sources, _: sources)
    assert [source.url for source in expand_shards(f"{url}::s3://b/1.tar", Transfer())] == [
        url,
        "s3://b/1.tar",
    ]


@newest_version
def test_shards_behind_an_access_point(s3, aws, front, pauses, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{front.server_port}")
    s3.put("0.tar", b"abc")
    top = f"s3://{POINT}/{s3.name}"
    [source] = expand_shards(top, Transfer())
    assert (source.url, source.size) == (f"{top}/0.tar", 3)
    assert ParentFolders(Transfer()).find(source.url) is None
    assert len(aws.calls()) == 2 and not pauses, "nothing above the access point is looked at"


@both_versions
def test_without_any_credentials_the_job_ends_after_one_call(s3, aws, instance, pauses, cli, site):
    instance.busy = lambda: True
    result = cli(*site.words(shards=[s3 / "{0..9}.tar"]))
    assert result.status == 1 and "Unable to locate credentials" in result.json["error"]
    assert len(aws.calls()) == 1 and not site.out.exists()


@newest_version
def test_credentials_that_have_worked_are_asked_for_again_by_every_rank_and_worker(s3, aws, instance, site):
    for path in site.shards[2:]:
        path.unlink()
    for path in site.shards[:2]:
        s3.put(path.name, path.read_bytes())
    # From the moment that rank 0 has listed the shards, until a worker of each rank has been turned away.
    instance.busy = lambda: site.out.exists() and not all("trying again" in job.err for job in site.jobs)
    jobs = site.ranks(2, site.words("--workers", 1, "--retries", 20, shards=[s3.url]))
    assert statuses(jobs) == [0, 0] and all("Unable to locate credentials" in job.err for job in jobs)
    site.assert_finished()


def test_a_command_of_the_users_own_shows_that_there_are_credentials(s3, instance, pauses):
    def fetch(options):
        return backend_for("pipe:").fetch(f"pipe:aws s3 cp {options} {s3 / 'a'} -")

    s3.put("a", b"1", ACL="public-read")
    assert fetch("--no-sign-request") == b"1"
    instance.busy = lambda: True
    with pytest.raises(TransferError, match="Unable to locate credentials"):
        fetch("")
    instance.busy = lambda: False
    assert fetch("") == b"1" and not pauses
    instance.busy = lambda: not pauses
    assert fetch("") == b"1" and pauses == [0]
