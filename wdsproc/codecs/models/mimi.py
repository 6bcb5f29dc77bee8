"""Kyutai's Mimi: a causal SEANet, a transformer with a sliding window, one more halving, and a quantizer.

The quantizer is split. One semantic codebook and a residual stack of acoustic codebooks each quantize the
same frames.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.configs import extract_config_for_engine, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import (
    Layer,
    apply_layers,
    collect,
    iter_blocks,
    make_tensor_flow,
    make_wave_flow,
)
from wdsproc.codecs.layers.quantizer import ResidualQuantizer
from wdsproc.codecs.layers.seanet import SeanetBuilder, SeanetShape
from wdsproc.codecs.layers.transformer import Block, Transformer, make_norm
from wdsproc.codecs.packed import PackedClips, join_tensors
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_pretrained
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash

# The fast engine implements only these values.
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "audio_channels": 1,
    "hidden_act": "gelu",
    "num_residual_layers": 1,
    "num_semantic_quantizers": 1,
    "pad_mode": "constant",
    "rope_type": "default",
    "use_causal_conv": True,
    "use_conv_shortcut": False,
    "use_streaming": False,
}
# These are all the keys that shape the encoder, with the values of the published model.
_DEFAULTS: dict[str, Any] = _FIXED | {
    "codebook_dim": 256,
    "codebook_size": 2048,
    "compress": 2,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "kernel_size": 7,
    "last_kernel_size": 3,
    "norm_eps": 1e-5,
    "num_attention_heads": 8,
    "num_filters": 64,
    "num_hidden_layers": 8,
    "num_quantizers": 32,
    "residual_kernel_size": 3,
    "rope_theta": 10000.0,
    "sampling_rate": 24000,
    "sliding_window": 250,
    "upsampling_ratios": [8, 6, 5, 4],
}
_UNUSED_TENSORS = r"decoder|upsample\.|quantizer\.\w+\.(output_proj|layers\.\d+\.codebook)\."
_DOWNSAMPLE_TAPS = 4
_DOWNSAMPLE_STRIDE = 2
MIN_CLUSTER_USAGE = 1e-5  # This keeps an entry that training never used from a division by zero.


def load(settings: CodecSettings) -> Codec:
    """Build Mimi for the chosen engine."""
    raw_config, path = WeightFiles(settings).get_config_and_tensor_file()
    require_model_type(settings, raw_config, "Mimi", "mimi")
    info = describe_mimi(path, raw_config, settings)
    if settings.engine == "fast":
        return build_with_hash(path, lambda: FastMimi(info, Checkpoint(path), choose_kernels(settings)))
    return build_with_hash(path, lambda: _build_reference(info, path, settings))


def describe_mimi(path: Path, raw_config: dict[str, Any], settings: CodecSettings) -> StreamInfo:
    """Check a config of Mimi for the chosen engine, and describe the stream that the model writes."""
    raw_config = _flatten_rope_settings(path, raw_config)
    # `is_causal` is only checked. It is no part of the config that joins the recipe.
    extract_config_for_engine(
        path, raw_config, {"is_causal": True}, fixed=["is_causal"], engine=settings.engine
    )
    config = extract_config_for_engine(path, raw_config, _DEFAULTS, fixed=_FIXED, engine=settings.engine)
    codebooks = settings.codebooks_within(config["num_quantizers"])

    frame_rate = config["sampling_rate"] / math.prod(config["upsampling_ratios"]) / _DOWNSAMPLE_STRIDE
    stated_frame_rate = raw_config.get("frame_rate") or raw_config.get("_frame_rate") or frame_rate
    if settings.engine == "fast" and stated_frame_rate != frame_rate:
        refuse(path, f"its config has frame_rate={stated_frame_rate}, not {frame_rate}")
    return StreamInfo(
        name="mimi",
        sample_rate=config["sampling_rate"],
        frame_rate=stated_frame_rate,
        codebook_size=config["codebook_size"],
        semantic_codebooks=config["num_semantic_quantizers"],
        settings={"codebooks": codebooks, "model": config},
    )


def _flatten_rope_settings(path: Path, raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with `rope_type` and `rope_theta` at its top level.

    Some versions of transformers nest them under another key, and some write `type` for `rope_type`.
    """
    rope = raw_config.get("rope_scaling") or raw_config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        refuse(path, f"its config has the rope_scaling or rope_parameters {rope!r}")
    flat_config = dict(raw_config)
    if "type" in rope:
        flat_config["rope_type"] = rope["type"]
    flat_config.update(rope)
    return flat_config


def _build_reference(info: StreamInfo, path: Path, settings: CodecSettings) -> Codec:
    """Wrap transformers' model, which takes `[batch, 1, samples]` and gives `[batch, codebooks, frames]`."""
    codebooks = info.settings["codebooks"]
    model = load_pretrained("MimiModel", path, settings)

    def encode(clip: Tensor) -> Tensor:
        return model.encode(clip[None, None], num_quantizers=codebooks).audio_codes[0]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[None]).audio_values[0, 0]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)


