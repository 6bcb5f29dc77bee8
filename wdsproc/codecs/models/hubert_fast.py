"""The fast engine's HuBERT and wav2vec2, Base and Large, up to one layer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.kernels.base import Conv, Kernels
from wdsproc.codecs.layers.flows import Flow, Layer, clip_by_clip, collect, flow_of_waves, through
from wdsproc.codecs.layers.patches import PATCH_BLOCK, Patches
from wdsproc.codecs.layers.transformer import Block, Norm, Transformer, make_norm
from wdsproc.codecs.packed import PackedClips, join, lengths_of
from wdsproc.codecs.weights import read_tensors

_HEADS = r"lm_head|final_proj|label_embs\w*|quantizer|project(_q|_hid|or)|classifier|layer_weights|adapter"
_CONV_NORM_EPS = 1e-5


class FastHubert:
    def __init__(self, path: Path, config: dict[str, Any], layer: int, kernels: Kernels) -> None:
        self.config, self.kernels = config, kernels
        tensors = {re.sub(r"^(hubert|wav2vec2)\.", "", key): t for key, t in read_tensors(path).items()}
        checkpoint = Checkpoint(path, tensors)
        self.width, self.stable = config["hidden_size"], config["do_stable_layer_norm"]
        self._read_convolutions(checkpoint)
        taps, groups = config["num_conv_pos_embeddings"], config["num_conv_pos_embedding_groups"]
        name = "encoder.pos_conv_embed.conv"
        weight = checkpoint.weight(name, self.width, self.width // groups, taps, norm_axis=2)
        self.position = kernels.grouped_conv(weight, checkpoint.take(f"{name}.bias", self.width), groups)
        self.encoder_norm = self._norm(checkpoint, "encoder.layer_norm", self.width)
        blocks = [self._block(checkpoint, f"encoder.layers.{n}") for n in range(layer)]
        self.transformer = Transformer(blocks, config["num_attention_heads"], self.stable, kernels)
        later = "|".join(str(n) for n in range(layer, config["num_hidden_layers"])) or "none"
        checkpoint.finish(rf"masked_spec_embed|({_HEADS})\b|encoder\.layers\.({later})\.")

    def __call__(self, clips: Sequence[Tensor]) -> PackedClips:
        """`[samples]` to `[frames, width]`, some clips at a time so that memory stays bounded."""
        budget = 1024 * self.kernels.tile_rows(4 * self.width)
        parts: list[PackedClips] = []
        start = samples = 0
        for stop, length in enumerate(lengths_of(clips), 1):
            samples += length
            if samples >= budget or stop == len(clips):
                parts.append(self._encode(clips[start:stop]))
                start, samples = stop, 0
        return PackedClips(join([part.whole for part in parts]), [n for part in parts for n in part.lengths])

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels = self.kernels
        if not self.first:
            source = flow_of_waves(clips, kernels)
        else:
            source = (
                self._first_of_all(PackedClips.of(clips)) if kernels.on_gpu else self._first_of_each(clips)
            )
        front = through(source, self.layers, kernels)
        lengths = front.lengths
        x = collect(front, self.width, kernels)
        x += kernels.activate(self.position(PackedClips(x, lengths)), "gelu")
        return PackedClips(self.transformer(x if self.stable else self.encoder_norm(x), lengths), lengths)

    def _first_of_all(self, clips: PackedClips) -> Flow:
        """`_first_of_each` in a few calls, however many the clips."""
        weight, gain, shift = self.first
        waves = PackedClips(clips.whole.to(self.kernels.dtype), clips.lengths)
        patches = Patches(waves, self.config["conv_kernel"][0], self.config["conv_stride"][0])
        mean, covariance = patches.moments()
        scales = gain * ((weight @ covariance * weight).sum(2) + _CONV_NORM_EPS).rsqrt()
        affine = torch.stack([scales, shift - scales * (mean @ weight.T)]).float()

        def compute(first: int, stop: int) -> Tensor:
            blocks = slice(first // PATCH_BLOCK, stop // PATCH_BLOCK)
            return self.first_blockwise(patches.values[blocks], *affine[:, patches.clip_of_block[blocks]])

        tile_rows = -(-self.kernels.tile_rows(len(weight)) // PATCH_BLOCK) * PATCH_BLOCK
        return Flow(
            patches.counts.tolist(), compute, tile_rows, np.append(0, np.cumsum(patches.blocks)) * PATCH_BLOCK
        )

    def _first_of_each(self, clips: Sequence[Tensor]) -> Flow:
        """Base's first layer, whose group norm needs each channel's mean and variance over the clip.

        The layer is linear, so both follow from the small covariance of its input patches. Folding
        them into the clip's own weights spares a pass over the largest array of the model.
        """
        assert self.first
        weight, gain, shift = self.first
        taps, stride = self.config["conv_kernel"][0], self.config["conv_stride"][0]
        waves = [clip.to(self.kernels.dtype)[:, None] for clip in clips]
        convs: list[Conv] = []
        for wave in waves:
            patches = wave[:, 0].double().unfold(0, taps, stride)
            mean = patches.mean(0)
            centred = patches - mean
            variance = (weight @ (centred.T @ centred / len(centred)) * weight).sum(1)
            scaled = weight * (gain * (variance + _CONV_NORM_EPS).rsqrt())[:, None]
            bias = shift - scaled @ mean
            convs.append(self.kernels.conv(scaled.float()[:, None], bias.float(), stride, "gelu"))
        return clip_by_clip(
            [(len(wave) - taps) // stride + 1 for wave in waves],
            lambda clip, start, stop: convs[clip](waves[clip][start * stride : (stop - 1) * stride + taps]),
            self.kernels.tile_rows(len(weight)),
        )

    def _read_convolutions(self, checkpoint: Checkpoint) -> None:
        config, kernels, channels = self.config, self.kernels, 1
        if config["feat_extract_norm"] not in ("group", "layer"):
            refuse(checkpoint.path, f"its config has feat_extract_norm={config['feat_extract_norm']!r}")
        self.first: list[Tensor] = []
        self.layers: list[Layer] = []
        shapes = zip(config["conv_dim"], config["conv_kernel"], config["conv_stride"], strict=True)
        for number, (width, taps, stride) in enumerate(shapes):
            name = f"feature_extractor.conv_layers.{number}"
            weight = checkpoint.weight(f"{name}.conv", width, channels, taps)
            bias = checkpoint.take(f"{name}.conv.bias", width) if config["conv_bias"] else None
            if config["feat_extract_norm"] == "layer":
                conv = kernels.conv(weight, bias, stride)
                norm = make_norm(*checkpoint.affine(f"{name}.layer_norm", width), _CONV_NORM_EPS, kernels)
                self.layers.append(
                    Layer(conv, channels, taps, stride, conv.group, then=self._then_gelu(norm))
                )
            elif number == 0:  # the norm subtracts the mean, and any bias with it
                parts = (weight[:, 0], *checkpoint.affine(f"{name}.layer_norm", width))
                self.first = [part.to(kernels.device, torch.float64) for part in parts]
                self.first_blockwise = kernels.blockwise(weight[:, 0], "gelu")
            else:
                conv = kernels.conv(weight, bias, stride, "gelu")
                self.layers.append(Layer(conv, channels, taps, stride, conv.group))
            channels = width
        project = kernels.linear(*checkpoint.affine("feature_projection.projection", self.width, channels))
        if config["feat_proj_layer_norm"]:
            before = self._norm(checkpoint, "feature_projection.layer_norm", channels)
            self.layers.append(Layer(lambda x: project(before(x)), channels, 1))
        else:
            self.layers.append(Layer(project, channels, 1))

    def _then_gelu(self, norm: Norm) -> Norm:
        return lambda x: self.kernels.activate(norm(x), "gelu")

    def _norm(self, checkpoint: Checkpoint, name: str, width: int) -> Norm:
        return make_norm(*checkpoint.affine(name, width), self.config["layer_norm_eps"], self.kernels)

    def _block(self, checkpoint: Checkpoint, name: str) -> Block:
        width, inner, linear = self.width, self.config["intermediate_size"], self.kernels.linear
        qkv = [checkpoint.affine(f"{name}.attention.{part}_proj", width, width) for part in "qkv"]
        return Block(
            self._norm(checkpoint, f"{name}.layer_norm", width),
            linear(torch.cat([weight for weight, _ in qkv]), torch.cat([bias for _, bias in qkv])),
            linear(*checkpoint.affine(f"{name}.attention.out_proj", width, width)),
            self._norm(checkpoint, f"{name}.final_layer_norm", width),
            linear(*checkpoint.affine(f"{name}.feed_forward.intermediate_dense", inner, width), "gelu"),
            linear(*checkpoint.affine(f"{name}.feed_forward.output_dense", width, inner)),
        )
