"""Kyutai's Mimi: a causal SEANet, a windowed transformer, one more halving, and a split quantizer."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, engine_config, refuse, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import Layer, blocks, collect, flow_of, flow_of_waves, through
from wdsproc.codecs.layers.quantizer import ResidualQuantizer
from wdsproc.codecs.layers.seanet import Seanet, hub_seanet
from wdsproc.codecs.layers.transformer import Block, Transformer, make_norm
from wdsproc.codecs.packed import PackedClips, join
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, from_pretrained
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed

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
_UNUSED = r"decoder|upsample\.|quantizer\.\w+\.(output_proj|layers\.\d+\.codebook)\."


def load(settings: CodecSettings) -> Codec:
    given, path = WeightFiles(settings).hub_layout()
    require_model_type(settings, given, "Mimi", "mimi")
    info = describe_mimi(path, given, settings)
    if settings.engine == "fast":
        return hashed(path, lambda: FastMimi(info, Checkpoint(path), choose_kernels(settings)))
    return hashed(path, lambda: _reference(info, path, settings))


def describe_mimi(path: Path, given: dict[str, Any], settings: CodecSettings) -> StreamInfo:
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        refuse(path, f"its config has the rope_scaling or rope_parameters {rope!r}")
    given = given | ({"rope_type": rope["type"]} if "type" in rope else {}) | rope
    engine_config(path, given, {"is_causal": True}, ["is_causal"], settings.engine)
    config = engine_config(path, given, _DEFAULTS, _FIXED, settings.engine)
    codebooks = settings.codebooks_within(config["num_quantizers"])
    frame_rate = config["sampling_rate"] / math.prod(config["upsampling_ratios"]) / 2
    stated_rate = given.get("frame_rate") or given.get("_frame_rate") or frame_rate
    if settings.engine == "fast" and stated_rate != frame_rate:
        refuse(path, f"its config has frame_rate={stated_rate}, not {frame_rate}")
    return StreamInfo(
        "mimi",
        config["sampling_rate"],
        stated_rate,
        codebook_size=config["codebook_size"],
        semantic_codebooks=config["num_semantic_quantizers"],
        settings={"codebooks": codebooks, "model": config},
    )


def _reference(info: StreamInfo, path: Path, settings: CodecSettings) -> Codec:
    codebooks = info.settings["codebooks"]
    model = from_pretrained("MimiModel", path, settings)
    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(clip[None, None], num_quantizers=codebooks).audio_codes[0],
        lambda codes: model.decode(codes[None]).audio_values[0, 0],
    )


class FastMimi(FastCodec):
    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels = info, kernels
        config, codebooks = info.settings["model"], info.settings["codebooks"]
        width = self.width = config["hidden_size"]
        shape = hub_seanet(config, "zeros")
        seanet = Seanet(checkpoint, shape, kernels)
        self.front = [
            *seanet.front("elu"),
            seanet.conv(shape.modules + 1, shape.width, width, config["last_kernel_size"]),
        ]
        self.transformer = Transformer(
            [_block(checkpoint, n, config, kernels) for n in range(config["num_hidden_layers"])],
            config["num_attention_heads"],
            norm_first=True,
            kernels=kernels,
            window=config["sliding_window"],
            rope_theta=config["rope_theta"],
        )
        halve = kernels.conv(checkpoint.weight("downsample.conv", width, width, 4), None, 2)
        self.downsample = Layer(halve, width, 4, 2, halve.group, "replicate")
        self.quantizers = []
        for kind, wanted in (("semantic", 1), ("acoustic", codebooks - 1)):
            name = f"quantizer.{kind}_residual_vector_quantizer"
            narrow, project = config["codebook_dim"], None
            if narrow != width:
                project = checkpoint.weight(f"{name}.input_proj", narrow, width, 1)[:, :, 0]
            entries = [_codebook(checkpoint, f"{name}.layers.{n}.codebook", config) for n in range(wanted)]
            if entries:
                self.quantizers.append(ResidualQuantizer(entries, kernels, project))
        checkpoint.finish(_UNUSED)

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels = self.kernels
        front = through(flow_of_waves(clips, kernels), self.front, kernels)
        latent = self.transformer(collect(front, self.width, kernels), front.lengths)
        frames = through(flow_of(latent, front.lengths), [self.downsample], kernels)
        codes = [
            torch.cat([quantize(block) for quantize in self.quantizers])
            for block in blocks(frames, kernels.tile_rows(self.info.codebook_size or 1), kernels)
        ]
        return PackedClips(join(codes, 1), frames.lengths, 1)


def _block(checkpoint: Checkpoint, number: int, config: dict[str, Any], kernels: Kernels) -> Block:
    name, width = f"encoder_transformer.layers.{number}", config["hidden_size"]
    inner, eps = config["intermediate_size"], config["norm_eps"]
    q, k, v, out = (checkpoint.weight(f"{name}.self_attn.{part}_proj", width, width) for part in "qkvo")
    # Each layer scale is folded into the product before it.
    out = out * checkpoint.take(f"{name}.self_attn_layer_scale.scale", width)[:, None]
    down = checkpoint.weight(f"{name}.mlp.fc2", width, inner)
    down = down * checkpoint.take(f"{name}.mlp_layer_scale.scale", width)[:, None]
    return Block(
        make_norm(*checkpoint.affine(f"{name}.input_layernorm", width), eps, kernels),
        kernels.linear(torch.cat([q, k, v])),
        kernels.linear(out),
        make_norm(*checkpoint.affine(f"{name}.post_attention_layernorm", width), eps, kernels),
        kernels.linear(checkpoint.weight(f"{name}.mlp.fc1", inner, width), None, "gelu"),
        kernels.linear(down),
    )


def _codebook(checkpoint: Checkpoint, name: str, config: dict[str, Any]) -> Tensor:
    """The file holds running sums and counts, not the entries themselves."""
    sums = checkpoint.take(f"{name}.embed_sum", config["codebook_size"], config["codebook_dim"])
    return sums / checkpoint.take(f"{name}.cluster_usage", len(sums)).clamp(min=1e-5)[:, None]
