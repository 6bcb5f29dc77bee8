"""The reference engine, which runs the publisher's own model on one clip at a time.

The fast engine is checked against these codecs. It has no decoders, so they also do all decoding.
"""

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

from wdsproc.codecs.precision import use_precision
from wdsproc.codecs.protocol import Codec, StreamInfo
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line, require

_MATCHES_NO_KEY = "^$"
_MAX_REASON_CHARS = 300


@dataclass
class ReferenceCodec:
    """A codec that is made of functions which call the publisher's model.

    Attributes:
        encode_one: Maps one clip, `[samples]`, to its array, such as `[codebooks, frames]`.
        decode: Maps int64 `[codebooks, frames]` back to `[samples]`. It is None without a decoder.
        decoded_rate: The sample rate of what `decode` returns, if that differs from `info.sample_rate`.
    """

    info: StreamInfo
    settings: CodecSettings
    encode_one: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] | None = None
    decoded_rate: int | None = None

    def encode(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Return an array with the axes `info.axes` for each clip of `[samples]`."""
        dtype = getattr(torch, self.info.dtype)
        with self.active(clips[0].device):
            return [self.encode_one(clip).to(dtype) for clip in clips]

    @contextmanager
    def active(self, device: torch.device) -> Iterator[None]:
        """Run the block without gradients, at the precision that the settings ask for."""
        precision = self.settings.precision
        with (
            torch.inference_mode(),
            use_precision(precision, device),
            torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"),
        ):
            yield


def no_decoder_error(codec_name: str) -> UsageError:
    """Return the error for a request for sound from a codec that only encodes."""
    return UsageError(f"{codec_name} has no decoder: it cannot be turned back into sound")


def decoded_rate(codec: Codec) -> int:
    """Return the sample rate of the sound that the codec's decoder makes."""
    return getattr(codec, "decoded_rate", None) or codec.info.sample_rate


@torch.inference_mode()
def decode_to_sound(codec: Any, codes: np.ndarray, device: torch.device) -> np.ndarray:
    """Decode `[codebooks, frames]` to float32 `[samples]` on the host."""
    codes_on_device = torch.from_numpy(codes.astype(np.int64)).to(device)
    return codec.decode(codes_on_device).float().cpu().numpy()


def import_transformers_class(name: str, settings: CodecSettings) -> Any:
    """Return a class of transformers by its name, and silence that library's warnings and progress bars."""
    transformers = require("transformers", "transformers", f"the publisher's model of {settings.name}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not hasattr(transformers, name):
        raise UsageError(
            f"transformers {transformers.__version__} has no {name}: pip install -U transformers"
        )
    return getattr(transformers, name)


def load_pretrained(class_name: str, tensor_file: Path, settings: CodecSettings) -> Any:
    """Load a model of transformers from the folder that holds `tensor_file`, with no tensor left random."""
    model_class = import_transformers_class(class_name, settings)
    load = partial(model_class.from_pretrained, tensor_file.parent)
    # HuBERT and its kin use this tensor in training only.
    return _load_completely(load, tensor_file, settings, optional="masked_spec_embed")


def load_from_tensors(
    class_name: str,
    *,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    path: Path,
    settings: CodecSettings,
    optional: str = _MATCHES_NO_KEY,
) -> Any:
    """Build a model of transformers from a config and from tensors that were read from `path`.

    Only the tensors whose keys match the regular expression `optional` may be missing.
    """
    model_class = import_transformers_class(class_name, settings)

    def load(**options: Any) -> Any:
        model_config = model_class.config_class(**config)
        return model_class.from_pretrained(None, config=model_config, state_dict=tensors, **options)

    return _load_completely(load, path, settings, optional)


def _load_completely(load: Callable[..., Any], path: Path, settings: CodecSettings, optional: str) -> Any:
    """Call `load`, and refuse a model with missing tensors, which transformers would fill at random."""
    try:
        model, loading_info = load(dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # transformers passes on whatever its parsers and validators raise.
        raise UsageError(f"transformers cannot load {path}: {first_line(error)}") from error
    missing = sorted(key for key in loading_info["missing_keys"] if not re.search(optional, key))
    if missing:
        raise UsageError(f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.eval().to(settings.device)


def load_state(model: Any, tensors: dict[str, Tensor], path: Path, settings: CodecSettings) -> Any:
    """Load the tensors from `path` into a model of the publisher's package, and move it to the device."""
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARS]
        raise UsageError(f"{path} does not fit the {settings.name} package's model: {reason}") from error
    return model.eval().to(settings.device)
