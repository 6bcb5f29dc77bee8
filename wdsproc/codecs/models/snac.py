"""SNAC: DAC's design with depthwise convolutions, and with codebooks at several rates.

Each level of the quantizer has one code for every `stride` rows of the encoder's output. To make one array
of `[codebooks, frames]`, the levels are folded: a frame is one code of the coarsest level, followed depth
first by the finer codes under it. With the strides 4, 2 and 1, a frame has 7 codes in this order:

    level 0    |       0       |
    level 1    |   1   |   4   |
    level 2    | 2 | 3 | 5 | 6 |
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.checkpoint import Checkpoint, refuse, respell_weight_norm
from wdsproc.codecs.configs import extract_config
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.choice import choose_kernels
from wdsproc.codecs.layers.flows import Layer, apply_layers, iter_blocks, make_wave_flow
from wdsproc.codecs.layers.quantizer import CosineQuantizer
from wdsproc.codecs.layers.snakenet import SnakenetBuilder
from wdsproc.codecs.layers.transformer import compute_rope_rotation, make_norm
from wdsproc.codecs.packed import PackedClips, join_tensors, round_up
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.reference import ReferenceCodec, load_state
from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import WeightFiles, build_with_hash, read_tensors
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
_DECODER_KEYS = {"decoder_dim", "decoder_rates", "noise"}
_HEAD_WIDTH = 64
_NORM_EPS = 1e-5


def load(settings: CodecSettings) -> Codec:
    """Build SNAC for the chosen engine."""
    raw_config, path = WeightFiles(settings).get_config_and_tensor_file()
    # SNAC is no model of transformers, so its config has no `model_type`.
    if "model_type" in raw_config or "encoder_rates" not in raw_config:
        raise UsageError(f"{settings.weights} holds a {raw_config.get('model_type')!r} model, not SNAC")
    config = extract_config(path, raw_config, _DEFAULTS, nullable=("attn_window_size",))
    strides = config["vq_strides"]
    if any(coarse % fine for coarse, fine in pairwise(strides)):
        raise UsageError(f"{settings.weights} has vq_strides={strides}, which do not fold into frames")
    if settings.engine == "fast":
        _require_known_config(path, raw_config, config)
    del config["latent_dim"]  # This key is only checked, and does not join the recipe.

    info = StreamInfo(
        name="snac",
        sample_rate=config["sampling_rate"],
        frame_rate=config["sampling_rate"] / math.prod(config["encoder_rates"]) / strides[0],
        codebook_size=config["codebook_size"],
        settings={"codebooks": len(list(_walk_frame(strides))), "model": config},
    )
    if settings.engine == "fast":
        return build_with_hash(path, lambda: FastSnac(info, Checkpoint(path), choose_kernels(settings)))
    return build_with_hash(path, lambda: _build_reference(info, path, raw_config, settings))


def _require_known_config(path: Path, raw_config: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuse a config that asks for something which the fast engine does not implement."""
    # The package passes the whole config to its model, so every key is meant to change something.
    for key, value in raw_config.items():
        if key not in _DEFAULTS and key not in _DECODER_KEYS:
            refuse(path, f"its config has {key}={value!r}")
    width = _compute_width(config)
    if config["latent_dim"] not in (None, width):
        refuse(path, f"its config has latent_dim={config['latent_dim']}, not {width}")


def _compute_width(config: dict[str, Any]) -> int:
    """Return the channels of the encoder's output. Each stage doubles them."""
    return config["encoder_dim"] * 2 ** len(config["encoder_rates"])


def _walk_frame(strides: Sequence[int], level: int = 0, place: int = 0) -> Iterator[tuple[int, int]]:
    """Yield each code of a frame, depth first, as its level and its place among that level's codes there."""
    yield level, place
    if level + 1 < len(strides):
        children = strides[level] // strides[level + 1]
        for child in range(children):
            yield from _walk_frame(strides, level + 1, place * children + child)


