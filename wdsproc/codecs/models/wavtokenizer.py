"""WavTokenizer: EnCodec's encoder, but not causal, and with one large codebook."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.configs import require_model_type
from wdsproc.codecs.devices import upload
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.models.recurrent import ENCODEC_24KHZ, FastRecurrent, extract_encodec_config
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_pretrained
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config, read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = ENCODEC_24KHZ | {
    "codebook_size": 4096,
    "hidden_size": 512,
    "upsampling_ratios": [6, 5, 5, 4],
    "use_causal_conv": False,
}
_CLASS_BY_MODEL_TYPE = {
    "wavtokenizer": "WavTokenizerModel",
    "wavtokenizer_encoder": "WavTokenizerEncoderModel",
}
_DEFAULT_PEAK_DB = -3.0
_MIN_PEAK = 1e-10  # This keeps a silent clip from a division by zero.


def load(settings: CodecSettings) -> Codec:
    """Build WavTokenizer for the chosen engine."""
    if Path(settings.weights or "").suffix == ".ckpt":
        raise UsageError(
            f"{settings.weights} is a Lightning checkpoint, which wdsproc does not open: "
            "pass the model as transformers' WavTokenizerModel saves it"
        )
    files = WeightFiles(settings)
    raw_config, path = files.get_config_and_tensor_file()
    require_model_type(settings, raw_config, "WavTokenizer", *_CLASS_BY_MODEL_TYPE)
    config = extract_encodec_config(path, raw_config, _DEFAULTS, settings)
    info = StreamInfo(
        name="wavtokenizer",
        sample_rate=config["sampling_rate"],
        frame_rate=config["sampling_rate"] / math.prod(config["upsampling_ratios"]),
        codebook_size=config["codebook_size"],
        settings={"codebooks": 1, "peak_db": _choose_peak_db(settings, files), "model": config},
    )
    if settings.engine == "fast":
        tensors = {_to_encodec_key(key): tensor for key, tensor in read_tensors(path).items()}
        checkpoint = Checkpoint(path, tensors)
        return build_with_hash(
            path, lambda: FastWavTokenizer.from_hub_config(info, checkpoint, config, choose_kernels(settings))
        )
    class_name = _CLASS_BY_MODEL_TYPE[raw_config["model_type"]]
    return build_with_hash(path, lambda: _build_reference(info, class_name, path, settings))


def _to_encodec_key(key: str) -> str:
    """Translate a tensor's key to the one that it would have in transformers' EnCodec."""
    key = key.removeprefix("encoder_model.")
    key = re.sub(r"^(backbone|head)\.", r"decoder.\1.", key)
    return re.sub(r"^quantizer\.codebook\.", "quantizer.layers.0.codebook.", key)


def _choose_peak_db(settings: CodecSettings, files: WeightFiles) -> float | None:
    """Return the peak in dBFS to which each clip is scaled, or None if clips are left as they are.

    The config of the checkpoint's feature extractor sets the peak, and the default of `--normalize`.
    """
    preprocessor_file = files.find("preprocessor_config.json")
    preprocessor = read_config(preprocessor_file) if preprocessor_file else {}
    peak_db = preprocessor.get("target_peak_dB_FS", _DEFAULT_PEAK_DB)
    if not isinstance(peak_db, (int, float)):
        raise UsageError(f"{preprocessor_file} has target_peak_dB_FS={peak_db!r}, which is not a number")
    normalize = settings.normalize
    if normalize is None:
        normalize = preprocessor.get("normalize_audio", False)
    return float(peak_db) if normalize else None


def _to_amplitude(decibels: float) -> float:
    return 10 ** (decibels / 20)


class FastWavTokenizer(FastRecurrent):
    """EnCodec's fast encoder, with each clip scaled to one peak first if the settings ask for that."""

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[1, frames]` each."""
        peak_db = self.info.settings["peak_db"]
        if peak_db is not None:
            clips = _scale_to_peak(clips, peak_db)
        return super()._encode(clips)


def _scale_to_peak(clips: Sequence[Tensor], peak_db: float) -> PackedClips:
    """Scale each clip of `[samples]` so that its peak is `peak_db`, in a few calls for all of them."""
    packed = PackedClips.of(clips)
    lengths = upload(np.array(packed.lengths), packed.whole.device)
    peaks = torch.segment_reduce(packed.whole.abs(), "max", lengths=lengths, unsafe=True)  # [clips]
    gains = (_to_amplitude(peak_db) / peaks.double().clamp(min=_MIN_PEAK)).float()
    gain_of_sample = gains.repeat_interleave(lengths, output_size=len(packed.whole))
    return PackedClips(packed.whole * gain_of_sample, packed.lengths)


def _build_reference(info: StreamInfo, class_name: str, path: Path, settings: CodecSettings) -> Codec:
    """Wrap transformers' model, which takes `[batch, 1, samples]` and gives `[batch, 1, frames]`."""
    model = load_pretrained(class_name, path, settings)
    peak_db = info.settings["peak_db"]

    def encode(clip: Tensor) -> Tensor:
        if peak_db is not None:
            peak = max(float(clip.abs().max()), _MIN_PEAK)
            clip = clip * (_to_amplitude(peak_db) / peak)
        return model.encode(clip[None, None]).audio_codes[0]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[None]).audio_values[0, 0]

    has_decoder = hasattr(model, "backbone")
    return ReferenceCodec(info, settings, encode_one=encode, decode=decode if has_decoder else None)
