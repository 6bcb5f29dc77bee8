"""The codecs by name, and the function that builds one. Importing this module does not import torch.

To add a codec, write one file and add one entry here:

1. Write `models/NAME.py`, with a function `load(settings: CodecSettings) -> Codec`. By the time it is
   called, `settings.weights` and `settings.device` hold their defaults. It returns any object with `info`
   and `encode` (see `protocol.py`). `models/mimi.py` shows the usual steps, for both engines.
2. Add the codec to `CODECS` below:

       "NAME": CodecEntry("wdsproc.codecs.models.NAME:load", weights="owner/repo", options=("weights",)),

`--codec NAME` then works, and the flags in `options` apply to it. A codec outside wdsproc needs no entry:
users name it as `module:factory`, or its package offers it in the entry point group `wdsproc.codecs`.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import entry_points

from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.settings import CODEC_OPTIONS, PRECISIONS, CodecSettings
from wdsproc.core.errors import UsageError

ENTRY_POINT_GROUP = "wdsproc.codecs"
HUB_TENSOR_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class CodecEntry:
    """What is known of a codec before its module, and with it torch, is imported.

    Attributes:
        factory: The `module:function` that builds the codec from a `CodecSettings`.
        weights: The Hub repository that is used without `--weights`. A plug-in has none.
        options: The keys of `CODEC_OPTIONS` that the codec heeds. Any other option is refused.
        cpu_window_seconds: How much sound a window holds on a CPU. A model with an LSTM wants more, as it
            steps through many clips at once.
        tensor_files: The likely names of the weights' file, which is hashed while torch is imported.
        gives_features: Whether the codec gives features rather than codes. Centroids can be fitted on
            features.
        has_decoder: Whether the publisher's model can turn the codec's output back into sound.
        precisions: The precisions at which the codec's output stays close to that of fp32.
    """

    factory: str
    weights: str | None = None
    options: tuple[str, ...] = tuple(CODEC_OPTIONS)
    cpu_window_seconds: float = 24.0
    tensor_files: tuple[str, ...] = HUB_TENSOR_FILES
    gives_features: bool = False
    has_decoder: bool = True
    precisions: tuple[str, ...] = PRECISIONS


CODECS = {
    "mimi": CodecEntry(
        "wdsproc.codecs.models.mimi:load",
        weights="kyutai/mimi",
        options=("weights", "codebooks"),
    ),
    "encodec": CodecEntry(
        "wdsproc.codecs.models.encodec:load",
        weights="facebook/encodec_24khz",
        options=("weights", "codebooks", "bandwidth"),
        cpu_window_seconds=120,
    ),
    "speechtokenizer": CodecEntry(
        "wdsproc.codecs.models.speechtokenizer:load",
        weights="OpenMOSS-Team/SpeechTokenizer",
        options=("weights", "codebooks"),
        cpu_window_seconds=240,
        tensor_files=("speechtokenizer_hubert_avg/SpeechTokenizer.pt", "SpeechTokenizer.pt"),
    ),
    "hubert": CodecEntry(
        "wdsproc.codecs.models.hubert:load",
        weights="facebook/hubert-base-ls960",
        options=("weights", "layer", "max_chunk", "normalize", "normalize_eps", "float16", "kmeans"),
        gives_features=True,
        has_decoder=False,
    ),
    "snac": CodecEntry(
        "wdsproc.codecs.models.snac:load",
        weights="hubertsiuzdak/snac_24khz",
        options=("weights",),
    ),
    "dac": CodecEntry(
        "wdsproc.codecs.models.dac:load",
        weights="descript/dac_44khz",
        options=("weights", "codebooks"),
        cpu_window_seconds=8,
    ),
    "wavtokenizer": CodecEntry(
        "wdsproc.codecs.models.wavtokenizer:load",
        weights="swiss-ai/wavtokenizer-large-unify-40token",
        options=("weights", "normalize"),
        cpu_window_seconds=120,
    ),
    "qwen3tts": CodecEntry(
        "wdsproc.codecs.models.qwen3tts:load",
        weights="Qwen/Qwen3-TTS-Tokenizer-12Hz",
        options=("weights", "codebooks", "full_attention"),
    ),
    "s3": CodecEntry(
        "wdsproc.codecs.models.s3:load",
        weights="FunAudioLLM/CosyVoice2-0.5B",
        options=("weights",),
        tensor_files=("speech_tokenizer_v2.onnx", "speech_tokenizer_v3.onnx", "s3gen.safetensors"),
        has_decoder=False,
    ),
    "higgs": CodecEntry(
        "wdsproc.codecs.models.higgs:load",
        weights="eustlb/higgs-audio-v2-tokenizer",
        options=("weights", "codebooks", "normalize", "whole_frames"),
    ),
    # The acoustic encoder of the next two magnifies bf16's rounding until most codes change.
    "neucodec": CodecEntry(
        "wdsproc.codecs.models.xcodec2:load",
        weights="neuphonic/neucodec",
        options=("weights",),
        tensor_files=("model.safetensors",),
        cpu_window_seconds=8,
        precisions=("fp32", "tf32"),
    ),
    "xcodec2": CodecEntry(
        "wdsproc.codecs.models.xcodec2:load",
        weights="HKUSTAudio/xcodec2-hf",
        options=("weights",),
        tensor_files=("model.safetensors",),
        cpu_window_seconds=8,
        precisions=("fp32", "tf32"),
    ),
}
FEATURE_CODECS = [name for name, entry in CODECS.items() if entry.gives_features]


def installed_plugins() -> dict[str, str]:
    """Return the `module:factory` of each codec that another package offers, by the codec's name."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def find_codec(name: str) -> CodecEntry:
    """Look up a codec's name or a `module:factory`. A built-in codec wins over a plug-in of the same name."""
    if name in CODECS:
        return CODECS[name]
    if ":" in name:
        return CodecEntry(name)
    plugins = installed_plugins()
    if name in plugins:
        return CodecEntry(plugins[name])
    raise UsageError(f"unknown codec {name!r}: choose {', '.join([*CODECS, *plugins])}, or module:factory")


