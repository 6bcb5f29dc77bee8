"""SpeechTokenizer: EnCodec's design at 16 kHz, but not causal, and with a bidirectional LSTM."""

import math
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse
from wdsproc.codecs.configs import extract_config_for_engine
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.seanet import SeanetShape
from wdsproc.codecs.models.recurrent import FastRecurrent, read_with_hub_keys, read_with_model_keys
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_state
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_config
from wdsproc.core.errors import UsageError, require

_PUBLISHED_FOLDER = "speechtokenizer_hubert_avg"  # The Hub repository has the model's files in here.
# These keys shape the encoder, and a config must have all of them. The values are the published model's.
_PUBLISHED_CONFIG: dict[str, Any] = {
    "activation": "ELU",
    "bidirectional": True,
    "codebook_size": 1024,
    "dimension": 1024,
    "lstm_layers": 2,
    "n_filters": 64,
    "n_q": 8,
    "n_residual_layers": 1,
    "residual_kernel_size": 3,
    "sample_rate": 16000,
    "strides": [8, 5, 4, 2],
}
_FIXED = ("activation", "n_residual_layers")


def load(settings: CodecSettings) -> Codec:
    """Build SpeechTokenizer for the chosen engine."""
    files = WeightFiles(settings)
    config_file = files.get(f"{_PUBLISHED_FOLDER}/config.json", "config.json")
    subfolder = ""
    if config_file.parent.name == _PUBLISHED_FOLDER:
        subfolder = f"{_PUBLISHED_FOLDER}/"
    path = files.get(f"{subfolder}SpeechTokenizer.pt", "SpeechTokenizer.pt")

    raw_config = read_config(config_file)
    missing = [key for key in _PUBLISHED_CONFIG if key not in raw_config]
    if missing:
        raise UsageError(f"{config_file} is not a SpeechTokenizer config: it lacks {', '.join(missing)}")
    config = extract_config_for_engine(
        path, raw_config, _PUBLISHED_CONFIG, fixed=_FIXED, engine=settings.engine
    )
    codebooks = settings.codebooks_within(config["n_q"])
    info = StreamInfo(
        name="speechtokenizer",
        sample_rate=config["sample_rate"],
        frame_rate=config["sample_rate"] / math.prod(config["strides"]),
        codebook_size=config["codebook_size"],
        semantic_codebooks=1,
        settings={"codebooks": codebooks, "model": config},
    )
    if settings.engine == "fast":
        return build_with_hash(path, lambda: _build_fast(info, path, settings))
    return build_with_hash(path, lambda: _build_reference(info, path, raw_config, settings))


def _build_fast(info: StreamInfo, path: Path, settings: CodecSettings) -> Codec:
    """Build the encoder that SpeechTokenizer shares with EnCodec, from the keys of its own config."""
    config = info.settings["model"]
    if config["lstm_layers"] < 2:
        refuse(path, f"its config has lstm_layers={config['lstm_layers']}")
    shape = SeanetShape(
        filters=config["n_filters"],
        strides=config["strides"][::-1],
        causal=False,
        pad_mode="reflect",
        conv_shortcut=True,
        residual_taps=config["residual_kernel_size"],
    )
    return FastRecurrent(
        info,
        Checkpoint(path, read_with_hub_keys(path)),
        shape,
        choose_kernels(settings),
        width=config["dimension"],
        lstm_layers=config["lstm_layers"],
        directions=2 if config["bidirectional"] else 1,
    )


def _build_reference(
    info: StreamInfo, path: Path, raw_config: dict[str, Any], settings: CodecSettings
) -> Codec:
    """Wrap the package's model, which takes `[batch, 1, samples]` and gives `[codebooks, batch, frames]`."""
    require_torchaudio()  # The package imports it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The package uses torch's older weight_norm and jit.
        package = require("speechtokenizer", "speechtokenizer", "the reference engine for speechtokenizer")
        model = package.SpeechTokenizer(raw_config)
    load_state(model, read_with_model_keys(model, path), path, settings)
    codebooks = info.settings["codebooks"]

    def encode(clip: Tensor) -> Tensor:
        return model.encode(clip[None, None], n_q=codebooks)[:, 0]

    def decode(codes: Tensor) -> Tensor:
        return model.decode(codes[:, None])[0, 0]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)
