"""SNAC: DAC's design with depthwise convolutions, and codebooks at several rates."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, config_of, plain_weight_norm, refuse
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import Layer, blocks, flow_of_waves, through
from wdsproc.codecs.layers.quantizer import CosineQuantizer
from wdsproc.codecs.layers.snakenet import Snakenet
from wdsproc.codecs.layers.transformer import make_norm, rotation
from wdsproc.codecs.packed import PackedClips, join
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_state
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, hashed, read_tensors
from wdsproc.core.errors import UsageError, first_line, require

_DEFAULTS: dict[str, Any] = {
    "attn_window_size": 32,
    "codebook_dim": 8,
    "codebook_size": 4096,
    "depthwise": True,
    "encoder_dim": 64,
    "encoder_rates": [3, 3, 7, 7],
    "latent_dim": None,
    "sampling_rate": 44100,
    "vq_strides": [8, 4, 2, 1],
}
_OF_THE_DECODER = {"decoder_dim", "decoder_rates", "noise"}
_HEAD_WIDTH = 64


def load(settings: CodecSettings) -> Codec:
    given, path = WeightFiles(settings).hub_layout()
    if "model_type" in given or "encoder_rates" not in given:
        raise UsageError(f"{settings.weights} holds a {given.get('model_type')!r} model, not SNAC")
    config = config_of(path, given, _DEFAULTS, nullable=("attn_window_size",))
    strides, width = config["vq_strides"], config["encoder_dim"] << len(config["encoder_rates"])
    if any(coarse % fine for coarse, fine in pairwise(strides)):
        raise UsageError(f"{settings.weights} has vq_strides={strides}, which do not fold into frames")
    if settings.engine == "fast":
        # The package passes the whole config to its model, so every key is meant to change something.
        for key in given.keys() - _DEFAULTS.keys() - _OF_THE_DECODER:
            refuse(path, f"its config has {key}={given[key]!r}")
        if config["latent_dim"] not in (None, width):
            refuse(path, f"its config has latent_dim={config['latent_dim']}, not {width}")
    del config["latent_dim"]
    info = StreamInfo(
        "snac",
        config["sampling_rate"],
        config["sampling_rate"] / math.prod(config["encoder_rates"]) / strides[0],
        codebook_size=config["codebook_size"],
        settings={"codebooks": len(list(_folding(strides))), "model": config},
    )
    if settings.engine == "fast":
        return hashed(path, lambda: FastSnac(info, Checkpoint(path), choose_kernels(settings)))
    return hashed(path, lambda: _reference(info, path, given, settings))


def _folding(strides: Sequence[int], level: int = 0, place: int = 0) -> Iterator[tuple[int, int]]:
    """For each row of a frame, depth first: its level, and which of that level's codes in the frame it is."""
    yield level, place
    if level + 1 < len(strides):
        children = strides[level] // strides[level + 1]
        for child in range(children):
            yield from _folding(strides, level + 1, place * children + child)


def _folded(levels: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    by_frame = [codes.view(len(levels[0]), -1) for codes in levels]
    return torch.stack([by_frame[level][:, place] for level, place in _folding(strides)])


def _unfolded(codes: Tensor, strides: Sequence[int]) -> list[Tensor]:
    levels = [level for level, _ in _folding(strides)]
    return [
        codes[[row for row, own in enumerate(levels) if own == level]].T.flatten()
        for level in range(len(strides))
    ]


def _reference(info: StreamInfo, path: Path, given: dict[str, Any], settings: CodecSettings) -> Codec:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it uses torch's older jit
        package = require("snac", "snac", "the reference engine for snac")
    try:
        model = package.SNAC(**given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the snac package refuses the config of {path}: {first_line(error)}") from error
    names = {plain_weight_norm(key): key for key in model.state_dict()}
    tensors = {names.get(plain_weight_norm(key), key): value for key, value in read_tensors(path).items()}
    load_state(model, tensors, path, settings)
    strides = info.settings["model"]["vq_strides"]
    whole = math.lcm(strides[0], model.attn_window_size or 1) // strides[0]

    def decode(codes: Tensor) -> Tensor:
        """Attention needs whole windows, which a language model's output need not be."""
        frames = codes.shape[1]
        filled = torch.cat([codes, codes[:, -1:].expand(-1, -frames % whole)], 1)
        wave = model.decode([level[None] for level in _unfolded(filled, strides)])[0, 0]
        return wave[: frames * strides[0] * int(model.hop_length)]

    return ReferenceCodec(
        info,
        settings,
        lambda clip: _folded([level[0] for level in model.encode(clip[None, None])], strides),
        decode,
    )


class FastSnac(FastCodec):
    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info, self.kernels, config = info, kernels, info.settings["model"]
        rates, window, self.strides = (config[k] for k in ("encoder_rates", "attn_window_size", "vq_strides"))
        width, net = config["encoder_dim"] << len(rates), Snakenet(checkpoint, kernels, config["depthwise"])
        self.layers = net.front(config["encoder_dim"], rates)
        if window:
            self.layers.append(
                _attention(checkpoint, f"encoder.block.{len(rates) + 1}", width, window, kernels)
            )
        self.layers.append(net.smoothing(str(len(rates) + 1 + bool(window)), width))
        self.multiple = math.prod(rates) * math.lcm(self.strides[0], window or 1)
        book = config["codebook_size"], config["codebook_dim"]
        self.quantize = CosineQuantizer(checkpoint, self.strides, width, book, kernels)
        checkpoint.finish(r"decoder\.")

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        kernels, coarsest = self.kernels, self.strides[0]
        latent = through(flow_of_waves(clips, kernels, self.multiple), self.layers, kernels)
        rows = -(-kernels.tile_rows(self.info.codebook_size or 1) // coarsest) * coarsest
        codes = [_folded(self.quantize(block), self.strides) for block in blocks(latent, rows, kernels)]
        return PackedClips(join(codes, 1), [length // coarsest for length in latent.lengths], 1)


def _attention(checkpoint: Checkpoint, name: str, width: int, window: int, kernels: Kernels) -> Layer:
    """Windows do not overlap, and each clip and each tile is a whole number of them."""
    if width % _HEAD_WIDTH:
        refuse(checkpoint.path, f"its attention has a width of {width}")
    norm = make_norm(*checkpoint.affine(f"{name}.norm", width), 1e-5, kernels)
    project = kernels.linear(checkpoint.weight(f"{name}.to_qkv", 3 * width, width))
    finish = kernels.linear(checkpoint.weight(f"{name}.to_out", width, width))

    rates = checkpoint.take(f"{name}.rel_pos.inv_freq", _HEAD_WIDTH // 2)

    def run(x: Tensor) -> Tensor:
        lengths = [window] * (len(x) // window)
        qkv = project(norm(x)).contiguous().view(len(x), 3, -1, _HEAD_WIDTH)
        kernels.rotate(qkv, *rotation(lengths, rates, kernels))
        mixed = x.new_empty(len(x), width // _HEAD_WIDTH, _HEAD_WIDTH)
        kernels.attention(lengths, None)(qkv, mixed)
        return finish(mixed.flatten(1), add=x)

    return Layer(run, width, 1, group=window)
