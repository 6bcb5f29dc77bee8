"""Weights from a stand-in Hub on loopback, through the real client."""

import hashlib
import json
import re

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from devkit.models import loaded
from devkit.web import TOKEN, serving
from tests.codecs.test_parts import save_in_parts
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs.weights import WeightFiles

REPOSITORY = "me/codec"
OLD = {"config.json": b'{"age": "old"}', "model.safetensors": b"old"}
NEW = {"config.json": b'{"age": "new"}', "model.safetensors": b"new"}


class ModelHub:
    """The model `me/codec`. If `refusal` is set, it is the status and the headers of every answer."""

    def __init__(self):
        self.commits = {}
        self.refusal = None
        self.asked = []

    def commit(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files

    def __call__(self, request):
        self.asked.append(request.path)
        if self.refusal:
            return request.reply(**self.refusal)
        found = re.fullmatch(f"/{REPOSITORY}/resolve/(\\w+)/(.+)", request.path)
        if not found:
            return request.reply(status=401, X_Error_Code="RepoNotFound")
        commit = self.main if found[1] == "main" else found[1]
        if commit not in self.commits:
            return request.reply(status=404, X_Error_Code="RevisionNotFound")
        data = self.commits[commit].get(found[2])
        if data is None:
            return request.reply(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return request.reply(data, X_Repo_Commit=commit, ETag=f'"{hashlib.sha1(data).hexdigest()}"')


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(ModelHub()) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()
        yield server.answer
        huggingface_hub.close_session()


def open_files(repository=REPOSITORY):
    return WeightFiles(CodecSettings(weights=repository))


def read_model(repository=REPOSITORY):
    config, tensor_file = open_files(repository).get_config_and_tensor_file()
    return config["age"], tensor_file.read_text()


@pytest.mark.parametrize(
    ("token", "refusal", "said"),
    [
        (None, {"status": 401, "X_Error_Code": "GatedRepo"}, "gated.*no token.*/me/codec.*hf auth login"),
        (TOKEN, {"status": 401, "X_Error_Code": "GatedRepo"}, "gated.*does not accept your token"),
        (TOKEN, {"status": 403, "X_Error_Code": "GatedRepo"}, "gated.*token has no access.*/me/codec"),
        (TOKEN, {"status": 403}, "forbidden.*token may read"),
        (TOKEN, {"status": 401, "X_Error_Message": "Invalid credentials in Authorization header"}, "expired"),
        (None, {"status": 401, "X_Error_Code": "RepoNotFound"}, "no such repository, or it is private"),
        (TOKEN, {"status": 404, "X_Error_Code": "RepoNotFound"}, "check the spelling"),
    ],
)
def test_a_refusal_says_what_to_do(token, refusal, said, hub, monkeypatch):
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    hub.commit(NEW)
    hub.refusal = refusal
    with pytest.raises(UsageError, match=said) as error:
        read_model()
    assert TOKEN not in str(error.value)
    hub.refusal = None
    assert read_model() == ("new", "new")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="Offline mode is on"):
        read_model()
    assert not hub.asked


@pytest.mark.parametrize("old_files", [{}, {"pytorch_model.bin": b"the package's"}])
def test_a_file_that_an_older_revision_lacked_is_asked_for_again(old_files, hub):
    hub.commit(old_files)
    for name in old_files:
        hf_hub_download(REPOSITORY, name)
    with pytest.raises(UsageError, match="not a repository that holds config.json"):
        read_model()
    hub.commit(NEW)
    assert read_model() == ("new", "new")
    hub.asked.clear()
    assert read_model() == ("new", "new") and not hub.asked


def test_the_file_of_neucodecs_package_does_not_hold_on_to_its_revision(hub):
    hub.commit({"config.json": OLD["config.json"], "pytorch_model.bin": b"the package's"})
    for name in ("config.json", "pytorch_model.bin"):
        hf_hub_download(REPOSITORY, name)
    hub.commit(NEW)
    files = WeightFiles(CodecSettings("neucodec", REPOSITORY))
    assert files.get("config.json").read_bytes() == NEW["config.json"]


def test_a_cached_config_is_not_put_beside_newer_tensors(hub):
    hub.commit(OLD)
    hf_hub_download(REPOSITORY, "config.json")
    hub.commit(NEW)
    assert read_model() == ("new", "new")


def test_a_commit_during_a_download_does_not_mix_revisions(hub):
    hub.commit(OLD)
    files = open_files()
    files.get("config.json")
    hub.commit(NEW)
    assert files.get("model.safetensors").read_text() == "old"


def test_cached_weights_stay_whatever_else_is_asked_for(hub):
    hub.commit(OLD)
    hf_hub_download(REPOSITORY, "model.safetensors")
    hub.commit(NEW | {"preprocessor_config.json": b"{}"})
    assert read_model() == ("old", "old")
    assert open_files().find("preprocessor_config.json") is None
    with pytest.raises(UsageError, match="holds absent.onnx"):
        open_files().get("absent.onnx")
    hub.asked.clear()
    assert read_model() == ("old", "old")
    assert open_files().find("preprocessor_config.json") is None and not hub.asked


def test_a_revision_that_is_gone_is_left_with_a_notice(hub, notices):
    hub.commit(OLD)
    hf_hub_download(REPOSITORY, "model.safetensors")
    hub.commits.clear()
    hub.commit(NEW)
    assert read_model() == ("new", "new")
    assert "the present revision is used" in notices()[0]


def test_a_config_that_was_read_must_fit_the_present_revision(hub):
    hub.commit({"config.json": OLD["config.json"], "pytorch_model.bin": b"old"})
    assert read_model() == ("old", "old")
    with pytest.raises(EntryNotFoundError):
        hf_hub_download(REPOSITORY, "model.safetensors")
    hub.commit(NEW)
    files = open_files()
    files.get("config.json")
    with pytest.raises(UsageError, match="another config.json.*run the same command again"):
        files.get("model.safetensors")
    assert read_model() == ("new", "new")


def test_parts_come_from_the_hub_and_a_cut_download_goes_on(hub, tiny_weights, tmp_path):
    parts = save_in_parts(tiny_weights("mimi"), tmp_path / "w")
    files = {path.name: path.read_bytes() for path in (tmp_path / "w").iterdir()}
    hub.commit({name: data for name, data in files.items() if name != parts[1].name})
    with pytest.raises(UsageError, match=f"{parts[1].name}, which is missing"):
        loaded("mimi", REPOSITORY)

    hub.commit(files)
    expected = loaded("mimi", tmp_path / "w").info
    assert loaded("mimi", REPOSITORY).info == expected
    open_files().find_local(parts[0].name).unlink()
    hub.commit(files | {"config.json": json.dumps({"model_type": "other"}).encode()})
    assert loaded("mimi", REPOSITORY, engine="reference").info == expected
