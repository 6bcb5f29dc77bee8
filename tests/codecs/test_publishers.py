"""SNAC, DAC, WavTokenizer, EnCodec at 32 kHz, Qwen3-TTS and the X-Codecs, against their publishers' calls."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from devkit.models import assert_same, changed_copy, clips_of, engines, loaded
from devkit.shards import audio, write_tar
from wdsproc import UsageError
from wdsproc.codecs.settings import CodecSettings
from wdsproc.folder.migration import read_recorded_options
from wdsproc.folder.recipe import StreamRecipe

pytestmark = pytest.mark.filterwarnings("ignore")
QWEN = Path(__file__).with_name("qwen_tts")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_snac_folds_as_orpheus_reads_it_and_unfolds_again(tiny_weights):
    from snac import SNAC

    model, (clip,) = SNAC.from_pretrained(tiny_weights("snac")), clips_of([9000], 24000)
    levels = model.encode(clip[None, None])
    a, b, c = (level[0].tolist() for level in levels)
    columns = [
        [a[i], b[2 * i], c[4 * i], c[4 * i + 1], b[2 * i + 1], c[4 * i + 2], c[4 * i + 3]] for i in range(5)
    ]
    fast, reference = engines("snac", tiny_weights("snac"))
    (codes,) = fast.encode([clip])
    assert (codes.dtype, codes.T.tolist(), fast.info.frame_rate) == (torch.int16, columns, 24000 / 2048)
    waves = []
    for decode in (lambda: model.decode(levels)[0, 0], lambda: reference.decode(codes.long())):
        torch.manual_seed(0)  # the decoder adds noise
        waves.append(decode())
    assert torch.equal(*waves)


def test_snac_with_four_levels_folds_depth_first_and_decodes_any_number_of_frames(tiny_weights):
    from snac import SNAC

    (clip,) = clips_of([13000], 44100)
    a, b, c, d = (x[0] for x in SNAC.from_pretrained(tiny_weights("snac-44")).encode(clip[None, None]))
    fast, reference = engines("snac-44", tiny_weights("snac-44"))
    (codes,) = fast.encode([clip])
    second = [a[1], b[2], c[4], d[8], d[9], c[5], d[10], d[11], b[3], c[6], d[12], d[13], c[7], d[14], d[15]]
    assert codes.shape == (15, 8) and codes[:, 1].tolist() == [int(code) for code in second]
    assert reference.decode(codes[:, :5].long()).shape == (5 * 3072,)


@pytest.mark.parametrize(
    "change",
    [{"depthwise": False}, {"vq_strides": [6, 2, 2]}, {"attn_window_size": 3}, {"codebook_size": 1 << 16}],
)
def test_snac_follows_its_config(change, tmp_path):
    from devkit import seeded

    weights = seeded.make("snac", tmp_path, encoder_dim=4, decoder_dim=64, **change)
    fast, reference = engines("snac", weights)
    clips = clips_of([1, 7000, 20000], 24000)
    assert_same(ours := fast.encode(clips), reference.encode(clips))
    assert ours[0].dtype == getattr(torch, fast.info.dtype)


@pytest.mark.parametrize(("name", "hop", "books"), [("dac", 512, 9), ("dac-24", 320, 4)])
def test_dac_is_its_feature_extractor_and_model(name, hop, books, tiny_weights):
    model, fast = (
        transformers.DacModel.from_pretrained(tiny_weights(name)),
        engines(name, tiny_weights(name))[0],
    )
    rate = fast.info.sample_rate
    extractor, clips = (
        transformers.DacFeatureExtractor(sampling_rate=rate, hop_length=hop),
        clips_of([3, 9001], rate),
    )
    inputs = [extractor(clip.numpy(), sampling_rate=rate, return_tensors="pt").input_values for clip in clips]
    ours = fast.encode(clips)
    assert_same(ours, [model.encode(torch.as_tensor(each)).audio_codes[0] for each in inputs])
    assert ours[1].shape == (books, -(-9001 // hop))


def test_dac_as_descript_releases_it(tiny_weights, tmp_path):
    """Its modules are numbered in the order in which they run, and its weights are normed."""
    order = {
        "encoder": ["conv1", *(f"block.{n}" for n in range(4)), "snake1", "conv2"],
        "encoder.block": ["res_unit1", "res_unit2", "res_unit3", "snake1", "conv1"],
        "decoder.block": ["snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3"],
    }

    def own(key):
        half, *path, leaf = key.split(".")
        if half == "quantizer":
            return key
        first = 2 if path[0] == "block" else 1
        places = [order["encoder"].index(".".join(path[:first]))]
        for names, name in zip(
            (order[f"{half}.block"], ["snake1", "conv1", "snake2", "conv2"]), path[first:], strict=False
        ):
            places.append(names.index(name))
        return f"{half}.{'block' if half == 'encoder' else 'model'}.{'.block.'.join(map(str, places))}.{leaf}"

    tensors = {}
    for key, value in load_file(Path(tiny_weights("dac"), "model.safetensors")).items():
        normed = key.endswith(".weight") and value.ndim == 3
        parts = {"_g": value.norm(dim=(1, 2), keepdim=True), "_v": 4 * value} if normed else {"": value}
        tensors |= {own(key) + suffix: part for suffix, part in parts.items()}
    arguments = {"encoder_dim": 8, "decoder_dim": 32, "encoder_rates": [2, 4, 8, 8], "latent_dim": None}
    torch.save({"state_dict": tensors, "metadata": {"kwargs": arguments}}, tmp_path / "weights.pth")
    hub, clips = engines("dac", tiny_weights("dac"))[1], clips_of([9000], 44100)
    for weights in (tmp_path, tmp_path / "weights.pth"):
        for codec in engines("dac", str(weights)):
            assert codec.info.settings == hub.info.settings
            assert_same(codes := codec.encode(clips), hub.encode(clips))
    torch.testing.assert_close(codec.decode(codes[0].long()), hub.decode(codes[0].long()), rtol=0, atol=1e-5)
    torch.save(tensors, tmp_path / "weights.pth")
    with pytest.raises(UsageError, match="weights.pth is not a DAC checkpoint"):
        loaded("dac", tmp_path)


@pytest.mark.parametrize("normalized", [False, True])
def test_wavtokenizer_follows_its_feature_extractor(normalized, tiny_weights, tmp_path):
    folder = changed_copy(tiny_weights("wavtokenizer"), tmp_path / "w")
    extractor = transformers.WavTokenizerFeatureExtractor(normalize_audio=normalized, target_peak_dB_FS=-6)
    extractor.save_pretrained(folder)
    model, clips = transformers.WavTokenizerModel.from_pretrained(folder), clips_of([5, 20001, 7000], 24000)
    inputs = [extractor(clip.numpy(), sampling_rate=24000, return_tensors="pt") for clip in clips]
    theirs = [model.encode(**each).audio_codes[0] for each in inputs]
    for codec in engines("wavtokenizer", str(folder)):
        assert_same(codec.encode(clips), theirs)
    other = loaded("wavtokenizer", folder, normalize=not normalized)
    assert (other.encode(clips)[1] != theirs[1]).float().mean() > 0.2
    stream = StreamRecipe.from_codec(other.info, CodecSettings("wavtokenizer"))
    assert loaded("wavtokenizer", folder, **read_recorded_options(stream)).info == other.info


def test_wavtokenizers_encoder_alone(tiny_weights, tmp_path):
    transformers.WavTokenizerModel.from_pretrained(
        tiny_weights("wavtokenizer")
    ).encoder_model.save_pretrained(tmp_path)
    fast, reference = engines("wavtokenizer", str(tmp_path))
    clips = clips_of([9000], 24000)
    assert_same(fast.encode(clips), engines("wavtokenizer", tiny_weights("wavtokenizer"))[1].encode(clips))
    assert reference.decode is None


@pytest.mark.parametrize(
    "change", [{}, {"pad_mode": "constant"}, {"pad_mode": "replicate", "use_causal_conv": True}]
)
def test_encodec_at_32_khz_follows_its_config_and_keeps_all_codebooks(change, tiny_weights, tmp_path):
    folder, clips = (
        changed_copy(tiny_weights("encodec-32"), tmp_path / "w", **change),
        clips_of([2, 9001], 32000),
    )
    model, fast = transformers.EncodecModel.from_pretrained(folder), loaded("encodec", folder)
    assert_same(fast.encode(clips), [model.encode(clip[None, None]).audio_codes[0, 0] for clip in clips])
    assert (fast.info.frame_rate, fast.info.settings["codebooks"], fast.info.codebook_size) == (50, 4, 2048)
    assert loaded("encodec", folder, bandwidth=2.2).info == fast.info
    with pytest.raises(UsageError, match="--bandwidth must be 2.2, not 6"):
        loaded("encodec", folder, bandwidth=6)


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_qwen3tts_gives_what_its_package_gave(engine):
    """That has the window of the config only with flash attention. Here the window is 11,520 samples."""
    made = np.load(QWEN / "made.npz")
    clips = [clips_of([samples], 24000)[0] for samples in (1, 11520, 600001)]
    theirs = [torch.from_numpy(made[str(len(clip))]) for clip in clips]
    assert len(theirs[2].unique()) > 50
    assert_same(loaded("qwen3tts", QWEN, engine=engine).encode(clips), theirs)
    *short, long = loaded("qwen3tts", QWEN, engine=engine, full_attention=False).encode(clips)
    assert_same(short, theirs[:2])
    assert torch.equal(long[:, :6], theirs[2][:, :6]) and (long != theirs[2]).float().mean() > 0.1


def test_a_qwen3tts_folder_with_the_window_names_its_flag_and_verifies(cli, tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.flac": audio(2)})
    command = ["tokenize", shard, "-o", tmp_path / "out", "--codec", "qwen3tts", "--weights", QWEN]
    assert cli(*command, "--no-full-attention").status == 0
    refused = cli(*command)
    assert refused.status == 2 and "--no-full-attention" in refused.err
    # Release 2 had the window by default, so its runs record no such setting.
    (run,) = (tmp_path / "out/__wdsproc__/runs").iterdir()
    record = json.loads(run.read_text())
    record["codecs"]["qwen3tts"]["full_attention"] = None
    run.write_text(json.dumps(record))
    assert cli("verify", tmp_path / "out").status == 0


def test_qwen3tts_decodes_as_its_package_did_across_its_chunks():
    made = np.load(QWEN / "made.npz")
    wave = loaded("qwen3tts", QWEN, engine="reference").decode(torch.from_numpy(made["600001"]).long())
    assert len(wave) == 313 * 1920 and 0.01 < wave.std() < 0.5
    np.testing.assert_allclose(wave[::97], made["every_97th_sample"], rtol=0, atol=1e-5)


def test_qwen3tts_inside_a_tts_model(tmp_path):
    shutil.copytree(QWEN, tmp_path / "speech_tokenizer")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_tts"}))
    assert loaded("qwen3tts", tmp_path).info == loaded("qwen3tts", QWEN).info


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("snac", {"latent_dim": 100}, "latent_dim=100"),
        ("snac", {"causal": True}, "causal=True"),
        ("snac", {"vq_strides": [4, 3, 1]}, "vq_strides=.4, 3, 1."),
        ("snac", {"encoder_rates": [2, 4, 8, "8"]}, "encoder_rates"),
        ("snac", {"encoder_dim": 32}, "encoder.block.0.weight_v has shape"),
        ("dac", {"downsampling_ratios": [1, 4, 8, 8]}, "strides"),
        ("dac", {"n_codebooks": 8}, "unknown tensors, such as quantizer.quantizers.8"),
        ("dac", {"encoder_hidden_size": 16}, "encoder.conv1.weight has shape"),
        ("dac", {"model_type": "mimi"}, "'mimi' model, not DAC"),
        ("wavtokenizer", {"norm_type": "time_group_norm"}, "norm_type"),
        ("wavtokenizer", {"pad_mode": "circular"}, "pad_mode"),
        ("wavtokenizer", {"num_residual_layers": 2}, "num_residual_layers"),
        ("encodec-32", {"normalize": True}, "normalize=True"),
        ("encodec-32", {"audio_channels": 2}, "audio_channels=2"),
        ("encodec-32", {"chunk_length_s": 1.0}, "chunk_length_s=1.0"),
        ("qwen3tts", {"encode_downsample_rate": 960}, "encode_downsample_rate"),
        ("qwen3tts", {"encoder_config": {"hidden_act": "relu"}}, "hidden_act"),
        ("qwen3tts", {"encoder_config": {"rope_scaling": {"type": "linear"}}}, "rope_type='linear'"),
        ("qwen3tts", {"encoder_config": {"is_causal": False}}, "is_causal"),
        ("qwen3tts", {"model_type": "qwen3_tts_tokenizer_25hz"}, "25hz' model, not Qwen3-TTS's 12 Hz"),
        ("xcodec2", {"semantic_hidden_size": 1024}, "HKUSTAudio/xcodec2-hf"),
        ("neucodec", {"model_type": "xcodec2"}, "not NeuCodec"),
        ("neucodec", {"input_sampling_rate": 24000}, "input_sampling_rate"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, change, said, tiny_weights, tmp_path):
    with pytest.raises(UsageError, match=said):
        loaded(name, changed_copy(tiny_weights(name), tmp_path / "w", **change))


def test_the_parts_that_transformers_saves_are_read(tiny_weights, tmp_path):
    transformers.DacModel.from_pretrained(tiny_weights("dac")).save_pretrained(tmp_path, max_shard_size="1MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    clips = clips_of([5000], 44100)
    expected = loaded("dac", tiny_weights("dac")).encode(clips)
    for engine in ("fast", "reference"):
        assert_same(loaded("dac", tmp_path, engine=engine).encode(clips), expected)


def test_contentvec_loads_in_the_fast_engine(tiny_weights, tmp_path):
    head = {"final_proj.weight": torch.ones(8, 64), "final_proj.bias": torch.ones(8)}
    folder, clips = changed_copy(tiny_weights("hubert"), tmp_path / "w"), clips_of([4000], 16000)
    save_file(
        load_file(Path(tiny_weights("hubert"), "model.safetensors")) | head, folder / "model.safetensors"
    )
    fast, reference = engines("hubert", str(folder))
    assert_same(fast.encode(clips), reference.encode(clips))


def test_speechtokenizer_from_its_former_home_is_used_only_if_named(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    home = tmp_path / "models--fnlp--SpeechTokenizer"
    shutil.copytree(tiny_weights("speechtokenizer"), home / "snapshots" / "1" / "speechtokenizer_hubert_avg")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("1")
    with pytest.raises(UsageError, match="OpenMOSS-Team/SpeechTokenizer is not a local folder"):
        loaded("speechtokenizer", None)
    assert (
        loaded("speechtokenizer", "fnlp/SpeechTokenizer").info
        == loaded("speechtokenizer", tiny_weights("speechtokenizer")).info
    )
