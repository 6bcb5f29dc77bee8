"""What the reference engine's codecs share: the publisher's model, one clip at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsproc.codecs.precision import arithmetic
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line, require


@dataclass
class ReferenceCodec:
    info: StreamInfo
    settings: CodecSettings
    encode_one: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] | None = None
    """int64 `[codebooks, frames]` back to `[samples]`, for the models that have a decoder."""
    decoded_rate: int | None = None
    """Where it is not the rate that is encoded."""

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        with self.active(clips[0].device):
            return [self.encode_one(clip).to(getattr(torch, self.info.dtype)) for clip in clips]

    @contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        precision = self.settings.precision
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=precision == "bf16")
        with torch.inference_mode(), arithmetic(precision, device), autocast():
            yield


def decoded_rate(codec: Codec) -> int:
    return getattr(codec, "decoded_rate", None) or codec.info.sample_rate


@torch.inference_mode()
def decoded_sound(codec: Any, codes: np.ndarray, device: torch.device) -> np.ndarray:
    """`[codebooks, frames]` to float32 `[samples]`."""
    return codec.decode(torch.from_numpy(codes.astype(np.int64)).to(device)).float().cpu().numpy()


def transformers_class(name: str, settings: CodecSettings) -> Any:
    transformers = require("transformers", "transformers", f"the publisher's model of {settings.name}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not hasattr(transformers, name):
        raise UsageError(
            f"transformers {transformers.__version__} has no {name}: pip install -U transformers"
        )
    return getattr(transformers, name)


def from_pretrained(class_name: str, tensor_file: Path, settings: CodecSettings) -> Any:
    """A transformers model from the folder that holds `tensor_file`, with none of it left random."""
    load = partial(transformers_class(class_name, settings).from_pretrained, tensor_file.parent)
    return _whole(load, tensor_file, settings, "masked_spec_embed")


def from_tensors(
    class_name: str,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    path: Path,
    settings: CodecSettings,
    optional: str = "^$",
) -> Any:
    """The same from what has been read. Tensors that match `optional` may be missing."""
    model = transformers_class(class_name, settings)

    def load(**options: Any) -> Any:
        return model.from_pretrained(None, config=model.config_class(**config), state_dict=tensors, **options)

    return _whole(load, path, settings, optional)


def _whole(load: Callable[..., Any], path: Path, settings: CodecSettings, optional: str) -> Any:
    try:
        model, loading = load(dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # it raises whatever its parsers and validators raise
        raise UsageError(f"transformers cannot load {path}: {first_line(error)}") from error
    missing = sorted(key for key in loading["missing_keys"] if not re.search(optional, key))
    if missing:
        raise UsageError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.eval().to(settings.device)


def load_state(model: Any, tensors: dict[str, Tensor], path: Path, settings: CodecSettings) -> Any:
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"{path} does not fit the {settings.name} package's model: {reason}") from error
    return model.eval().to(settings.device)
