"""The dataset card. Its front matter declares the files and features, so `datasets` guesses nothing."""

import glob
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from wdsproc.core.problems import Problem
from wdsproc.core.text import count, duration, is_unicode
from wdsproc.corpus.splits import SPLIT_WORDS, TRAIN, is_train
from wdsproc.folder.state import FolderState
from wdsproc.samples import fields
from wdsproc.tar.scanner import Member

# What `datasets` turns these members into before it applies the features.
_INTEGERS = ("cls", "cls2", "index", "inx", "id")
_IMAGES = ("jpg", "jpeg", "png", "gif", "webp", "bmp", "tif", "tiff")
_MAY_NOT_LOAD = re.compile(rb"\\u[dD][89a-fA-F]|\d{19}")


def field_type(field: str, data: bytes) -> str:
    """`json`, `string`, `int64`, `image`, `binary`, or for an array its type and axes: `int16[][]`."""
    kind = fields.extension(field)
    if kind == "npy":
        dtype, shape = fields.npy_layout(data)
        return ("string" if dtype.kind == "U" else dtype.name) + "[]" * len(shape)
    for name, kinds in (
        ("json", fields.JSON),
        ("string", fields.TEXT),
        ("int64", _INTEGERS),
        ("image", _IMAGES),
    ):
        if kind in kinds:
            return name
    return "binary"


def for_datasets(key: str, field: str, member: Member) -> Iterator[Problem]:
    """A warning if `datasets` would stop at this member, or give its JSON as one string."""
    kind, fault = fields.extension(field), None
    if kind in _INTEGERS:
        try:
            np.int64(int(member.data))
        except (ValueError, OverflowError):
            fault = f"stops at a .{kind} that is no integer"
    elif kind in fields.JSON and _MAY_NOT_LOAD.search(member.data):
        with suppress(ValueError, RecursionError):  # which is a fault of its own
            fault = next(_unloadable(json.loads(member.data)), None)
    if fault:
        detail = f"{member.name}: Hugging Face datasets {fault}"
        yield Problem("not_for_datasets", detail, key, member.offset)


def _unloadable(value: Any) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _unloadable(item)
    elif isinstance(value, str) and not is_unicode(value):
        yield "stops at its half of a surrogate pair"
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield "cannot parse its number of over 64 bits: it gives one string, or stops when streaming"


def merge_types(known: dict[str, str], more: Mapping[str, str]) -> None:
    for field, kind in more.items():
        old = known.setdefault(field, kind)
        if old != kind:  # arrays that differ between samples: the widest type that holds both
            axes = "[]" * kind.count("[]")
            wide = "float64" if "float" in old + kind else "int64"
            known[field] = wide + axes if old.count("[]") == kind.count("[]") else "json"


def feature(kind: str) -> dict[str, Any]:
    if not kind.endswith("[]"):
        return {"dtype": kind}
    inner = feature(kind[:-2])
    return {"list": inner.get("dtype", inner)}


def datasets_name(split: str) -> str:
    """`datasets` takes no `dev-clean`, and keeps `all` for itself."""
    return re.sub(r"[^\w.]|(?<!\w)\.|\.(?!\w)|(?<=^all)$", "_", split)


def data_files(paths: Mapping[str, Collection[str]]) -> list[dict[str, object]]:
    """For a dataset card: every split's files by its name, and under `train` all that are not held out."""
    files: dict[str, set[str]] = {}
    for split in sorted(
        paths,
        key=lambda split: (SPLIT_WORDS.index(split) if split in SPLIT_WORDS else len(SPLIT_WORDS), split),
    ):
        for name in [TRAIN] * is_train(split) + [datasets_name(split)]:
            files.setdefault(name, set()).update(paths[split])
    return [{"split": name, "path": sorted(each)} for name, each in files.items()]


def _escaped(path: str) -> str:
    return glob.escape(path).replace(":", "[:]")  # or it is taken for a URL


def front_matter(folder_state: FolderState) -> dict[str, Any]:
    patterns: dict[str, set[str]] = defaultdict(set)
    types: dict[str, str] = {}
    splits_in: dict[str, set[str]] = defaultdict(set)
    for name in folder_state.planned:
        splits_in[posixpath.dirname(name)].add(folder_state.split_of(name))
    for name, brief in sorted(folder_state.finished.items()):
        merge_types(types, brief.fields)
        if brief.counts.written:  # `datasets` refuses a split without samples
            folder = posixpath.dirname(name)
            is_mixed = len(splits_in[folder]) > 1
            pattern = f"{_escaped(name)}.tar" if is_mixed else posixpath.join(_escaped(folder), "*.tar")
            patterns[folder_state.split_of(name)].add(pattern)
    columns = {"__key__": "string", "__url__": "string", **dict(sorted(types.items()))}
    return {
        "configs": [{"config_name": "default", "data_files": data_files(patterns)}],
        "dataset_info": {"features": [{"name": name, **feature(kind)} for name, kind in columns.items()]},
        "tags": ["webdataset", "wdsproc"],
    }


def card_text(folder_state: FolderState) -> str:
    recipe, receipt_summaries = folder_state.recipe, folder_state.finished
    samples = sum(brief.counts.written for brief in receipt_summaries.values())
    seconds = sum(receipt_summaries[name].audio_seconds for name in sorted(receipt_summaries))
    audio = f", from {duration(seconds)} of audio" if seconds else ""
    lines = [
        "# Token shards" if recipe.streams else "# WebDataset shards",
        "",
        f"{count(samples, 'sample')} in {count(len(receipt_summaries), 'shard')}{audio}, "
        f"by `wdsproc {recipe.job}`.",
        "",
    ]
    if recipe.streams:
        lines += ["| Member | Type | Axes | Frames a second | Codebook size |", "| --- " * 5 + "|"]
        for name, stream in recipe.streams.items():
            cells = (stream.dtype, ", ".join(stream.axes), stream.frame_rate, stream.codebook_size)
            lines.append(f"| `KEY.{name}.npy` | " + " | ".join(str(cell or "") for cell in cells) + " |")
        lines += ["| `KEY.clip.npy` | int32 | captions, 77 CLIP ids | | |", ""] if recipe.clip else [""]
    lines += [
        "Load this folder with `datasets.load_dataset(FOLDER)`, or read its tars with `webdataset`.",
        "`__wdsproc__/` holds the recipe, and for each shard a receipt that names every sample left out.",
        "The data keeps the licence of its source. wdsproc updates this text until you edit the file.",
    ]
    return "\n".join(lines) + "\n"
