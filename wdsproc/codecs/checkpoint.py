"""Strict reading of a checkpoint: the fast engine loads all of an encoder, or none of it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from wdsproc.codecs.weights import read_tensors
from wdsproc.core.errors import UsageError


def plain_weight_norm(key: str) -> str:
    """torch has two spellings for a weight-normed tensor; this gives the older one."""
    key = key.replace("parametrizations.weight.original0", "weight_g")
    return key.replace("parametrizations.weight.original1", "weight_v")


def refuse(path: Path, reason: str) -> NoReturn:
    raise UsageError(f"the fast engine does not understand {path}: {reason}; try --engine reference")


def check_config(
    path: Path, config: Mapping[str, Any], defaults: Mapping[str, Any], fixed: tuple[str, ...]
) -> None:
    """Keys in `fixed` must have their default value; the others, a value of its kind."""
    for key, default in defaults.items():
        value = config[key]
        if key in fixed and value != default:
            refuse(path, f"its config has {key}={value!r}, not {default!r}")
        kinds = (int, float) if type(default) is float else type(default)
        if key not in fixed and not isinstance(value, kinds):
            refuse(path, f"its config has {key}={value!r}")


class Checkpoint:
    """Hands out each tensor once, checking its shape. `finish` refuses whatever nobody asked for."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.path = path
        tensors = read_tensors(path) if tensors is None else tensors
        self._left = {plain_weight_norm(key): value for key, value in tensors.items()}

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self._left:
            refuse(self.path, f"{key} is missing")
        tensor = self._left.pop(key)
        if tensor.shape != shape:
            refuse(self.path, f"{key} has shape {list(tensor.shape)}, not {list(shape)}")
        # A copy, so that no view keeps the whole mapped file in memory.
        return tensor.to(torch.float32, copy=True)

    def weight(self, layer: str, *shape: int, norm_axis: int = 0) -> Tensor:
        """A layer's weight, with weight normalization folded in if it has any."""
        if f"{layer}.weight_v" not in self._left:
            return self.take(f"{layer}.weight", *shape)
        direction = self.take(f"{layer}.weight_v", *shape)
        gain = self.take(f"{layer}.weight_g", *(n if i == norm_axis else 1 for i, n in enumerate(shape)))
        return torch._weight_norm(direction, gain, norm_axis)

    def affine(self, layer: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.weight(layer, *shape), self.take(f"{layer}.bias", shape[0])

    def finish(self, unused: str) -> None:
        """`unused` matches the start of keys that play no part in encoding."""
        unknown = [key for key in self._left if not re.match(unused, key)]
        if unknown:
            refuse(self.path, f"it has {len(unknown)} unknown tensors, such as {unknown[0]}")
        self._left.clear()
