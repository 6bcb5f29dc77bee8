"""X-Codec2 and NeuCodec: a convolutional encoder beside w2v-BERT 2.0, and one scalar quantizer after both.

The fast engine's encoder is in `xcodec2_fast.py`.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wdsproc.codecs.configs import extract_config, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.large_checkpoint import LargeCheckpoint
from wdsproc.codecs.layers.conformer import extract_conformer_config
from wdsproc.codecs.models.xcodec2_fast import SAMPLES_PER_FRAME, FastXcodec
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, import_transformers_class, load_pretrained
from wdsproc.codecs.registry import HUB_TENSOR_FILES
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config
from wdsproc.core.errors import UsageError


class _Variant(NamedTuple):
    """What differs between the two codecs."""

    title: str  # Messages call the codec this.
    class_prefix: str  # The names of its classes in transformers begin with this.
    rate_key: str  # This key of its config holds the sample rate of its input.
    min_samples: int
    filterbank_margin: int  # The filterbanks see so many more zeros on either side of a clip.
    decoded_rate: int  # The decoder makes sound at this rate, unless the config names another.
    repository: str  # This repository has the model as transformers saves it.


_VARIANTS = {
    "xcodec2": _Variant(
        title="X-Codec2",
        class_prefix="Xcodec2",
        rate_key="sampling_rate",
        min_samples=1,
        filterbank_margin=SAMPLES_PER_FRAME // 2,
        decoded_rate=16000,
        repository="HKUSTAudio/xcodec2-hf",
    ),
    "neucodec": _Variant(
        title="NeuCodec",
        class_prefix="NeuCodec",
        rate_key="input_sampling_rate",
        # A shorter clip and the 1 to 320 zeros after it are too short for one pair of filterbank frames.
        min_samples=320,
        filterbank_margin=0,
        decoded_rate=24000,
        repository="neuphonic/neucodec",
    ),
}
_DEFAULTS: dict[str, Any] = {
    "downsampling_ratios": [2, 2, 4, 4, 5],
    "encoder_hidden_size": 48,
    "hidden_size": 1024,
    "quantization_levels": [4] * 8,
}
_DEFAULT_SEMANTIC_CONFIG = {"num_hidden_layers": 16}
# These keys of the conformer's config change tokens, though the tensors stay the same.
_USUAL_SEMANTIC_VALUES: dict[str, tuple[Any, ...]] = {
    "layer_norm_eps": (1e-5,),
    "left_max_position_embeddings": (64,),
    "right_max_position_embeddings": (8,),
    "position_embeddings_type": ("relative_key",),
    "hidden_act": ("swish", "silu"),
    "is_causal": (False,),
}
_SAMPLE_RATE = 16000  # w2v-BERT's filterbanks fix this.
_PREPROCESSOR_CONFIG = {"sampling_rate": _SAMPLE_RATE, "hop_length": SAMPLES_PER_FRAME}
_MAX_SECONDS = 120


def load(settings: CodecSettings) -> Codec:
    """Build the codec that `settings.name` names, for the chosen engine."""
    files = WeightFiles(settings)
    variant = _VARIANTS[settings.name]
    raw_config = _read_transformers_config(files, variant, settings)
    require_model_type(settings, raw_config, variant.title, settings.name)
    # On the Hub, a pytorch_model.bin beside the safetensors is the package's, and may be cached already.
    tensor_files = ("model.safetensors",) if files.on_hub else HUB_TENSOR_FILES
    path = files.get(*tensor_files)

    config = extract_config(path, raw_config, _DEFAULTS)
    sample_rate = raw_config.get(variant.rate_key, _SAMPLE_RATE)
    if sample_rate != _SAMPLE_RATE or math.prod(config["downsampling_ratios"]) != SAMPLES_PER_FRAME:
        raise UsageError(
            f"the {variant.rate_key} and downsampling_ratios of {settings.weights} are not 16 kHz to 50 Hz"
        )
    # The feature extractor is built with its defaults, so a config that asks for others is refused.
    preprocessor_file = files.find_local("preprocessor_config.json")
    if preprocessor_file:
        preprocessor = read_config(preprocessor_file)
        extract_config(preprocessor_file, preprocessor, _PREPROCESSOR_CONFIG, fixed=_PREPROCESSOR_CONFIG)

    semantic_config = _read_semantic_config(path, raw_config)
    stream_settings: dict[str, Any] = {"codebooks": 1, "model": config}
    # Only what differs from w2v-BERT 2.0 is recorded, so the published models' recipes have no such key.
    changes = {
        key: semantic_config[key]
        for key, usual_values in _USUAL_SEMANTIC_VALUES.items()
        if key in semantic_config and semantic_config[key] not in usual_values
    }
    if changes:
        stream_settings["semantic_model"] = changes

    info = StreamInfo(
        name=settings.name,
        sample_rate=_SAMPLE_RATE,
        frame_rate=_SAMPLE_RATE / SAMPLES_PER_FRAME,
        dtype="int32",
        codebook_size=math.prod(config["quantization_levels"]),
        min_samples=variant.min_samples,
        settings=stream_settings,
        max_samples=_MAX_SECONDS * _SAMPLE_RATE,
    )
    if settings.engine == "fast":
        return build_with_hash(path, lambda: _build_fast(info, variant, path, raw_config, settings))
    return build_with_hash(path, lambda: _build_reference(info, variant, path, settings))


def _read_transformers_config(
    files: WeightFiles, variant: _Variant, settings: CodecSettings
) -> dict[str, Any]:
    """Return the model's config, or raise UsageError if the publisher's own package has saved the model.

    Such a model has a `meta.yaml` in place of a config, or a config with the key `semantic_hidden_size`.
    """
    has_only_meta = not files.on_hub and files.find_local("meta.yaml") and not files.find_local("config.json")
    if not has_only_meta:
        raw_config = read_config(files.get("config.json"))
        if raw_config and "semantic_hidden_size" not in raw_config:
            return raw_config
    raise UsageError(
        f"{settings.weights} is in the layout of the {settings.name} package, which wdsproc does not read: "
        f"pass the model as transformers saves it, such as {variant.repository}"
    )


def _read_semantic_config(path: Path, raw_config: dict[str, Any]) -> dict[str, Any]:
    """Return the conformer's part of the config."""
    semantic_config = raw_config.get("semantic_model_config")
    if semantic_config is None:
        return _DEFAULT_SEMANTIC_CONFIG
    if not isinstance(semantic_config, dict):
        raise UsageError(f"the config of {path} has semantic_model_config={semantic_config!r}, not an object")
    return semantic_config


