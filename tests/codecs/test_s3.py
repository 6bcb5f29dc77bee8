"""S3Tokenizer in each form in which it is published, against ONNX Runtime and the `s3tokenizer` package."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import s3tokenizer
import torch
from safetensors.torch import save_file

import wdsproc
from devkit import seeded
from devkit.models import assert_same, clips_of, engines, loaded
from devkit.shards import audio
from tests.support.tokens import make_tokens, stored
from wdsproc import CodecSettings, UsageError
from wdsproc.codecs.layers import mel
from wdsproc.sequences.decoding import CodecRecord, LazyDecoder

V2 = "speech_tokenizer_v2.onnx"
V3 = "speech_tokenizer_v3.onnx"
CLIPS = clips_of([201, 319, 320, 799, 800, 4001, 40000], 16000)


@pytest.fixture(scope="module")
def v3_model():
    """Return the package's v3 with one layer, and with an epsilon that nobody would assume."""
    with torch.no_grad():
        torch.manual_seed(1)
        model = seeded.make_s3_model(version=3, width=128, layers=1)
    model.encoder.blocks[0].attn_ln.eps = 0.3
    return model


@pytest.fixture(scope="module")
def v3_folder(v3_model, tmp_path_factory):
    """Return a folder whose export spells out its norms, as CosyVoice's v3 does."""
    folder = tmp_path_factory.mktemp("v3")
    seeded.export_s3(v3_model, folder / V3, opset=14)
    return folder


def run_package(model, clip):
    log_mel = s3tokenizer.log_mel_spectrogram(clip)[None]
    codes, _ = model.quantize(log_mel, torch.tensor([log_mel.shape[2]]))
    return codes


def save_changed_graph(source, target, change):
    model = onnx.load(source)
    change(model.graph)
    onnx.save(model, target)
    return target


def test_the_filters_are_whispers():
    whispers = s3tokenizer.utils._mel_filters("cpu", 128)
    torch.testing.assert_close(mel.make_mel_filters().bank, whispers, rtol=3e-7, atol=1e-12)


def test_the_tokens_are_those_of_cosyvoices_tools_up_to_30_seconds_and_in_silence(tiny_weights):
    session = onnxruntime.InferenceSession(Path(tiny_weights("s3"), V2))
    clips = [*CLIPS, torch.zeros(3000), *clips_of([480000], 16000)]
    expected = []
    for clip in clips:
        feats = s3tokenizer.log_mel_spectrogram(clip[None]).numpy()
        (codes,) = session.run(None, {"feats": feats, "feats_length": np.array([feats.shape[2]], np.int32)})
        expected.append(torch.from_numpy(codes))
    assert len(torch.cat(expected, 1).unique()) > 300
    for codec in engines("s3", tiny_weights("s3")):
        assert_same(codec.encode(clips), expected)


def test_spelled_out_norms_load_with_the_graphs_epsilon(v3_model, v3_folder):
    assert "LayerNormalization" not in {node.op_type for node in onnx.load(v3_folder / V3).graph.node}
    expected = [run_package(v3_model, clip) for clip in CLIPS]
    for codec in engines("s3", str(v3_folder)):
        assert codec.info.settings["version"] == "v3"
        assert_same(codec.encode(CLIPS), expected)


def test_tensors_are_found_without_names_and_in_constant_nodes(tiny_weights, tmp_path):
    def hide_tensors(graph):
        new_names = {tensor.name: f"onnx::Any_{index}" for index, tensor in enumerate(graph.initializer)}
        for node in graph.node:
            node.input[:] = [new_names.get(name, name) for name in node.input]
        for tensor in graph.initializer:
            graph.node.insert(
                0, onnx.helper.make_node("Constant", [], [new_names[tensor.name]], value=tensor)
            )
        del graph.initializer[:]

    path = save_changed_graph(Path(tiny_weights("s3"), V2), tmp_path / "mine.onnx", hide_tensors)
    assert_same(loaded("s3", path).encode(CLIPS), engines("s3", tiny_weights("s3"))[1].encode(CLIPS))


