"""A model's files: finding them in a folder or on the Hugging Face Hub, reading them safely, hashing them.

Importing this module does not import torch, so the weights can be hashed while torch is imported.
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

_HUB_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_early_hashes: dict[Path, BackgroundHash] = {}  # These were begun before their codecs were built.


class WeightFiles:
    """The files behind `--weights`, which names a folder, a file or a Hub repository.

    The Hub's cache is locked, so a node downloads each file once however many ranks it runs.

    Attributes:
        location: The value of `--weights`, as the user gave it.
        path: The same as a local path, which does not exist if `on_hub` is set.
    """

    def __init__(self, settings: CodecSettings) -> None:
        self.codec_name = settings.name
        self.location = os.fspath(settings.weights or "")
        self.path = Path(self.location).expanduser()
        self.on_hub = not self.path.exists()
        if self.on_hub and not re.fullmatch(_HUB_REPOSITORY, self.location):
            raise UsageError(
                f"{self.codec_name} weights: {self.location} is no file, folder or Hub repository"
            )

    def find_local(self, *names: str) -> Path | None:
        """Return the first of these files that is on this machine, in the folder or in the Hub's cache."""
        for name in names:
            path = _find_in_hub_cache(self.location, name) if self.on_hub else self.path / name
            if path is not None and path.is_file():
                return path
        return None

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that exists, and download it if need be.

        A cached copy of any of them wins, so that a resumed job keeps its weights.
        """
        path = self.find_local(*names)
        if path is not None or not self.on_hub:
            return path
        for name in names:
            path = self._download(name)
            if path is not None:
                return path
        return None

    def _download(self, name: str) -> Path | None:
        """Download a file from the Hub, or return None if the Hub says that there is no such file.

        A request that fails is an error. Moving on to the next name then would change the weights.
        """
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.location, name)
            if cached is None:
                return Path(hf_hub_download(self.location, name))
            if isinstance(cached, str):
                return Path(cached)
            return None  # The cache remembers that the Hub has no such file.
        except Exception as error:  # The client's errors share no base class across its versions.
            # The subclass LocalEntryNotFoundError means that the Hub could not be asked.
            is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_unanswered:
                return None
            raise UsageError(
                f"{self.codec_name} weights: {self.location} is not a local folder, and its {name} did not "
                f"download ({first_line(error.__cause__ or error)}); "
                f"pass a folder with --weights {self.codec_name}=PATH"
            ) from error

    def get(self, *names: str) -> Path:
        """Return what `find` returns, but raise UsageError if none of the files exists."""
        path = self.find(*names)
        if path is not None:
            return path
        if self.find_local(f"{names[0]}.index.json"):
            raise UsageError(
                f"{self.codec_name} weights: {self.location} is saved in several files, which wdsproc does "
                "not read: save it again with a larger max_shard_size"
            )
        kind = "repository" if self.on_hub else "folder"
        raise UsageError(
            f"{self.codec_name} weights: {self.location} is not a {kind} that holds {' or '.join(names)}"
        )

    def get_config_and_tensor_file(self, subfolder: str = "") -> tuple[dict[str, Any], Path]:
        """Return the contents of `config.json`, and the path of the tensor file beside it.

        This is how transformers saves a model. A `subfolder` ends with a slash.
        """
        config = read_config(self.get(f"{subfolder}config.json"))
        tensor_file = self.get(*(subfolder + name for name in HUB_TENSOR_FILES))
        return config, tensor_file


def _find_in_hub_cache(repository: str, name: str) -> Path | None:
    """Return a repository's file if the Hub's cache has it. This reads the disk and makes no request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name)
    except (OSError, ValueError):  # A download reports an unreadable cache, or a name that the Hub forbids.
        return None
    # Besides a path or None, the answer may be a marker that the Hub has no such file.
    return Path(cached) if isinstance(cached, str) else None


def read_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's config file, or raise UsageError."""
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
    """Return the tensors and plain values in a checkpoint. No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise almost anything.
        raise UsageError(f"{path} is not a readable checkpoint: {first_line(error)}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint that holds nothing else, by their keys."""
    from torch import is_tensor

    tensors = read_checkpoint(path)
    if not isinstance(tensors, dict) or not all(is_tensor(value) for value in tensors.values()):
        raise UsageError(f"{path} is not a flat dict of tensors")
    return tensors


@contextmanager
def hashing_ahead(codecs: Iterable[CodecSettings]) -> Iterator[None]:
    """Begin to hash the weights that are on this machine, for `build_with_hash` to use inside the block."""
    with ExitStack() as stack:
        stack.callback(_early_hashes.clear)
        for settings in codecs:
            with suppress(UsageError, OSError):  # Loading the codec will report the same fault.
                path = _guess_tensor_file(settings)
                if path is not None:
                    _early_hashes[path] = stack.enter_context(closing(BackgroundHash(path)))
        yield


def _guess_tensor_file(settings: CodecSettings) -> Path | None:
    """Return the local file from which a built-in codec will most likely read its tensors."""
    entry = CODECS.get(settings.name)
    if entry is None:
        return None
    files = WeightFiles(replace(settings, weights=settings.weights or entry.weights))
    if files.path.is_file():
        return files.path
    return files.find_local(*entry.tensor_files)


def build_with_hash(path: Path, build: Callable[[], AnyCodec]) -> AnyCodec:
    """Call `build`, and return its codec with the SHA-256 of the file `path` in its `info`.

    Hashing takes as long as building, so it runs on a thread meanwhile.
    """
    file_hash = _early_hashes.pop(path, None)
    if file_hash is None or not file_hash.is_current():
        file_hash = BackgroundHash(path)
    with closing(file_hash):
        codec = build()
        codec.info = replace(codec.info, weights_sha256=file_hash.result())
    return codec
