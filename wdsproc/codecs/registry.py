"""Codecs by name. Adding one is a new module and a line in `CODECS`."""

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
    """What is known of a codec before its module, and with it torch, is imported."""

    factory: str
    weights: str | None = None
    options: tuple[str, ...] = tuple(CODEC_OPTIONS)
    cpu_window_seconds: float = 24.0  # LSTMs want more, as they step through many clips at once
    tensor_files: tuple[str, ...] = HUB_TENSOR_FILES  # a guess at what to hash while torch is imported
    features: bool = False  # rather than codes: centroids can be fitted on them, and nothing decodes them
    precisions: tuple[str, ...] = PRECISIONS  # those at which its output stays close to that of fp32


CODECS = {
    "mimi": CodecEntry("wdsproc.codecs.models.mimi:load", "kyutai/mimi", ("weights", "codebooks")),
    "encodec": CodecEntry(
        "wdsproc.codecs.models.encodec:load",
        "facebook/encodec_24khz",
        ("weights", "codebooks", "bandwidth"),
        120,
    ),
    "speechtokenizer": CodecEntry(
        "wdsproc.codecs.models.speechtokenizer:load",
        "OpenMOSS-Team/SpeechTokenizer",
        ("weights", "codebooks"),
        240,
        tensor_files=("speechtokenizer_hubert_avg/SpeechTokenizer.pt", "SpeechTokenizer.pt"),
    ),
    "hubert": CodecEntry(
        "wdsproc.codecs.models.hubert:load",
        "facebook/hubert-base-ls960",
        ("weights", "layer", "max_chunk", "normalize", "normalize_eps", "float16", "kmeans"),
        features=True,
    ),
    "snac": CodecEntry("wdsproc.codecs.models.snac:load", "hubertsiuzdak/snac_24khz", ("weights",)),
    "dac": CodecEntry("wdsproc.codecs.models.dac:load", "descript/dac_44khz", ("weights", "codebooks"), 8),
    "wavtokenizer": CodecEntry(
        "wdsproc.codecs.models.wavtokenizer:load",
        "swiss-ai/wavtokenizer-large-unify-40token",
        ("weights", "normalize"),
        120,
    ),
    "qwen3tts": CodecEntry(
        "wdsproc.codecs.models.qwen3tts:load",
        "Qwen/Qwen3-TTS-Tokenizer-12Hz",
        ("weights", "codebooks", "full_attention"),
    ),
    # The acoustic encoder of these two magnifies bf16's rounding until most codes change.
    "neucodec": CodecEntry(
        "wdsproc.codecs.models.xcodec2:load", "neuphonic/neucodec", ("weights",), precisions=("fp32", "tf32")
    ),
    "xcodec2": CodecEntry(
        "wdsproc.codecs.models.xcodec2:load",
        "HKUSTAudio/xcodec2-hf",
        ("weights",),
        precisions=("fp32", "tf32"),
    ),
}
FEATURE_CODECS = [name for name, entry in CODECS.items() if entry.features]


def installed_plugins() -> dict[str, str]:
    """Return the `module:factory` of each codec that another package offers, by its name."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def find_codec(name: str) -> CodecEntry:
    """Look up a name or a `module:factory`. The name of one of our codecs never means a plug-in."""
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
    """Build a codec, downloading its weights if they are not at hand."""
    from wdsproc.codecs import devices

    require_precision(settings)
    entry = find_codec(settings.name)
    factory = _factory(entry.factory)
    for option in CODEC_OPTIONS:
        if getattr(settings, option) is not None and option not in getattr(factory, "options", entry.options):
            raise UsageError(f"{settings.name} has no --{option.replace('_', '-')}")
    device = devices.choose(settings.device)
    if settings.precision == "tf32" and device.type != "cuda":
        raise UsageError("--precision tf32 needs a GPU")
    codec = factory(replace(settings, weights=settings.weights or entry.weights, device=str(device)))
    info = getattr(codec, "info", None)
    if not isinstance(info, StreamInfo) or not callable(getattr(codec, "encode", None)):
        raise UsageError(f"{entry.factory} must return an object with `info` (a StreamInfo) and `encode`")
    if not re.fullmatch(r"[a-z0-9_]+", info.name) or info.name == "clip" or "frames" not in info.axes:
        raise UsageError(
            f"{entry.factory}: a stream needs a 'frames' axis and a name of a-z, 0-9 and _, other than 'clip'"
        )
    return codec


def _factory(path: str) -> Callable[[CodecSettings], Codec]:
    module, _, attribute = path.partition(":")
    # `python -m wdsproc` looks in the working directory, so `wdsproc` must too.
    if not module.startswith("wdsproc.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot load the codec {path}: {error}") from error
