"""The Higgs Audio v2 tokenizer against transformers' model, fed directly and as OmniVoice feeds it."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
import transformers

from devkit.models import assert_same, changed_copy, clips_of, engines, loaded
from devkit.seeded import sound
from tests.support.tokens import make_tokens, stored
from wdsproc import CodecSettings, UsageError

CLIPS = clips_of([500, 3000], 24000)


@pytest.fixture(scope="module")
def model(tiny_weights):
    return transformers.HiggsAudioV2TokenizerModel.from_pretrained(tiny_weights("higgs")).eval()


@torch.inference_mode()
def encode(model, wave):
    return model.encode(torch.as_tensor(wave).reshape(1, 1, -1)).audio_codes[0]


def test_lengths_on_either_side_of_the_publishers_choice_to_pad(model, tiny_weights):
    """The semantic branch gains a frame at 119 samples past a whole one, and the acoustic branch at 632."""
    fast, _ = engines("higgs", tiny_weights("higgs"))
    lengths = [960 * frames + extra for frames in (0, 3) for extra in (119, 631, 632, 960, 1078)]
    clips = clips_of(lengths, 24000)
    assert_same(fast.encode(clips), [encode(model, clip) for clip in clips])
    assert fast.info.min_samples == 119 and fast.info.settings["peak"] is None
    with pytest.raises(RuntimeError):
        encode(model, torch.ones(118))


@pytest.mark.parametrize("whole_frames", [None, True])
def test_normalize_mixes_resamples_and_scales_as_omnivoice_does(
    whole_frames, cli, model, tiny_weights, tmp_path
):
    stereo = np.stack([sound(22500, 44100, 1), 0.1 * sound(22500, 44100, 2)], 1)
    waves = {"stereo": stereo, "quiet": 1e-6 * stereo[:, :1], "silent": np.zeros((9000, 1), np.float32)}
    extractor = transformers.DacFeatureExtractor(sampling_rate=24000, hop_length=960)
    members = {}
    expected = []
    for key, wave in waves.items():
        buffer = io.BytesIO()
        soundfile.write(buffer, wave, 44100, format="wav", subtype="FLOAT")
        members[f"{key}.wav"] = buffer.getvalue()
        clip = torchaudio.functional.resample(torch.from_numpy(wave.mean(1)), 44100, 24000)
        clip = clip / (clip.abs().max() + 1e-7) * 0.9
        if whole_frames:
            clip = extractor(clip.numpy(), sampling_rate=24000, return_tensors="pt")["input_values"]
        expected.append(encode(model, clip))

    settings = CodecSettings("higgs", tiny_weights("higgs"), normalize=True, whole_frames=whole_frames)
    out = make_tokens(tmp_path, {"0": members}, settings)
    codes = stored(out, "higgs.npy")
    assert_same([torch.from_numpy(codes[key]) for key in waves], expected)
    recipe = json.loads((out / "__wdsproc__" / "recipe.json").read_text())
    assert recipe["streams"]["higgs"]["settings"]["peak"] == 0.9
    assert cli("verify", out).status == 0
    flags = "--normalize yes.*--whole-frames|--whole-frames.*--normalize yes"
    with pytest.raises(UsageError, match=flags if whole_frames else "--normalize yes"):
        make_tokens(tmp_path, {"0": members}, CodecSettings("higgs", settings.weights))


def test_a_whole_omnivoice_folder_and_weights_in_parts_load(model, tiny_weights, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "omnivoice"}')
    shutil.copy(Path(tiny_weights("higgs"), "model.safetensors"), tmp_path)
    model.save_pretrained(tmp_path / "audio_tokenizer", max_shard_size="200KB")
    assert_same(loaded("higgs", tmp_path).encode(CLIPS), [encode(model, clip) for clip in CLIPS])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "dac"}, "not the Higgs Audio v2 tokenizer"),
        ({"block_dilations": [1, 3]}, "block_dilations"),
        ({"downsample_factor": 640}, "different frame rates"),
        ({"target_bandwidths": [0.5]}, "unknown tensors, such as quantizer.quantizers.2"),
        ({"semantic_model_config": {}}, "semantic_model.feature_extractor.* has shape"),
    ],
)
def test_another_model_is_refused(config, message, tiny_weights, tmp_path):
    with pytest.raises(UsageError, match=message):
        loaded("higgs", changed_copy(tiny_weights("higgs"), tmp_path / "changed", **config))