def _build_fast(
    info: StreamInfo, variant: _Variant, path: Path, raw_config: dict[str, Any], settings: CodecSettings
) -> Codec:
    """Build the fast engine's encoder."""
    semantic_config = _read_semantic_config(path, raw_config)
    return FastXcodec(
        info,
        LargeCheckpoint(path),
        semantic_config=extract_conformer_config(path, semantic_config),
        filterbank_margin=variant.filterbank_margin,
        decoded_rate=raw_config.get("output_sampling_rate", variant.decoded_rate),
        kernels=choose_kernels(settings),
    )


def _build_reference(info: StreamInfo, variant: _Variant, path: Path, settings: CodecSettings) -> Codec:
    """Wrap transformers' model, which gives `[batch, 1, frames]`."""
    require_torchaudio()  # The feature extractor needs it for the filterbanks.
    model = load_pretrained(f"{variant.class_prefix}Model", path, settings)
    extractor_class = import_transformers_class(f"{variant.class_prefix}FeatureExtractor", settings)
    extractor = extractor_class()

    def extract_inputs(clip: Tensor) -> tuple[Tensor, Tensor]:
        """Turn `[samples]` into the padded wave, `[1, 1, samples]`, and filterbanks, `[1, frames, bins]`.

        The filterbanks are worked out on the CPU in fp32, as the publisher does by default.
        """
        with torch.autocast("cpu", enabled=False):
            inputs = extractor(clip.cpu(), sampling_rate=_SAMPLE_RATE, return_tensors="pt")
        return inputs["input_values"].to(clip.device), inputs["input_features"].to(clip.device)

    def encode(clip: Tensor) -> Tensor:
        wave, filterbanks = extract_inputs(clip)
        return model.encode(wave, filterbanks).audio_codes[0]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[None]).audio_values[0, 0]

    return ReferenceCodec(
        info,
        settings,
        encode_one=encode,
        decode=decode,
        decoded_rate=getattr(model.config, "output_sampling_rate", _SAMPLE_RATE),
    )
