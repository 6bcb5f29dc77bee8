"""Strict reading of a checkpoint: the fast engine loads all of an encoder, or none of it."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from wdsproc.codecs.settings import CodecSettings
from wdsproc.codecs.weights import read_tensors
from wdsproc.core.errors import UsageError


def plain_weight_norm(key: str) -> str:
    """torch has two spellings for a weight-normed tensor; this gives the older one."""
    key = key.replace("parametrizations.weight.original0", "weight_g")
    return key.replace("parametrizations.weight.original1", "weight_v")


def refuse(path: Path, reason: str) -> NoReturn:
    raise UsageError(f"the fast engine does not understand {path}: {reason}; try --engine reference")


def require_model_type(settings: CodecSettings, given: Mapping[str, Any], title: str, *types: str) -> None:
    if given.get("model_type") not in types:
        raise UsageError(f"{settings.weights} holds a {given.get('model_type')!r} model, not {title}")


def config_of(
    path: Path,
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    fixed: Collection[str] = (),
    nullable: Collection[str] = (),
) -> dict[str, Any]:
    """The keys of `defaults`. Those in `fixed` must have their default value; the others, one of its kind."""
    config = {key: given.get(key, default) for key, default in defaults.items()}
    for key, value in config.items():
        if key in fixed and value != defaults[key]:
            refuse(path, f"its config has {key}={value!r}, not {defaults[key]!r}")
        if not _is_like(value, defaults[key]) and not (value is None and key in nullable):
            if fixed:
                refuse(path, f"its config has {key}={value!r}")
            raise UsageError(f"the config of {path} has {key}={value!r}; it should be like {defaults[key]!r}")
    return config


def engine_config(
    path: Path, given: Mapping[str, Any], defaults: Mapping[str, Any], fixed: Collection[str], engine: str
) -> dict[str, Any]:
    """The reference engine follows any config that its package does."""
    if engine == "fast":
        return config_of(path, given, defaults, fixed)
    return {key: given.get(key, default) for key, default in defaults.items()}


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, list):
        return (
            isinstance(value, (list, tuple)) and bool(value) and all(_is_like(v, default[0]) for v in value)
        )
    if type(default) in (int, float):
        return type(value) in (int, type(default)) and (value > 0 or value == default)
    return default is None or isinstance(value, type(default))


class Checkpoint:
    """Hands out each tensor once, checking its shape. `finish` refuses whatever nobody asked for.

    For messages, `stored_as` gives the names that modules have in the file, where they have been changed.
    """

    def __init__(
        self,
        path: Path,
        tensors: Mapping[str, Tensor] | None = None,
        stored_as: Mapping[str, str] | None = None,
    ) -> None:
        self.path, self._stored_as = path, stored_as or {}
        tensors = read_tensors(path) if tensors is None else tensors
        self._left = {plain_weight_norm(key): value for key, value in tensors.items()}

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self._left:
            refuse(self.path, f"{self._named(key)} is missing")
        tensor = self._left.pop(key)
        if tensor.shape != shape:
            refuse(self.path, f"{self._named(key)} has shape {list(tensor.shape)}, not {list(shape)}")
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
            refuse(self.path, f"it has {len(unknown)} unknown tensors, such as {self._named(unknown[0])}")
        self._left.clear()

    def _named(self, key: str) -> str:
        module, dot, leaf = key.rpartition(".")
        return f"{self._stored_as.get(module, module)}{dot}{leaf}"
