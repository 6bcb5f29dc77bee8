"""Checkpoints in the published layouts with seeded weights, for tests and benchmarks without a network.

A freshly built codec has empty codebooks and a nearly constant latent, so any two encoders would agree
on it. Here each convolution is scaled to unit variance on sound, and each codebook is drawn from the
residuals that reach it. The codes mean nothing, but they are as easy to disturb as real ones.

    python -m devkit.seeded mimi FOLDER
"""

import argparse
import json
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from devkit.shapes import HIGGS_CONFIG, SNAC_24KHZ, SPEECHTOKENIZER_CONFIG, VARIANTS, codec_of


def sound(samples: int, rate: int, seed: int = 0) -> np.ndarray:
    """Something like speech: harmonics and noise whose pitch, colour and loudness wander."""
    random = np.random.default_rng(seed)
    time = np.arange(samples) / rate

    def wander(low: float, high: float) -> np.ndarray:
        knots = random.uniform(low, high, int(samples / rate * 12) + 2)
        return np.interp(time * 12, np.arange(len(knots)), knots)

    phase = 2 * np.pi * np.cumsum(wander(90, 260)) / rate + random.uniform(0, 6)
    voiced = sum(wander(0, 1) ** 3 * np.sin(n * phase) / n**0.5 for n in (1, 2, 3, 5, 8, 13))
    noise = wander(0.2, 0.7) ** 3 * random.standard_normal(samples)
    return (0.25 * wander(0.1, 1) * (voiced + noise)).astype(np.float32)


def _gain(conv: Any) -> Tensor:
    if hasattr(conv, "parametrizations"):
        return conv.parametrizations.weight.original0
    return getattr(conv, "weight_g", conv.weight)


def _latent(module: nn.Module, run: Callable[[Tensor], Tensor], rate: int) -> Tensor:
    """Scale every convolution of `module` to unit variance while `run` turns sound into `[frames, width]`."""

    def scale(conv: Any, _inputs: Any, out: Tensor) -> Tensor:
        spread = out.std()
        _gain(conv).data /= spread
        if conv.bias is not None:
            conv.bias.data /= spread
        return out / spread

    convs = [part for part in module.modules() if isinstance(part, nn.Conv1d)]
    for conv in convs:
        if conv.bias is not None:  # so that the sound, not the bias, decides a layer's output
            conv.bias.data.normal_(0, 0.01)
    hooks = [conv.register_forward_hook(scale) for conv in convs]
    latent = run(torch.from_numpy(sound(8 * rate, rate))[None, None])
    for hook in hooks:
        hook.remove()
    return latent


def _draw_codebooks(latent: Tensor, count: int, size: int) -> list[Tensor]:
    """Entries scattered like the residuals, and close enough together for many to be in use."""
    codebooks = []
    for _ in range(count):
        mean = latent.mean(0)
        offsets = torch.randn(size, len(latent)) @ (latent - mean)
        radius = 0.4 * (latent - mean).norm(dim=1).mean()
        codebooks.append(mean + radius * offsets / offsets.norm(dim=1, keepdim=True))
        latent = latent - codebooks[-1][torch.cdist(latent, codebooks[-1]).argmin(1)]
    return codebooks


def _disturb_norms(model: nn.Module) -> None:
    """Gains of 1 and biases of 0 would hide a loader that skipped them."""
    for part in model.modules():
        if isinstance(part, (nn.LayerNorm, nn.GroupNorm)):
            part.weight.data.uniform_(0.7, 1.3)
        if isinstance(part, (nn.LayerNorm, nn.GroupNorm, nn.Linear)) and part.bias is not None:
            part.bias.data.normal_(0, 0.1)


def mimi(folder: Path, **config: Any) -> None:
    from transformers import MimiConfig, MimiModel

    fit_mimi(model := MimiModel(MimiConfig(**config)).eval())
    model.save_pretrained(folder)


