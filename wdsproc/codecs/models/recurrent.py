"""What EnCodec, SpeechTokenizer and WavTokenizer share: a SEANet, an LSTM and a residual quantizer.

EnCodec's tensors have one set of keys in transformers and another in the `encodec` package, whose keys
SpeechTokenizer has too. The fast engine reads the keys of transformers, here called the Hub's keys.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse, respell_weight_norm
from wdsproc.codecs.configs import extract_config
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.layers.flows import PadMode, apply_layers, iter_blocks, make_wave_flow
from wdsproc.codecs.layers.lstm import SkipLstm
from wdsproc.codecs.layers.quantizer import ResidualQuantizer
from wdsproc.codecs.layers.seanet import SeanetBuilder, SeanetShape
from wdsproc.codecs.packed import PackedClips, join_tensors
from wdsproc.codecs.protocol import StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import read_tensors

_FIXED: dict[str, Any] = {"audio_channels": 1, "norm_type": "weight_norm", "num_residual_layers": 1}
ENCODEC_24KHZ: dict[str, Any] = _FIXED | {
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
"""The keys of transformers' config that shape the encoder, with the values of the 24 kHz model."""
_PAD_MODES: dict[str, PadMode] = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate"}
_UNUSED_TENSORS = r"decoder\.|transform\.|quantizer\.layers\.\d+\.codebook\."


def extract_encodec_config(
    path: Path, raw_config: dict[str, Any], defaults: dict[str, Any], settings: CodecSettings
) -> dict[str, Any]:
    """Return the keys of `defaults` from a config like EnCodec's, if the chosen engine can follow them."""
    if settings.engine != "fast":
        return extract_config(path, raw_config, defaults)
    config = extract_config(path, raw_config, defaults, fixed=_FIXED)
    if config["pad_mode"] not in _PAD_MODES:
        refuse(path, f"its config has pad_mode={config['pad_mode']!r}")
    return config


def to_hub_key(key: str) -> str:
    """Translate a key of the `encodec` package to the Hub's key. A key of the Hub is not translated."""
    key = respell_weight_norm(key)
    key = re.sub(r"^(encoder|decoder)\.model\.", r"\1.layers.", key)
    key = re.sub(r"\.(conv\.conv|convtr\.convtr)\.", ".conv.", key)
    return re.sub(r"^quantizer\.vq\.layers\.(\d+)\._codebook\.", r"quantizer.layers.\1.codebook.", key)


def read_with_hub_keys(path: Path) -> dict[str, Tensor]:
    """Read a checkpoint with either set of keys, and return its tensors under the Hub's keys."""
    return {to_hub_key(key): tensor for key, tensor in read_tensors(path).items()}


def read_with_model_keys(model: torch.nn.Module, path: Path) -> dict[str, Tensor]:
    """Read a checkpoint with either set of keys, and return its tensors under the keys that `model` uses."""
    model_keys = {to_hub_key(key): key for key in model.state_dict()}
    return {model_keys.get(key, key): tensor for key, tensor in read_with_hub_keys(path).items()}


class FastRecurrent(FastCodec):
    """The fast engine's encoder for EnCodec and its kin.

    `width` is that of a codebook's entries. The LSTM has 1 or 2 `directions`, and the convolution between
    it and the quantizer has `last_taps` taps.
    """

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
        self.info = info
        self.kernels = kernels

        # The publisher's modules after the front are the LSTM, an ELU and the last convolution.
        seanet = SeanetBuilder(checkpoint, shape, kernels)
        self.front = seanet.build_front(last_activation="identity")
        self.lstm = SkipLstm(
            checkpoint,
            f"encoder.layers.{shape.module_count}.lstm",
            width=shape.width,
            depth=lstm_layers,
            directions=directions,
            kernels=kernels,
        )
        self.last_conv = seanet.build_conv(
            shape.module_count + 2, in_channels=directions * shape.width, out_channels=width, taps=last_taps
        )

        codebooks = [
            checkpoint.take(f"quantizer.layers.{index}.codebook.embed", info.codebook_size or 0, width)
            for index in range(info.settings["codebooks"])
        ]
        self.quantize = ResidualQuantizer(codebooks, kernels)
        checkpoint.finish(_UNUSED_TENSORS)

    @classmethod
    def from_hub_config(
        cls, info: StreamInfo, checkpoint: Checkpoint, config: dict[str, Any], kernels: Kernels
    ) -> "FastRecurrent":
        """Build the encoder that a config from `extract_encodec_config` describes."""
        shape = SeanetShape.from_hub_config(config, pad_mode=_PAD_MODES[config["pad_mode"]])
        return cls(
            info,
            checkpoint,
            shape,
            kernels,
            width=config["hidden_size"],
            lstm_layers=config["num_lstm_layers"],
            last_taps=config["last_kernel_size"],
        )

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[codebooks, frames]` each."""
        kernels = self.kernels
        front = apply_layers(make_wave_flow(clips, kernels), self.front, kernels)  # [frames, shape.width]
        latent = apply_layers(self.lstm(front), [self.last_conv], kernels)  # [frames, width]
        codes = [self.quantize(block) for block in iter_blocks(latent, self.quantizer_rows(), kernels)]
        return PackedClips(join_tensors(codes, axis=1), latent.lengths, axis=1)
