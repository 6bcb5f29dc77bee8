"""The checks on a model's `config.json`.

Each codec lists the keys that shape its encoder, with their defaults. Only those keys join the recipe. A key
is called fixed if the fast engine implements only its default value.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from wdsproc.codecs.checkpoint import refuse
from wdsproc.codecs.settings import CodecSettings
from wdsproc.core.errors import UsageError


def require_model_type(
    settings: CodecSettings, raw_config: Mapping[str, Any], title: str, *model_types: str
) -> None:
    """Raise UsageError unless the config has one of `model_types`. The message calls the model `title`."""
    if raw_config.get("model_type") not in model_types:
        raise UsageError(f"{settings.weights} holds a {raw_config.get('model_type')!r} model, not {title}")


def extract_config(
    path: Path,
    raw_config: Mapping[str, Any],
    defaults: Mapping[str, Any],
    *,
    fixed: Collection[str] = (),
    nullable: Collection[str] = (),
) -> dict[str, Any]:
    """Return the keys of `defaults`, each with its value in `raw_config` if it has one there.

    A key in `fixed` must have its default value. Any other key must have a value of the same kind as its
    default, or None if the key is in `nullable`. Messages name the model by `path`.
    """
    config = _fill_in(raw_config, defaults)
    for key, value in config.items():
        default = defaults[key]
        if key in fixed and value != default:
            refuse(path, f"its config has {key}={value!r}, not {default!r}")
        if _is_same_kind(value, default) or (value is None and key in nullable):
            continue
        if fixed:  # Fixed keys are the fast engine's limits, so the reference engine may take this value.
            refuse(path, f"its config has {key}={value!r}")
        raise UsageError(f"the config of {path} has {key}={value!r}; it should be like {default!r}")
    return config


def extract_config_for_engine(
    path: Path,
    raw_config: Mapping[str, Any],
    defaults: Mapping[str, Any],
    *,
    fixed: Collection[str],
    engine: str,
) -> dict[str, Any]:
    """Do as `extract_config` does, but check the values only for the fast engine.

    The reference engine follows any config that the publisher's package follows.
    """
    if engine == "fast":
        return extract_config(path, raw_config, defaults, fixed=fixed)
    return _fill_in(raw_config, defaults)


def _fill_in(raw_config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: raw_config.get(key, default) for key, default in defaults.items()}


def _is_same_kind(value: Any, default: Any) -> bool:
    """Tell whether `value` can stand for `default`. A list must have items, and a number must be positive."""
    if default is None:
        return True
    if isinstance(default, list):
        if not isinstance(value, (list, tuple)) or not value:
            return False
        return all(_is_same_kind(item, default[0]) for item in value)
    if type(default) in (int, float):  # `isinstance` would take a bool for an int.
        if type(value) not in (int, type(default)):
            return False
        return value > 0 or value == default
    return isinstance(value, type(default))
