"""The published models on torch's meta device, where tensors have shapes and no values."""

import json
import random
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from safetensors.torch import save_file

from devkit.shapes import HIGGS_CONFIG, SNAC_24KHZ, SPEECHTOKENIZER_CONFIG, VARIANTS, codec_of
from wdsproc.codecs.checkpoint import Checkpoint
from wdsproc.codecs.fast import FastCodec
from wdsproc.codecs.kernels.base import Kernels
from wdsproc.codecs.kernels.designs import DESIGNS
from wdsproc.codecs.kernels.triton.kernels import TritonKernels
from wdsproc.codecs.kernels.triton.launcher import BlockSizes, Launcher
from wdsproc.codecs.models.s3 import describe_s3
from wdsproc.codecs.models.s3_fast import FastS3, S3Weights
from wdsproc.codecs.packed import PackedClips
from wdsproc.codecs.registry import CODECS
from wdsproc.codecs.settings import CodecSettings

META = torch.device("meta")
MEMORY = 80 << 30
RATE = 44100
# A config that names no size gives the published one.
_CONFIGS = {
    "speechtokenizer": SPEECHTOKENIZER_CONFIG,
    "snac": SNAC_24KHZ,
    "dac": {"model_type": "dac", "sampling_rate": 44100},
    "qwen3tts": {"model_type": "qwen3_tts_tokenizer_12hz"},
    "higgs": HIGGS_CONFIG | {"model_type": "higgs_audio_v2_tokenizer"},
}
_S3_WIDTH = 1280
_S3_LAYERS = {2: 6, 3: 12}


class Launch(NamedTuple):
    kernel: Any
    arguments: Sequence[Any]
    constants: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.constants


class Recorder(Launcher):
    def __init__(self, capability: tuple[int, int] = (9, 0)) -> None:
        super().__init__(META, BlockSizes.for_gpu(capability))
        self.launches: list[Launch] = []

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.launches.append(Launch(kernel, arguments, constants))

    def kernels(self, precision: str = "fp32", designs: Sequence[str] = DESIGNS) -> Kernels:
        return TritonKernels(self, precision, MEMORY, designs)


def shapes_only(name: str, kernels: Kernels) -> FastCodec:
    """Build the model at its published size, with a checkpoint that makes up any tensor it is asked for."""
    with mock.patch.object(Checkpoint, "take", lambda _, key, *shape: torch.empty(shape, device=META)):
        if codec_of(name) == "s3":
            return _build_s3(name, kernels)
        return _load_from_config(name, kernels)


def _build_s3(name: str, kernels: Kernels) -> FastCodec:
    """Build S3Tokenizer directly, as it has no config and `load` would read its sizes from the tensors."""
    path = Path(name)
    layers = _S3_LAYERS[VARIANTS.get(name, {}).get("version", 2)]
    return FastS3(describe_s3(path, layers), S3Weights(Checkpoint(path, tensors={}), _S3_WIDTH), kernels)


def _load_from_config(name: str, kernels: Kernels) -> FastCodec:
    """Call the codec's own `load` on a folder that has a config and no tensors."""
    codec = codec_of(name)
    module = import_module(CODECS[codec].factory.partition(":")[0])
    config = _CONFIGS.get(codec, {"model_type": codec})
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(module, "choose_kernels", lambda _: kernels),
    ):
        Path(folder, "config.json").write_text(json.dumps(config | VARIANTS.get(name, {})))
        save_file({}, Path(folder, "model.safetensors"))
        torch.save({}, Path(folder, "SpeechTokenizer.pt"))
        return module.load(CodecSettings(codec, folder))


def clip_lengths(seconds: float, shortest: float, longest: float) -> list[int]:
    """In samples at `RATE`."""
    draw, lengths, left = random.Random(0), [], round(seconds * RATE)
    while left > RATE // 40:
        lengths.append(min(round(draw.uniform(shortest, longest) * RATE), left))
        left -= lengths[-1]
    return lengths


@torch.inference_mode()
def encode(codec: FastCodec, lengths: Sequence[int]) -> None:
    clips = PackedClips(torch.empty(sum(lengths), device=META), lengths)
    codec.encode_packed(codec.kernels.resample(clips, [RATE] * len(lengths), codec.info.sample_rate))
