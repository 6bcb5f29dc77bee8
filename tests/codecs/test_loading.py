"""Checkpoints are read whole or refused, and settings mean what they say."""

import hashlib

# ruff: noqa: F811 - fixtures are imported by name
import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from devkit.models import assert_same, changed_copy, clips_of, engines
from devkit.models import loaded as load
from tests.support.web import web  # noqa: F401
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs.checkpoint import refuse
from wdsproc.codecs.encoder import Encoder
from wdsproc.codecs.weights import WeightFiles, _early_hashes, build_with_hash, hashing_ahead


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("mimi", {"pad_mode": "reflect"}, "pad_mode"),
        ("mimi", {"hidden_size": 32}, "has shape"),
        ("mimi", {"tensors": lambda t: t | {"encoder.extra": torch.ones(1)}}, "encoder.extra"),
        ("mimi", {"tensors": lambda t: {k: v for k, v in t.items() if "downsample" not in k}}, "is missing"),
        ("hubert", {"hidden_act": "relu"}, "hidden_act"),
        ("hubert", {"tensors": lambda t: t | {"encoder.layers.0.gate": torch.ones(1)}}, "layers.0.gate"),
        ("speechtokenizer", {"n_residual_layers": 2}, "n_residual_layers"),
        ("encodec", {"norm_type": "time_group_norm"}, "norm_type"),
    ],
)
def test_what_is_not_understood_is_refused(name, change, said, tiny_weights, tmp_path):
    with pytest.raises(UsageError, match=said) as error:
        load(name, changed_copy(tiny_weights(name), tmp_path / "w", **change))
    assert "--engine reference" in str(error.value)


def test_config_keys_that_do_not_shape_the_model_are_ignored(tiny_weights, tmp_path):
    folder = changed_copy(tiny_weights("mimi"), tmp_path / "w", notes="fine-tuned", attention_dropout=0.3)
    assert load("mimi", folder).info == engines("mimi", tiny_weights("mimi"))[0].info


def test_a_refusal_does_not_wait_for_the_hash(tmp_path):
    os.mkfifo(endless := tmp_path / "model.safetensors")
    with pytest.raises(UsageError):
        build_with_hash(endless, lambda: refuse(endless, "it is a pipe"))
    endless.write_bytes(b"")  # lets the thread end


@pytest.mark.parametrize("name", ["mimi", "encodec", "speechtokenizer", "hubert"])
def test_a_hash_that_was_begun_ahead_is_taken_up(name, tiny_weights, monkeypatch):
    folder = tiny_weights(name)
    expected = load(name, folder).info
    with hashing_ahead([CodecSettings(name, str(folder))]):
        monkeypatch.delattr("wdsproc.codecs.weights.BackgroundHash")
        assert load(name, folder).info == expected


def test_weights_that_changed_after_hashing_began_are_hashed_again(tiny_weights, tmp_path):
    path = changed_copy(tiny_weights("mimi"), tmp_path / "w") / "model.safetensors"
    with hashing_ahead([CodecSettings("mimi", str(path.parent))]):
        _early_hashes[path].result()
        save_file(load_file(path), tmp_path / "new", {"note": "another"})
        os.replace(tmp_path / "new", path)
        assert load("mimi", path.parent).info.weights_sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


def test_cached_weights_are_found_where_the_hubs_client_finds_them(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    files, folder = WeightFiles(CodecSettings(weights="some/model")), tmp_path / "models--some--model"
    for revision in "12":
        (snapshot := folder / "snapshots" / (revision * 40)).mkdir(parents=True)
        (snapshot / "b.bin").touch()
    assert files.find_local("b.bin") is None
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("2" * 40)
    assert str(files.find_local("a.bin", "b.bin")) == huggingface_hub.try_to_load_from_cache(
        "some/model", "b.bin"
    )


@pytest.mark.parametrize("offline", ["0", "1"])
def test_cached_weights_are_found_without_a_request(web, tmp_path, offline):
    """The cache has only the second choice of tensor file, and that must not send anyone to the Hub."""
    folder = tmp_path / "models--some--model"
    snapshot = folder / "snapshots" / ("1" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot / "pytorch_model.bin").touch()
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text(snapshot.name)
    web.answer = lambda request: request.reply(status=403)
    code = "from wdsproc.codecs.weights import *\n"
    code += "print(WeightFiles(CodecSettings(weights='some/model')).get_config_and_tensor_file()[1])"
    env = os.environ | {
        "HF_ENDPOINT": web.url,
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": offline,
        "NO_PROXY": "127.0.0.1",
    }
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.stdout.strip() == str(snapshot / "pytorch_model.bin"), run.stderr
    assert not web.requests


def test_a_name_that_the_hub_forbids_is_a_usage_error():
    settings = CodecSettings(weights="some/bad--name")
    with hashing_ahead([settings]), pytest.raises(UsageError, match="config.json did not download"):
        WeightFiles(settings).get("config.json")


def test_a_cut_checkpoint_is_named(tiny_weights, tmp_path):
    path = changed_copy(tiny_weights("mimi"), tmp_path / "w") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UsageError, match="model.safetensors is not a readable checkpoint"):
        load("mimi", path.parent)


