"""`hf://`, `gs://` and `az://`, with their real clients."""

# ruff: noqa: F811 - fixtures are imported
import json
import os
import subprocess
import sys

import pytest

import wdsproc
from devkit.shards import speech_members, tar_bytes, tars_of
from devkit.toy import TOY
from tests.support.corpora import noise, saved
from tests.support.services import TOKEN, azure, google, hub  # noqa: F401
from tests.support.sources import packed, write_files, write_parquet
from tests.support.web import web  # noqa: F401
from wdsproc.corpus.layouts import hub as hub_source

SHARDS = {f"EN/EN-B00000{n}.tar": tar_bytes(speech_members(2, n)) for n in range(2)}
TOP = "hf://datasets/me/speech"


@pytest.fixture
def tokenize(cli, hub, tmp_path):
    hub.commit(SHARDS | {"DE/DE-B000000.tar": b"", "README.md": b""})
    return lambda shards, *flags: cli(
        "tokenize", shards, "-o", tmp_path / "out", "--codec", TOY, "--json", *flags
    )


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("plain"), SHARDS)
    wdsproc.tokenize(folder / "EN", folder / "out", TOY)
    return tars_of(folder / "out")


@pytest.mark.parametrize("shards", ["/EN/*.tar", "@main/EN", "/EN/EN-B00000{0..1}.tar", "/**/EN-*.tar"])
def test_shards_on_the_hub_give_the_same_tokens(cli, tokenize, tmp_path, wanted, shards):
    assert [tokenize(TOP + shards).json["run"]["shards"] for _ in "12"] == [2, 0]
    assert tars_of(tmp_path / "out") == wanted
    assert (
        cli("check", TOP + shards, "--strict").status
        == cli("verify", tmp_path / "out", "--codec", TOY).status
        == 0
    )


def test_a_folder_keeps_its_revision_until_another_is_named(tokenize, hub, tmp_path, wanted):
    assert tokenize(f"{TOP}/EN/EN-B000000.tar").status == 0
    hub.commit(dict.fromkeys(SHARDS, SHARDS["EN/EN-B000000.tar"]))
    assert tokenize(f"{TOP}/EN").json["run"]["shards"] == 1 and tars_of(tmp_path / "out") == wanted
    assert tokenize(f"{TOP}@main/EN").status == 2  # there, the second shard has other sound
    assert tokenize(f"{TOP}@main/EN", "--redo", "changed").json["run"]["shards"] == 1
    assert len({*tars_of(tmp_path / "out").values()}) == 1


@pytest.mark.parametrize("header", [{"Retry_After": "40"}, {"RateLimit": '"resolvers";r=0;t=40'}])
def test_it_waits_as_a_429_asks_which_costs_no_retry(hub, monkeypatch, header):
    waits = []
    monkeypatch.setattr("wdsproc.storage.retrying.pause_as_asked", lambda seconds, _: waits.append(seconds))
    hub.commit(SHARDS)
    hub.faults = [lambda request, _: request.reply(status=429, **header)] * 2
    run = wdsproc.RunSettings(workers=0, transfer=wdsproc.Transfer(retries=0))
    assert wdsproc.check(f"{TOP}/EN", strict=True, run=run).exit_code == 0 and waits == [40, 40]


def test_a_broken_stream_goes_on_from_where_it_broke(tokenize, hub, tmp_path, wanted):
    hub.faults = [lambda request, data: request.reply(data[:7000], length=len(data))]
    assert tokenize(f"{TOP}/EN").status == 0 and tars_of(tmp_path / "out") == wanted
    assert hub.sent == sum(map(len, SHARDS.values())) - 7000


def test_a_gated_set_says_how_to_get_access(tokenize, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_somebody_else")
    result = tokenize(f"{TOP}/EN")
    assert (
        result.status == 1 and "accept its terms at https://huggingface.co/datasets/me/speech" in result.err
    )
    assert "HF_TOKEN" in tokenize("hf://datasets/me/other/EN").err


def test_the_environment_is_enough_and_the_token_is_nowhere(hub, tmp_path):
    hub.commit(SHARDS)
    hub.faults = [
        lambda request, _: request.reply(TOKEN.encode(), 400, X_Error_Code=TOKEN, X_Error_Message=TOKEN)
    ]
    words = "-m", "wdsproc", "tokenize", f"{TOP}/EN", "-o", tmp_path, "--codec", TOY, "--json"
    run = subprocess.run(
        [sys.executable, *words], env=os.environ | {"HF_ENDPOINT": hub.url}, capture_output=True
    )
    assert (run.returncode, json.loads(run.stdout)["shards"]["done"]) == (1, 1)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert TOKEN.encode() not in b"".join([run.stdout, run.stderr, *written])


def test_tokens_on_the_hub_load_and_nothing_is_written_there(cli, tokenize, hub, tmp_path):
    tokenize(f"{TOP}/EN")
    hub.commit(
        {str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()} | SHARDS
    )
    assert len(list(wdsproc.load(f"{TOP}/out"))) == 4
    assert "only read from" in cli("tokenize", f"{TOP}/EN", "-o", f"{TOP}/new", "--codec", TOY).err


def test_pack_downloads_each_byte_once(hub, tmp_path, monkeypatch):
    rows = [{"id": f"u{n}", "audio": {"bytes": saved(noise(n, 4)), "path": None}} for n in range(40)]
    hub.commit(
        {
            "data/train.parquet": (
                data := write_parquet(tmp_path / "t.parquet", rows, row_group_size=8).read_bytes()
            )
        }
    )
    monkeypatch.setattr(
        hub_source, "_find_data_files", lambda _: {"train": [f"{TOP}@{hub.main}/data/train.parquet"]}
    )
    wdsproc.pack(TOP, tmp_path / "out", shard_samples=5)
    assert packed(tmp_path / "out")["u39.flac"] == rows[39]["audio"]["bytes"]
    assert len(data) <= hub.sent <= len(data) + 70_000  # the footer is found by reading the last 64 KiB


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_cloud_bucket_is_read_and_written(web, tmp_path, wanted, scheme):
    objects = dict(SHARDS)
    web.answer = {"gs": google, "az": azure}[scheme](objects)
    env = {
        "STORAGE_EMULATOR_HOST": web.url,
        "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=a;AccountKey=a2V5;BlobEndpoint={web.url}/account",
    }
    words = "-m", "wdsproc", "tokenize", f"{scheme}://b/EN/*.tar", "-o", f"{scheme}://b/out", "--json"
    for made in (2, 0):
        run = subprocess.run(
            [sys.executable, *words, "--codec", TOY], env=os.environ | env, capture_output=True
        )
        assert run.returncode == 0 and json.loads(run.stdout)["run"]["shards"] == made, run.stderr.decode()
    assert {name: objects[f"out/{name}"] for name in wanted} == wanted