class FastMimi(FastCodec):
    """The fast engine's encoder for Mimi, and for Qwen3-TTS, which has the same layers."""

    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info = info
        self.kernels = kernels
        config = info.settings["model"]
        self.width = config["hidden_size"]

        # The publisher's modules after the front are an ELU, which the front applies, and a convolution.
        shape = SeanetShape.from_hub_config(config, pad_mode="zeros")
        seanet = SeanetBuilder(checkpoint, shape, kernels)
        self.front = seanet.build_front(last_activation="elu")
        last_conv = seanet.build_conv(
            shape.module_count + 1,
            in_channels=shape.width,
            out_channels=self.width,
            taps=config["last_kernel_size"],
        )
        self.front.append(last_conv)

        self.transformer = Transformer(
            blocks=[
                _build_block(checkpoint, index, config, kernels)
                for index in range(config["num_hidden_layers"])
            ],
            heads=config["num_attention_heads"],
            norm_first=True,
            kernels=kernels,
            window=config["sliding_window"],
            rope_theta=config["rope_theta"],
        )
        self.downsample = _build_downsample(checkpoint, self.width, kernels)
        self.quantizers = _build_quantizers(checkpoint, info.settings["codebooks"], config, kernels)
        checkpoint.finish(_UNUSED_TENSORS)

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[codebooks, frames]` each."""
        kernels = self.kernels
        front = apply_layers(make_wave_flow(clips, kernels), self.front, kernels)
        hidden = self.transformer(collect(front, self.width, kernels), front.lengths)  # [2 * frames, width]
        latent = apply_layers(make_tensor_flow(hidden, front.lengths), [self.downsample], kernels)
        codes = [self._quantize(block) for block in iter_blocks(latent, self.quantizer_rows(), kernels)]
        return PackedClips(join_tensors(codes, axis=1), latent.lengths, axis=1)

    def _quantize(self, block: Tensor) -> Tensor:
        """Quantize `[frames, width]` to `[codebooks, frames]`, with the semantic codebook first."""
        return torch.cat([quantize(block) for quantize in self.quantizers])


def _build_block(checkpoint: Checkpoint, index: int, config: dict[str, Any], kernels: Kernels) -> Block:
    """Build one layer of the transformer. Each layer scale is folded into the weight before it."""
    name = f"encoder_transformer.layers.{index}"
    width = config["hidden_size"]
    mlp_width = config["intermediate_size"]
    eps = config["norm_eps"]

    qkv = [checkpoint.take_weight(f"{name}.self_attn.{part}_proj", width, width) for part in "qkv"]
    attention_out = checkpoint.take_weight(f"{name}.self_attn.o_proj", width, width)
    attention_out = attention_out * checkpoint.take(f"{name}.self_attn_layer_scale.scale", width)[:, None]
    mlp_out = checkpoint.take_weight(f"{name}.mlp.fc2", width, mlp_width)
    mlp_out = mlp_out * checkpoint.take(f"{name}.mlp_layer_scale.scale", width)[:, None]
    return Block(
        attention_norm=make_norm(*checkpoint.take_affine(f"{name}.input_layernorm", width), eps, kernels),
        qkv=kernels.linear(torch.cat(qkv)),
        attention_out=kernels.linear(attention_out),
        mlp_norm=make_norm(*checkpoint.take_affine(f"{name}.post_attention_layernorm", width), eps, kernels),
        mlp_in=kernels.linear(checkpoint.take_weight(f"{name}.mlp.fc1", mlp_width, width), activation="gelu"),
        mlp_out=kernels.linear(mlp_out),
    )


def _build_downsample(checkpoint: Checkpoint, width: int, kernels: Kernels) -> Layer:
    """Build the convolution that halves the rate, from `[2 * frames, width]` to `[frames, width]`."""
    weight = checkpoint.take_weight("downsample.conv", width, width, _DOWNSAMPLE_TAPS)
    conv = kernels.conv(weight, bias=None, stride=_DOWNSAMPLE_STRIDE)
    return Layer(
        conv,
        in_channels=width,
        taps=_DOWNSAMPLE_TAPS,
        stride=_DOWNSAMPLE_STRIDE,
        group=conv.group,
        pad_mode="replicate",
    )


def _build_quantizers(
    checkpoint: Checkpoint, total_codebooks: int, config: dict[str, Any], kernels: Kernels
) -> list[ResidualQuantizer]:
    """Build the semantic quantizer, and the acoustic one unless only the first codebook is kept."""
    width = config["hidden_size"]
    codebook_dim = config["codebook_dim"]
    quantizers = []
    for kind, count in (("semantic", 1), ("acoustic", total_codebooks - 1)):
        name = f"quantizer.{kind}_residual_vector_quantizer"
        # The projection is taken even if no codebook uses it, as `finish` would refuse it otherwise.
        projection = None
        if codebook_dim != width:
            projection = checkpoint.take_weight(f"{name}.input_proj", codebook_dim, width, 1)[:, :, 0]
        codebooks = [
            _take_codebook(checkpoint, f"{name}.layers.{index}.codebook", config) for index in range(count)
        ]
        if codebooks:
            quantizers.append(ResidualQuantizer(codebooks, kernels, projection))
    return quantizers


def _take_codebook(checkpoint: Checkpoint, name: str, config: dict[str, Any]) -> Tensor:
    """Return a codebook, `[entries, codebook_dim]`. The file has each entry as a running sum and a count."""
    sums = checkpoint.take(f"{name}.embed_sum", config["codebook_size"], config["codebook_dim"])
    counts = checkpoint.take(f"{name}.cluster_usage", len(sums))
    return sums / counts.clamp(min=MIN_CLUSTER_USAGE)[:, None]
