"""Weights that are saved in several files, as transformers' `save_pretrained` writes a large model.

The index, `model.safetensors.index.json`, maps each tensor's key to the part that holds it. The parts lie
beside it, with names such as `model-00001-of-00003.safetensors`. The path of the index stands for them all.
"""

import json
import re
from pathlib import Path
from typing import Any

from wdsproc.core import limits
from wdsproc.core.errors import UsageError, first_line
from wdsproc.core.text import text_of

INDEX_SUFFIX = ".safetensors.index.json"
_PLAIN_PART_NAME = r"[^/\\\x00]+\.safetensors"
_ADVICE = "copy or save the whole model again, into an empty folder"


def is_index(path: Path) -> bool:
    """Tell by its name whether a file is the index of weights in several parts."""
    return path.name.endswith(INDEX_SUFFIX)


def list_tensor_files(path: Path) -> list[Path]:
    """List the files that hold the tensors: the parts of an index by name, or else `path` itself."""
    if not is_index(path):
        return [path]
    part_names = set(_read_weight_map(path).values())
    return [path.parent / name for name in sorted(part_names)]


def check_parts(index: Path) -> None:
    """Raise UsageError unless the folder has just the index's parts, each with just the index's tensors.

    Only the headers of the parts are read.
    """
    keys_by_part: dict[str, set[str]] = {}
    for key, part_name in _read_weight_map(index).items():
        keys_by_part.setdefault(part_name, set()).add(key)

    for part_name, listed_keys in sorted(keys_by_part.items()):
        part = index.parent / part_name
        if not part.is_file():
            raise UsageError(f"{index} names the part {part_name}, which is missing: {_ADVICE}")
        stored_keys = _read_keys(part)
        if listed_keys - stored_keys:
            key = min(listed_keys - stored_keys)
            raise UsageError(f"{part} lacks the tensor {key}, which {index.name} places there: {_ADVICE}")
        if stored_keys - listed_keys:
            key = min(stored_keys - listed_keys)
            raise UsageError(
                f"{part} has the tensor {key}, which {index.name} does not place there: {_ADVICE}"
            )

    # A further part shows that two saves are mixed in the folder, so the index may be the older one's.
    stem = re.escape(index.name.removesuffix(INDEX_SUFFIX))
    for path in sorted(index.parent.iterdir()):
        if re.fullmatch(rf"{stem}-\d+-of-\d+\.safetensors", path.name) and path.name not in keys_by_part:
            raise UsageError(
                f"{path} is a part that {index.name} does not name: move it away if it is left from "
                f"another model, or else {_ADVICE}"
            )


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's config or index, or raise UsageError."""
    try:
        if path.stat().st_size > limits.TEXT_BYTES:
            raise ValueError(f"it is larger than the limit of {limits.TEXT_BYTES >> 20} MiB")
        contents = json.loads(text_of(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not readable JSON: {error}") from error
    if not isinstance(contents, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return contents


def _read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of the part that holds each tensor, by the tensor's key."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UsageError(f"{index} has no weight_map that lists the tensors: {_ADVICE}")
    for key, part_name in weight_map.items():
        if not isinstance(part_name, str) or not re.fullmatch(_PLAIN_PART_NAME, part_name):
            raise UsageError(
                f"{index} places {key} in {part_name!r}, which is not a .safetensors file in the index's "
                f"own folder: {_ADVICE}"
            )
    return weight_map


def _read_keys(part: Path) -> set[str]:
    """Return the keys of a part's tensors. The library also checks that the file has its full length."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(part, framework="numpy") as file:
            return set(file.keys())
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{part} is not a readable checkpoint ({first_line(error)}): {_ADVICE}") from error
