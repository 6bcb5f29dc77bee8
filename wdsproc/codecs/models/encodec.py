"""Meta's EnCodec at 24 and 32 kHz. The fast engine never imports the `encodec` package, which is CC BY-NC."""

import math
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.configs import extract_config, require_model_type
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.models.recurrent import (
    ENCODEC_24KHZ,
    FastRecurrent,
    extract_encodec_config,
    read_with_hub_keys,
    read_with_model_keys,
)
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_pretrained, load_state
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import DEFAULT_CODEBOOKS, CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash
from wdsproc.core.errors import UsageError, require

_BANDWIDTHS_24KHZ = [1.5, 3.0, 6.0, 12.0, 24.0]  # These are in kbit/s.
# Both engines need these values. With any others, the codes mean nothing without scales or chunk borders, for
# which a member has no place.
_REQUIRED: dict[str, Any] = {"audio_channels": 1, "chunk_length_s": None, "normalize": False}


def load(settings: CodecSettings) -> Codec:
    """Build EnCodec for the chosen engine, from transformers' files or from the package's one file."""
    files = WeightFiles(settings)
    raw_config: dict[str, Any]
    if files.path.is_file():  # A bare file comes without a config, and is taken for the 24 kHz model.
        raw_config = {}
        path = files.path
    else:
        raw_config, path = files.get_config_and_tensor_file()
    _require_supported(raw_config, settings)
    config = extract_encodec_config(path, raw_config, ENCODEC_24KHZ, settings)
    frame_rate = config["sampling_rate"] / math.prod(config["upsampling_ratios"])

    is_24khz = config == ENCODEC_24KHZ
    bandwidths = _BANDWIDTHS_24KHZ
    if not is_24khz:
        bandwidth_config = extract_config(path, raw_config, {"target_bandwidths": _BANDWIDTHS_24KHZ})
        bandwidths = bandwidth_config["target_bandwidths"]
    codebooks_by_bandwidth = _count_codebooks(bandwidths, frame_rate, config["codebook_size"])
    codebooks = _choose_codebooks(
        settings, codebooks_by_bandwidth, default=DEFAULT_CODEBOOKS if is_24khz else None
    )

    stream_settings: dict[str, Any] = {"codebooks": codebooks}
    if not is_24khz:
        stream_settings["model"] = config
    info = StreamInfo(
        name="encodec",
        sample_rate=config["sampling_rate"],
        frame_rate=frame_rate,
        codebook_size=config["codebook_size"],
        settings=stream_settings,
    )
    if settings.engine == "fast":
        checkpoint = Checkpoint(path, read_with_hub_keys(path))
        return build_with_hash(
            path, lambda: FastRecurrent.from_hub_config(info, checkpoint, config, choose_kernels(settings))
        )

    # The publisher's models take a bandwidth, so they run at the lowest one that has enough codebooks.
    bandwidth = min(kbps for kbps, count in codebooks_by_bandwidth.items() if count >= codebooks)
    build_reference = _build_with_package if is_24khz else _build_with_transformers
    return build_with_hash(path, lambda: build_reference(info, path, bandwidth, settings))


def _require_supported(raw_config: dict[str, Any], settings: CodecSettings) -> None:
    """Raise UsageError unless the config is that of an EnCodec whose codes can be stored by themselves."""
    if "model_type" in raw_config:
        require_model_type(settings, raw_config, "EnCodec", "encodec")
    for key, value in _REQUIRED.items():
        if raw_config.get(key, value) != value:
            raise UsageError(
                f"{settings.weights} has {key}={raw_config[key]!r}, not {value!r}, which neither the fast "
                "engine nor --engine reference implements: plug this model in as your own codec"
            )


def _count_codebooks(bandwidths: list[float], frame_rate: float, codebook_size: int) -> dict[float, int]:
    """Return how many codebooks the model uses at each of its bandwidths, which are in kbit/s."""
    bits_per_code = max(math.log2(codebook_size), 1)
    bits_per_second = math.ceil(frame_rate) * bits_per_code  # This is what one codebook takes.
    counts = {}
    for kbps in bandwidths:
        # The model has only as many codebooks as its last bandwidth needs.
        usable_kbps = min(kbps, bandwidths[-1])
        counts[kbps] = max(int(usable_kbps * 1000 // bits_per_second), 1)
    return counts


def _choose_codebooks(
    settings: CodecSettings, codebooks_by_bandwidth: dict[float, int], default: int | None
) -> int:
    """Return how many codebooks `--bandwidth` or `--codebooks` asks for. A `default` of None is all."""
    if settings.bandwidth is None:
        return settings.codebooks_within(max(codebooks_by_bandwidth.values()), default)
    if settings.bandwidth not in codebooks_by_bandwidth:
        *others, last = [f"{kbps:g}" for kbps in codebooks_by_bandwidth]
        choices = last
        if others:
            choices = f"{', '.join(others)} or {last}"
        raise UsageError(f"--bandwidth must be {choices}, not {settings.bandwidth:g}")
    codebooks = codebooks_by_bandwidth[settings.bandwidth]
    if settings.codebooks not in (None, codebooks):
        raise UsageError(
            f"--bandwidth {settings.bandwidth:g} is {codebooks} codebooks, not {settings.codebooks}"
        )
    return codebooks


def _build_with_package(info: StreamInfo, path: Path, bandwidth: float, settings: CodecSettings) -> Codec:
    """Wrap the model of the `encodec` package, which builds only the 24 kHz model and reads no config.

    The model takes `[batch, 1, samples]`. It gives a list of chunks, each of which is a pair of codes,
    `[batch, codebooks, frames]`, and a scale. At 24 kHz there is one chunk, and its scale is None.
    """
    require_torchaudio()  # The package imports it.
    package = require("encodec", "encodec", "the reference engine for encodec")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The package uses torch's older weight_norm.
        model = package.EncodecModel.encodec_model_24khz(pretrained=False)
    load_state(model, read_with_model_keys(model, path), path, settings)
    model.set_target_bandwidth(bandwidth)
    codebooks = info.settings["codebooks"]

    def encode(clip: Tensor) -> Tensor:
        codes, _scale = model.encode(clip[None, None])[0]
        return codes[0, :codebooks]

    def decode(codes: Tensor) -> Tensor:
        return model.decode([(codes[None], None)])[0, 0]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)


def _build_with_transformers(
    info: StreamInfo, path: Path, bandwidth: float, settings: CodecSettings
) -> Codec:
    """Wrap transformers' model, which maps `[batch, 1, samples]` to `[chunks, batch, codebooks, frames]`."""
    model = load_pretrained("EncodecModel", path, settings)
    codebooks = info.settings["codebooks"]

    def encode(clip: Tensor) -> Tensor:
        return model.encode(clip[None, None], bandwidth=bandwidth).audio_codes[0, 0, :codebooks]

    def decode(codes: Tensor) -> Tensor:
        scales = [None]
        return model.decode(codes[None, None], scales).audio_values[0, 0]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)
