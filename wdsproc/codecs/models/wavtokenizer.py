"""WavTokenizer: EnCodec's encoder, not causal, with one large codebook."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, require_model_type
from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.recurrent import HUB_ENCODEC, FastRecurrent, hub_config
from wdsproc.codecs.reference import ReferenceCodec, from_pretrained
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_config, read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = HUB_ENCODEC | {
    "codebook_size": 4096,
    "hidden_size": 512,
    "upsampling_ratios": [6, 5, 5, 4],
    "use_causal_conv": False,
}
_CLASSES = {"wavtokenizer": "WavTokenizerModel", "wavtokenizer_encoder": "WavTokenizerEncoderModel"}
_PEAK_DB = -3.0


def load(settings: CodecSettings) -> Codec:
    if Path(settings.weights or "").suffix == ".ckpt":
        raise UsageError(
            f"{settings.weights} is a Lightning checkpoint, which wdsproc does not open: "
            "pass the model as transformers' WavTokenizerModel saves it"
        )
    files = WeightFiles(settings)
    given, path = files.hub_layout()
    require_model_type(settings, given, "WavTokenizer", *_CLASSES)
    config = hub_config(path, given, _DEFAULTS, settings)
    info = StreamInfo(
        "wavtokenizer",
        config["sampling_rate"],
        config["sampling_rate"] / math.prod(config["upsampling_ratios"]),
        codebook_size=config["codebook_size"],
        settings={"codebooks": 1, "peak_db": _peak_db(settings, files), "model": config},
    )
    if settings.engine == "fast":
        tensors = {_as_in_encodec(key): tensor for key, tensor in read_tensors(path).items()}
        checkpoint = Checkpoint(path, tensors)
        return hashed(
            path, lambda: FastWavTokenizer.from_hub(info, checkpoint, config, choose_kernels(settings))
        )
    return hashed(path, lambda: _reference(info, _CLASSES[given["model_type"]], path, settings))


def _as_in_encodec(key: str) -> str:
    key = re.sub(r"^(backbone|head)\.", r"decoder.\1.", key.removeprefix("encoder_model."))
    return re.sub(r"^quantizer\.codebook\.", "quantizer.layers.0.codebook.", key)


def _peak_db(settings: CodecSettings, files: WeightFiles) -> float | None:
    """The peak to which each clip is scaled, if any. The checkpoint's feature extractor sets the default."""
    found = files.find("preprocessor_config.json")
    own = read_config(found) if found else {}
    wanted = own.get("normalize_audio", False) if settings.normalize is None else settings.normalize
    if not isinstance(peak := own.get("target_peak_dB_FS", _PEAK_DB), (int, float)):
        raise UsageError(f"{found} has target_peak_dB_FS={peak!r}, which is not a number")
    return float(peak) if wanted else None


def _at_peak(clips: Sequence[Tensor], decibels: float | None) -> Sequence[Tensor]:
    if decibels is None:
        return clips
    packed = PackedClips.of(clips)
    lengths = upload(np.array(packed.lengths), packed.whole.device)
    peaks = torch.segment_reduce(packed.whole.abs(), "max", lengths=lengths, unsafe=True)
    gains = (10 ** (decibels / 20) / peaks.double().clamp(min=1e-10)).float()
    return PackedClips(
        packed.whole * gains.repeat_interleave(lengths, output_size=len(packed.whole)), packed.lengths
    )


class FastWavTokenizer(FastRecurrent):
    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        return super()._encode(_at_peak(clips, self.info.settings["peak_db"]))


def _reference(info: StreamInfo, class_name: str, path: Path, settings: CodecSettings) -> Codec:
    model, decibels = from_pretrained(class_name, path, settings), info.settings["peak_db"]

    def encode(clip: Tensor) -> Tensor:
        if decibels is not None:
            clip = clip * (10 ** (decibels / 20) / max(float(clip.abs().max()), 1e-10))
        return model.encode(clip[None, None]).audio_codes[0]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[None]).audio_values[0, 0]

    return ReferenceCodec(info, settings, encode, decode if hasattr(model, "backbone") else None)
