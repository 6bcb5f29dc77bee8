"""Qwen3-TTS's codes back to sound. Its package cannot be installed beside the transformers that we need."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from wdsproc.codecs.checkpoint import config_of
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.transformer import rotation, turning_rates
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
_CHUNK, _CONTEXT = 300, 25  # frames, as the publisher decodes


class QwenDecoder:
    """Convolutions are causal and work on `[channels, time]`; the transformer works on `[time, width]`."""

    def __init__(self, path: Path, given: dict[str, Any], device: str | None) -> None:
        self.path, self.kernels = path, Kernels(torch.device(device or "cpu"))
        self.config = config_of(path, given, _DEFAULTS, fixed=("hidden_act", "rope_scaling"))
        self.tensors = {
            key.removeprefix("decoder."): self.kernels.put(tensor)
            for key, tensor in read_tensors(path).items()
            if key.startswith("decoder.")
        }
        self.hop = math.prod(self.config["upsample_rates"] + self.config["upsampling_ratios"])

    def __call__(self, codes: Tensor) -> Tensor:
        pieces = []
        for start in range(0, codes.shape[1], _CHUNK):
            before = min(start, _CONTEXT)
            pieces.append(self._sound(codes[:, start - before : start + _CHUNK])[before * self.hop :])
        return torch.cat(pieces)

    def _sound(self, codes: Tensor) -> Tensor:
        x = self._entries("rvq_first", codes[:1])
        if len(codes) > 1:
            x = x + self._entries("rvq_rest", codes[1:])
        x = self._transformer(self._conv("pre_conv", x).T).T
        for stage, stride in enumerate(self.config["upsampling_ratios"]):
            x = self._convnext(f"upsample.{stage}.1", self._stretched(f"upsample.{stage}.0", x, stride))
        x, strides = self._conv("decoder.0", x), self.config["upsample_rates"]
        for stage, stride in enumerate(strides, 1):
            block = f"decoder.{stage}.block"
            x = self._stretched(f"{block}.1", self._snake(f"{block}.0", x), stride)
            for number, dilation in enumerate((1, 3, 9), 2):
                inner = self._conv(
                    f"{block}.{number}.conv1", self._snake(f"{block}.{number}.act1", x), dilation
                )
                x = x + self._conv(f"{block}.{number}.conv2", self._snake(f"{block}.{number}.act2", inner))
        x = self._snake(f"decoder.{len(strides) + 1}", x)
        return self._conv(f"decoder.{len(strides) + 2}", x)[0].clamp(-1, 1)

    def _get(self, key: str) -> Tensor:
        if key not in self.tensors:
            raise UsageError(f"{self.path} cannot decode: it lacks decoder.{key}")
        return self.tensors[key]

    def _affine(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._get(f"{name}.weight"), self.tensors.get(f"{name}.bias")

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self._affine(name))

    def _entries(self, part: str, codes: Tensor) -> Tensor:
        chosen = []
        for number, row in enumerate(codes):
            book = f"quantizer.{part}.vq.layers.{number}._codebook"
            counts = self._get(f"{book}.cluster_usage")[row, None].clamp(min=1e-5)
            chosen.append(self._get(f"{book}.embedding_sum")[row] / counts)
        return self._get(f"quantizer.{part}.output_proj.weight")[:, :, 0] @ torch.stack(chosen).sum(0).T

    def _conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        weight, bias = self._affine(f"{name}.conv")
        x = functional.pad(x, ((weight.shape[2] - 1) * dilation, 0))
        return functional.conv1d(x, weight, bias, dilation=dilation, groups=len(x) // weight.shape[1])

    def _stretched(self, name: str, x: Tensor, stride: int) -> Tensor:
        return functional.conv_transpose1d(x, *self._affine(f"{name}.conv"), stride)[:, : x.shape[1] * stride]

    def _snake(self, name: str, x: Tensor) -> Tensor:
        alpha, beta = (self._get(f"{name}.{part}").exp()[:, None] for part in ("alpha", "beta"))
        return x + (x * alpha).sin().square() / (beta + 1e-9)

    def _convnext(self, name: str, x: Tensor) -> Tensor:
        rows = self._conv(f"{name}.dwconv", x).T
        rows = functional.layer_norm(rows, [len(x)], *self._affine(f"{name}.norm"), 1e-6)
        rows = self._linear(f"{name}.pwconv2", functional.gelu(self._linear(f"{name}.pwconv1", rows)))
        return x + (self._get(f"{name}.gamma") * rows).T

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[1:], self._get(f"{name}.weight"), self.config["rms_norm_eps"])

    def _transformer(self, x: Tensor) -> Tensor:
        x = self._linear("pre_transformer.input_proj", x)
        for number in range(self.config["num_hidden_layers"]):
            name = f"pre_transformer.layers.{number}"
            seen = self._attention(f"{name}.self_attn", self._norm(f"{name}.input_layernorm", x))
            x = x + self._get(f"{name}.self_attn_layer_scale.scale") * seen
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{name}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            down = self._linear(f"{name}.mlp.down_proj", functional.silu(gate) * up)
            x = x + self._get(f"{name}.mlp_layer_scale.scale") * down
        return self._linear("pre_transformer.output_proj", self._norm("pre_transformer.norm", x))

    def _attention(self, name: str, x: Tensor) -> Tensor:
        config, kernels = self.config, self.kernels
        heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
        parts = [
            self._linear(f"{name}.{part}_proj", x)
            .unflatten(1, (count, -1))
            .repeat_interleave(heads // count, 1)
            for part, count in zip("qkv", (heads, shared, shared), strict=True)
        ]
        qkv, out = torch.stack(parts, 1), torch.empty_like(parts[0])
        kernels.rotate(qkv, *rotation([len(x)], turning_rates(qkv.shape[3], config["rope_theta"]), kernels))
        kernels.attention([len(x)], config["sliding_window"])(qkv, out)
        return self._linear(f"{name}.o_proj", out.flatten(1))
