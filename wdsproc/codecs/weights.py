"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading them safely.

Importing this does not import torch.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from wdsproc.codecs.protocol import Codec
from wdsproc.codecs.registry import CODECS, HUB_TENSOR_FILES
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core import limits
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.hashing import BackgroundHash
from wdsproc.core.text import text_of

if TYPE_CHECKING:
    from torch import Tensor

AnyCodec = TypeVar("AnyCodec", bound=Codec)
_begun: dict[Path, BackgroundHash] = {}


class WeightFiles:
    """The files behind `--weights`. The Hub's cache is locked, so a node downloads each file once."""

    def __init__(self, settings: CodecSettings) -> None:
        self.codec = settings.name
        self.origin = os.fspath(settings.weights or "")
        self.path = Path(self.origin).expanduser()
        self.on_hub = not self.path.exists()
        if self.on_hub and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.origin):
            raise UsageError(f"{self.codec} weights: {self.origin} is no file, folder or Hub repository")

    def at_hand(self, *names: str) -> Path | None:
        """The first of `names` that is there without a download."""
        folder = _cached_snapshot(self.origin) if self.on_hub else self.path
        return next((folder / name for name in names if (folder / name).is_file()), None) if folder else None

    def find(self, *names: str) -> Path | None:
        """The first of `names` that exists. A cached copy wins, so that a resume keeps its weights.

        Only the Hub's word that a file is not there moves on to the next, never a request that failed.
        """
        if (found := self.at_hand(*names)) or not self.on_hub:
            return found
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        for name in names:
            try:
                cached = try_to_load_from_cache(self.origin, name)
                if cached is None or isinstance(cached, str):  # or it is known not to exist
                    return Path(cached or hf_hub_download(self.origin, name))
            except Exception as error:  # the client's errors share no base class across its versions
                if not isinstance(error, errors.EntryNotFoundError) or isinstance(
                    error, errors.LocalEntryNotFoundError
                ):
                    raise UsageError(
                        f"{self.codec} weights: {self.origin} is not a local folder, and its {name} did not "
                        f"download ({first_line(error.__cause__ or error)}); "
                        f"pass a folder with --weights {self.codec}=PATH"
                    ) from error
        return None

    def get(self, *names: str) -> Path:
        if found := self.find(*names):
            return found
        if self.at_hand(f"{names[0]}.index.json"):
            raise UsageError(
                f"{self.codec} weights: {self.origin} is saved in several files, which wdsproc does not read:"
                " save it again with a larger max_shard_size"
            )
        place = "repository" if self.on_hub else "folder"
        raise UsageError(
            f"{self.codec} weights: {self.origin} is not a {place} that holds {' or '.join(names)}"
        )

    def hub_layout(self, inside: str = "") -> tuple[dict[str, Any], Path]:
        """The config, and the tensor file beside it."""
        config = read_config(self.get(f"{inside}config.json"))
        return config, self.get(*(inside + name for name in HUB_TENSOR_FILES))


def _cached_snapshot(repository: str) -> Path | None:
    """By the cache's documented layout. Asking the Hub's client would import and set up all its HTTP."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    try:
        return folder / "snapshots" / (folder / "refs" / "main").read_text()
    except (OSError, ValueError):
        return None


def read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > limits.TEXT_BYTES:
            raise ValueError(f"it is larger than the limit of {limits.TEXT_BYTES >> 20} MiB")
        config = json.loads(text_of(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return config


def read_checkpoint(path: Path) -> Any:
    """Tensors and plain values. No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises almost anything
        raise UsageError(f"{path} is not a readable checkpoint: {first_line(error)}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    from torch import is_tensor

    tensors = read_checkpoint(path)
    if not isinstance(tensors, dict) or not all(map(is_tensor, tensors.values())):
        raise UsageError(f"{path} is not a flat dict of tensors")
    return tensors


@contextmanager
def hashing_ahead(codecs: Iterable[CodecSettings]) -> Iterator[None]:
    """Begin on the weights that are at hand, for `hashed` to take up. Loading will name any fault."""
    with ExitStack() as stack:
        stack.callback(_begun.clear)
        for settings in codecs:
            if entry := CODECS.get(settings.name):
                with suppress(UsageError, OSError):
                    files = WeightFiles(replace(settings, weights=settings.weights or entry.weights))
                    if path := files.path if files.path.is_file() else files.at_hand(*entry.tensor_files):
                        _begun[path] = stack.enter_context(closing(BackgroundHash(path)))
        yield


def hashed(path: Path, build: Callable[[], AnyCodec]) -> AnyCodec:
    """The codec, with its weights' SHA-256 in its info. Hashing is as slow as building, so they overlap."""
    begun = _begun.pop(path, None)
    with closing(begun if begun and begun.is_current() else BackgroundHash(path)) as digest:
        codec = build()
        codec.info = replace(codec.info, weights_sha256=digest.result())
    return codec
