"""Which of our own output folders are taken as input when they lie below a folder of shards."""

# ruff: noqa: F811 - fixtures are imported by name
from pathlib import Path

import pytest
import torch

import wdsproc
from devkit.shards import audio, write_tar
from devkit.toy import TOY
from tests.support.services import azure, google
from tests.support.sources import write_files
from tests.support.web import web  # noqa: F401
from wdsproc.storage.lists import expand_shards
from wdsproc.storage.registry import backend_for

SOURCES = ["own.tar", "packed/000000.tar"]


@pytest.fixture
def data(tmp_path):
    """A folder with a shard, and below it the outputs of `pack` on sound and on codes, and of `repair`."""
    data = tmp_path / "data"
    write_tar(data / "own.tar", {"a.flac": audio(0.1)})
    wdsproc.pack(write_files(tmp_path / "clips", {"b.flac": audio(0.2)}), data / "packed")
    (tmp_path / "pt").mkdir()
    torch.save({"codes": torch.arange(3)}, tmp_path / "pt/c.pt")
    wdsproc.pack(tmp_path / "pt", data / "codes")
    wdsproc.repair(data / "own.tar", data / "repaired")
    return data


@pytest.fixture(params=["gs", "az"])
def bucket(request, web, monkeypatch):
    """The address of a bucket on loopback, and its objects by name."""
    objects = {}
    web.answer = {"gs": google, "az": azure}[request.param](objects)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", web.url)
    connection = f"AccountName=a;AccountKey=a2V5;BlobEndpoint={web.url}/account"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    client = pytest.importorskip({"gs": "gcsfs", "az": "adlfs"}[request.param])
    kind = client.GCSFileSystem if request.param == "gs" else client.AzureBlobFileSystem
    kind.clear_instance_cache()  # an earlier test's client has the address of its own server
    return f"{request.param}://b", objects


def test_packed_sound_is_a_source_and_tokens_are_not(data):
    for made in (2, 0):
        summary = wdsproc.tokenize(data, data / "tokens", TOY)
        assert (summary.run["shards"], summary.samples["written"]) == (made, 2)
    checked = [str(Path(shard.url).relative_to(data)) for shard in wdsproc.check(data).shards]
    assert checked == ["codes/000000.tar", *SOURCES]


def test_the_same_holds_remotely(data, bucket):
    url, objects = bucket
    for path in filter(Path.is_file, data.rglob("*")):
        objects[str(path.relative_to(data.parent))] = path.read_bytes()
    found = expand_shards(f"{url}/data", wdsproc.Transfer())
    assert [source.url for source in found] == [f"{url}/data/{name}" for name in SOURCES]


def test_a_shallow_listing_of_a_bucket_has_only_the_folder_s_own_files(bucket):
    url, objects = bucket
    objects.update({"d/0.tar": b"1", "d/deeper/1.tar": b"22"})
    backend = backend_for(url, wdsproc.Transfer())
    everything = backend.list(f"{url}/d/")
    assert everything.keys() == {f"{url}/d/0.tar", f"{url}/d/deeper/1.tar"}
    assert backend.list(f"{url}/d/", recursive=False) == {f"{url}/d/0.tar": everything[f"{url}/d/0.tar"]}
    assert backend.list(f"{url}/absent/", recursive=False) == {}
