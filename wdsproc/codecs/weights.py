"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading them safely."""

import hashlib
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wdsproc.codecs.protocol import Codec
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.text import decode_text

HUB_TENSOR_FILES = ("model.safetensors", "pytorch_model.bin")


class WeightFiles:
    """The files behind `--weights`. The Hub's cache is locked, so a node downloads each file once."""

    def __init__(self, settings: CodecSettings) -> None:
        self.codec = settings.name
        self.origin = settings.weights or ""
        self.path = Path(self.origin).expanduser()
        self.on_hub = not self.path.exists()
        self._failure = ""
        if self.on_hub and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.origin):
            raise UsageError(f"{self.codec} weights: {self.origin} is no file, folder or Hub repository")

    def find(self, *names: str) -> Path | None:
        """The first of `names` that exists. A cached copy wins, so that a resume keeps its weights."""
        if not self.on_hub:
            return next((self.path / name for name in names if (self.path / name).is_file()), None)
        from huggingface_hub import hf_hub_download

        for cached_only in (True, False):
            for name in names:
                try:
                    return Path(hf_hub_download(self.origin, name, local_files_only=cached_only))
                except Exception as error:  # the client's errors share no base class across its versions
                    self._failure = first_line(error.__cause__ or error)
        return None

    def get(self, *names: str) -> Path:
        found = self.find(*names)
        if found:
            return found
        wanted = " or ".join(names)
        if self.on_hub:
            raise UsageError(
                f"{self.codec} weights: {self.origin} is not a local folder, and its {wanted} did not "
                f"download ({self._failure}); pass a folder with --weights {self.codec}=PATH"
            )
        raise UsageError(f"{self.codec} weights: {self.origin} is not a folder that holds {wanted}")

    def hub_layout(self) -> tuple[dict[str, Any], Path]:
        """The config, and the tensor file beside it."""
        return read_config(self.get("config.json")), self.get(*HUB_TENSOR_FILES)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(decode_text(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return config


def read_tensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises almost anything
        raise UsageError(f"{path} is not a readable checkpoint: {first_line(error)}") from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise UsageError(f"{path} is not a flat dict of tensors")
    return tensors


def hashed(path: Path, build: Callable[[], Codec]) -> Codec:
    """The codec, with its weights' SHA-256 in its info. Hashing is as slow as building, so they overlap."""
    with ThreadPoolExecutor(1) as pool:
        digest, codec = pool.submit(_sha256, path), build()
        codec.info = replace(codec.info, weights_sha256=digest.result())
    return codec


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            digest.update(block)
    return digest.hexdigest()
