"""X-Codec2 and NeuCodec on the fast engine, and their layers, against transformers."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.xcodec2 import modeling_xcodec2 as upstream

from devkit import seeded
from devkit.models import TINY, assert_same, changed_copy, clips_of, engines, loaded
from devkit.shards import read_tar
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs import large_checkpoint
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.kernels.native.kernels import NativeKernels
from wdsproc.codecs.kernels.native.library import find_library
from wdsproc.codecs.kernels.smooth_snake import SmoothSnakeWeights
from wdsproc.codecs.layers.conformer import Conformer, extract_conformer_config
from wdsproc.codecs.layers.filterbanks import Filterbanks
from wdsproc.codecs.layers.scalar_quantizer import ScalarQuantizer
from wdsproc.codecs.layers.smooth_snakenet import make_lowpass
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.weights import WeightFiles
from wdsproc.tokenizing.demos import EXAMPLES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["torch", "torch as on a GPU", "native", "triton"])
def kernels(request):
    torch.manual_seed(0)
    if request.param == "triton":
        pytest.importorskip("triton")
        from tests.support.guard import guarded

        return guarded()
    if request.param == "native":
        return NativeKernels(find_library() or pytest.skip("the native kernels were not built for this CPU"))
    plain = Kernels(CPU)
    plain.on_gpu = request.param != "torch"
    return plain


def test_the_smooth_snake_treats_each_span_as_upstream_treats_a_clip(kernels):
    theirs = upstream.Xcodec2AntiAliasedActivation1d(upstream.Xcodec2SnakeBeta(48))
    theirs.act.alpha.normal_(0, 0.5)
    theirs.act.beta.normal_(0, 0.5)
    assert np.allclose(make_lowpass(), theirs.upsample.filter.flatten(), rtol=0, atol=6e-8)
    factors = torch.stack([theirs.act.alpha.exp(), 1 / theirs.act.beta.exp()])
    snake = kernels.smooth_snake(SmoothSnakeWeights(factors, make_lowpass()))

    spans = np.array([(0, 1), (7, 9), (15, 20), (30, 127), (133, 330)])
    x = torch.full((330, 48), torch.nan)
    expected = torch.zeros(330, 48, dtype=torch.float64)
    for first, stop in spans:
        x[first:stop] = torch.randn(stop - first, 48)
        expected[first:stop] = theirs.double()(x[first:stop].double().T[None])[0].T
    assert (snake(x, spans) - expected).abs().max() < 5e-6
    assert torch.equal(snake(x[:4], spans[:0]), torch.zeros(4, 48))
    if kernels.name != "torch":
        with pytest.raises(ValueError, match="within 329 rows"):
            snake(x[:-1], spans)


def test_relative_attention_adds_the_score_of_each_distance(kernels):
    lengths = [1, 150, 7]
    qkv = torch.randn(sum(lengths), 3, 2, 24)
    distance_scores = torch.randn(sum(lengths), 2, 14)
    out = torch.empty(sum(lengths), 2, 24)
    kernels.relative_attention(lengths, max_left=10)(qkv, distance_scores, out)

    for clip, scores, ours in zip(*(x.split(lengths) for x in (qkv, distance_scores, out)), strict=True):
        query, key, value = clip.double().permute(1, 2, 0, 3)
        row = torch.arange(len(clip))
        bias = scores[row[:, None], :, (row - row[:, None]).clamp(-10, 3) + 10].permute(2, 0, 1)
        expected = (query @ key.mT / 24**0.5 + bias).softmax(2) @ value
        assert (ours - expected.transpose(0, 1)).abs().max() < 5e-6


@pytest.mark.parametrize("levels", [[4] * 8, [8, 5, 5, 5], [7, 6, 3, 2]])
def test_the_scalar_quantizer_with_any_levels(levels):
    config = transformers.Xcodec2Config(quantization_levels=levels, quantization_dim=8)
    theirs = upstream.Xcodec2Quantizer(config)
    x = 3 * torch.randn(2000, 8)
    assert torch.equal(ScalarQuantizer(levels, CPU)(theirs.project_in(x)), theirs(x)[1][:, 0])


@pytest.mark.parametrize(("name", "fewer"), [("xcodec2", 0), ("neucodec", 1)])
def test_clips_of_any_length_and_kind_equal_the_publishers_call(name, fewer, tiny_weights):
    model = transformers.AutoModel.from_pretrained(tiny_weights(name))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tiny_weights(name))
    clips = clips_of([320, 639, 640, 641, 50000], 16000)
    silent = [torch.zeros(length) for length in (400, 9000, 20001)]
    clips += [*silent, torch.cat([silent[1], clips[3]]), torch.full([5000], 0.3), clips[4][:9000] * 1e-4]

    ours = engines(name, tiny_weights(name))[0].encode(clips)
    inputs = [extractor(clip, sampling_rate=16000, return_tensors="pt") for clip in clips]
    assert_same(ours, [model.encode(**each).audio_codes[0] for each in inputs])
    assert [codes.shape for codes in ours] == [(1, len(clip) // 320 + 1 - fewer) for clip in clips]
    assert ours[4].dtype == torch.int32
    assert ours[4].max() > 1 << 15


def test_widths_that_fill_vectors_in_small_tiles_and_beside_a_loud_clip(tmp_path):
    """The tiny model's first stages are too narrow for Winograd's form, whose groups mix rows."""
    config = TINY["xcodec2"] | {"encoder_hidden_size": 16, "downsampling_ratios": [4, 16, 5]}
    fast, reference = engines.__wrapped__("xcodec2", seeded.make("xcodec2", tmp_path, **config))
    clips = clips_of([1, 319, 320, 2000, 9000], 16000)
    expected = reference.encode(clips)
    assert_same(fast.encode([each for clip in clips for each in (clip, 1e8 * clips[3])])[::2], expected)
    fast.kernels.tile_rows = lambda _: 50
    assert_same(fast.encode(clips), expected)


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        sizes = [x.untyped_storage().nbytes() // 4 for x in tree_leaves(result) if torch.is_tensor(x)]
        self.values = max([self.values, *sizes])
        return result


def test_no_tensor_grows_with_the_square_of_a_clips_length(tiny_weights):
    conformer = loaded("xcodec2", tiny_weights("xcodec2"), kernels="torch").conformer
    with LargestTensor() as largest:
        conformer(PackedClips(torch.randn(3000, 160), [3000]))
    assert 0 < largest.values < 3000**2 / 10


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"position_embeddings_type": "rotary"}, "position_embeddings_type='rotary'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"add_adapter": True}, "add_adapter=True"),
        ({"num_hidden_layers": 1}, "unknown tensors, such as semantic_encoder.encoder.layers.1"),
        ({"num_hidden_layers": 3}, "layers.2.ffn1_layer_norm.weight is missing"),
        ({"left_max_position_embeddings": 32}, "distance_embedding.weight has shape"),
    ],
)
def test_another_conformer_is_refused_by_name(change, said, tiny_weights, tmp_path):
    config = json.loads(Path(tiny_weights("xcodec2"), "config.json").read_text())["semantic_model_config"]
    folder = changed_copy(tiny_weights("xcodec2"), tmp_path / "w", semantic_model_config=config | change)
    with pytest.raises(UsageError, match=said):
        loaded("xcodec2", folder)


def test_a_checkpoint_that_is_mapped_afresh_still_gives_each_tensor_once(tiny_weights, monkeypatch):
    monkeypatch.setattr(large_checkpoint, "_RELEASE_AFTER_BYTES", 0)
    path = Path(tiny_weights("xcodec2"), "model.safetensors")
    checkpoint = large_checkpoint.LargeCheckpoint(path)
    checkpoint.take("fc_encoder.weight", 64, 64)
    assert torch.equal(checkpoint.take("fc_encoder.bias", 64), load_file(path)["fc_encoder.bias"])
    with pytest.raises(UsageError, match="is missing"):
        checkpoint.take("fc_encoder.weight", 64, 64)


def test_the_fast_engine_needs_neither_transformers_nor_torchaudio(tiny_weights):
    program = (
        "import sys; sys.modules.update(transformers=None, torchaudio=None); import torch, wdsproc;"
        "settings = wdsproc.CodecSettings('neucodec', sys.argv[1], device='cpu');"
        "print(wdsproc.load_codec(settings).encode([torch.ones(700)])[0].shape[1])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny_weights("neucodec")]).strip() == b"2"


def test_the_conformer_on_its_real_weights_gives_hidden_state_sixteen(published):
    repository = published("facebook/w2v-bert-2.0")
    config, path = WeightFiles(CodecSettings(weights=repository)).get_config_and_tensor_file()
    flac = next(data for name, data in read_tar(EXAMPLES / "speech-000001.tar").items() if "flac" in name)
    wave = torch.from_numpy(soundfile.read(io.BytesIO(flac), dtype="float32")[0])[: 80 * 320 - 1]
    inputs = transformers.NeuCodecFeatureExtractor()(wave, sampling_rate=16000, return_tensors="pt")
    model = transformers.Wav2Vec2BertModel.from_pretrained(path.parent, num_hidden_layers=16).eval()
    expected = model(inputs["input_features"]).last_hidden_state[0]
    del model

    kernels = choose_kernels(CodecSettings(device="cpu"))
    checkpoint = large_checkpoint.LargeCheckpoint(path)
    config = extract_conformer_config(path, config | {"num_hidden_layers": 16})
    conformer = Conformer(checkpoint, "", config, kernels)
    checkpoint.finish(r"masked_spec_embed|encoder\.layers\.(1[6-9]|2[0-3])\.")
    (ours,) = conformer(Filterbanks(kernels)([inputs["input_values"][0, 0]]))
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-4


@pytest.mark.parametrize(
    "change",
    [{"layer_norm_eps": 0.1}, {"left_max_position_embeddings": 8, "right_max_position_embeddings": 64}],
)
def test_a_conformer_that_gives_other_tokens_from_the_same_tensors_has_another_recipe(
    change, tiny_weights, tmp_path
):
    weights = tiny_weights("xcodec2")
    config = json.loads(Path(weights, "config.json").read_text())["semantic_model_config"]
    changed = changed_copy(weights, tmp_path / "changed", semantic_model_config=config | change)
    usual_settings = loaded("xcodec2", weights).info.settings
    assert usual_settings.keys() == {"codebooks", "model"}
    assert loaded("xcodec2", changed).info.settings == usual_settings | {"semantic_model": change}
