"""The conformer of w2v-BERT 2.0, over clips that are packed end to end.

Each block adds four things to its input in turn, and ends with a norm: half of an MLP, attention, a gated
causal convolution, and half of another MLP. Attention sees the whole clip. It knows positions only by the
distance from a query to a key, up to a limit on either side.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import glu, silu

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.configs import extract_config
from wdsproc.codecs.kernels.base import Kernels, RelativeAttention
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_tensor_flow
from wdsproc.codecs.layers.transformer import Norm, make_norm
from wdsproc.codecs.packed import PackedClips, ceil_div

_SIZES: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "conv_depthwise_kernel_size": 31,
    "left_max_position_embeddings": 64,
    "right_max_position_embeddings": 8,
    "layer_norm_eps": 1e-5,
}
_FIXED: dict[str, Any] = {
    "model_type": "wav2vec2-bert",
    "feature_projection_input_dim": 160,
    "position_embeddings_type": "relative_key",
    "add_adapter": False,
    "use_intermediate_ffn_before_adapter": False,
    "is_causal": False,
}


def extract_conformer_config(path: Path, raw_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that `Conformer` takes, or refuse the model in `path` if it is of another kind."""
    if raw_config.get("hidden_act", "swish") not in ("swish", "silu"):  # These are one function.
        refuse(path, f"its config has hidden_act={raw_config['hidden_act']!r}")
    return extract_config(path, raw_config, _SIZES | _FIXED, fixed=_FIXED)


class Conformer:
    """The `Wav2Vec2BertModel` under `prefix`, which maps `[frames, 160]` to `[frames, width]`."""

    def __init__(
        self, checkpoint: Checkpoint, prefix: str, config: Mapping[str, Any], kernels: Kernels
    ) -> None:
        self.kernels = kernels
        self.width = config["hidden_size"]
        self.max_left = config["left_max_position_embeddings"]

        name = f"{prefix}feature_projection"
        bins = config["feature_projection_input_dim"]
        gain, shift = checkpoint.take_affine(f"{name}.layer_norm", bins)
        self.norm = make_norm(gain, shift, config["layer_norm_eps"], kernels)
        self.project = kernels.linear(*checkpoint.take_affine(f"{name}.projection", self.width, bins))
        self.blocks = [
            _Block(checkpoint, f"{prefix}encoder.layers.{index}", config, kernels)
            for index in range(config["num_hidden_layers"])
        ]

    def __call__(self, features: PackedClips) -> PackedClips:
        attend = self.kernels.relative_attention(features.lengths, self.max_left)
        x = self.project(self.norm(features.whole))
        for block in self.blocks:
            x = block(x, features.lengths, attend)
        return PackedClips(x, features.lengths)