def _fold(levels: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """Fold the codes of all levels, each `[rows / stride]`, into `[codebooks, frames]`."""
    frames = len(levels[0])
    by_frame = [codes.view(frames, -1) for codes in levels]
    return torch.stack([by_frame[level][:, place] for level, place in _walk_frame(strides)])


def _unfold(codes: Tensor, strides: Sequence[int]) -> list[Tensor]:
    """Undo `_fold`: split `[codebooks, frames]` into the codes of each level, `[rows / stride]`."""
    codebooks_by_level: list[list[int]] = [[] for _ in strides]
    for codebook, (level, _place) in enumerate(_walk_frame(strides)):
        codebooks_by_level[level].append(codebook)
    return [codes[codebooks].T.flatten() for codebooks in codebooks_by_level]


def _build_reference(
    info: StreamInfo, path: Path, raw_config: dict[str, Any], settings: CodecSettings
) -> Codec:
    """Wrap the package's model, which maps `[batch, 1, samples]` to `[batch, codes]` for each level."""
    model = _load_package_model(path, raw_config, settings)
    strides = info.settings["model"]["vq_strides"]
    rows_per_frame = strides[0]
    frame_multiple = math.lcm(rows_per_frame, model.attn_window_size or 1) // rows_per_frame

    def encode(clip: Tensor) -> Tensor:
        levels = [level[0] for level in model.encode(clip[None, None])]
        return _fold(levels, strides)

    def decode(codes: Tensor) -> Tensor:
        """Decode `[codebooks, frames]` to `[samples]`.

        Attention needs whole windows, which a language model's output need not be. So the last frame is
        repeated, and the sound of the repeats is cut off.
        """
        frames = codes.shape[1]
        repeats = codes[:, -1:].expand(-1, -frames % frame_multiple)
        levels = _unfold(torch.cat([codes, repeats], 1), strides)
        wave = model.decode([level[None] for level in levels])[0, 0]
        return wave[: frames * rows_per_frame * int(model.hop_length)]

    return ReferenceCodec(info, settings, encode_one=encode, decode=decode)


def _load_package_model(path: Path, raw_config: dict[str, Any], settings: CodecSettings) -> Any:
    """Load the model of the `snac` package, from a file with either spelling of weight normalization."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The package uses torch's older jit.
        package = require("snac", "snac", "the reference engine for snac")
    try:
        model = package.SNAC(**raw_config)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the snac package refuses the config of {path}: {first_line(error)}") from error
    model_keys = {respell_weight_norm(key): key for key in model.state_dict()}
    tensors = {}
    for key, tensor in read_tensors(path).items():
        model_key = model_keys.get(respell_weight_norm(key), key)
        tensors[model_key] = tensor
    return load_state(model, tensors, path, settings)


class FastSnac(FastCodec):
    """The fast engine's encoder for SNAC: the front, local attention if any, and one more convolution."""

    def __init__(self, info: StreamInfo, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.info = info
        self.kernels = kernels
        config = info.settings["model"]
        encoder_strides = config["encoder_rates"]
        window = config["attn_window_size"]
        width = _compute_width(config)
        self.level_strides = config["vq_strides"]

        builder = SnakenetBuilder(checkpoint, kernels, depthwise=config["depthwise"])
        self.layers = builder.build_front(config["encoder_dim"], encoder_strides)
        next_module = len(encoder_strides) + 1
        if window:
            name = f"encoder.block.{next_module}"
            self.layers.append(
                _build_attention(checkpoint, name, width=width, window=window, kernels=kernels)
            )
            next_module += 1
        self.layers.append(builder.build_smoothing_conv(str(next_module), width))

        # Each clip is filled up to whole frames and to whole windows of attention.
        self.sample_multiple = math.prod(encoder_strides) * math.lcm(self.level_strides[0], window or 1)
        self.quantize = CosineQuantizer(
            checkpoint,
            strides=self.level_strides,
            width=width,
            codebook_size=config["codebook_size"],
            codebook_dim=config["codebook_dim"],
            kernels=kernels,
        )
        checkpoint.finish(r"decoder\.")

    def _encode(self, clips: Sequence[Tensor]) -> PackedClips:
        """Encode clips of `[samples]` to `[codebooks, frames]` each."""
        kernels = self.kernels
        rows_per_frame = self.level_strides[0]
        latent = apply_layers(make_wave_flow(clips, kernels, self.sample_multiple), self.layers, kernels)
        blocks = iter_blocks(latent, round_up(self.quantizer_rows(), rows_per_frame), kernels)
        codes = [_fold(self.quantize(block), self.level_strides) for block in blocks]
        frame_counts = [rows // rows_per_frame for rows in latent.lengths]
        return PackedClips(join_tensors(codes, axis=1), frame_counts, axis=1)


def _build_attention(
    checkpoint: Checkpoint, name: str, *, width: int, window: int, kernels: Kernels
) -> Layer:
    """Build SNAC's local attention, in which each `window` rows attend only to one another.

    The windows do not overlap, and each clip and each tile is a whole number of them. So the kernels can
    treat every window as a clip.
    """
    if width % _HEAD_WIDTH:
        refuse(checkpoint.path, f"its attention has a width of {width}")
    norm = make_norm(*checkpoint.take_affine(f"{name}.norm", width), _NORM_EPS, kernels)
    project_in = kernels.linear(checkpoint.take_weight(f"{name}.to_qkv", 3 * width, width))
    project_out = kernels.linear(checkpoint.take_weight(f"{name}.to_out", width, width))
    frequencies = checkpoint.take(f"{name}.rel_pos.inv_freq", _HEAD_WIDTH // 2)
    heads = width // _HEAD_WIDTH

    def run(x: Tensor) -> Tensor:
        """Map `[rows, width]` to the same shape."""
        lengths = [window] * (len(x) // window)
        qkv = project_in(norm(x)).contiguous().view(len(x), 3, heads, _HEAD_WIDTH)
        kernels.rotate(qkv, *compute_rope_rotation(lengths, frequencies, kernels))
        attended = x.new_empty(len(x), heads, _HEAD_WIDTH)
        attend = kernels.attention(lengths, window=None)
        attend(qkv, attended)
        return project_out(attended.flatten(1), add=x)

    return Layer(run, in_channels=width, taps=1, group=window)
