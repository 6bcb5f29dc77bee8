"""The fast engine's Higgs Audio v2 tokenizer. `higgs.py` has a diagram of the model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, make_number_pattern, respell_weight_norm
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.clipwise import pad_clips, spread_clip_maxima, subsample_clips
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_tensor_flow, make_wave_flow
from wdsproc.codecs.layers.quantizer import Level, ProjectedQuantizer, build_nearest_search
from wdsproc.codecs.models.dac import build_dac_encoder, make_descript_checkpoint
from wdsproc.codecs.models.hubert import count_receptive_field
from wdsproc.codecs.models.hubert_fast import FastHubert
from wdsproc.codecs.packed import PackedClips, ceil_div, join_tensors, lengths_of
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.resample import resampled_length
from wdsproc.codecs.weights import read_tensors

_PEAK_EPS = 1e-7  # OmniVoice adds this to a clip's peak, so that silence stays silent.
_HUBERT_PADDING = 160  # HuBERT gets this many zeros on either side of a clip.
_HUBERT_PREFIX = "semantic_model."
_SEMANTIC_TAPS = 3
_UNUSED_TENSORS = (
    r"acoustic_decoder\.|decoder_semantic\.|fc[12]\."
    r"|quantizer\.quantizers\.\d+\.codebook\.(inited|cluster_size|embed_avg)$"
)


def scale_to_peak(samples: Tensor, own_peak: Tensor, peak: float) -> Tensor:
    """Scale `[samples]`, whose largest magnitude is `own_peak`, with OmniVoice's order of operations."""
    return samples / (own_peak + _PEAK_EPS) * peak


class Framing:
    """The number of frames that each branch makes of a clip.

    The semantic branch decides how many frames a clip has. Where the acoustic branch would make another
    number, the publisher gives it half a frame of zeros on either side of the clip.

    Attributes:
        hop: The samples of one frame.
        step: One frame stands for this many of HuBERT's.
        min_samples: HuBERT makes no frame of a shorter clip.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.rate = config["sample_rate"]
        self.hubert_rate = config["semantic_sample_rate"]
        self.strides = config["acoustic"]["downsampling_ratios"]
        self.hop = math.prod(self.strides)
        self.step = max(int(self.hop / (self.rate / self.hubert_rate) / config["downsample_factor"]), 1)

        semantic = config["semantic"]
        self._hubert_hop = math.prod(semantic["conv_stride"])
        receptive_field = count_receptive_field(semantic["conv_kernel"], semantic["conv_stride"])
        self._first_frame_samples = receptive_field - 2 * _HUBERT_PADDING  # These are at HuBERT's rate.
        self.min_samples = max((self._first_frame_samples - 1) * self.rate // self.hubert_rate + 1, 1)

    def count_acoustic_padding(self, lengths: np.ndarray) -> np.ndarray:
        """Return the `[clips]` zeros on either side of clips with these `[clips]` lengths."""
        is_short = self._count_acoustic_frames(lengths) != self._count_semantic_frames(lengths)
        return is_short * (self.hop // 2)

    def branches_agree(self) -> bool:
        """Tell whether both branches make the same number of frames of every clip."""
        if self.hop * self.hubert_rate != self.step * self._hubert_hop * self.rate:
            return False
        lengths = self.min_samples + np.arange(self.hop)  # Longer clips repeat the pattern of these.
        padded_lengths = lengths + 2 * self.count_acoustic_padding(lengths)
        return np.array_equal(
            self._count_acoustic_frames(padded_lengths), self._count_semantic_frames(lengths)
        )

    def _count_acoustic_frames(self, lengths: np.ndarray) -> np.ndarray:
        for stride in self.strides:
            lengths = (lengths + 2 * _count_stride_padding(stride)) // stride - 1
        return lengths

    def _count_semantic_frames(self, lengths: np.ndarray) -> np.ndarray:
        resampled = np.array([resampled_length(n, self.rate, self.hubert_rate) for n in lengths.tolist()])
        hubert_frames = (resampled - self._first_frame_samples) // self._hubert_hop + 1
        return ceil_div(hubert_frames, self.step)


def _count_stride_padding(stride: int) -> int:
    """Return the rows of zeros on either side of DAC's strided convolution, which has `2 * stride` taps."""
    return ceil_div(stride, 2)


