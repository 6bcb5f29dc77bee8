"""The fast engine for EnCodec and its kin: SEANet, an LSTM and a residual quantizer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, config_of, plain_weight_norm, refuse
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.flows import PadMode, blocks, flow_of_waves, through
from wdsproc.codecs.layers.lstm import SkipLstm
from wdsproc.codecs.layers.quantizer import ResidualQuantizer
from wdsproc.codecs.layers.seanet import Seanet, SeanetShape, hub_seanet
from wdsproc.codecs.packed import PackedClips, join
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import read_tensors

_UNUSED = r"decoder\.|transform\.|quantizer\.layers\.\d+\.codebook\."
_FIXED: dict[str, Any] = {"audio_channels": 1, "norm_type": "weight_norm", "num_residual_layers": 1}
HUB_ENCODEC: dict[str, Any] = _FIXED | {
    "codebook_size": 1024,
    "compress": 2,
    "hidden_size": 128,
    "kernel_size": 7,
    "last_kernel_size": 7,
    "num_filters": 32,
    "num_lstm_layers": 2,
    "pad_mode": "reflect",
    "residual_kernel_size": 3,
    "sampling_rate": 24000,
    "upsampling_ratios": [8, 5, 4, 2],
    "use_causal_conv": True,
    "use_conv_shortcut": True,
}
"""What shapes the encoder in transformers' config, with the values of the 24 kHz model."""
_PAD_MODES: dict[str, PadMode] = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate"}


def hub_config(
    path: Path, given: dict[str, Any], defaults: dict[str, Any], settings: CodecSettings
) -> dict[str, Any]:
    config = config_of(path, given, defaults, _FIXED if settings.engine == "fast" else ())
    if settings.engine == "fast" and config["pad_mode"] not in _PAD_MODES:
        refuse(path, f"its config has pad_mode={config['pad_mode']!r}")
    return config


def hub_key(key: str) -> str:
    """The name that transformers gives to a tensor of the `encodec` package. Its own are unchanged."""
    key = re.sub(r"^(encoder|decoder)\.model\.", r"\1.layers.", plain_weight_norm(key))
    key = re.sub(r"\.(conv\.conv|convtr\.convtr)\.", ".conv.", key)
    return re.sub(r"^quantizer\.vq\.layers\.(\d+)\._codebook\.", r"quantizer.layers.\1.codebook.", key)


def read_with_hub_keys(path: Path) -> dict[str, Tensor]:
    return {hub_key(key): tensor for key, tensor in read_tensors(path).items()}


def read_for(model: torch.nn.Module, path: Path) -> dict[str, Tensor]:
    """A checkpoint in either layout, under the names that `model` uses."""
    names = {hub_key(key): key for key in model.state_dict()}
    return {names.get(key, key): tensor for key, tensor in read_with_hub_keys(path).items()}


class FastRecurrent(FastCodec):
    recurrent = True

    def __init__(
        self,
        info: StreamInfo,
        checkpoint: Checkpoint,
        shape: SeanetShape,
        kernels: Kernels,
        *,
        width: int,
        lstm_layers: int,
        directions: int = 1,
        last_taps: int = 7,
    ) -> None:
        self.info, self.kernels = info, kernels
        seanet = Seanet(checkpoint, shape, kernels)
        self.front = seanet.front("identity")
        name = f"encoder.layers.{shape.modules}.lstm"
        self.lstm = SkipLstm(checkpoint, name, shape.width, lstm_layers, directions, kernels)
        self.last = seanet.conv(shape.modules + 2, directions * shape.width, width, last_taps)
        self.entries = info.codebook_size or 0
        codebooks = [
            checkpoint.take(f"quantizer.layers.{n}.codebook.embed", self.entries, width)
            for n in range(info.settings["codebooks"])
        ]
        self.quantize = ResidualQuantizer(codebooks, kernels)
        checkpoint.finish(_UNUSED)

    @classmethod
    def from_hub(
        cls, info: StreamInfo, checkpoint: Checkpoint, config: dict[str, Any], kernels: Kernels
    ) -> "FastRecurrent":
        shape, last_taps = hub_seanet(config, _PAD_MODES[config["pad_mode"]]), config["last_kernel_size"]
        width, layers = config["hidden_size"], config["num_lstm_layers"]
        return cls(info, checkpoint, shape, kernels, width=width, lstm_layers=layers, last_taps=last_taps)

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels = self.kernels
        front = through(flow_of_waves(clips, kernels), self.front, kernels)
        frames = through(self.lstm(front), [self.last], kernels)
        codes = [self.quantize(block) for block in blocks(frames, kernels.tile_rows(self.entries), kernels)]
        return PackedClips(join(codes, 1), frames.lengths, 1)
