"""Qwen3-TTS's tokenizer at 12.5 Hz: Mimi's encoder with weights of its own, and another decoder."""

from dataclasses import replace
from functools import cache
from typing import Any

from wdsproc.codecs.checkpoint import Checkpoint, config_of, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.models.mimi import FastMimi, describe_mimi
from wdsproc.codecs.models.qwen3tts_decoder import QwenDecoder
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, from_tensors
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_config, read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = {
    "encode_downsample_rate": 1920,
    "encoder_config": {},
    "encoder_valid_num_quantizers": 16,
    "input_sample_rate": 24000,
    "output_sample_rate": 24000,
}
_INSIDE_A_TTS_MODEL = "speech_tokenizer/"
_NO_WINDOW = 1 << 23  # steps, which no clip has


def load(settings: CodecSettings) -> Codec:
    files = WeightFiles(settings)
    is_tts_model = read_config(files.get("config.json")).get("model_type") == "qwen3_tts"
    given, path = files.hub_layout(_INSIDE_A_TTS_MODEL if is_tts_model else "")
    require_model_type(settings, given, "Qwen3-TTS's 12 Hz tokenizer", "qwen3_tts_tokenizer_12hz")
    outer = config_of(path, given, _DEFAULTS, nullable=("encoder_config",))
    inner = dict(outer["encoder_config"] or {})
    if settings.full_attention:
        inner["sliding_window"] = _NO_WINDOW
    info = replace(describe_mimi(path, inner, replace(settings, codebooks=None)), name="qwen3tts")
    stated = outer["input_sample_rate"], outer["input_sample_rate"] / outer["encode_downsample_rate"]
    if stated != (info.sample_rate, info.frame_rate) or outer["output_sample_rate"] != info.sample_rate:
        raise UsageError(
            f"the input_sample_rate, output_sample_rate or encode_downsample_rate of {settings.weights} "
            f"does not fit its encoder, which makes {info.frame_rate:g} frames of {info.sample_rate} samples"
        )
    available = min(outer["encoder_valid_num_quantizers"], info.settings["model"]["num_quantizers"])
    info = replace(info, settings={**info.settings, "codebooks": settings.codebooks_within(available, None)})
    tensors = read_tensors(path)
    encoder = {
        key.removeprefix("encoder."): t for key, t in tensors.items() if not key.startswith("decoder.")
    }
    if settings.engine == "fast":
        return hashed(path, lambda: FastMimi(info, Checkpoint(path, encoder), choose_kernels(settings)))
    model = from_tensors("MimiModel", inner, encoder, path, settings, optional="decoder|upsample")
    decoder = cache(lambda: QwenDecoder(path, given.get("decoder_config") or {}, settings.device))
    decode = (lambda codes: decoder()(codes)) if "decoder.pre_conv.conv.weight" in tensors else None
    return hashed(path, lambda: _reference(info, model, decode, settings))


def _reference(info: StreamInfo, model: Any, decode: Any, settings: CodecSettings) -> Codec:
    """The publisher's encoder is `MimiModel` less its decoder."""
    codebooks = info.settings["codebooks"]
    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(clip[None, None]).audio_codes[0, :codebooks],
        decode,
    )
