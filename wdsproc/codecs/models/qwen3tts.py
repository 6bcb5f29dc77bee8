"""Qwen3-TTS's tokenizer at 12.5 Hz: Mimi's encoder with weights of its own, and another decoder."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.configs import extract_config, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.models.mimi import FastMimi, describe_mimi
from wdsproc.codecs.models.qwen3tts_decoder import QwenDecoder
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_from_tensors
from wdsproc.codecs.settings import UNLIMITED_WINDOW, CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config, read_tensors
from wdsproc.core.errors import UsageError

# These are the tokenizer's own keys. Its `encoder_config` is a config of Mimi.
_DEFAULTS: dict[str, Any] = {
    "encode_downsample_rate": 1920,
    "encoder_config": {},
    "encoder_valid_num_quantizers": 16,
    "input_sample_rate": 24000,
    "output_sample_rate": 24000,
}
_TOKENIZER_SUBFOLDER = "speech_tokenizer/"  # A whole Qwen3-TTS model has its tokenizer in here.


def load(settings: CodecSettings) -> Codec:
    """Build the tokenizer for the chosen engine, from its own folder or from that of a whole TTS model."""
    files = WeightFiles(settings)
    is_tts_model = read_config(files.get("config.json")).get("model_type") == "qwen3_tts"
    raw_config, path = files.get_config_and_tensor_file(_TOKENIZER_SUBFOLDER if is_tts_model else "")
    require_model_type(settings, raw_config, "Qwen3-TTS's 12 Hz tokenizer", "qwen3_tts_tokenizer_12hz")
    config = extract_config(path, raw_config, _DEFAULTS, nullable=("encoder_config",))
    mimi_config = dict(config["encoder_config"] or {})
    # The publisher's `prepare_data.py` loads the model without flash attention, which ignores the window.
    if settings.full_attention is None or settings.full_attention:
        mimi_config["sliding_window"] = UNLIMITED_WINDOW
    info = _describe(path, config, mimi_config, settings)

    tensors = read_tensors(path)
    mimi_tensors = {
        key.removeprefix("encoder."): tensor
        for key, tensor in tensors.items()
        if not key.startswith("decoder.")
    }
    if settings.engine == "fast":
        return build_with_hash(
            path, lambda: FastMimi(info, Checkpoint(path, mimi_tensors), choose_kernels(settings))
        )

    # The publisher's encoder is transformers' MimiModel without Mimi's decoder.
    model = load_from_tensors(
        "MimiModel",
        config=mimi_config,
        tensors=mimi_tensors,
        path=path,
        settings=settings,
        optional="decoder|upsample",
    )
    decode = None
    if "decoder.pre_conv.conv.weight" in tensors:
        decode = _make_lazy_decoder(path, raw_config.get("decoder_config") or {}, settings.device)
    return build_with_hash(path, lambda: _build_reference(info, model, decode, settings))


def _describe(
    path: Path, config: dict[str, Any], mimi_config: dict[str, Any], settings: CodecSettings
) -> StreamInfo:
    """Describe the stream as Mimi's, but with the codebooks that the tokenizer calls valid."""
    info = describe_mimi(path, mimi_config, replace(settings, codebooks=None))
    stated_frame_rate = config["input_sample_rate"] / config["encode_downsample_rate"]
    if (
        config["input_sample_rate"] != info.sample_rate
        or config["output_sample_rate"] != info.sample_rate
        or stated_frame_rate != info.frame_rate
    ):
        raise UsageError(
            f"the input_sample_rate, output_sample_rate or encode_downsample_rate of {settings.weights} "
            f"does not fit its encoder, which makes {info.frame_rate:g} frames of {info.sample_rate} samples"
        )
    available = min(config["encoder_valid_num_quantizers"], info.settings["model"]["num_quantizers"])
    codebooks = settings.codebooks_within(available, default=None)
    return replace(info, name="qwen3tts", settings={**info.settings, "codebooks": codebooks})


def _make_lazy_decoder(
    path: Path, raw_config: dict[str, Any], device: str | None
) -> Callable[[Tensor], Tensor]:
    """Return a function from `[codebooks, frames]` to `[samples]` that loads the decoder on first use."""

    @cache
    def load_decoder() -> QwenDecoder:
        return QwenDecoder(path, raw_config, device)

    def decode(codes: Tensor) -> Tensor:
        decoder = load_decoder()
        return decoder(codes)

    return decode


def _build_reference(
    info: StreamInfo, model: Any, decode: Callable[[Tensor], Tensor] | None, settings: CodecSettings
) -> Codec:
    """Wrap transformers' model, which takes `[batch, 1, samples]` and gives `[batch, codebooks, frames]`."""
    codebooks = info.settings["codebooks"]

    def encode(clip: Tensor) -> Tensor:
        return model.encode(clip[None, None]).audio_codes[0, :codebooks]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)