@pytest.mark.parametrize("has_filters", [True, False])
def test_chatterboxs_file_gives_the_packages_tokens(has_filters, tmp_path):
    with torch.no_grad():
        model = seeded.make_s3_model(width=64, layers=1)
    tensors = {f"tokenizer.{key}": tensor for key, tensor in model.state_dict().items()}
    tensors["flow.input_embedding.weight"] = torch.ones(3)
    if has_filters:
        tensors["tokenizer._mel_filters"] = s3tokenizer.utils._mel_filters("cpu", 128)
        tensors["tokenizer.window"] = torch.hann_window(400)
    save_file(tensors, tmp_path / "s3gen.safetensors")
    expected = [run_package(model, clip) for clip in CLIPS]
    assert_same(loaded("s3", tmp_path).encode(CLIPS), expected)
    assert_same(loaded("s3", tmp_path / "s3gen.safetensors", engine="reference").encode(CLIPS), expected)
    (tmp_path / "s3gen.safetensors").rename(tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (tmp_path / "s3gen.safetensors.index.json").write_text(json.dumps(index))
    assert_same(loaded("s3", tmp_path).encode(CLIPS), expected)


def drop_memory(graph):
    for node in graph.node:
        if "fsmn_block/Conv" in node.name:
            node.op_type = "Identity"


def swap_activation(graph):
    next(node for node in graph.node if node.op_type == "Erf").op_type = "Tanh"


def add_final_norm(graph):
    norm = next(node for node in graph.node if node.op_type == "LayerNormalization")
    graph.node.append(onnx.helper.make_node(norm.op_type, norm.input, ["more"], name="/ln_post/Norm"))


def drop_names(graph):
    for index, node in enumerate(graph.node):
        node.name = f"node_{index}"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_memory, "is not S3Tokenizer v2 or v3"),
        (swap_activation, "3 exact GELUs, not 4"),
        (add_final_norm, "unknown tensors, such as /ln_post"),
        (drop_names, "not named after their modules.*--engine reference"),
    ],
)
def test_another_graph_is_refused(change, message, tiny_weights, tmp_path):
    path = save_changed_graph(Path(tiny_weights("s3"), V2), tmp_path / V2, change)
    with pytest.raises(UsageError, match=message):
        loaded("s3", path)


def test_other_files_are_refused(tiny_weights, tmp_path):
    with pytest.raises(UsageError, match=f"not a folder that holds {V2} or {V3} or s3gen"):
        loaded("s3", tmp_path)
    (tmp_path / V2).write_bytes(Path(tiny_weights("s3"), V2).read_bytes()[:100000])
    with pytest.raises(UsageError, match="is not a readable ONNX file"):
        loaded("s3", tmp_path)
    save_file({"lstm.weight": torch.ones(1)}, tmp_path / "ve.safetensors")
    with pytest.raises(UsageError, match="has no S3Tokenizer"):
        loaded("s3", tmp_path / "ve.safetensors")


def test_v2_is_the_default_and_v3_cannot_join_its_folder(v3_folder, tiny_weights, tmp_path):
    both = shutil.copytree(v3_folder, tmp_path / "both")
    shutil.copy(Path(tiny_weights("s3"), V2), both)
    assert loaded("s3", both).info.settings["version"] == "v2"
    shards = {"0": {"a.flac": audio(0.5)}}
    make_tokens(tmp_path, shards, CodecSettings("s3", str(both)))
    with pytest.raises(UsageError, match="s3"):
        make_tokens(tmp_path, shards | {"1": {"b.flac": audio(0.6)}}, CodecSettings("s3", str(both / V3)))


def test_a_job_names_a_long_clip_and_its_readers_say_that_there_is_no_decoder(cli, tiny_weights, tmp_path):
    settings = CodecSettings("s3", tiny_weights("s3"))
    members = {"a.flac": audio(1.1, 1), "a.txt": b"one", "long.wav": audio(30.01, format="wav")}
    out = make_tokens(tmp_path, {"0": members}, settings)
    (receipt,) = (out / "__wdsproc__" / "receipts").iterdir()
    assert "s3 takes at most 30 s: see --cut vad" in receipt.read_text()
    codes = stored(out, "s3.npy")["a"]
    assert (codes.shape, codes.dtype) == ((1, 28), np.int16)
    (sample,) = wdsproc.load(out, shuffle=False)
    assert np.array_equal(sample["s3"], codes)
    assert cli("verify", out).status == 0
    assert cli("export", out, "-o", tmp_path / "rows", "--format", "parquet").status == 0

    assert cli("report", out, "-o", tmp_path / "r.html", "--clips", 1).status == 0
    assert "no decoder" in (tmp_path / "r.html").read_text()
    heard = cli("listen", out, "a", "-o", tmp_path / "a.wav")
    assert heard.status == 2 and "s3 has no decoder" in heard.err
    tokenizer = wdsproc.AudioTokenizer(settings)
    assert np.array_equal(tokenizer.encode(members["a.flac"]), codes)
    with pytest.raises(UsageError, match="s3 has no decoder"):
        tokenizer.decode(codes)
    decoder = LazyDecoder(CodecRecord(), codebooks=1)  # `Template.decode` goes through this.
    with pytest.raises(UsageError, match="s3 has no decoder"):
        decoder.load(settings)
