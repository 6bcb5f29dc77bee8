"""The fast engine's S3Tokenizer. Its tensors have the names that the `s3tokenizer` package gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers import mel
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_tensor_flow
from wdsproc.codecs.layers.transformer import MLP_EXPANSION, Block, Norm, Transformer, make_norm
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.protocol import StreamInfo

HEAD_WIDTH = 64
PROJECTION = "quantizer._codebook.project_down"
_DIGITS = 8
_BASE = 3
CODEBOOK_SIZE = _BASE**_DIGITS
_STEM_TAPS = 3
_STEM_STRIDE = 2
SAMPLES_PER_FRAME = mel.HOP * _STEM_STRIDE**2
_MEMORY_TAPS = 31
_ROPE_THETA = 10000.0
_PACKAGE_NORM_EPS = 1e-5
_TANH_SCALE = 0.999


@dataclass(frozen=True)
class S3Weights:
    """What the fast engine needs from either publisher's file.

    Attributes:
        width: The width of the transformer.
        filters: The constants of the spectrogram.
        eps_by_norm: The epsilon of each norm, by its module's name. An ONNX file states them. Chatterbox's
            file does not, and gets the package's.
    """

    checkpoint: Checkpoint
    width: int
    filters: mel.MelFilters = field(default_factory=mel.make_mel_filters)
    eps_by_norm: Mapping[str, float] = field(default_factory=dict)


class FastS3(FastCodec):
    """The fast engine's encoder for v2 and v3."""

    def __init__(self, info: StreamInfo, weights: S3Weights, kernels: Kernels) -> None:
        self.info = info
        self.kernels = kernels
        self.width = weights.width
        checkpoint = weights.checkpoint
        if self.width % HEAD_WIDTH:
            refuse(checkpoint.path, f"its width of {self.width} is not made of heads of {HEAD_WIDTH}")

        self.log_mel = mel.LogMel(weights.filters, kernels)
        self.stem = [
            _build_stem_conv(weights, "encoder.conv1", in_channels=mel.MEL_BINS, kernels=kernels),
            _build_stem_conv(weights, "encoder.conv2", in_channels=self.width, kernels=kernels),
        ]
        self.transformer = Transformer(
            blocks=[_build_block(weights, index, kernels) for index in range(info.settings["layers"])],
            heads=self.width // HEAD_WIDTH,
            norm_first=True,
            kernels=kernels,
            rope_theta=_ROPE_THETA,
        )
        self.exact_kernels = kernels.with_fp32()
        self.project = self.exact_kernels.linear(*checkpoint.take_affine(PROJECTION, _DIGITS, self.width))
        self.place_values = self.exact_kernels.to_device(_BASE ** torch.arange(_DIGITS))
        checkpoint.finish(unused="$")  # This matches no key, as the model has nothing but its encoder.

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[1, frames]` each."""
        kernels = self.kernels
        log_mel = self.log_mel(clips)
        spectrogram = make_tensor_flow(log_mel.whole.to(kernels.dtype), log_mel.lengths)
        stem = apply_layers(spectrogram, self.stem, kernels)
        hidden = self.transformer(collect(stem, self.width, kernels), stem.lengths)  # [frames, width]
        return PackedClips(self._quantize(hidden)[None], stem.lengths, axis=1)

    def _quantize(self, hidden: Tensor) -> Tensor:
        """Round `[frames, width]` to 8 digits of 0, 1 or 2, lowest first, and return the `[frames]` codes."""
        with self.exact_kernels.active():
            projected = self.project(hidden.float())
        digits = (projected.tanh() * _TANH_SCALE).round() + 1
        return (digits * self.place_values).sum(1).to(torch.int16)


def _build_stem_conv(weights: S3Weights, name: str, in_channels: int, kernels: Kernels) -> Layer:
    """Build a convolution that halves the rate, and its GELU."""
    weight, bias = weights.checkpoint.take_affine(name, weights.width, in_channels, _STEM_TAPS)
    conv = kernels.conv(weight, bias, _STEM_STRIDE, "gelu")
    return Layer(
        conv,
        in_channels=in_channels,
        taps=_STEM_TAPS,
        stride=_STEM_STRIDE,
        group=conv.group,
        pad_mode="zeros",
        padding=(1, 1),
    )


def _build_block(weights: S3Weights, index: int, kernels: Kernels) -> Block:
    """Build one layer of the transformer."""
    name = f"encoder.blocks.{index}"
    checkpoint = weights.checkpoint
    width = weights.width
    mlp_width = MLP_EXPANSION * width

    def build_norm(module: str) -> Norm:
        eps = weights.eps_by_norm.get(module, _PACKAGE_NORM_EPS)
        return make_norm(*checkpoint.take_affine(module, width), eps, kernels)

    query_weight, query_bias = checkpoint.take_affine(f"{name}.attn.query", width, width)
    key_weight = checkpoint.take_weight(f"{name}.attn.key", width, width)
    value_weight, value_bias = checkpoint.take_affine(f"{name}.attn.value", width, width)
    qkv_weight = torch.cat([query_weight, key_weight, value_weight])
    qkv_bias = torch.cat([query_bias, torch.zeros_like(query_bias), value_bias])
    return Block(
        attention_norm=build_norm(f"{name}.attn_ln"),
        qkv=kernels.linear(qkv_weight, qkv_bias),
        attention_out=kernels.linear(*checkpoint.take_affine(f"{name}.attn.out", width, width)),
        mlp_norm=build_norm(f"{name}.mlp_ln"),
        mlp_in=kernels.linear(*checkpoint.take_affine(f"{name}.mlp.0", mlp_width, width), "gelu"),
        mlp_out=kernels.linear(*checkpoint.take_affine(f"{name}.mlp.2", width, mlp_width)),
        memory=_build_memory(checkpoint, f"{name}.attn.fsmn_block", width, kernels),
    )


def _build_memory(checkpoint: Checkpoint, name: str, width: int, kernels: Kernels) -> Layer:
    """Build the branch that gives the attention's values plus a depthwise convolution of them."""
    weight = checkpoint.take_weight(name, width, 1, _MEMORY_TAPS)
    weight[:, :, _MEMORY_TAPS // 2] += 1  # The centre tap adds the values themselves.
    conv = kernels.depthwise_conv(weight, bias=weight.new_zeros(width))
    return Layer(conv, in_channels=width, taps=_MEMORY_TAPS, pad_mode="zeros", causal=False)
