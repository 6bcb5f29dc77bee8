"""A model's files: finding them in a folder or on the Hugging Face Hub, reading them safely, hashing them.

`hub.py` chooses a repository's revision, and `parts.py` knows weights that are saved in several files.
Importing this module does not import torch, so the weights can be hashed while torch is imported.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from wdsproc.codecs.hub import HubRepository
from wdsproc.codecs.parts import INDEX_SUFFIX, check_parts, is_index, list_tensor_files, read_json_object
from wdsproc.codecs.protocol import Codec
from wdsproc.codecs.registry import CODECS, HUB_TENSOR_FILES
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.hashing import BackgroundHash

if TYPE_CHECKING:
    from torch import Tensor

AnyCodec = TypeVar("AnyCodec", bound=Codec)

_HUB_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_early_hashes: dict[Path, BackgroundHash] = {}  # These were begun before their codecs were built.


class WeightFiles:
    """The files behind `--weights`, which names a folder, a file or a Hub repository.

    Where a tensor file is asked for and the model is saved in parts, the path of their index is returned.
    `read_tensors`, `Checkpoint` and `build_with_hash` take that path like any other.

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
        entry = CODECS.get(settings.name)
        tensor_names = _add_indexes(entry.tensor_files if entry else HUB_TENSOR_FILES)
        self._repository = HubRepository(self.location, self.codec_name, tensor_names)

    def find_local(self, *names: str) -> Path | None:
        """Return the first of these files that is on this machine, in the folder or in the Hub's cache."""
        candidates = _add_indexes(names)
        if self.on_hub:
            return self._repository.find_cached(candidates)
        for name in candidates:
            if (self.path / name).is_file():
                return self.path / name
        return None

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that exists, and download it if need be.

        A cached copy of any of them wins, so that a resumed job keeps its weights.
        """
        return self._find(names, required=False)

    def get(self, *names: str) -> Path:
        """Return what `find` returns, but raise UsageError if none of the files exists."""
        path = self._find(names, required=True)
        if path is not None:
            return path
        if any(self.find_local(f"{name}.index.json") for name in names):
            raise UsageError(
                f"{self.codec_name} weights: {self.location} is saved in several pickled files, which "
                "wdsproc does not read: load it with transformers, and save it again as safetensors"
            )
        if not self.on_hub and any(self.path.glob("*-of-*.safetensors")):
            raise UsageError(
                f"{self.codec_name} weights: {self.location} has parts of a model, but not "
                f"{' or '.join(_add_indexes(names))}: copy the whole model again"
            )
        kind = "repository" if self.on_hub else "folder"
        raise UsageError(
            f"{self.codec_name} weights: {self.location} is not a {kind} that holds {' or '.join(names)}"
        )

    def _find(self, names: Sequence[str], required: bool) -> Path | None:
        """Find the first of these files. If that is an index, also download and check its parts."""
        candidates = _add_indexes(names)
        if self.on_hub:
            path = self._repository.find(candidates, required=required)
        else:
            path = self.find_local(*names)
        if path is None or not is_index(path):
            return path
        if self.on_hub:
            path = self._repository.fetch_beside(path, [part.name for part in list_tensor_files(path)])
        check_parts(path)
        return path

    def get_config_and_tensor_file(self, subfolder: str = "") -> tuple[dict[str, Any], Path]:
        """Return the contents of `config.json`, and the path of the tensor file beside it.

        This is how transformers saves a model. A `subfolder` ends with a slash.
        """
        config = read_config(self.get(f"{subfolder}config.json"))
        tensor_file = self.get(*(subfolder + name for name in HUB_TENSOR_FILES))
        return config, tensor_file


def _add_indexes(names: Sequence[str]) -> list[str]:
    """Return the names, and those of the indexes that may stand for them, in transformers' order."""
    candidates = []
    last_choices = []
    for name in names:
        candidates.append(name)
        if name.endswith(".safetensors"):
            candidates.append(f"{name}.index.json")
        elif name.endswith(
            ".pt"
        ):  # A package's own checkpoint gets the usual name when it is saved in parts.
            last_choices.append(Path(name).with_name(f"model{INDEX_SUFFIX}").as_posix())
    return list(dict.fromkeys(candidates + last_choices))


def read_config(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's config file, or raise UsageError."""
    return read_json_object(path)


def read_checkpoint(path: Path) -> Any:
    """Return the tensors and plain values in a checkpoint. No code in the file is run."""
    import torch
    from safetensors.torch import load_file

    if is_index(path):
        check_parts(path)
        tensors = {}
        for part in list_tensor_files(path):
            tensors.update(read_checkpoint(part))
        return tensors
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
                    file_hash = BackgroundHash(*list_tensor_files(path))
                    _early_hashes[path] = stack.enter_context(closing(file_hash))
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

    For an index, the hash covers all of its parts. Hashing takes as long as building, so it runs on a thread
    meanwhile.
    """
    tensor_files = list_tensor_files(path)
    file_hash = _early_hashes.pop(path, None)
    if file_hash is None or file_hash.paths != tensor_files or not file_hash.is_current():
        if is_index(path):
            check_parts(path)
        file_hash = BackgroundHash(*tensor_files)
    with closing(file_hash):
        codec = build()
        codec.info = replace(codec.info, weights_sha256=file_hash.result())
    return codec
