"""Descript's DAC, with the tokens of its `encode`, which only fills a clip up to a whole frame.

The weights come in two layouts, which name their modules differently: Descript's `weights.pth`, and the
files that transformers saves, here called the Hub's. `load` first brings either one to the Hub's names. The
fast engine then goes back to Descript's names, because SNAC has those too.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from wdsproc.codecs.checkpoint import Checkpoint, make_number_pattern, rename_module, respell_weight_norm
from wdsproc.codecs.configs import extract_config, require_model_type
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import Layer, apply_layers, iter_blocks, make_wave_flow
from wdsproc.codecs.layers.quantizer import CosineQuantizer
from wdsproc.codecs.layers.snakenet import SnakenetBuilder
from wdsproc.codecs.packed import PackedClips, join_tensors
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_from_tensors
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_checkpoint, read_tensors
from wdsproc.core.errors import UsageError

_DEFAULTS: dict[str, Any] = {
    "codebook_dim": 8,
    "codebook_size": 1024,
    "downsampling_ratios": [2, 4, 8, 8],
    "encoder_hidden_size": 64,
    "n_codebooks": 9,
    "sampling_rate": 16000,
}
# This maps each argument of Descript's model to its key in the Hub's config.
_HUB_CONFIG_KEYS = {
    "codebook_dim": "codebook_dim",
    "codebook_size": "codebook_size",
    "decoder_dim": "decoder_hidden_size",
    "encoder_dim": "encoder_hidden_size",
    "encoder_rates": "downsampling_ratios",
    "n_codebooks": "n_codebooks",
    "sample_rate": "sampling_rate",
}
_DESCRIPT_FILES = ("weights.pth", "dac/weights.pth")
_DESCRIPT_DEFAULT_RATE = 44100
# These are the Hub's names for modules that Descript numbers, in this order.
_ENCODER_STAGE_PARTS = ("res_unit1", "res_unit2", "res_unit3", "snake1", "conv1")
_DECODER_STAGE_PARTS = ("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3")
_UNIT_PARTS = ("snake1", "conv1", "snake2", "conv2")


def load(settings: CodecSettings) -> Codec:
    """Build DAC for the chosen engine, from weights in either layout."""
    files = WeightFiles(settings)
    path = _find_descript_file(files)
    if path is not None:
        raw_config, tensors = _read_descript_file(path)
    else:
        raw_config, path = files.get_config_and_tensor_file()
        require_model_type(settings, raw_config, "DAC", "dac")
        tensors = read_tensors(path)

    config = extract_config(path, raw_config, _DEFAULTS)
    codebooks = settings.codebooks_within(config["n_codebooks"], default=None)
    info = StreamInfo(
        name="dac",
        sample_rate=config["sampling_rate"],
        frame_rate=config["sampling_rate"] / math.prod(config["downsampling_ratios"]),
        codebook_size=config["codebook_size"],
        settings={"codebooks": codebooks, "model": config},
    )
    if settings.engine == "fast":
        checkpoint = make_descript_checkpoint(path, tensors, stage_count=len(config["downsampling_ratios"]))
        return build_with_hash(path, lambda: FastDac(info, checkpoint, choose_kernels(settings)))
    return build_with_hash(
        path, lambda: _build_reference(info, path, raw_config=raw_config, tensors=tensors, settings=settings)
    )


def make_descript_checkpoint(
    path: Path, tensors: dict[str, Tensor], stage_count: int, encoder_name: str = "encoder"
) -> Checkpoint:
    """Bring tensors from the Hub's names to Descript's. The Hub's file calls the encoder `encoder_name`."""
    descript_names = _map_hub_to_descript(stage_count, encoder_name)
    return Checkpoint(path, _rename_modules(tensors, descript_names), stored_names=_invert(descript_names))


def build_dac_encoder(
    checkpoint: Checkpoint, kernels: Kernels, *, channels: int, strides: Sequence[int], out_channels: int
) -> list[Layer]:
    """Build the front, a Snake and one more convolution, from `[samples, 1]` to `[frames, out_channels]`."""
    width = channels * 2 ** len(strides)
    builder = SnakenetBuilder(checkpoint, kernels, depthwise=False)
    layers = builder.build_front(channels, strides)
    layers[-1] = builder.append_snake(layers[-1], str(len(strides) + 1), width)
    layers.append(
        builder.build_conv(str(len(strides) + 2), in_channels=width, out_channels=out_channels, taps=3)
    )
    return layers


def _find_descript_file(files: WeightFiles) -> Path | None:
    """Return the file in Descript's layout that `--weights` stands for, or None for the Hub's layout."""
    if files.path.is_file():
        return files.path if files.path.suffix == ".pth" else None
    if files.find_local("config.json"):
        return None
    return files.find_local(*_DESCRIPT_FILES)


