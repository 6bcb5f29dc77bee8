"""Descript's DAC, with the tokens of its `encode`, which only fills a clip up to a whole frame."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.checkpoint import Checkpoint, config_of, plain_weight_norm, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import blocks, flow_of_waves, through
from wdsproc.codecs.layers.quantizer import CosineQuantizer
from wdsproc.codecs.layers.snakenet import Snakenet
from wdsproc.codecs.packed import PackedClips, join
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, from_tensors
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_checkpoint, read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = {
    "codebook_dim": 8,
    "codebook_size": 1024,
    "downsampling_ratios": [2, 4, 8, 8],
    "encoder_hidden_size": 64,
    "n_codebooks": 9,
    "sampling_rate": 16000,
}
_HUB_NAMES = {
    "codebook_dim": "codebook_dim",
    "codebook_size": "codebook_size",
    "decoder_dim": "decoder_hidden_size",
    "encoder_dim": "encoder_hidden_size",
    "encoder_rates": "downsampling_ratios",
    "n_codebooks": "n_codebooks",
    "sample_rate": "sampling_rate",
}
_OWN_FILES = ("weights.pth", "dac/weights.pth")
_IN_A_UNIT = ("snake1", "conv1", "snake2", "conv2")


def load(settings: CodecSettings) -> Codec:
    files = WeightFiles(settings)
    own = (
        files.path
        if files.path.is_file()
        else None
        if files.at_hand("config.json")
        else files.at_hand(*_OWN_FILES)
    )
    if own and own.suffix == ".pth":
        path, (given, tensors) = own, _read_own(own)
    else:
        given, path = files.hub_layout()
        require_model_type(settings, given, "DAC", "dac")
        tensors = read_tensors(path)
    config = config_of(path, given, _DEFAULTS)
    info = StreamInfo(
        "dac",
        config["sampling_rate"],
        config["sampling_rate"] / math.prod(config["downsampling_ratios"]),
        codebook_size=config["codebook_size"],
        settings={"codebooks": settings.codebooks_within(config["n_codebooks"], None), "model": config},
    )
    stages = len(config["downsampling_ratios"])
    if settings.engine == "fast":
        names = _own_names(stages)
        checkpoint = Checkpoint(path, _renamed(tensors, names), {own: hub for hub, own in names.items()})
        return hashed(path, lambda: FastDac(info, checkpoint, choose_kernels(settings)))
    return hashed(path, lambda: _reference(info, path, given, tensors, settings))


def _read_own(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The file of Descript's releases, as the config and tensors that transformers would have."""
    stored = read_checkpoint(path)
    try:
        arguments = {"sample_rate": 44100} | stored["metadata"]["kwargs"]
        tensors = dict(stored["state_dict"])
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a DAC checkpoint: it lacks a state_dict or its metadata") from error
    given = {hub: arguments[own] for own, hub in _HUB_NAMES.items() if own in arguments}
    stages = len(config_of(path, given, _DEFAULTS)["downsampling_ratios"])
    return given, _renamed(tensors, {own: hub for hub, own in _own_names(stages).items()})


def _own_names(stages: int) -> dict[str, str]:
    """Descript's name for each module that transformers calls otherwise."""
    names = {}
    for half, stack, parts in (
        ("encoder", "encoder.block", ("res_unit1", "res_unit2", "res_unit3", "snake1", "conv1")),
        ("decoder", "decoder.model", ("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3")),
    ):
        for name, number in (("conv1", 0), ("snake1", stages + 1), ("conv2", stages + 2)):
            names[f"{half}.{name}"] = f"{stack}.{number}"
        for stage in range(stages):
            for number, part in enumerate(parts):
                hub, own = f"{half}.block.{stage}.{part}", f"{stack}.{stage + 1}.block.{number}"
                inner = {f"{hub}.{name}": f"{own}.block.{n}" for n, name in enumerate(_IN_A_UNIT)}
                names |= inner if part.startswith("res_unit") else {hub: own}
    return names


def _renamed(tensors: dict[str, Tensor], modules: dict[str, str]) -> dict[str, Tensor]:
    parts = ((*plain_weight_norm(key).rpartition("."), tensor) for key, tensor in tensors.items())
    return {f"{modules.get(module, module)}{dot}{leaf}": tensor for module, dot, leaf, tensor in parts}


def _reference(
    info: StreamInfo, path: Path, given: dict[str, Any], tensors: dict[str, Tensor], settings: CodecSettings
) -> Codec:
    tensors = _renamed(tensors, {})
    for key in [key for key in tensors if key.endswith(".weight_v")]:  # transformers has no weight norm
        gain = tensors.pop(re.sub("v$", "g", key))
        tensors[key.removesuffix("_v")] = torch._weight_norm(tensors.pop(key).float(), gain.float(), 0)
    model = from_tensors("DacModel", given, tensors, path, settings)
    hop, codebooks = math.prod(info.settings["model"]["downsampling_ratios"]), info.settings["codebooks"]

    def decode(codes: Tensor) -> Tensor:
        """An odd stride leaves the sound a few samples short of whole frames."""
        wave = model.decode(audio_codes=codes[None]).audio_values[0]
        return pad(wave, (0, -len(wave) % hop))

    return ReferenceCodec(
        info,
        settings,
        lambda clip: model.encode(pad(clip, (0, -len(clip) % hop))[None, None], codebooks).audio_codes[0],
        decode,
    )


class FastDac(FastCodec):
    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels, config = info, kernels, info.settings["model"]
        strides, net = config["downsampling_ratios"], Snakenet(checkpoint, kernels, depthwise=False)
        width, self.hop = config["encoder_hidden_size"] << len(strides), math.prod(strides)
        *front, last = net.front(config["encoder_hidden_size"], strides)
        self.layers = [
            *front,
            net.then_snake(last, str(len(strides) + 1), width),
            net.conv(str(len(strides) + 2), width, width, 3),
        ]
        kept, book = info.settings["codebooks"], (config["codebook_size"], config["codebook_dim"])
        self.quantize = CosineQuantizer(checkpoint, [1] * kept, width, book, kernels)
        later = "|".join(str(n) for n in range(kept, config["n_codebooks"])) or "none"
        checkpoint.finish(rf"decoder\.|quantizer\.quantizers\.({later})\.")

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels = self.kernels
        latent = through(flow_of_waves(clips, kernels, self.hop), self.layers, kernels)
        rows = kernels.tile_rows(self.info.codebook_size or 1)
        codes = [torch.stack(self.quantize(block)) for block in blocks(latent, rows, kernels)]
        return PackedClips(join(codes, 1), latent.lengths, 1)
