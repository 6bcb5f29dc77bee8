"""The content of the dataset card, and warnings about members that Hugging Face `datasets` cannot load.

The card's front matter declares the folder's files and features, so `datasets` guesses nothing.
`folder/readme.py` puts the card into the folder's README.md.
"""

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
from wdsproc.folder.field_types import INTEGER_EXTENSIONS, make_feature, merge_types
from wdsproc.folder.recipe import Recipe
from wdsproc.folder.state import FolderState
from wdsproc.samples import fields
from wdsproc.tar.scanner import Member

# Only JSON with an escaped surrogate or with 19 digits in a row needs to be parsed and looked through.
_MAY_NOT_LOAD = re.compile(rb"\\u[dD][89a-fA-F]|\d{19}")
# This finds where a split's name needs an underscore: in place of any character but a word character or a
# dot, in place of a dot that is not between two word characters, and after the whole name `all`.
_NEEDS_UNDERSCORE = re.compile(r"[^\w.]|(?<!\w)\.|\.(?!\w)|(?<=^all)$")


def find_datasets_warnings(key: str, field: str, member: Member) -> Iterator[Problem]:
    """Yield a warning if `datasets` would stop at this member, or would give its JSON as one string."""
    extension = fields.extension(field)
    fault = None
    if extension in INTEGER_EXTENSIONS:
        try:
            np.int64(int(member.data))
        except (ValueError, OverflowError):
            fault = f"stops at a .{extension} that is no integer"
    elif extension in fields.JSON and _MAY_NOT_LOAD.search(member.data):
        with suppress(ValueError, RecursionError):  # JSON that does not parse is a problem of its own.
            fault = next(_find_json_faults(json.loads(member.data)), None)
    if fault:
        detail = f"{member.name}: Hugging Face datasets {fault}"
        yield Problem("not_for_datasets", detail, key, member.offset)


def _find_json_faults(value: Any) -> Iterator[str]:
    """Yield what `datasets` does at each key or value in this JSON that it cannot load."""
    if isinstance(value, dict):
        for item in [*value.keys(), *value.values()]:
            yield from _find_json_faults(item)
    elif isinstance(value, list):
        for item in value:
            yield from _find_json_faults(item)
    elif isinstance(value, str) and not is_unicode(value):
        yield "stops at its half of a surrogate pair"
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield "cannot parse its number of over 64 bits: it gives one string, or stops when streaming"


def name_for_datasets(split: str) -> str:
    """Return a split's name as `datasets` allows it. It takes no `dev-clean`, and keeps `all` for itself."""
    return _NEEDS_UNDERSCORE.sub("_", split)


def list_data_files(paths: Mapping[str, Collection[str]]) -> list[dict[str, object]]:
    """Return the list of splits and their files for a card's front matter. `paths` goes by split.

    Each split is listed under its own name, and `train` also gets all files that are not held out.
    """
    paths_by_name: dict[str, set[str]] = defaultdict(set)
    for split in sorted(paths, key=_order_in_card):
        if is_train(split):
            paths_by_name[TRAIN].update(paths[split])
        paths_by_name[name_for_datasets(split)].update(paths[split])
    return [{"split": name, "path": sorted(split_paths)} for name, split_paths in paths_by_name.items()]


def _order_in_card(split: str) -> tuple[int, str]:
    """Return a sort key that puts the usual splits first, and the others after them by name."""
    if split in SPLIT_WORDS:
        return SPLIT_WORDS.index(split), split
    return len(SPLIT_WORDS), split


def make_front_matter(folder_state: FolderState) -> dict[str, Any]:
    """Return the keys of the card's front matter: the files of each split, and the type of each field."""
    types: dict[str, str] = {}
    for name in sorted(folder_state.finished):
        merge_types(types, folder_state.finished[name].fields)
    columns = {"__key__": "string", "__url__": "string", **dict(sorted(types.items()))}
    features = [{"name": name, **make_feature(type_name)} for name, type_name in columns.items()]
    return {
        "configs": [{"config_name": "default", "data_files": list_data_files(_make_patterns(folder_state))}],
        "dataset_info": {"features": features},
        "tags": ["webdataset", "wdsproc"],
    }


def _make_patterns(folder_state: FolderState) -> dict[str, set[str]]:
    """Return glob patterns for each split's tars. A folder that holds only one split needs just one."""
    splits_by_folder: dict[str, set[str]] = defaultdict(set)
    for name in folder_state.planned:
        splits_by_folder[posixpath.dirname(name)].add(folder_state.split_of(name))

    patterns: dict[str, set[str]] = defaultdict(set)
    for name, receipt in folder_state.finished.items():
        if not receipt.counts.written:  # `datasets` refuses a split without samples.
            continue
        folder = posixpath.dirname(name)
        if len(splits_by_folder[folder]) > 1:
            pattern = f"{_escape_path(name)}.tar"
        else:
            pattern = posixpath.join(_escape_path(folder), "*.tar")
        patterns[folder_state.split_of(name)].add(pattern)
    return patterns


def _escape_path(path: str) -> str:
    """Escape a path for a glob pattern. A bare colon would make `datasets` take the path for a URL."""
    return glob.escape(path).replace(":", "[:]")


def make_card_text(folder_state: FolderState) -> str:
    """Return the Markdown that follows the card's front matter."""
    recipe = folder_state.recipe
    finished = folder_state.finished
    samples = sum(receipt.counts.written for receipt in finished.values())
    seconds = sum(finished[name].audio_seconds for name in sorted(finished))
    amount = f"{count(samples, 'sample')} in {count(len(finished), 'shard')}"
    if seconds:
        amount += f", from {duration(seconds)} of audio"

    title = "# Token shards" if recipe.streams else "# WebDataset shards"
    lines = [title, "", f"{amount}, by `wdsproc {recipe.job}`.", ""]
    if recipe.streams:
        lines += [*_make_stream_table(recipe), ""]
    if recipe.channels_apart:
        lines += ["Each channel of a recording was encoded alone. `N` is its number, counted from 0.", ""]
    lines += [
        "Load this folder with `datasets.load_dataset(FOLDER)`, or read its tars with `webdataset`.",
        "`__wdsproc__/` holds the recipe, and for each shard a receipt that names every sample left out.",
        "The data keeps the licence of its source. wdsproc updates this text until you edit the file.",
    ]
    return "\n".join(lines) + "\n"


def _make_stream_table(recipe: Recipe) -> list[str]:
    """Return the lines of a Markdown table with a row for each array that `tokenize` stores."""
    lines = ["| Member | Type | Axes | Frames a second | Codebook size |", "| --- " * 5 + "|"]
    channel = "chN." if recipe.channels_apart else ""
    for name, stream in recipe.streams.items():
        values = (stream.dtype, ", ".join(stream.axes), stream.frame_rate, stream.codebook_size)
        cells = [str(value or "") for value in values]
        lines.append(f"| `KEY.{channel}{name}.npy` | " + " | ".join(cells) + " |")
    if recipe.clip:
        lines.append("| `KEY.clip.npy` | int32 | captions, 77 CLIP ids | | |")
    return lines