def test_encodec_in_each_layout_and_spelling(tiny_weights, tmp_path):
    def respell(tensors):
        new = {
            "weight_g": "parametrizations.weight.original0",
            "weight_v": "parametrizations.weight.original1",
        }
        return {k[:-8] + new.get(k[-8:], k[-8:]): v for k, v in tensors.items()}

    folder, clips = tiny_weights("encodec"), clips_of([5000], 24000)
    expected = engines("encodec", folder)[1].encode(clips)
    for weights in (Path(folder, "encodec_24khz.th"), changed_copy(folder, tmp_path / "w", respell)):
        for engine in ("fast", "reference"):
            assert_same(load("encodec", weights, engine=engine).encode(clips), expected)


def test_the_hub_layout_is_the_one_that_transformers_reads(tiny_weights):
    from transformers import EncodecModel

    (clip,) = clips = clips_of([5000], 24000)
    with torch.no_grad():
        model = EncodecModel.from_pretrained(tiny_weights("encodec")).eval()
        theirs = model.encode(clip[None, None], bandwidth=24).audio_codes[0, 0]
    assert theirs.shape == (32, 16)
    assert_same(load("encodec", tiny_weights("encodec"), bandwidth=24).encode(clips), [theirs])


def test_only_the_reference_needs_the_encodec_package(tiny_weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "encodec", None)
    assert load("encodec", tiny_weights("encodec")).info.frame_rate == 75
    with pytest.raises(UsageError, match=r"pip install '\.\[encodec\]'"):
        load("encodec", tiny_weights("encodec"), engine="reference")


def test_only_the_reference_needs_a_torchaudio_that_loads(tiny_weights, tmp_path, monkeypatch):
    settings = CodecSettings("mimi", str(tiny_weights("mimi")), device="cpu")
    (tmp_path / "torchaudio.py").write_text("raise OSError('Could not load this library')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torchaudio", "torchaudio.functional"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    ((codes,),) = Encoder([settings])([(np.zeros(8000, np.float32), 16000)])
    assert codes.size
    with pytest.raises(UsageError, match="needs torchaudio.*Could not load this library.*built for torch"):
        Encoder([replace(settings, engine="reference")])


def test_speechtokenizer_in_the_published_subfolder(tiny_weights, tmp_path):
    shutil.copytree(tiny_weights("speechtokenizer"), tmp_path / "speechtokenizer_hubert_avg")
    assert (
        load("speechtokenizer", tmp_path).info
        == engines("speechtokenizer", tiny_weights("speechtokenizer"))[0].info
    )


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("mimi", {"codebooks": 9}, "1 to 8"),
        ("mimi", {"codebooks": 0}, "1 to 8"),
        ("mimi", {"layer": 2}, "mimi has no --layer"),
        ("mimi", {"precision": "tf32"}, "needs a GPU"),
        ("encodec", {"bandwidth": 5}, "1.5, 3, 6, 12 or 24"),
        ("encodec", {"bandwidth": 3, "codebooks": 8}, "is 4 codebooks"),
        ("hubert", {"layer": 13}, "1 to 12"),
        ("hubert", {"max_chunk": 100}, "at least 400"),
    ],
)
def test_settings_out_of_range(name, settings, said, tiny_weights):
    with pytest.raises(UsageError, match=said):
        load(name, tiny_weights(name), **settings)


def test_a_fairseq_file_is_pointed_to_the_hub(tmp_path):
    with pytest.raises(UsageError, match="facebook/hubert-large-ll60k.*convert_hubert"):
        load("hubert", tmp_path / "hubert_large_ll60k.pt")