class FastHiggs(FastCodec):
    """The fast engine's encoder. The checkpoint at `path` has `available_codebooks` codebooks."""

    def __init__(self, info: StreamInfo, path: Path, available_codebooks: int, kernels: Kernels) -> None:
        self.info = info
        self.kernels = kernels
        config = info.settings["model"]
        self.framing = Framing(config)
        self.acoustic_width = config["acoustic"]["hidden_size"]
        self.semantic_width = config["semantic"]["hidden_size"]
        width = self.acoustic_width + self.semantic_width

        checkpoint, hubert_checkpoint = _read_checkpoints(path, stage_count=len(self.framing.strides))
        self.acoustic_layers = _build_acoustic_layers(checkpoint, config["acoustic"], kernels)
        self.hubert = FastHubert(
            hubert_checkpoint,
            config["semantic"],
            layer=config["semantic"]["num_hidden_layers"],
            kernels=kernels,
            averages_layers=True,
        )
        self.semantic_layers = _build_semantic_layers(checkpoint, config, kernels)
        self.mix = kernels.linear(*checkpoint.take_affine("fc", width, width))

        codebooks = info.settings["codebooks"]
        exact_kernels = kernels.with_fp32()
        levels = [_build_level(checkpoint, index, width, config, exact_kernels) for index in range(codebooks)]
        self.quantize = ProjectedQuantizer(levels, exact_kernels)
        unused_codebooks = make_number_pattern(range(codebooks, available_codebooks))
        checkpoint.finish(rf"{_UNUSED_TENSORS}|quantizer\.quantizers\.({unused_codebooks})\.")

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[codebooks, frames]` each."""
        clips = self._prepare(clips)
        semantic = self._run_semantic_branch(clips)
        joined = torch.cat([self._run_acoustic_branch(clips), semantic.whole], 1)  # [frames, width]
        codes = [torch.stack(self.quantize(self.mix(block))) for block in joined.split(self.quantizer_rows())]
        return PackedClips(join_tensors(codes, axis=1), semantic.lengths, axis=1)

    def _prepare(self, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        """Scale clips of `[samples]`, and fill their last frames, as far as the settings ask for that."""
        peak = self.info.settings["peak"]
        if peak is not None:
            packed = PackedClips.of(clips)
            own_peaks = spread_clip_maxima(packed.whole.abs(), packed.lengths)
            clips = PackedClips(scale_to_peak(packed.whole, own_peaks, peak), packed.lengths)
        if self.info.settings["whole_frames"]:
            missing = -np.array(lengths_of(clips)) % self.framing.hop
            clips = pad_clips(clips, before=np.zeros_like(missing), after=missing, kernels=self.kernels)
        return clips

    def _run_acoustic_branch(self, clips: Sequence[Tensor]) -> Tensor:
        """Map clips of `[samples]` to `[frames, acoustic_width]`, with the clips end to end."""
        kernels = self.kernels
        padding = self.framing.count_acoustic_padding(np.array(lengths_of(clips)))
        waves = make_wave_flow(pad_clips(clips, before=padding, after=padding, kernels=kernels), kernels)
        return collect(apply_layers(waves, self.acoustic_layers, kernels), self.acoustic_width, kernels)

    def _run_semantic_branch(self, clips: Sequence[Tensor]) -> PackedClips:
        """Map clips of `[samples]` to `[frames, semantic_width]` each."""
        kernels = self.kernels
        resampled = kernels.resample(clips, [self.framing.rate] * len(clips), self.framing.hubert_rate)
        padding = np.full(len(clips), _HUBERT_PADDING)
        features = self.hubert(pad_clips(resampled, before=padding, after=padding, kernels=kernels))
        features = subsample_clips(features, self.framing.step)
        flow = apply_layers(make_tensor_flow(features.whole, features.lengths), self.semantic_layers, kernels)
        return PackedClips(collect(flow, self.semantic_width, kernels), flow.lengths)


def _read_checkpoints(path: Path, stage_count: int) -> tuple[Checkpoint, Checkpoint]:
    """Return the tensors other than HuBERT's, and HuBERT's, under the names that their builders use."""
    own_tensors = {}
    hubert_tensors = {}
    stored_names = {}
    for key, tensor in read_tensors(path).items():
        if key.startswith(_HUBERT_PREFIX):
            hubert_key = respell_weight_norm(key.removeprefix(_HUBERT_PREFIX))
            hubert_tensors[hubert_key] = tensor
            module = hubert_key.rpartition(".")[0]
            stored_names[module] = _HUBERT_PREFIX + module
        else:
            own_tensors[key] = tensor
    checkpoint = make_descript_checkpoint(path, own_tensors, stage_count, encoder_name="acoustic_encoder")
    return checkpoint, Checkpoint(path, hubert_tensors, stored_names)


def _build_acoustic_layers(checkpoint: Checkpoint, config: dict[str, Any], kernels: Kernels) -> list[Layer]:
    """Build DAC's encoder for clips that need not be whole frames, and whose last rows it may drop."""
    layers = build_dac_encoder(
        checkpoint,
        kernels,
        channels=config["encoder_hidden_size"],
        strides=config["downsampling_ratios"],
        out_channels=config["hidden_size"],
    )
    for index, layer in enumerate(layers):
        if layer.stride > 1:
            padding = _count_stride_padding(layer.stride)
            layers[index] = replace(layer, padding=(padding, padding))
    return layers


def _build_semantic_layers(checkpoint: Checkpoint, config: dict[str, Any], kernels: Kernels) -> list[Layer]:
    """Build the convolutions after HuBERT, each of which keeps the shape `[frames, width]`."""
    width = config["semantic"]["hidden_size"]
    shape = (width, width, _SEMANTIC_TAPS)

    def build_conv(weight: Tensor, bias: Tensor | None) -> Layer:
        conv = kernels.conv(weight, bias)
        return Layer(conv, width, taps=_SEMANTIC_TAPS, group=conv.group, pad_mode="zeros", causal=False)

    layers = [build_conv(checkpoint.take_weight("encoder_semantic.conv", *shape), bias=None)]
    for block in range(len(config["strides"])):
        name = f"encoder_semantic.conv_blocks.{block}"
        for unit in range(len(config["block_dilations"])):
            layers.append(_build_residual_unit(checkpoint, f"{name}.res_units.{unit}", width, kernels))
        layers.append(build_conv(*checkpoint.take_affine(f"{name}.conv", *shape)))
    return layers


def _build_residual_unit(checkpoint: Checkpoint, name: str, width: int, kernels: Kernels) -> Layer:
    """Build `x + mix(elu(wide(elu(x))))`. ELU(0) is 0, so the padding may come before the first ELU."""
    wide_weight = checkpoint.take_weight(f"{name}.conv1", width, width, _SEMANTIC_TAPS)
    wide = kernels.conv(wide_weight, bias=None, activation="elu")
    mix = kernels.conv(checkpoint.take_weight(f"{name}.conv2", width, width, 1), bias=None)

    def run(x: Tensor) -> Tensor:
        return mix(wide(kernels.activate(x, "elu")), add=x[1:-1])

    return Layer(run, width, taps=_SEMANTIC_TAPS, group=wide.group, pad_mode="zeros", causal=False)


def _build_level(
    checkpoint: Checkpoint, index: int, width: int, config: dict[str, Any], kernels: Kernels
) -> Level:
    """Build one codebook, with its projections from `[frames, width]` and back."""
    name = f"quantizer.quantizers.{index}"
    codebook_dim = config["codebook_dim"]
    codebook = checkpoint.take(f"{name}.codebook.embed", config["codebook_size"], codebook_dim)
    out_weight, out_bias = checkpoint.take_affine(f"{name}.project_out", width, codebook_dim)
    return Level(
        stride=1,
        project=kernels.linear(*checkpoint.take_affine(f"{name}.project_in", codebook_dim, width)),
        find_nearest=build_nearest_search(codebook, kernels),
        codebook=kernels.to_device(codebook),
        subtract=kernels.linear(-out_weight, -out_bias),
    )
