"""Weights in several files give the tokens of the same weights in one, or are refused by name."""

import hashlib
import json
import shutil

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, save_file

from devkit.models import assert_same, clips_of
from devkit.models import loaded as load
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs.registry import HUB_TENSOR_FILES
from wdsproc.codecs.weights import WeightFiles, hashing_ahead, read_tensors

INDEX = "model.safetensors.index.json"


def save_in_parts(source, folder):
    """Copy a model, with its tensors in three parts or more and in no other file."""
    shutil.copytree(source, folder)
    files = WeightFiles(CodecSettings(weights=str(folder)))
    whole = files.get(*HUB_TENSOR_FILES, "SpeechTokenizer.pt")
    tensors = {key: tensor.clone() for key, tensor in read_tensors(whole).items()}
    part_bytes = whole.stat().st_size // 3
    whole.unlink()
    save_torch_state_dict(tensors, folder, max_shard_size=part_bytes)
    return sorted(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize(
    "name", ["mimi", "encodec", "speechtokenizer", "hubert", "snac", "dac", "qwen3tts", "neucodec", "higgs"]
)
def test_parts_give_the_tokens_and_sound_of_one_file(name, tiny_weights, tmp_path):
    assert len(save_in_parts(tiny_weights(name), tmp_path / "w")) > 1
    whole = load(name, tiny_weights(name), engine="reference")
    clips = clips_of([5000], whole.info.sample_rate)
    expected = whole.encode(clips)
    fast = load(name, tmp_path / "w")
    reference = load(name, tmp_path / "w", engine="reference")
    assert_same(fast.encode(clips), expected)
    assert_same(reference.encode(clips), expected)
    assert fast.info.weights_sha256 == reference.info.weights_sha256
    if getattr(whole, "decode", None):
        sounds = []
        for codec in (whole, reference):
            with torch.random.fork_rng(), torch.inference_mode():
                torch.manual_seed(0)  # SNAC's decoder adds noise.
                sounds.append(codec.decode(expected[0].long()))
        torch.testing.assert_close(*sounds, atol=1e-3, rtol=1e-3)


def test_the_hash_covers_every_part(tiny_weights, tmp_path):
    def expected_hash():
        lines = "".join(hashlib.sha256(part.read_bytes()).hexdigest() + "\n" for part in parts)
        return hashlib.sha256(lines.encode()).hexdigest()

    parts = save_in_parts(tiny_weights("mimi"), tmp_path / "w")
    for part in parts:
        with hashing_ahead([CodecSettings("mimi", str(part.parent))]):
            save_file(load_file(part), tmp_path / "new", {"note": "another"})
            (tmp_path / "new").replace(part)
            assert load("mimi", part.parent).info.weights_sha256 == expected_hash()


def rename_part(part, new_name):
    index = part.with_name(INDEX)
    index.write_text(index.read_text().replace(json.dumps(part.name), json.dumps(new_name)))


def add_tensor(part):
    tensors = {key: tensor.clone() for key, tensor in load_file(part).items()}
    save_file(tensors | {"stray": torch.ones(1)}, part)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda part: part.unlink(), "names the part model-00002.*missing"),
        (lambda part: part.write_bytes(part.read_bytes()[:-1]), "model-00002.* is not a readable"),
        (lambda part: save_file({"other": torch.ones(1)}, part), "model-00002.* lacks the tensor"),
        (add_tensor, "model-00002.* has the tensor stray"),
        (lambda part: part.with_name("model-00001-of-00099.safetensors").touch(), "00099.*does not name"),
        (lambda part: rename_part(part, f"../w/{part.name}"), "own folder"),
        (lambda part: rename_part(part, str(part)), "own folder"),
        (lambda part: rename_part(part, None), "own folder"),
        (lambda part: part.with_name(INDEX).write_text("{}"), "no weight_map"),
        (lambda part: part.with_name(INDEX).unlink(), f"has parts of a model, but not .*{INDEX}"),
    ],
)
def test_a_fault_in_the_parts_is_named(damage, said, tiny_weights, tmp_path):
    damage(save_in_parts(tiny_weights("mimi"), tmp_path / "w")[1])
    for engine in ("fast", "reference"):
        with (
            hashing_ahead([CodecSettings("mimi", str(tmp_path / "w"))]),
            pytest.raises(UsageError, match=said),
        ):
            load("mimi", tmp_path / "w", engine=engine)
