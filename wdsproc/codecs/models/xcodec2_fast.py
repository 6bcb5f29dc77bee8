"""The fast engine's encoder for X-Codec2 and NeuCodec, which differ only in how they pad the filterbanks.

    clip > filterbanks > conformer > adapter ─┐
    clip > acoustic encoder ──────────────────┴> two linear layers > scalar quantizer

Nothing but linear maps lies between the two branches' last convolutions and the quantizer's few inputs. So
those maps are folded into the convolutions, and the branches' outputs are simply added.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.devices import upload
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.clipwise import pad_clips
from wdsproc.codecs.layers.conformer import Conformer
from wdsproc.codecs.layers.filterbanks import HOP_SAMPLES, Filterbanks
from wdsproc.codecs.layers.flows import Layer, apply_layers, collect, make_tensor_flow, make_wave_flow
from wdsproc.codecs.layers.scalar_quantizer import ScalarQuantizer
from wdsproc.codecs.layers.smooth_snakenet import SmoothSnakenet, project
from wdsproc.codecs.packed import PackedClips, cut_into_blocks, lengths_of
from wdsproc.codecs.protocol import StreamInfo

SAMPLES_PER_FRAME = 2 * HOP_SAMPLES  # A frame is a pair of filterbanks.
_ADAPTER_TAPS = 3
_UNUSED = r"acoustic_decoder\.|quantizer\.project_out\.|semantic_encoder\.masked_spec_embed$"


class FastXcodec(FastCodec):
    """The whole encoder.

    Attributes:
        filterbank_margin: The filterbanks see so many more zeros on either side of a clip.
        decoded_rate: The sample rate of the sound that the reference engine makes of the codes.
    """

    def __init__(
        self,
        info: StreamInfo,
        checkpoint: Checkpoint,
        *,
        semantic_config: Mapping[str, Any],
        filterbank_margin: int,
        decoded_rate: int,
        kernels: Kernels,
    ) -> None:
        self.info = info
        self.kernels = kernels
        self.filterbank_margin = filterbank_margin
        self.decoded_rate = decoded_rate
        config = info.settings["model"]
        self.digits = len(config["quantization_levels"])
        self.filterbanks = Filterbanks(kernels)

        widths = [semantic_config["hidden_size"], config["hidden_size"]]
        mix_weight, mix_bias = checkpoint.take_affine("fc_encoder", sum(widths), sum(widths))
        to_digits, digit_bias = checkpoint.take_affine("quantizer.project_in", self.digits, sum(widths))
        from_semantic, from_acoustic = project(mix_weight, to_digits).split(widths, 1)
        bias = project(mix_bias, to_digits) + digit_bias

        self.adapter = _Adapter(checkpoint, from_semantic, bias, kernels)
        self.acoustic_encoder = SmoothSnakenet(
            checkpoint,
            "acoustic_encoder.",
            channels=config["encoder_hidden_size"],
            strides=config["downsampling_ratios"],
            projection=from_acoustic,
            kernels=kernels,
        )
        # The conformer comes last, so that it is not yet in memory while the convolutions are rearranged.
        self.conformer = Conformer(checkpoint, "semantic_encoder.", semantic_config, kernels)
        self.quantize = ScalarQuantizer(config["quantization_levels"], kernels.device)
        checkpoint.finish(_UNUSED)

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[1, frames]` each."""
        kernels = self.kernels
        # Upstream fills a clip up to whole frames with at least one zero, so a whole frame may be added.
        fill = SAMPLES_PER_FRAME - np.array(lengths_of(clips)) % SAMPLES_PER_FRAME
        margin = np.full_like(fill, self.filterbank_margin)
        features = self.filterbanks(pad_clips(clips, before=margin, after=fill + margin, kernels=kernels))
        semantic = self.adapter(self.conformer(features))  # `[frames, digits]`

        waves = pad_clips(clips, before=np.zeros_like(fill), after=fill, kernels=kernels)
        flow = self.acoustic_encoder(make_wave_flow(waves, kernels))
        acoustic = PackedClips(collect(flow, self.digits, kernels), flow.lengths)
        # Without a margin the filterbanks are a frame short, and the last acoustic frame is then left out.
        clip_of_frame, frame_in_clip = cut_into_blocks(np.array(features.lengths), 1)
        kept_rows = upload(acoustic.starts[clip_of_frame] + frame_in_clip, kernels.device)

        codes = self.quantize(semantic + acoustic.whole.index_select(0, kept_rows))
        return PackedClips(codes[None], features.lengths, axis=1)


class _Adapter:
    """The four convolutions after the conformer, and then `projection`, `[digits, width]`, and `bias`."""

    def __init__(self, checkpoint: Checkpoint, projection: Tensor, bias: Tensor, kernels: Kernels) -> None:
        self.kernels = kernels
        self.digits, self.width = projection.shape
        shape = (self.width, self.width, _ADAPTER_TAPS)
        self.first = self._build_layer(checkpoint.take_weight("semantic_adapter.conv1", *shape), None)
        self.second = self._build_layer(*checkpoint.take_affine("semantic_adapter.conv2", *shape))
        self.third = self._build_layer(*checkpoint.take_affine("semantic_adapter.conv3", *shape))
        last_weight = checkpoint.take_weight("semantic_adapter.conv4", *shape)
        self.last = self._build_layer(project(last_weight, projection), bias)

    def __call__(self, hidden: PackedClips) -> Tensor:
        """Map clips of `[frames, width]` to `[frames, digits]`, end to end."""

        def convolve(layer: Layer, x: Tensor, width: int) -> Tensor:
            flow = apply_layers(make_tensor_flow(x, hidden.lengths), [layer], self.kernels)
            return collect(flow, width, self.kernels)

        x = convolve(self.first, hidden.whole, self.width).relu_()
        inner = convolve(self.second, x, self.width).relu_()
        x += convolve(self.third, inner, self.width)
        return convolve(self.last, x, self.digits)

    def _build_layer(self, weight: Tensor, bias: Tensor | None) -> Layer:
        conv = self.kernels.conv(weight, bias)
        return Layer(conv, self.width, taps=_ADAPTER_TAPS, group=conv.group, pad_mode="zeros", causal=False)