def require_precision(settings: CodecSettings) -> None:
    """Raise UsageError if the codec would give other tokens altogether at the chosen precision."""
    if settings.precision not in find_codec(settings.name).precisions:
        raise UsageError(
            f"{settings.name} cannot run at --precision {settings.precision}, which changes most of its "
            "tokens: use --precision fp32"
        )


def load_codec(settings: CodecSettings) -> Codec:
    """Build a codec, and download its weights if they are not on this machine."""
    from wdsproc.codecs import devices

    require_precision(settings)
    entry = find_codec(settings.name)
    factory = _import_factory(entry.factory)

    # A plug-in has no entry of its own, so it may list its options as an attribute of its factory.
    heeded_options = getattr(factory, "options", entry.options)
    for option in CODEC_OPTIONS:
        if getattr(settings, option) is not None and option not in heeded_options:
            raise UsageError(f"{settings.name} has no --{option.replace('_', '-')}")

    device = devices.choose_device(settings.device)
    if settings.precision == "tf32" and device.type != "cuda":
        raise UsageError("--precision tf32 needs a GPU")

    codec = factory(replace(settings, weights=settings.weights or entry.weights, device=str(device)))
    _require_codec(codec, entry.factory)
    return codec


def _import_factory(path: str) -> Callable[[CodecSettings], Codec]:
    """Import the function that `path` names as `module:function`."""
    module, _, attribute = path.partition(":")
    # `python -m wdsproc` looks in the working directory, so the command `wdsproc` must look there too.
    if not module.startswith("wdsproc.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot load the codec {path}: {error}") from error


def _require_codec(codec: object, factory: str) -> None:
    """Raise UsageError unless `factory` has returned a codec whose stream can be stored."""
    info = getattr(codec, "info", None)
    if not isinstance(info, StreamInfo) or not callable(getattr(codec, "encode", None)):
        raise UsageError(f"{factory} must return an object with `info` (a StreamInfo) and `encode`")
    # The name "clip" is taken by the member that holds the CLIP ids of a sample's captions.
    if not re.fullmatch(r"[a-z0-9_]+", info.name) or info.name == "clip" or "frames" not in info.axes:
        raise UsageError(
            f"{factory}: a stream needs a 'frames' axis and a name of a-z, 0-9 and _, other than 'clip'"
        )