def _read_descript_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read a file of Descript's releases, and return its config and its tensors under the Hub's names."""
    contents = read_checkpoint(path)
    try:
        arguments = {"sample_rate": _DESCRIPT_DEFAULT_RATE} | contents["metadata"]["kwargs"]
        tensors = dict(contents["state_dict"])
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is not a DAC checkpoint: it lacks a state_dict or its metadata") from error
    raw_config = {key: arguments[name] for name, key in _HUB_CONFIG_KEYS.items() if name in arguments}
    stage_count = len(extract_config(path, raw_config, _DEFAULTS)["downsampling_ratios"])
    hub_names = _invert(_map_hub_to_descript(stage_count))
    return raw_config, _rename_modules(tensors, hub_names)


def _map_hub_to_descript(stage_count: int, encoder_name: str = "encoder") -> dict[str, str]:
    """Return Descript's name for each module that has another name on the Hub."""
    names = {}
    for hub_prefix, descript_prefix, stage_parts in (
        (encoder_name, "encoder.block", _ENCODER_STAGE_PARTS),
        ("decoder", "decoder.model", _DECODER_STAGE_PARTS),
    ):
        # One convolution comes before the stages, and a Snake and another convolution come after them.
        names[f"{hub_prefix}.conv1"] = f"{descript_prefix}.0"
        names[f"{hub_prefix}.snake1"] = f"{descript_prefix}.{stage_count + 1}"
        names[f"{hub_prefix}.conv2"] = f"{descript_prefix}.{stage_count + 2}"
        for stage in range(stage_count):
            names |= _map_stage(f"{hub_prefix}.block.{stage}", f"{descript_prefix}.{stage + 1}", stage_parts)
    return names


def _map_stage(hub_stage: str, descript_stage: str, parts: Sequence[str]) -> dict[str, str]:
    """Return Descript's name for each module of one stage, by its name on the Hub."""
    names = {}
    for index, part in enumerate(parts):
        hub_name = f"{hub_stage}.{part}"
        descript_name = f"{descript_stage}.block.{index}"
        if part.startswith("res_unit"):
            for unit_index, unit_part in enumerate(_UNIT_PARTS):
                names[f"{hub_name}.{unit_part}"] = f"{descript_name}.block.{unit_index}"
        else:
            names[hub_name] = descript_name
    return names


def _invert(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _rename_modules(tensors: dict[str, Tensor], new_names: dict[str, str]) -> dict[str, Tensor]:
    return {rename_module(respell_weight_norm(key), new_names): tensor for key, tensor in tensors.items()}


def _fold_weight_norm(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace each pair of `weight_g` and `weight_v` by a `weight`, as transformers has no weight norm."""
    tensors = {respell_weight_norm(key): tensor for key, tensor in tensors.items()}
    normed_weights = [key.removesuffix("_v") for key in tensors if key.endswith(".weight_v")]
    for key in normed_weights:
        gain = tensors.pop(f"{key}_g")
        direction = tensors.pop(f"{key}_v")
        tensors[key] = torch._weight_norm(direction.float(), gain.float(), 0)
    return tensors


def _build_reference(
    info: StreamInfo,
    path: Path,
    *,
    raw_config: dict[str, Any],
    tensors: dict[str, Tensor],
    settings: CodecSettings,
) -> Codec:
    """Wrap transformers' model, which takes `[batch, 1, samples]` and gives `[batch, codebooks, frames]`."""
    model = load_from_tensors(
        "DacModel", config=raw_config, tensors=_fold_weight_norm(tensors), path=path, settings=settings
    )
    samples_per_frame = math.prod(info.settings["model"]["downsampling_ratios"])
    codebooks = info.settings["codebooks"]

    def fill_last_frame(wave: Tensor) -> Tensor:
        return pad(wave, (0, -len(wave) % samples_per_frame))

    def encode(clip: Tensor) -> Tensor:
        return model.encode(fill_last_frame(clip)[None, None], codebooks).audio_codes[0]

    def decode(codes: Tensor) -> Tensor:
        wave = model.decode(audio_codes=codes[None]).audio_values[0]
        return fill_last_frame(wave)  # An odd stride leaves the sound a few samples short of whole frames.

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)


class FastDac(FastCodec):
    """The fast engine's encoder for DAC."""

    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info = info
        self.kernels = kernels
        config = info.settings["model"]
        strides = config["downsampling_ratios"]
        width = config["encoder_hidden_size"] * 2 ** len(strides)
        self.samples_per_frame = math.prod(strides)

        self.layers = build_dac_encoder(
            checkpoint, kernels, channels=config["encoder_hidden_size"], strides=strides, out_channels=width
        )

        codebooks = info.settings["codebooks"]
        self.quantize = CosineQuantizer(
            checkpoint,
            strides=[1] * codebooks,
            width=width,
            codebook_size=config["codebook_size"],
            codebook_dim=config["codebook_dim"],
            kernels=kernels,
        )
        unused_codebooks = make_number_pattern(range(codebooks, config["n_codebooks"]))
        checkpoint.finish(rf"decoder\.|quantizer\.quantizers\.({unused_codebooks})\.")

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[codebooks, frames]` each."""
        kernels = self.kernels
        latent = apply_layers(make_wave_flow(clips, kernels, self.samples_per_frame), self.layers, kernels)
        blocks = iter_blocks(latent, self.quantizer_rows(), kernels)  # Each is `[frames, width]`.
        codes = [torch.stack(self.quantize(block)) for block in blocks]
        return PackedClips(join_tensors(codes, axis=1), latent.lengths, axis=1)
