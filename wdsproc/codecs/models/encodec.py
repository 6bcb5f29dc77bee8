"""Meta's EnCodec at 24 and 32 kHz. The fast engine never imports the `encodec` package, which is CC BY-NC."""

import math
import warnings
from pathlib import Path
from typing import Any

from wdsproc.codecs.checkpoint import Checkpoint, config_of, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.recurrent import HUB_ENCODEC, FastRecurrent, hub_config, read_for, read_with_hub_keys
from wdsproc.codecs.reference import ReferenceCodec, from_pretrained, load_state
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import DEFAULT_CODEBOOKS, CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed
from wdsproc.core.errors import UsageError, require

_BANDWIDTHS = [1.5, 3.0, 6.0, 12.0, 24.0]
# With these, codes mean nothing without scales or chunk borders that a member has no place for.
_UNSUPPORTED: dict[str, Any] = {"audio_channels": 1, "chunk_length_s": None, "normalize": False}


def load(settings: CodecSettings) -> Codec:
    files = WeightFiles(settings)
    given, path = ({}, files.path) if files.path.is_file() else files.hub_layout()
    require_model_type(settings, {"model_type": "encodec"} | given, "EnCodec", "encodec")
    for key, value in _UNSUPPORTED.items():
        if given.get(key, value) != value:
            raise UsageError(
                f"{settings.weights} has {key}={given[key]!r}, not {value!r}, which neither the fast "
                "engine nor --engine reference implements: plug this model in as your own codec"
            )
    config = hub_config(path, given, HUB_ENCODEC, settings)
    is_24khz = config == HUB_ENCODEC
    frame_rate = config["sampling_rate"] / math.prod(config["upsampling_ratios"])
    bits = math.ceil(frame_rate) * max(math.log2(config["codebook_size"]), 1)
    bandwidths = config_of(path, {} if is_24khz else given, {"target_bandwidths": _BANDWIDTHS})[
        "target_bandwidths"
    ]
    # The model has as many codebooks as its last bandwidth needs.
    counts = {kbps: max(int(min(kbps, bandwidths[-1]) * 1000 // bits), 1) for kbps in bandwidths}
    codebooks = _codebooks(settings, counts, DEFAULT_CODEBOOKS if is_24khz else None)
    info = StreamInfo(
        "encodec",
        config["sampling_rate"],
        frame_rate,
        codebook_size=config["codebook_size"],
        settings={"codebooks": codebooks} | ({} if is_24khz else {"model": config}),
    )
    if settings.engine == "fast":
        checkpoint = Checkpoint(path, read_with_hub_keys(path))
        return hashed(
            path, lambda: FastRecurrent.from_hub(info, checkpoint, config, choose_kernels(settings))
        )
    bandwidth = min(kbps for kbps, count in counts.items() if count >= codebooks)
    build = _with_its_package if is_24khz else _with_transformers
    return hashed(path, lambda: build(info, path, bandwidth, settings))


def _with_its_package(info: StreamInfo, path: Path, bandwidth: float, settings: CodecSettings) -> Codec:
    """It builds only the 24 kHz model, and reads no config."""
    require_torchaudio()  # which the package imports
    package = require("encodec", "encodec", "the reference engine for encodec")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # it uses torch's older weight_norm
        model = package.EncodecModel.encodec_model_24khz(pretrained=False)
    load_state(model, read_for(model, path), path, settings)
    model.set_target_bandwidth(bandwidth)
    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(clip[None, None])[0][0][0, : info.settings["codebooks"]],
        lambda codes: model.decode([(codes[None], None)])[0, 0],
    )


def _with_transformers(info: StreamInfo, path: Path, bandwidth: float, settings: CodecSettings) -> Codec:
    model, codebooks = from_pretrained("EncodecModel", path, settings), info.settings["codebooks"]
    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(clip[None, None], bandwidth=bandwidth).audio_codes[0, 0, :codebooks],
        lambda codes: model.decode(codes[None, None], [None]).audio_values[0, 0],
    )


def _codebooks(settings: CodecSettings, counts: dict[float, int], default: int | None) -> int:
    if settings.bandwidth is None:
        return settings.codebooks_within(max(counts.values()), default)
    if settings.bandwidth not in counts:
        choices = " or ".join(", ".join(f"{kbps:g}" for kbps in counts).rsplit(", ", 1))
        raise UsageError(f"--bandwidth must be {choices}, not {settings.bandwidth:g}")
    codebooks = counts[settings.bandwidth]
    if settings.codebooks not in (None, codebooks):
        raise UsageError(
            f"--bandwidth {settings.bandwidth:g} is {codebooks} codebooks, not {settings.codebooks}"
        )
    return codebooks
