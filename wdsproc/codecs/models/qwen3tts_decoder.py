"""Qwen3-TTS's decoder, which turns its codes back into sound.

It is written out here because the publisher's package cannot be installed beside the version of transformers
that wdsproc needs.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from wdsproc.codecs.configs import extract_config
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.transformer import compute_rope_frequencies, compute_rope_rotation
from wdsproc.codecs.models.mimi import MIN_CLUSTER_USAGE
from wdsproc.codecs.weights import read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
    "num_key_value_heads": 16,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "sliding_window": 72,
    "upsample_rates": [8, 5, 4, 3],
    "upsampling_ratios": [2, 2],
}
# The publisher decodes this many frames at a time, with this many earlier frames as their context.
_CHUNK_FRAMES = 300
_CONTEXT_FRAMES = 25
_DILATIONS = (1, 3, 9)
_SNAKE_EPS = 1e-9
_CONVNEXT_NORM_EPS = 1e-6


class QwenDecoder:
    """The decoder: codebooks, a transformer, ConvNeXt stages, and then stages with Snake as in DAC.

    Its convolutions are causal and work on `[channels, time]`. Its transformer works on `[time, width]`.
    Each method takes the `name` of its module in the checkpoint, without the leading `decoder.`.
    """

    def __init__(self, path: Path, raw_config: dict[str, Any], device: str | None) -> None:
        self.path = path
        self.kernels = Kernels(torch.device(device or "cpu"))
        self.config = extract_config(path, raw_config, _DEFAULTS, fixed=("hidden_act", "rope_scaling"))
        self.tensors = {
            key.removeprefix("decoder."): self.kernels.to_device(tensor)
            for key, tensor in read_tensors(path).items()
            if key.startswith("decoder.")
        }
        self.samples_per_frame = math.prod(self.config["upsample_rates"] + self.config["upsampling_ratios"])

    def __call__(self, codes: Tensor) -> Tensor:
        """Decode `[codebooks, frames]` to `[samples]`."""
        waves = []
        for start in range(0, codes.shape[1], _CHUNK_FRAMES):
            context_frames = min(start, _CONTEXT_FRAMES)
            wave = self._decode_chunk(codes[:, start - context_frames : start + _CHUNK_FRAMES])
            waves.append(wave[context_frames * self.samples_per_frame :])
        return torch.cat(waves)

    def _decode_chunk(self, codes: Tensor) -> Tensor:
        """Decode `[codebooks, frames]` to `[samples]` in one pass."""
        x = self._dequantize("rvq_first", codes[:1])
        if len(codes) > 1:
            x = x + self._dequantize("rvq_rest", codes[1:])
        x = self._apply_conv("pre_conv", x)
        x = self._apply_transformer(x.T).T

        for stage, stride in enumerate(self.config["upsampling_ratios"]):
            x = self._upsample(f"upsample.{stage}.0", x, stride)
            x = self._apply_convnext(f"upsample.{stage}.1", x)

        x = self._apply_conv("decoder.0", x)
        strides = self.config["upsample_rates"]
        for stage, stride in enumerate(strides, 1):
            block = f"decoder.{stage}.block"
            x = self._apply_snake(f"{block}.0", x)
            x = self._upsample(f"{block}.1", x, stride)
            for index, dilation in enumerate(_DILATIONS, 2):
                x = self._apply_residual_unit(f"{block}.{index}", x, dilation)

        x = self._apply_snake(f"decoder.{len(strides) + 1}", x)
        x = self._apply_conv(f"decoder.{len(strides) + 2}", x)  # [1, samples]
        return x[0].clamp(-1, 1)

    def _get_tensor(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise UsageError(f"{self.path} cannot decode: it lacks decoder.{key}")
        return self.tensors[key]

    def _get_affine(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Return a module's weight, and its bias if it has one."""
        return self._get_tensor(f"{name}.weight"), self.tensors.get(f"{name}.bias")

    def _dequantize(self, name: str, codes: Tensor) -> Tensor:
        """Map `[codebooks, frames]` to `[channels, frames]`: the sum of each frame's entries, projected."""
        entries = []
        for index, codebook_codes in enumerate(codes):
            # The file holds each entry as a running sum and a count.
            codebook = f"quantizer.{name}.vq.layers.{index}._codebook"
            counts = self._get_tensor(f"{codebook}.cluster_usage")[codebook_codes, None]
            sums = self._get_tensor(f"{codebook}.embedding_sum")[codebook_codes]
            entries.append(sums / counts.clamp(min=MIN_CLUSTER_USAGE))
        projection = self._get_tensor(f"quantizer.{name}.output_proj.weight")[:, :, 0]
        return projection @ torch.stack(entries).sum(0).T

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        """Map `[time, in_channels]` to `[time, out_channels]`."""
        weight, bias = self._get_affine(name)
        return functional.linear(x, weight, bias)

    def _apply_conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        """Map `[in_channels, time]` to `[out_channels, time]`, with zeros before the start as padding."""
        weight, bias = self._get_affine(f"{name}.conv")
        _, channels_per_group, taps = weight.shape
        x = functional.pad(x, ((taps - 1) * dilation, 0))
        return functional.conv1d(x, weight, bias, dilation=dilation, groups=len(x) // channels_per_group)

    def _upsample(self, name: str, x: Tensor, stride: int) -> Tensor:
        """Map `[in_channels, time]` to `[out_channels, time * stride]` with a transposed convolution."""
        weight, bias = self._get_affine(f"{name}.conv")
        length = x.shape[1] * stride
        return functional.conv_transpose1d(x, weight, bias, stride)[:, :length]

    def _apply_snake(self, name: str, x: Tensor) -> Tensor:
        """Apply `x + sin(alpha * x)² / beta` to `[channels, time]`. The file holds logarithms of both."""
        alpha = self._get_tensor(f"{name}.alpha").exp()[:, None]
        beta = self._get_tensor(f"{name}.beta").exp()[:, None]
        return x + (x * alpha).sin().square() / (beta + _SNAKE_EPS)

    def _apply_residual_unit(self, name: str, x: Tensor, dilation: int) -> Tensor:
        """Map `[channels, time]` to the same shape."""
        branch = self._apply_snake(f"{name}.act1", x)
        branch = self._apply_conv(f"{name}.conv1", branch, dilation)
        branch = self._apply_snake(f"{name}.act2", branch)
        branch = self._apply_conv(f"{name}.conv2", branch)
        return x + branch

    def _apply_convnext(self, name: str, x: Tensor) -> Tensor:
        """Map `[channels, time]` to the same shape."""
        branch = self._apply_conv(f"{name}.dwconv", x).T  # [time, channels]
        weight, bias = self._get_affine(f"{name}.norm")
        branch = functional.layer_norm(branch, [len(x)], weight=weight, bias=bias, eps=_CONVNEXT_NORM_EPS)
        branch = functional.gelu(self._apply_linear(f"{name}.pwconv1", branch))
        branch = self._apply_linear(f"{name}.pwconv2", branch)
        return x + (self._get_tensor(f"{name}.gamma") * branch).T

    def _apply_rms_norm(self, name: str, x: Tensor) -> Tensor:
        """Normalize each row of `[time, width]`."""
        weight = self._get_tensor(f"{name}.weight")
        return functional.rms_norm(x, x.shape[1:], weight, self.config["rms_norm_eps"])

    def _apply_transformer(self, x: Tensor) -> Tensor:
        """Map `[time, channels]` to the same shape."""
        x = self._apply_linear("pre_transformer.input_proj", x)  # [time, width]
        for index in range(self.config["num_hidden_layers"]):
            name = f"pre_transformer.layers.{index}"
            normed = self._apply_rms_norm(f"{name}.input_layernorm", x)
            attended = self._apply_attention(f"{name}.self_attn", normed)
            x = x + self._get_tensor(f"{name}.self_attn_layer_scale.scale") * attended

            normed = self._apply_rms_norm(f"{name}.post_attention_layernorm", x)
            gate = self._apply_linear(f"{name}.mlp.gate_proj", normed)
            up = self._apply_linear(f"{name}.mlp.up_proj", normed)
            down = self._apply_linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)
            x = x + self._get_tensor(f"{name}.mlp_layer_scale.scale") * down
        x = self._apply_rms_norm("pre_transformer.norm", x)
        return self._apply_linear("pre_transformer.output_proj", x)

    def _apply_attention(self, name: str, x: Tensor) -> Tensor:
        """Map `[time, width]` to the same shape, with rotary positions and a sliding window."""
        heads = self.config["num_attention_heads"]
        key_value_heads = self.config["num_key_value_heads"]
        projections = []
        for part, part_heads in (("q", heads), ("k", key_value_heads), ("v", key_value_heads)):
            by_head = self._apply_linear(f"{name}.{part}_proj", x).unflatten(1, (part_heads, -1))
            # Several heads of queries may share one head of keys and values.
            projections.append(by_head.repeat_interleave(heads // part_heads, 1))
        qkv = torch.stack(projections, 1)  # [time, 3, heads, head_width]
        attended = torch.empty_like(projections[0])

        lengths = [len(x)]
        frequencies = compute_rope_frequencies(qkv.shape[3], self.config["rope_theta"])
        cos, sin = compute_rope_rotation(lengths, frequencies, self.kernels)
        self.kernels.rotate(qkv, cos, sin)
        attend = self.kernels.attention(lengths, self.config["sliding_window"])
        attend(qkv, attended)
        return self._apply_linear(f"{name}.o_proj", attended.flatten(1))
