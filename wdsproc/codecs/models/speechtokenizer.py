"""SpeechTokenizer: EnCodec's design at 16 kHz, not causal, with a bidirectional LSTM."""

import math
import warnings
from pathlib import Path
from typing import Any

from wdsproc.codecs.checkpoint import Checkpoint, engine_config, refuse
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.seanet import SeanetShape
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.recurrent import FastRecurrent, read_for, read_with_hub_keys
from wdsproc.codecs.reference import ReferenceCodec, load_state
from wdsproc.codecs.resample import require_torchaudio
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_config
from wdsproc.core.errors import UsageError, require

_PUBLISHED_FOLDER = "speechtokenizer_hubert_avg"
_PUBLISHED: dict[str, Any] = {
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


def load(settings: CodecSettings) -> Codec:
    files = WeightFiles(settings)
    config_file = files.get(f"{_PUBLISHED_FOLDER}/config.json", "config.json")
    folder = f"{_PUBLISHED_FOLDER}/" if config_file.parent.name == _PUBLISHED_FOLDER else ""
    path = files.get(f"{folder}SpeechTokenizer.pt", "SpeechTokenizer.pt")
    given = read_config(config_file)
    if missing := [key for key in _PUBLISHED if key not in given]:
        raise UsageError(f"{config_file} is not a SpeechTokenizer config: it lacks {', '.join(missing)}")
    config = engine_config(path, given, _PUBLISHED, ("activation", "n_residual_layers"), settings.engine)
    codebooks = settings.codebooks_within(config["n_q"])
    info = StreamInfo(
        "speechtokenizer",
        config["sample_rate"],
        config["sample_rate"] / math.prod(config["strides"]),
        codebook_size=config["codebook_size"],
        semantic_codebooks=1,
        settings={"codebooks": codebooks, "model": config},
    )
    return hashed(path, lambda: _build(info, path, given, settings))


def _build(info: StreamInfo, path: Path, given: dict[str, Any], settings: CodecSettings) -> Codec:
    codebooks, config = info.settings["codebooks"], info.settings["model"]
    if settings.engine == "fast":
        if config["lstm_layers"] < 2:
            refuse(path, f"its config has lstm_layers={config['lstm_layers']}")
        shape = SeanetShape(
            config["n_filters"],
            config["strides"][::-1],
            causal=False,
            mode="reflect",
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
    require_torchaudio()  # which the package imports
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # it uses torch's older weight_norm and jit
        package = require("speechtokenizer", "speechtokenizer", "the reference engine for speechtokenizer")
        model = package.SpeechTokenizer(given)
    load_state(model, read_for(model, path), path, settings)
    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(clip[None, None], n_q=codebooks)[:, 0],
        lambda codes: model.decode(codes[:, None])[0, 0],
    )