class _Block:
    """One block. Attention and the convolution take all rows at once, and the rest takes a tile at a time."""

    def __init__(
        self, checkpoint: Checkpoint, name: str, config: Mapping[str, Any], kernels: Kernels
    ) -> None:
        self.kernels = kernels
        self.heads = config["num_attention_heads"]
        self.mlp_width = config["intermediate_size"]
        width = config["hidden_size"]
        head_width = width // self.heads

        def build_norm(module: str) -> Norm:
            gain, shift = checkpoint.take_affine(f"{name}.{module}", width)
            return make_norm(gain, shift, config["layer_norm_eps"], kernels)

        def build_half_mlp(module: str) -> Callable[[Tensor], Tensor]:
            norm = build_norm(f"{module}_layer_norm")
            weight, bias = checkpoint.take_affine(
                f"{name}.{module}.intermediate_dense", self.mlp_width, width
            )
            widen = kernels.linear(weight, bias)
            weight, bias = checkpoint.take_affine(f"{name}.{module}.output_dense", width, self.mlp_width)
            narrow = kernels.linear(weight.mul_(0.5), bias.mul_(0.5))
            return lambda x: narrow(silu(widen(norm(x)), inplace=True), add=x)

        self.add_first_mlp = build_half_mlp("ffn1")

        self.attention_norm = build_norm("self_attn_layer_norm")
        qkv = [checkpoint.take_affine(f"{name}.self_attn.linear_{part}", width, width) for part in "qkv"]
        self.qkv = kernels.linear(
            torch.cat([weight for weight, _ in qkv]), torch.cat([bias for _, bias in qkv])
        )
        distances = config["left_max_position_embeddings"] + 1 + config["right_max_position_embeddings"]
        embeddings = checkpoint.take(f"{name}.self_attn.distance_embedding.weight", distances, head_width)
        self.score_distances = kernels.linear(embeddings * head_width**-0.5)
        self.attention_out = kernels.linear(
            *checkpoint.take_affine(f"{name}.self_attn.linear_out", width, width)
        )

        module = f"{name}.conv_module"
        taps = config["conv_depthwise_kernel_size"]
        self.gate_norm = build_norm("conv_module.layer_norm")
        self.gate = kernels.conv(
            checkpoint.take_weight(f"{module}.pointwise_conv1", 2 * width, width, 1), None
        )
        weight = checkpoint.take_weight(f"{module}.depthwise_conv", width, 1, taps)
        depthwise = kernels.depthwise_conv(weight, weight.new_zeros(width))
        self.depthwise = Layer(depthwise, in_channels=width, taps=taps, pad_mode="zeros", causal=True)
        self.depthwise_norm = build_norm("conv_module.depthwise_layer_norm")
        self.conv_out = kernels.conv(
            checkpoint.take_weight(f"{module}.pointwise_conv2", width, width, 1), None
        )

        self.add_second_mlp = build_half_mlp("ffn2")
        self.final_norm = build_norm("final_layer_norm")

    def __call__(self, x: Tensor, lengths: Sequence[int], attend: RelativeAttention) -> Tensor:
        """Map `[rows, width]`, which holds clips of these lengths, to the same shape. `x` may be changed."""
        x = self._map_tiles(self.add_first_mlp, x, out=x)
        x = self._map_tiles(self.attention_out, self._attend(x, attend), x, out=x)
        gated = self._map_tiles(lambda tile: glu(self.gate(self.gate_norm(tile))), x)
        flow = apply_layers(make_tensor_flow(gated, lengths), [self.depthwise], self.kernels)
        return self._map_tiles(self._finish, collect(flow, x.shape[1], self.kernels), x, out=x)

    def _attend(self, x: Tensor, attend: RelativeAttention) -> Tensor:
        """Return what attention makes of `[rows, width]`, before its last linear layer."""
        qkv = self._map_tiles(lambda tile: self.qkv(self.attention_norm(tile)), x)
        qkv = qkv.unflatten(1, (3, self.heads, -1))
        # A query meets each distance's embedding once, whereas upstream copies an embedding for every key.
        distance_scores = self._map_tiles(self._score_distances, qkv[:, 0])
        attended = x.new_empty(qkv[:, 0].shape)
        attend(qkv, distance_scores, attended)
        return attended.flatten(1)

    def _score_distances(self, queries: Tensor) -> Tensor:
        """Map `[rows, heads, head_width]` to `[rows, heads, distances]`."""
        return self.score_distances(queries.flatten(0, 1)).unflatten(0, (-1, self.heads))

    def _finish(self, convolved: Tensor, x: Tensor) -> Tensor:
        """Apply all that follows the depthwise convolution of `x`. All tensors are `[rows, width]`."""
        x = self.conv_out(silu(self.depthwise_norm(convolved), inplace=True), add=x)
        return self.final_norm(self.add_second_mlp(x))

    def _map_tiles(
        self, function: Callable[..., Tensor], *inputs: Tensor, out: Tensor | None = None
    ) -> Tensor:
        """Apply a function of single rows to `[rows, ...]` inputs, in tiles of nearly equal size.

        The results of several tiles are gathered in `out`, if that is given. It may be one of the inputs.
        """
        rows = len(inputs[0])
        tile_count = ceil_div(rows, self.kernels.tile_rows(self.mlp_width))
        if tile_count == 1:
            return function(*inputs).contiguous()
        for index in range(tile_count):
            tile = slice(rows * index // tile_count, rows * (index + 1) // tile_count)
            values = function(*(x[tile] for x in inputs))
            if out is None:
                out = values.new_empty(rows, *values.shape[1:])
            out[tile] = values
        assert out is not None
        return out