@pytest.mark.parametrize(("name", "normalized"), [("hubert", False), ("hubert-large", True)])
def test_hubert_follows_fairseq(name, normalized, tiny_weights):
    """Whole-clip normalization for Large alone, chunks without overlap, and no final norm."""
    from transformers import HubertModel

    model = HubertModel.from_pretrained(tiny_weights(name)).eval()
    (clip,) = clips = [3 * clips_of([8000 + 399], 16000)[0] + 0.1]
    wave = torch.nn.functional.layer_norm(clip, clip.shape) if normalized else clip
    with torch.no_grad():
        parts = [
            model(part[None], output_hidden_states=True).hidden_states[3][0] for part in wave.split(4000)[:2]
        ]
    for codec in engines(name, tiny_weights(name), layer=3, max_chunk=4000):
        assert_same(codec.encode(clips), [torch.cat(parts)])


@pytest.mark.parametrize(("name", "large"), [("hubert", False), ("hubert-large", True)])
def test_the_same_weights_are_normalized_one_way_or_the_user_is_asked(name, large, tiny_weights, tmp_path):
    def settings(**options):
        return load("hubert", folder, **options).info.settings

    folder = changed_copy(tiny_weights(name), tmp_path / "w")
    alone, other = settings(), settings(normalize=not large)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": large}))
    assert settings() == alone and alone["normalize"] is large
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": not large}))
    with pytest.raises(UsageError, match="--normalize yes.*--normalize no|--normalize no.*--normalize yes"):
        settings()
    assert (settings(normalize=large), settings(normalize=not large)) == (alone, other)
    assert settings(normalize=True, normalize_eps=1e-6)["normalize_eps"] == 1e-6
    with pytest.raises(UsageError, match="add --normalize yes"):
        settings(normalize=False, normalize_eps=1e-6)


@pytest.mark.parametrize(("status", "chosen"), [(404, "pytorch_model.bin"), (403, None)])
def test_only_a_file_that_is_not_there_changes_the_choice_of_weights(web, tmp_path, status, chosen):
    def answer(request):
        absent = "safetensors" in request.path
        request.send_response(status if absent else 200)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": 1}
        for name, value in (
            headers | ({"X-Error-Code": "EntryNotFound"} if absent and status == 404 else {})
        ).items():
            request.send_header(name, str(value))
        request.end_headers()
        request.wfile.write(b"x" * (request.command == "GET"))

    web.answer = answer
    code = "from wdsproc.codecs.weights import *\n"
    code += "print(WeightFiles(CodecSettings(weights='a/b')).get(*HUB_TENSOR_FILES).name)"
    env = os.environ | {"HF_ENDPOINT": web.url, "HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert run.stdout.strip() == chosen if chosen else "model.safetensors did not download" in run.stderr


def test_float16_is_the_features_rounded(tiny_weights):
    clips = clips_of([3000], 16000)
    (half,) = load("hubert", tiny_weights("hubert"), float16=True).encode(clips)
    assert torch.equal(half, engines("hubert", tiny_weights("hubert"))[0].encode(clips)[0].half())


def test_units_from_a_bare_array_or_a_trusted_pickle(tiny_weights, tmp_path):
    weights, clips = tiny_weights("hubert"), clips_of([16000], 16000)
    (features,) = engines("hubert", weights)[1].encode(clips)
    centroids = features[::3] + 0.01
    nearest = torch.cdist(features, centroids).argmin(1)[None]
    np.save(tmp_path / "km.npy", centroids.numpy())
    (tmp_path / "km.bin").write_bytes(pickle.dumps(SimpleNamespace(cluster_centers_=centroids.numpy())))
    with pytest.raises(UsageError, match="state that with --layer"):
        load("hubert", weights, kmeans=str(tmp_path / "km.npy"))
    assert_same(load("hubert", weights, layer=9, kmeans=str(tmp_path / "km.npy")).encode(clips), [nearest])
    with pytest.raises(UsageError, match="--allow-pickle"):
        load("hubert", weights, layer=9, kmeans=str(tmp_path / "km.bin"))
    trusted = load("hubert", weights, layer=9, kmeans=str(tmp_path / "km.bin"), allow_pickle=True)
    assert_same(trusted.encode(clips), [nearest])
    np.save(tmp_path / "km.npy", centroids.numpy()[:, :5])
    with pytest.raises(UsageError, match="width 5"):
        load("hubert", weights, layer=9, kmeans=str(tmp_path / "km.npy"))
