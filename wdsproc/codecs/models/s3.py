"""S3Tokenizer v2 and v3, the speech tokenizers of CosyVoice and Chatterbox. They have no decoder.

    log-mel spectrogram > two strided convolutions > transformer > 8 digits in base 3, which are one code

CosyVoice ships the model as an ONNX file, which `s3_onnx.py` reads, and whose reference is ONNX Runtime.
Chatterbox ships v2 inside `s3gen.safetensors`, and runs it with the `s3tokenizer` package, which is the
reference for that file. The fast engine is in `s3_fast.py`.
"""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers import mel
from wdsproc.codecs.models.s3_fast import CODEBOOK_SIZE, HEAD_WIDTH, SAMPLES_PER_FRAME, FastS3, S3Weights
from wdsproc.codecs.models.s3_onnx import OnnxGraph
from wdsproc.codecs.parts import is_index
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_state
from wdsproc.codecs.registry import CODECS
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_tensors
from wdsproc.core.errors import UsageError, first_line, require

_MAX_SECONDS = 30  # CosyVoice gives no tokens for a longer clip.
_VERSION_BY_LAYERS = {6: "v2", 12: "v3"}
_CHATTERBOX_PREFIX = "tokenizer."
_ONLY_ERRORS = 3  # This is a logging level of ONNX Runtime.


def load(settings: CodecSettings) -> Codec:
    """Build S3Tokenizer for the chosen engine, from CosyVoice's file or from Chatterbox's."""
    files = WeightFiles(settings)
    path = files.path
    if not path.is_file():
        path = files.get(*CODECS["s3"].tensor_files)
    if path.suffix == ".safetensors" or is_index(path):
        return build_with_hash(path, lambda: _load_chatterbox(path, settings))
    return build_with_hash(path, lambda: _load_cosyvoice(path, settings))


def describe_s3(path: Path, layers: int) -> StreamInfo:
    """Describe the stream of a model with this many layers, which is all that v2 and v3 differ in."""
    version = _VERSION_BY_LAYERS.get(layers)
    if version is None:  # Neither published model has this depth, so only the name can tell.
        version = "v3" if "v3" in path.name else "v2"
    return StreamInfo(
        name="s3",
        sample_rate=mel.SAMPLE_RATE,
        frame_rate=mel.SAMPLE_RATE / SAMPLES_PER_FRAME,
        codebook_size=CODEBOOK_SIZE,
        semantic_codebooks=1,
        min_samples=mel.MIN_SAMPLES,
        max_samples=_MAX_SECONDS * mel.SAMPLE_RATE,
        settings={"codebooks": 1, "version": version, "layers": layers},
    )


def _load_cosyvoice(path: Path, settings: CodecSettings) -> Codec:
    """Build either engine from an ONNX file."""
    graph = OnnxGraph(path)
    info = describe_s3(path, graph.layers)
    if settings.engine == "reference":
        del graph  # It is as large as the file, which ONNX Runtime reads for itself.
        return _build_onnx_reference(info, path, settings)
    weights = graph.read_weights()
    del graph
    return FastS3(info, weights, choose_kernels(settings))


def _build_onnx_reference(info: StreamInfo, path: Path, settings: CodecSettings) -> Codec:
    """Wrap ONNX Runtime, which takes `[1, bins, mel frames]` and that length. It runs on the CPU."""
    onnxruntime = require("onnxruntime", "s3", "the publisher's model of s3")
    if settings.precision != "fp32":
        raise UsageError(f"ONNX Runtime runs {path} in fp32 only: use --precision fp32, or --engine fast")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONLY_ERRORS
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        mel_input, length_input = session.get_inputs()
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise UsageError(f"ONNX Runtime cannot load {path} as S3Tokenizer: {first_line(error)}") from error
    length_dtype = np.int64 if length_input.type == "tensor(int64)" else np.int32
    filters = mel.make_mel_filters()

    def encode(clip: Tensor) -> Tensor:
        log_mel = mel.compute_log_mel(clip.cpu(), filters)[None].numpy()
        inputs = {mel_input.name: log_mel, length_input.name: np.array([log_mel.shape[2]], length_dtype)}
        codes = session.run(None, inputs)[0]
        return torch.from_numpy(codes.reshape(1, -1)).to(clip.device)

    return ReferenceCodec(info, settings, encode_one=encode)


def _load_chatterbox(path: Path, settings: CodecSettings) -> Codec:
    """Build either engine from the tokenizer's part of `s3gen.safetensors`."""
    tensors = {
        key.removeprefix(_CHATTERBOX_PREFIX): tensor
        for key, tensor in read_tensors(path).items()
        if key.startswith(_CHATTERBOX_PREFIX)
    }
    layers = sum(
        bool(re.fullmatch(r"encoder\.blocks\.\d+\.attn\.fsmn_block\.weight", key)) for key in tensors
    )
    if not layers or "encoder.conv1.weight" not in tensors:
        raise UsageError(
            f"{path} has no S3Tokenizer under {_CHATTERBOX_PREFIX!r}: pass Chatterbox's s3gen.safetensors, "
            "or CosyVoice's speech_tokenizer_v2.onnx or speech_tokenizer_v3.onnx"
        )
    info = describe_s3(path, layers)
    width = len(tensors["encoder.conv1.weight"])
    filters = _take_mel_filters(path, tensors)
    if settings.engine == "reference":
        return _build_package_reference(info, path, tensors, width=width, filters=filters, settings=settings)
    stored_names = {key.rpartition(".")[0]: _CHATTERBOX_PREFIX + key.rpartition(".")[0] for key in tensors}
    weights = S3Weights(checkpoint=Checkpoint(path, tensors, stored_names), width=width, filters=filters)
    return FastS3(info, weights, choose_kernels(settings))


def _take_mel_filters(path: Path, tensors: dict[str, Tensor]) -> mel.MelFilters:
    """Remove the spectrogram's constants from `tensors`. Chatterbox computes those that its file lacks."""
    usual = mel.make_mel_filters()
    stored = {
        "window": tensors.pop("window", usual.window),
        "_mel_filters": tensors.pop("_mel_filters", usual.bank),
    }
    checkpoint = Checkpoint(path, stored)
    return mel.MelFilters(
        window=checkpoint.take("window", *usual.window.shape),
        bank=checkpoint.take("_mel_filters", *usual.bank.shape),
    )


def _build_package_reference(
    info: StreamInfo,
    path: Path,
    tensors: dict[str, Tensor],
    *,
    width: int,
    filters: mel.MelFilters,
    settings: CodecSettings,
) -> Codec:
    """Wrap the package's model, which takes `[batch, bins, mel frames]` and gives `[batch, frames]`."""
    package = require("s3tokenizer.model_v2", "s3", "the publisher's model of s3")
    config = package.ModelConfig(
        n_audio_state=width, n_audio_head=width // HEAD_WIDTH, n_audio_layer=info.settings["layers"]
    )
    model = load_state(package.S3TokenizerV2("speech_tokenizer_v2_25hz", config), tensors, path, settings)

    def encode(clip: Tensor) -> Tensor:
        log_mel = mel.compute_log_mel(clip, filters)[None]
        codes, _ = model.quantize(log_mel, torch.tensor([log_mel.shape[2]], device=clip.device))
        return codes

    return ReferenceCodec(info, settings, encode_one=encode)
