"""The tokenizer of Higgs Audio v2 and OmniVoice, with the tokens of transformers' model.

It has two branches, whose frames are joined and then quantized:

    24 kHz > DAC's encoder ............................................................. > linear > codebooks
           > 16 kHz > HuBERT, the mean of its layers > every second frame > convolutions >

This module reads the config and builds the reference engine. The fast engine is in `higgs_fast.py`.
"""

import math
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.configs import extract_config, extract_config_for_engine, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.models.higgs_fast import FastHiggs, Framing, scale_to_peak
from wdsproc.codecs.models.hubert import HUBERT_DEFAULTS, HUBERT_FIXED
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_pretrained
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config
from wdsproc.core.errors import UsageError

OMNIVOICE_PEAK = 0.9
_OMNIVOICE_SUBFOLDER = "audio_tokenizer/"
# The fast engine implements only these values, which shape the semantic branch's convolutions.
_FIXED: dict[str, Any] = {
    "block_dilations": [1, 1],
    "channel_ratios": [1, 1],
    "kernel_size": 3,
    "strides": [1, 1],
    "unit_kernel_size": 3,
}
# These are the defaults of transformers. The published model has other strides and bandwidths.
_DEFAULTS: dict[str, Any] = _FIXED | {
    "codebook_dim": 64,
    "codebook_size": 1024,
    "downsample_factor": 320,
    "sample_rate": 24000,
    "semantic_sample_rate": 16000,
    "target_bandwidths": [0.5, 1, 1.5, 2, 4],
}
_BRANCHES: dict[str, Any] = {"acoustic_model_config": {}, "semantic_model_config": {}}
_ACOUSTIC_DEFAULTS: dict[str, Any] = {
    "downsampling_ratios": [8, 5, 4, 2],
    "encoder_hidden_size": 64,
    "hidden_size": 256,
    "model_type": "dac",
}
_SEMANTIC_DEFAULTS = HUBERT_DEFAULTS | {"model_type": "hubert"}
_SEMANTIC_FIXED = [*HUBERT_FIXED, "do_stable_layer_norm", "model_type"]


def load(settings: CodecSettings) -> Codec:
    """Build the tokenizer for the chosen engine, from its own files or from those of a whole OmniVoice."""
    files = WeightFiles(settings)
    raw_config, path = files.get_config_and_tensor_file(_choose_subfolder(files))
    require_model_type(settings, raw_config, "the Higgs Audio v2 tokenizer", "higgs_audio_v2_tokenizer")
    config = _extract_config(path, raw_config, settings.engine)
    framing = Framing(config)
    if not framing.branches_agree():
        raise UsageError(
            f"the config of {path} gives the model's two branches different frame rates, so it cannot encode"
        )

    available_codebooks = _count_codebooks(config, framing)
    info = StreamInfo(
        name="higgs",
        sample_rate=config["sample_rate"],
        frame_rate=config["sample_rate"] / framing.hop,
        codebook_size=config["codebook_size"],
        min_samples=1 if settings.whole_frames else framing.min_samples,
        settings={
            "codebooks": settings.codebooks_within(available_codebooks, default=None),
            "peak": OMNIVOICE_PEAK if settings.normalize else None,
            "whole_frames": bool(settings.whole_frames),
            "model": config,
        },
    )
    if settings.engine == "fast":
        return build_with_hash(
            path, lambda: FastHiggs(info, path, available_codebooks, choose_kernels(settings))
        )
    return build_with_hash(path, lambda: _build_reference(info, path, framing, settings))


def _choose_subfolder(files: WeightFiles) -> str:
    """Return where the tokenizer's files are. OmniVoice keeps them in a folder beside its own."""
    if read_config(files.get("config.json")).get("model_type") == "omnivoice":
        return _OMNIVOICE_SUBFOLDER
    return ""


def _extract_config(path: Path, raw_config: dict[str, Any], engine: str) -> dict[str, Any]:
    """Return the keys that shape the encoder, with those of the branches under `acoustic` and `semantic`."""
    branches = extract_config(path, raw_config, _BRANCHES)
    config = extract_config_for_engine(path, raw_config, _DEFAULTS, fixed=_FIXED, engine=engine)
    config["acoustic"] = extract_config_for_engine(
        path, branches["acoustic_model_config"], _ACOUSTIC_DEFAULTS, fixed=["model_type"], engine=engine
    )
    config["semantic"] = extract_config_for_engine(
        path, branches["semantic_model_config"], _SEMANTIC_DEFAULTS, fixed=_SEMANTIC_FIXED, engine=engine
    )
    return config


def _count_codebooks(config: dict[str, Any], framing: Framing) -> int:
    """Count the codebooks that the model uses at its highest bandwidth, which is in kbit/s."""
    frame_rate = math.ceil(config["sample_rate"] / framing.hop)
    bits_per_code = math.ceil(math.log2(config["codebook_size"]))
    return int(1000 * config["target_bandwidths"][-1] // (frame_rate * bits_per_code))


def _build_reference(info: StreamInfo, path: Path, framing: Framing, settings: CodecSettings) -> Codec:
    """Wrap transformers' model, which takes `[batch, 1, samples]` and gives `[batch, codebooks, frames]`."""
    model = load_pretrained("HiggsAudioV2TokenizerModel", path, settings)
    peak = info.settings["peak"]

    def encode(clip: Tensor) -> Tensor:
        if peak is not None:
            clip = scale_to_peak(clip, clip.abs().max(), peak)
        if info.settings["whole_frames"]:
            clip = pad(clip, (0, -len(clip) % framing.hop))
        return model.encode(clip[None, None]).audio_codes[0, : info.settings["codebooks"]]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[None]).audio_values[0, 0]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)