def qwen3tts(folder: Path, **config: Any) -> None:
    """The encoder alone, under its publisher's names."""
    from safetensors.torch import load_file, save_file

    mimi(folder, **config)
    tensors, inner = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    kept = {
        f"encoder.{k}": v.clone() for k, v in tensors.items() if not k.startswith(("decoder", "upsample"))
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    outer = {"model_type": "qwen3_tts_tokenizer_12hz", "encoder_config": inner}
    (folder / "config.json").write_text(json.dumps(outer))


def fit_mimi(model: Any) -> None:
    _disturb_norms(model)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale.scale"):
            parameter.data.uniform_(0.2, 0.6)
        elif "_proj.weight" in name and "self_attn" in name:  # sharp enough for positions to matter
            parameter.data.normal_(0, 1.3 / parameter.shape[1] ** 0.5)
    split = model.quantizer
    quantizers = (split.semantic_residual_vector_quantizer, split.acoustic_residual_vector_quantizer)
    seen: dict[nn.Module, Tensor] = {}

    def run(wave: Tensor) -> Tensor:
        for part in quantizers:
            part.input_proj.register_forward_hook(lambda conv, _, out: seen.update({conv: out[0].T}))
        return model.encode(wave, num_quantizers=2).audio_codes

    _latent(model, run, 24000)
    for part in quantizers:
        drawn = _draw_codebooks(seen[part.input_proj], len(part.layers), model.config.codebook_size)
        for layer, entries in zip(part.layers, drawn, strict=True):
            layer.codebook.cluster_usage.uniform_(0.5, 2)
            layer.codebook.embed_sum.copy_(entries * layer.codebook.cluster_usage[:, None])


def _fit_recurrent(encoder: Any, codebooks: list[Any], rate: int) -> None:
    for name, parameter in encoder.named_parameters():
        if "lstm.weight" in name:
            parameter.data *= 2
    latent = _latent(encoder, lambda wave: encoder(wave)[0].T, rate)
    drawn = _draw_codebooks(latent, len(codebooks), len(codebooks[0].embed))
    for codebook, entries in zip(codebooks, drawn, strict=True):
        codebook.embed.copy_(entries)
        codebook.inited.fill_(1)


def _fit_package(model: Any, rate: int) -> None:
    _fit_recurrent(model.encoder, [layer._codebook for layer in model.quantizer.vq.layers], rate)


def _as_torch_begins(encoder: nn.Module) -> None:
    """transformers begins some layers at zero, or too small to matter."""
    for part in encoder.modules():
        if isinstance(part, (nn.LSTM, nn.Linear, nn.Conv1d)) and not hasattr(part, "parametrizations"):
            part.reset_parameters()


def wavtokenizer(folder: Path, **config: Any) -> None:
    from transformers import WavTokenizerConfig, WavTokenizerModel

    model = WavTokenizerModel(WavTokenizerConfig(**config)).eval()
    _as_torch_begins(encoder := model.encoder_model.encoder)
    _fit_recurrent(encoder, [model.encoder_model.quantizer.codebook], model.config.sampling_rate)
    model.save_pretrained(folder)


def _fit_snakes(model: Any, fill: Callable[[Tensor], Tensor], rate: int) -> None:
    """Each level's projection is centred, and the one back takes its entry out of the residual."""
    _disturb_norms(model.encoder)
    for name, parameter in model.encoder.named_parameters():
        if name.endswith("alpha"):
            parameter.uniform_(0.2, 1.5)
        elif name.endswith("to_qkv.weight"):
            parameter.normal_(0, 1.3 / parameter.shape[1] ** 0.5)
    residual = _latent(model.encoder, lambda wave: model.encoder(fill(wave[..., : 2 * rate])), rate)
    for level in model.quantizer.quantizers:
        project = level.in_proj.weight[:, :, 0]
        level.in_proj.bias.copy_(-project @ residual[0].mean(1))
        back = torch.linalg.pinv(project)[:, :, None]
        if hasattr(level.out_proj, "parametrizations"):
            level.out_proj.weight = back
        else:
            level.out_proj.weight.copy_(back)
        level.out_proj.bias.normal_(0, 0.01)
        level.codebook.weight.normal_(0, 0.8 * float(level.in_proj(residual).std()))
        residual = residual - level(residual)[0]


def snac(folder: Path, **changes: Any) -> None:
    from snac import SNAC

    config = SNAC_24KHZ | changes
    _fit_snakes(model := SNAC(**config).eval(), model.preprocess, model.sampling_rate)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def dac(folder: Path, **config: Any) -> None:
    from transformers import DacConfig, DacModel

    model = DacModel(DacConfig(**{"sampling_rate": 44100} | config)).eval()
    _as_torch_begins(model)
    _fit_snakes(model, lambda wave: wave, model.config.sampling_rate)
    model.save_pretrained(folder)


def _xcodec(classes: str, folder: Path, **config: Any) -> None:
    import transformers

    kind, settings, extractor = (
        getattr(transformers, classes + n) for n in ("Model", "Config", "FeatureExtractor")
    )
    model = kind(settings(**deepcopy(config))).eval()
    _as_torch_begins(model)
    _disturb_norms(model)
    for name, parameter in model.named_parameters():
        if name.endswith((".alpha", ".beta", "distance_embedding.weight")):
            parameter.normal_(0, 0.5)

    def spread(linear: Any, _inputs: Any, out: Tensor) -> None:
        mean, deviation = out[0].mean(0), out[0].std(0) / 0.7
        linear.weight.div_(deviation[:, None])
        linear.bias.sub_(mean).div_(deviation)

    def run(wave: Tensor) -> Tensor:
        made = extractor()(wave[0, 0, :32000], sampling_rate=16000, return_tensors="pt")
        return model.encode(made["input_values"], made["input_features"]).audio_codes

    hook = model.quantizer.project_in.register_forward_hook(spread)
    _latent(nn.ModuleList([model.acoustic_encoder, model.semantic_adapter]), run, 16000)
    hook.remove()
    model.save_pretrained(folder)
    extractor().save_pretrained(folder)


def encodec(folder: Path, **config: Any) -> None:
    """The Hub's layout in the folder. At 24 kHz, also the package's as `encodec_24khz.th` inside it."""
    import transformers
    from encodec import EncodecModel
    from safetensors.torch import save_file

    from wdsproc.codecs.models.recurrent import to_hub_key

    if config:
        model = transformers.EncodecModel(transformers.EncodecConfig(**config)).eval()
        _as_torch_begins(model.encoder)
        codebooks = [layer.codebook for layer in model.quantizer.layers]
        _fit_recurrent(model.encoder, codebooks, model.config.sampling_rate)
        model.save_pretrained(folder)
        return
    model = EncodecModel.encodec_model_24khz(pretrained=False)
    _fit_package(model, 24000)
    transformers.EncodecConfig().save_pretrained(folder)
    torch.save(model.state_dict(), folder / "encodec_24khz.th")
    tensors = {to_hub_key(key): tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def speechtokenizer(folder: Path, **changes: Any) -> None:
    from speechtokenizer import SpeechTokenizer

    config = SPEECHTOKENIZER_CONFIG | changes
    model = SpeechTokenizer(config).eval()
    _fit_package(model, 16000)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "SpeechTokenizer.pt")


def hubert(folder: Path, **config: Any) -> None:
    from transformers import HubertConfig, HubertModel

    model = HubertModel(HubertConfig(**config)).eval()
    _disturb_norms(model)
    _latent(model.feature_extractor, lambda wave: model.feature_extractor(wave[0]), 16000)
    model.save_pretrained(folder)


def higgs(folder: Path, **changes: Any) -> None:
    from transformers import HiggsAudioV2TokenizerConfig, HiggsAudioV2TokenizerModel

    model = HiggsAudioV2TokenizerModel(HiggsAudioV2TokenizerConfig(**deepcopy(HIGGS_CONFIG | changes))).eval()
    _as_torch_begins(model)
    _disturb_norms(model)
    for name, parameter in model.named_parameters():
        if name.endswith("alpha"):
            parameter.uniform_(0.2, 1.5)
    latents = []
    hook = model.fc.register_forward_hook(lambda _layer, _inputs, out: latents.append(out[0]))
    front = model.semantic_model.feature_extractor
    _latent(nn.ModuleList([model.acoustic_encoder, front, model.encoder_semantic]), model.encode, 24000)
    hook.remove()

    (residual,) = latents
    for level in model.quantizer.quantizers:
        # The projection back takes the chosen entry out of the residual.
        level.project_out.weight.copy_(torch.linalg.pinv(level.project_in.weight))
        (entries,) = _draw_codebooks(level.project_in(residual), 1, model.config.codebook_size)
        level.codebook.embed.copy_(entries)
        residual = residual - level.decode(level.encode(residual.T[None]))[0].T
    model.save_pretrained(folder)


def make_s3_model(version: int = 2, width: int = 1280, layers: int | None = None) -> Any:
    """Build the `s3tokenizer` package's model, with digits that take each of their three values often."""
    import s3tokenizer
    from s3tokenizer.model_v2 import ModelConfig, S3TokenizerV2
    from s3tokenizer.model_v3 import ModelConfigV3, S3TokenizerV3

    model_class, config_class = {2: (S3TokenizerV2, ModelConfig), 3: (S3TokenizerV3, ModelConfigV3)}[version]
    config = config_class(n_audio_state=width, n_audio_head=width // 64)
    config.n_audio_layer = layers or config.n_audio_layer
    model = model_class(f"speech_tokenizer_v{version}", config).eval()
    _disturb_norms(model)
    for name, parameter in model.named_parameters():
        if name.endswith(("query.weight", "key.weight")):  # sharp enough for positions to matter
            parameter.data.normal_(0, 1.3 / width**0.5)

    def run(wave: Tensor) -> Tensor:
        mel = s3tokenizer.log_mel_spectrogram(wave[0, 0])[None]
        return model.encoder(mel, torch.tensor([mel.shape[2]]))[0][0]

    hidden = _latent(nn.ModuleList([model.encoder.conv1, model.encoder.conv2]), run, 16000)
    project = model.quantizer._codebook.project_down
    project.weight.data /= project(hidden).std(0)[:, None]
    project.bias.data -= project(hidden).mean(0)
    return model


class _ExportedS3(nn.Module):
    """The package's modules under the names that they have in CosyVoice's ONNX files."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encode = model.encoder.forward
        self.conv1 = model.encoder.conv1
        self.conv2 = model.encoder.conv2
        self.blocks = model.encoder.blocks
        self.quantizer = nn.Sequential()
        self.quantizer.add_module("project_in", model.quantizer._codebook.project_down)

    def forward(self, mel: Tensor, length: Tensor) -> Tensor:
        hidden, _ = self.encode(mel, length)
        digits = (self.quantizer(hidden).tanh() * 0.999).round() + 1
        return (digits * 3 ** torch.arange(8)).sum(-1).int()


def export_s3(model: Any, path: Path, opset: int = 17) -> None:
    """Write the model as ONNX, for any length. Below opset 17, each norm is spelled out in several nodes."""
    # ONNX has no complex numbers, so the rotations are stored as the pairs that the model makes of them.
    rotations = torch.view_as_real(model.encoder.freqs_cis)
    example = (torch.randn(1, 128, 37), torch.tensor([37], dtype=torch.int32))
    with (
        mock.patch.object(model.encoder, "freqs_cis", rotations),
        mock.patch("torch.view_as_real", lambda pairs: pairs),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _ExportedS3(model).eval(),
            example,
            path,
            input_names=["feats", "feats_length"],
            dynamic_axes={"feats": {2: "frames"}},
            opset_version=opset,
            dynamo=False,
        )


def s3(folder: Path, version: int = 2, **shape: Any) -> None:
    export_s3(make_s3_model(version, **shape), folder / f"speech_tokenizer_v{version}.onnx")


MAKERS: dict[str, Callable[..., None]] = {
    "mimi": mimi,
    "encodec": encodec,
    "speechtokenizer": speechtokenizer,
    "hubert": hubert,
    "snac": snac,
    "dac": dac,
    "wavtokenizer": wavtokenizer,
    "qwen3tts": qwen3tts,
    "s3": s3,
    "higgs": higgs,
    "neucodec": partial(_xcodec, "NeuCodec"),
    "xcodec2": partial(_xcodec, "Xcodec2"),
}


def make(name: str, folder: Path, **config: Any) -> str:
    """Write a checkpoint, full size unless `config` says otherwise, and return its `--weights` value."""
    from transformers import logging

    logging.disable_progress_bar()
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.manual_seed(0)
        MAKERS[codec_of(name)](folder, **VARIANTS.get(name, {}) | config)
    return str(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a full-size checkpoint with seeded weights.")
    parser.add_argument("codec", choices=[*MAKERS, *VARIANTS])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    make(arguments.codec, arguments.folder)
