"""The strict reading of a checkpoint, so that the fast engine loads all of an encoder or none of it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from wdsproc.codecs.weights import read_tensors
from wdsproc.core.errors import UsageError


def refuse(path: Path, reason: str) -> NoReturn:
    """Raise the UsageError for a model that the fast engine does not implement."""
    raise UsageError(f"the fast engine does not understand {path}: {reason}; try --engine reference")


def respell_weight_norm(key: str) -> str:
    """Return a tensor's key in the older of torch's two spellings for weight normalization."""
    key = key.replace("parametrizations.weight.original0", "weight_g")
    return key.replace("parametrizations.weight.original1", "weight_v")


def make_number_pattern(numbers: Iterable[int]) -> str:
    """Return a regular expression that matches any of these modules' numbers, for `Checkpoint.finish`."""
    # An empty pattern would match the empty string, so a word that is no number stands for it.
    return "|".join(str(number) for number in numbers) or "none"


class Checkpoint:
    """A model's tensors, each of which is handed out once, with a check of its shape.

    `finish` then refuses any tensor that nobody asked for. Such a tensor would belong to a layer that the
    fast engine does not run, and the tokens would be wrong without an error.

    The tensors are read from `path`, unless the caller gives `tensors`. A caller that has renamed modules
    gives `stored_names`, which maps each new name to the name in the file, for messages.
    """

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Tensor] | None = None,
        stored_names: Mapping[str, str] | None = None,
    ) -> None:
        self.path = path
        self._stored_names = stored_names or {}
        if tensors is None:
            tensors = read_tensors(path)
        self._remaining = {respell_weight_norm(key): tensor for key, tensor in tensors.items()}

    def take(self, key: str, *shape: int) -> Tensor:
        """Remove the tensor `key`, which must have this shape, and return it as float32."""
        if key not in self._remaining:
            refuse(self.path, f"{self._get_stored_key(key)} is missing")
        tensor = self._remaining.pop(key)
        if tensor.shape != shape:
            refuse(
                self.path, f"{self._get_stored_key(key)} has shape {list(tensor.shape)}, not {list(shape)}"
            )
        # It is copied, because a view would keep the whole mapped file in memory.
        return tensor.to(torch.float32, copy=True)

    def take_weight(self, layer: str, *shape: int, norm_axis: int = 0) -> Tensor:
        """Take a layer's weight of this shape, with weight normalization folded in if the layer has any."""
        if f"{layer}.weight_v" not in self._remaining:
            return self.take(f"{layer}.weight", *shape)
        direction = self.take(f"{layer}.weight_v", *shape)
        gain_shape = [1] * len(shape)
        gain_shape[norm_axis] = shape[norm_axis]
        gain = self.take(f"{layer}.weight_g", *gain_shape)
        return torch._weight_norm(direction, gain, norm_axis)

    def take_affine(self, layer: str, *shape: int) -> tuple[Tensor, Tensor]:
        """Take a layer's weight of this shape, and its bias of `[shape[0]]`."""
        weight = self.take_weight(layer, *shape)
        bias = self.take(f"{layer}.bias", shape[0])
        return weight, bias

    def finish(self, unused: str) -> None:
        """Refuse the checkpoint if a tensor is left that could play a part in encoding.

        The regular expression `unused` matches the start of the keys that play none, such as a decoder's.
        """
        unknown = [key for key in self._remaining if not re.match(unused, key)]
        if unknown:
            example = self._get_stored_key(unknown[0])
            refuse(self.path, f"it has {len(unknown)} unknown tensors, such as {example}")
        self._remaining.clear()

    def _get_stored_key(self, key: str) -> str:
        return rename_module(key, self._stored_names)


def rename_module(key: str, new_names: Mapping[str, str]) -> str:
    """Return a tensor's key, `MODULE.PARAMETER`, with the module's name replaced if `new_names` has it."""
    module, dot, parameter = key.rpartition(".")
    return f"{new_names.get(module, module)}{dot}{parameter}"
