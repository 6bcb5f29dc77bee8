"""The fast engine's HuBERT and wav2vec2, Base and Large, up to one layer of the transformer.

The model is a stack of unpadded convolutions, a projection, a positional convolution, and a transformer.
Large has a layer norm after each convolution of the stack, and Base has one group norm, after the first.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, make_number_pattern, refuse
from wdsproc.codecs.kernels.base import Conv, Kernels
from wdsproc.codecs.layers.flows import Flow, Layer, apply_layers, collect, make_per_clip_flow, make_wave_flow
from wdsproc.codecs.layers.patches import PATCHES_PER_BLOCK, Patches
from wdsproc.codecs.layers.transformer import MLP_EXPANSION, Block, Norm, Transformer, make_norm
from wdsproc.codecs.packed import PackedClips, join_tensors, lengths_of, round_up
from wdsproc.codecs.weights import read_tensors

# These modules serve pretraining or a downstream task, and play no part in the features.
_TASK_HEADS = (
    r"lm_head|final_proj|label_embs\w*|quantizer|project(_q|_hid|or)|classifier|layer_weights|adapter"
)
_CONV_NORM_EPS = 1e-5
_BATCH_SAMPLES_PER_TILE_ROW = 1024  # At 320 samples a frame, a batch fills about 3 tiles of the transformer.


def read_hubert_checkpoint(path: Path) -> Checkpoint:
    """Read the tensors, without the prefix that they have in a checkpoint with a task head."""
    tensors = {re.sub(r"^(hubert|wav2vec2)\.", "", key): tensor for key, tensor in read_tensors(path).items()}
    return Checkpoint(path, tensors)


class FastHubert:
    """A model that maps clips to the features of the transformer's layer `layer`, counted from 1.

    With `averages_layers`, the features are the mean of the transformer's input and of all outputs up to
    that layer.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: dict[str, Any],
        layer: int,
        kernels: Kernels,
        averages_layers: bool = False,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.width = config["hidden_size"]
        self.norm_first = config["do_stable_layer_norm"]
        self.averages_layers = averages_layers

        self.group_norm_conv, self.layers = self._build_convolutions(checkpoint)
        self.layers.append(self._build_projection(checkpoint))

        name = "encoder.pos_conv_embed.conv"
        taps = config["num_conv_pos_embeddings"]
        groups = config["num_conv_pos_embedding_groups"]
        weight = checkpoint.take_weight(name, self.width, self.width // groups, taps, norm_axis=2)
        bias = checkpoint.take(f"{name}.bias", self.width)
        self.positional_conv = kernels.grouped_conv(weight, bias, groups)

        self.encoder_norm = self._build_norm(checkpoint, "encoder.layer_norm", self.width)
        self.transformer = Transformer(
            blocks=[self._build_block(checkpoint, f"encoder.layers.{index}") for index in range(layer)],
            heads=config["num_attention_heads"],
            norm_first=self.norm_first,
            kernels=kernels,
        )
        unused_layers = make_number_pattern(range(layer, config["num_hidden_layers"]))
        checkpoint.finish(rf"masked_spec_embed|({_TASK_HEADS})\b|encoder\.layers\.({unused_layers})\.")

    def __call__(self, clips: Sequence[Tensor]) -> PackedClips:
        """Map clips of `[samples]` to `[frames, width]` each, in batches so that memory stays bounded."""
        full_batch_samples = _BATCH_SAMPLES_PER_TILE_ROW * self.kernels.tile_rows(MLP_EXPANSION * self.width)
        results: list[PackedClips] = []
        start = 0
        batch_samples = 0
        for stop, length in enumerate(lengths_of(clips), 1):
            batch_samples += length
            if batch_samples >= full_batch_samples or stop == len(clips):
                results.append(self._encode_batch(clips[start:stop]))
                start = stop
                batch_samples = 0
        frame_counts = [frames for result in results for frames in result.lengths]
        return PackedClips(join_tensors([result.whole for result in results]), frame_counts)

    def _encode_batch(self, clips: Sequence[Tensor]) -> PackedClips:
        """Map clips of `[samples]` to `[frames, width]` each, all at once."""
        kernels = self.kernels
        if self.group_norm_conv is None:
            source = make_wave_flow(clips, kernels)
        else:
            source = self.group_norm_conv(clips)
        front = apply_layers(source, self.layers, kernels)
        lengths = front.lengths
        x = collect(front, self.width, kernels)  # [frames, width]
        x += kernels.activate(self.positional_conv(PackedClips(x, lengths)), "gelu")
        # With `norm_first` this norm follows the last layer, and fairseq leaves it out of the features.
        if not self.norm_first:
            x = self.encoder_norm(x)
        if not self.averages_layers:
            return PackedClips(self.transformer(x, lengths), lengths)
        total = x.to(torch.float32, copy=True)
        for output in self.transformer.iter_outputs(x, lengths):
            total += output
        mean = total / (len(self.transformer.blocks) + 1)
        return PackedClips(mean.to(kernels.dtype), lengths)

    def _build_convolutions(self, checkpoint: Checkpoint) -> tuple["_GroupNormConv | None", list[Layer]]:
        """Return the first convolution if it has a group norm, and all other convolutions as layers."""
        config = self.config
        kernels = self.kernels
        norm_kind = config["feat_extract_norm"]
        if norm_kind not in ("group", "layer"):
            refuse(checkpoint.path, f"its config has feat_extract_norm={norm_kind!r}")

        group_norm_conv = None
        layers = []
        in_channels = 1
        shapes = zip(config["conv_dim"], config["conv_kernel"], config["conv_stride"], strict=True)
        for index, (out_channels, taps, stride) in enumerate(shapes):
            name = f"feature_extractor.conv_layers.{index}"
            weight = checkpoint.take_weight(f"{name}.conv", out_channels, in_channels, taps)
            bias = None
            if config["conv_bias"]:
                bias = checkpoint.take(f"{name}.conv.bias", out_channels)

            if norm_kind == "layer":
                conv = kernels.conv(weight, bias, stride)
                then = self._build_norm_and_gelu(checkpoint, f"{name}.layer_norm", out_channels)
                layers.append(Layer(conv, in_channels, taps=taps, stride=stride, group=conv.group, then=then))
            elif index == 0:  # The group norm subtracts the mean, and any bias with it.
                gain, shift = checkpoint.take_affine(f"{name}.layer_norm", out_channels)
                group_norm_conv = _GroupNormConv(weight[:, 0], gain, shift, stride=stride, kernels=kernels)
            else:
                conv = kernels.conv(weight, bias, stride, "gelu")
                layers.append(Layer(conv, in_channels, taps=taps, stride=stride, group=conv.group))
            in_channels = out_channels
        return group_norm_conv, layers

    def _build_norm_and_gelu(self, checkpoint: Checkpoint, name: str, channels: int) -> Norm:
        """Build what follows each convolution in Large, on `[rows, channels]`."""
        norm = make_norm(*checkpoint.take_affine(name, channels), _CONV_NORM_EPS, self.kernels)
        return lambda x: self.kernels.activate(norm(x), "gelu")

    def _build_projection(self, checkpoint: Checkpoint) -> Layer:
        """Build the layer that maps the last convolution's `[frames, channels]` to `[frames, width]`."""
        channels = self.config["conv_dim"][-1]
        weight, bias = checkpoint.take_affine("feature_projection.projection", self.width, channels)
        project = self.kernels.linear(weight, bias)
        if not self.config["feat_proj_layer_norm"]:
            return Layer(project, in_channels=channels, taps=1)
        norm = self._build_norm(checkpoint, "feature_projection.layer_norm", channels)
        return Layer(lambda x: project(norm(x)), in_channels=channels, taps=1)

    def _build_norm(self, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        return make_norm(*checkpoint.take_affine(name, width), self.config["layer_norm_eps"], self.kernels)

    def _build_block(self, checkpoint: Checkpoint, name: str) -> Block:
        """Build one layer of the transformer."""
        width = self.width
        mlp_width = self.config["intermediate_size"]
        mlp = f"{name}.feed_forward"
        linear = self.kernels.linear
        qkv = [checkpoint.take_affine(f"{name}.attention.{part}_proj", width, width) for part in "qkv"]
        qkv_weight = torch.cat([weight for weight, _ in qkv])
        qkv_bias = torch.cat([bias for _, bias in qkv])
        return Block(
            attention_norm=self._build_norm(checkpoint, f"{name}.layer_norm", width),
            qkv=linear(qkv_weight, qkv_bias),
            attention_out=linear(*checkpoint.take_affine(f"{name}.attention.out_proj", width, width)),
            mlp_norm=self._build_norm(checkpoint, f"{name}.final_layer_norm", width),
            mlp_in=linear(*checkpoint.take_affine(f"{mlp}.intermediate_dense", mlp_width, width), "gelu"),
            mlp_out=linear(*checkpoint.take_affine(f"{mlp}.output_dense", width, mlp_width)),
        )


class _GroupNormConv:
    """Base's first convolution, with its group norm and its GELU.

    The norm needs each channel's mean and variance over the whole clip. The convolution is linear, so both
    follow from the mean and the small covariance of its input patches. Folding them into the clip's own
    weights spares a pass over the largest array of the model.

    Attributes:
        weight: `[channels, taps]`, the convolution's weight in float64.
        gain: `[channels]`, the norm's weight in float64.
        shift: `[channels]`, the norm's bias in float64.
    """

    def __init__(self, weight: Tensor, gain: Tensor, shift: Tensor, *, stride: int, kernels: Kernels) -> None:
        self.kernels = kernels
        self.channels, self.taps = weight.shape
        self.stride = stride
        self.weight = weight.to(kernels.device, torch.float64)
        self.gain = gain.to(kernels.device, torch.float64)
        self.shift = shift.to(kernels.device, torch.float64)
        self.run_blockwise = kernels.blockwise_linear(weight, "gelu")

    def __call__(self, clips: Sequence[Tensor]) -> Flow:
        """Map clips of `[samples]` to a flow of `[rows, channels]`."""
        if self.kernels.on_gpu:
            return self._apply_to_all(PackedClips.of(clips))
        return self._apply_to_each(clips)

    def _apply_to_each(self, clips: Sequence[Tensor]) -> Flow:
        """Give each clip of `[samples]` a convolution of its own, which suits a CPU."""
        waves = [clip.to(self.kernels.dtype)[:, None] for clip in clips]
        convs = [self._fold_norm(wave) for wave in waves]

        def compute(clip: int, first: int, stop: int) -> Tensor:
            samples = waves[clip][first * self.stride : (stop - 1) * self.stride + self.taps]
            return convs[clip](samples)

        lengths = [(len(wave) - self.taps) // self.stride + 1 for wave in waves]
        return make_per_clip_flow(lengths, compute, self.kernels.tile_rows(self.channels))

    def _fold_norm(self, wave: Tensor) -> Conv:
        """Return the convolution with the norm for one clip, `[samples, 1]`, folded into it."""
        patches = wave[:, 0].double().unfold(0, self.taps, self.stride)  # [rows, taps]
        mean = patches.mean(0)
        centred = patches - mean
        covariance = centred.T @ centred / len(centred)  # [taps, taps]
        variance = (self.weight @ covariance * self.weight).sum(1)  # [channels]
        scale = self.gain * (variance + _CONV_NORM_EPS).rsqrt()
        weight = self.weight * scale[:, None]
        bias = self.shift - weight @ mean
        return self.kernels.conv(weight.float()[:, None], bias.float(), self.stride, "gelu")

    def _apply_to_all(self, clips: PackedClips) -> Flow:
        """Do the work of `_apply_to_each` in a few calls, however many the clips, which suits a GPU."""
        waves = PackedClips(clips.whole.to(self.kernels.dtype), clips.lengths)
        patches = Patches(waves, self.taps, self.stride)
        mean, covariance = patches.compute_moments()
        variance = (self.weight @ covariance * self.weight).sum(2)  # [clips, channels]
        scales = self.gain * (variance + _CONV_NORM_EPS).rsqrt()
        biases = self.shift - scales * (mean @ self.weight.T)
        scales_and_biases = torch.stack([scales, biases]).float()  # [2, clips, channels]

        def compute(first: int, stop: int) -> Tensor:
            blocks = slice(first // PATCHES_PER_BLOCK, stop // PATCHES_PER_BLOCK)
            block_scales, block_biases = scales_and_biases[:, patches.clip_of_block[blocks]]
            return self.run_blockwise(patches.values[blocks], block_scales, block_biases)

        return Flow(
            lengths=patches.patch_counts.tolist(),
            compute=compute,
            tile_rows=round_up(self.kernels.tile_rows(self.channels), PATCHES_PER_BLOCK),
            starts=np.append(0, np.cumsum(patches.block_counts)) * PATCHES_PER_BLOCK,
        )
