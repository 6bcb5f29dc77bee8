"""Bringing what releases 0.1.0 and 0.2.0 stored up to date, so that all other code knows only today's form.

Records are converted as they are read. Nothing here changes a file, or makes a job behave as an earlier
release did. If a default has changed since a folder was begun, its job is told which flags let it go on.
Both releases call themselves 0.1.0 in their records.
"""

import hashlib
import posixpath
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import yaml
from msgspec import structs

from wdsproc.codecs.protocol import choose_code_dtype
from wdsproc.codecs.registry import CODECS, installed_plugins
from wdsproc.codecs.settings import CODEC_OPTIONS, UNLIMITED_WINDOW
from wdsproc.core.errors import DataError
from wdsproc.core.text import count
from wdsproc.corpus.splits import TRAIN, split_of_shard
from wdsproc.folder.receipts import ReceiptSummary
from wdsproc.folder.recipe import Recipe, StreamRecipe
from wdsproc.folder.records import rows_path, tar_path
from wdsproc.folder.runs import PlannedShard, Run
from wdsproc.folder.stored_shards import IndexRow
from wdsproc.storage.sources import Source

_INT16_CODES = 1 << 15
_UINT16_CODES = 1 << 16
# This is the text of a dataset card as it was written before cards had seals.
_UNSEALED_TEXT = re.compile(
    r"\n# (Token|WebDataset) shards\n\n"
    r"[\d,]+ samples? in [\d,]+ shards?(, from [\d,.]+ \w+ of audio)?, by `wdsproc \w+`\.\n\n"
    r"(\| Member \| Type \| Axes .*\n(\| --- )+\|\n(\| `KEY\..*\|\n)+\n)?"
    r"Load this folder with `datasets\.load_dataset\(FOLDER\)`, or read its tars with `webdataset`\.\n"
    r"`__wdsproc__/` holds the recipe, and for each shard a receipt that names every sample left out\.\n"
    r"The data keeps the licence of its source\. wdsproc writes this file anew at the end of each run\.\n"
)


# Recipes and codes


def upgrade_recipe(recipe: Recipe) -> Recipe:
    """Give each stream a type that holds its codes. 0.1.0 recorded int16 however large the codebook was."""
    streams = {
        name: structs.replace(stream, dtype=choose_code_dtype(stream.dtype, stream.codebook_size))
        for name, stream in recipe.streams.items()
    }
    return structs.replace(recipe, streams=streams)


def unwrap_codes(array: np.ndarray, codebook_size: int | None, key: str) -> np.ndarray:
    """Restore the codes from 32,768 up, which 0.1.0 let wrap round in int16.

    Any other array is returned as it is. `key` names the sample in the error for codes beyond recovery.
    """
    if array.dtype != np.int16 or codebook_size is None or codebook_size <= _INT16_CODES:
        return array
    if codebook_size > _UINT16_CODES:
        raise DataError("bad_npy", f"int16 has lost the codes of {key}: tokenize with --redo all")
    return array.view(np.uint16).astype(np.int32)


def read_recorded_options(stream: StreamRecipe) -> dict[str, Any]:
    """Return, as fields of `CodecSettings`, the options that made a stream but may not have been stated.

    Earlier releases had other defaults for these, or took them from the folder when a job resumed.
    """
    if stream.codec not in CODECS:
        return {}
    recorded_names = ("layer", "normalize", "normalize_eps", "whole_frames")
    options = {name: stream.settings.get(name) for name in recorded_names}
    if "peak_db" in stream.settings:
        options["normalize"] = stream.settings["peak_db"] is not None
    if "peak" in stream.settings:
        options["normalize"] = stream.settings["peak"] is not None
    window = stream.settings.get("model", {}).get("sliding_window")
    options["full_attention"] = window == UNLIMITED_WINDOW
    codec_options = CODECS[stream.codec].options
    return {name: value for name, value in options.items() if name in codec_options and value is not None}


def upgrade_codec_name(stored: StreamRecipe, codec: str) -> StreamRecipe:
    """Rename a stream's codec to `codec`, if that is the `module:factory` of the plug-in that had its name.

    Earlier releases let a plug-in keep a name such as `dac`, which today always means wdsproc's codec.
    """
    if ":" in codec and installed_plugins().get(stored.codec) == codec:
        return structs.replace(stored, codec=codec)
    return stored


def upgrade_codec_names(stored: Recipe, wanted: Recipe) -> Recipe:
    """Apply `upgrade_codec_name` to each stored stream that the `wanted` recipe has too."""
    streams = dict(stored.streams)
    for name in stored.streams.keys() & wanted.streams.keys():
        streams[name] = upgrade_codec_name(stored.streams[name], wanted.streams[name].codec)
    return structs.replace(stored, streams=streams)


def list_flags_to_resume(stored: Recipe, wanted: Recipe) -> list[str]:
    """List the flags that a job must add, where a default has changed since its folder was begun."""
    flags = []
    if stored.fields and wanted.fields and stored.fields.captions != wanted.fields.captions:
        flags.append(f"--caption-fields {','.join(stored.fields.captions)}")
    for name, stream in stored.streams.items():
        wanted_stream = wanted.streams.get(name)
        if wanted_stream == stream:
            continue
        plugin = installed_plugins().get(stream.codec)
        if plugin and stream.codec in CODECS:
            flags.append(f"--codec {plugin} if that plug-in made it")
        elif wanted_stream and wanted_stream.codec == stream.codec:
            flags.extend(_list_option_flags(stream, wanted_stream, name_the_codec=len(stored.streams) > 1))
    return flags


def _list_option_flags(stored: StreamRecipe, wanted: StreamRecipe, name_the_codec: bool) -> Iterator[str]:
    """Yield a flag, such as `--layer 6` or `--layer hubert=6`, for each stored option that is not wanted."""
    wanted_options = read_recorded_options(wanted)
    for option, value in read_recorded_options(stored).items():
        if wanted_options.get(option) == value:
            continue
        flag = option.replace("_", "-")
        if CODEC_OPTIONS[option].negation_text:  # This is a switch, which takes no value.
            yield f"--{flag}" if value else f"--no-{flag}"
            continue
        if isinstance(value, bool):
            value = "yes" if value else "no"
        if name_the_codec:
            value = f"{stored.codec}={value}"
        yield f"--{flag} {value}"


# Runs, receipts and indexes


def find_outdated_by_size(
    receipt_summaries: Mapping[str, ReceiptSummary], latest: Mapping[str, tuple[Run, PlannedShard]]
) -> Iterator[tuple[str, str]]:
    """Yield the name and run of each shard whose source an earlier release then found to have another size.

    0.1.0 stored no comparison. The only trace is the size in `latest`, the last run that listed each shard.
    """
    for name, (run, planned) in latest.items():
        receipt = receipt_summaries.get(name)
        if receipt is None or run.versions.get("wdsproc") != "0.1.0":
            continue
        if receipt.started < run.started and planned.size not in (None, receipt.source_size):
            yield name, receipt.run


def find_split_folders(recipe: Recipe, runs: Sequence[Run], shards: Iterable[str]) -> set[str]:
    """Name the folders that earlier releases took for splits, whatever their names."""
    if recipe.job == "pack":
        return set(map(posixpath.dirname, shards))
    return {folder for run in runs for folder in run.splits or ()}


def infer_split(name: str, run: Run | None, split_folders: Collection[str]) -> str:
    """Decide on the split of a shard as a job would today, because earlier releases stored none."""
    root = run.root if run else None
    return split_of_shard(name, root, split_folders) or TRAIN


def had_same_rows(paths: Container[str], stored: Source | None, today: Source) -> bool:
    """Tell whether a deleted tar of an earlier release had the rows that its name has today.

    `paths` are the folder's files, and `stored` is the shard's source as its receipt describes it. Those
    releases recorded no rows, and their fingerprints cannot be made again, so the source's size must do.
    """
    has_better_evidence = tar_path(today.name) in paths or rows_path(today.name) in paths
    if stored is None or has_better_evidence:
        return False
    return stored.size == today.size


def index_lacks_frames(recipe: Recipe, receipt: ReceiptSummary) -> bool:
    """Tell whether a shard has arrays and comes from 0.1.0's `repair`, which did not count their frames."""
    if recipe.job != "repair" or receipt.index_xxh3:
        return False
    return any(field.endswith("npy") for field in receipt.fields)


def list_notes_on_guessed_text(text_counts: Mapping[str, int]) -> list[str]:
    """Warn of the members whose encoding an earlier release guessed, as its receipts have counted them."""
    guessed = text_counts.get("not_utf8")
    if not guessed:
        return []
    return [
        f"an earlier release read {count(guessed, 'member')} as UTF-16 or Windows-1252; "
        "if that text is garbled, make a new folder with --encoding"
    ]


# The card


def is_unsealed_card(keys: dict[str, Any], front: str, text: str) -> bool:
    """Tell whether a card is just as it was written before there were seals. `keys` is `front`, parsed."""
    if not _UNSEALED_TEXT.fullmatch(text):
        return False
    with suppress(KeyError, TypeError, ValueError):
        (config,) = keys["configs"]
        patterns = [path for split in config["data_files"] for path in split["path"]]
        expected = {
            "configs": [{"config_name": "default", "data_files": config["data_files"]}],
            "dataset_info": {"features": keys["dataset_info"]["features"]},
            "tags": ["webdataset", "wdsproc"],
        }
        names_whole_folders = all(str(pattern).endswith("*.tar") for pattern in patterns)
        return names_whole_folders and yaml.safe_dump(expected, sort_keys=False) == front
    return False


# Reader positions


def upgrade_reader_settings(
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    indexes: Iterable[tuple[str, Sequence[IndexRow]]],
    fields: Sequence[str],
) -> Mapping[str, Any]:
    """Return a reader's `current` settings if 0.1.0 saved them for the same data, and else the `saved` ones.

    The key `data` holds a digest of the data, which 0.1.0 made in another way. That digest is made again
    here from `indexes`, which gives the SHA-256 of each of the reader's shards and the rows that the reader
    uses. That takes every index, so it is done only if the digest is all that differs.
    """
    only_digest_differs = saved != current and {**saved, "data": current["data"]} == current
    if not only_digest_differs:
        return saved
    digest = hashlib.sha256()
    row_type = np.dtype([("offset", "i8"), ("size", "i8"), ("frames", "i4")])
    for sha256, rows in indexes:
        table = []
        for row in rows:
            frames = max(row.frames.get(field, 0) for field in fields)
            table.append((row.offset, row.size, frames))
        digest.update(sha256.encode() + np.array(table, row_type).tobytes())
    if digest.hexdigest()[:16] == saved.get("data"):
        return current
    return saved


def advise_on_template(template_name: str) -> str:
    """Return the end of a sentence on how to get the rows in which an earlier release's position counts."""
    if template_name != "orpheus":
        return ""
    return (
        ". If a release before 0.3.0 saved the state, its rows named each sample's `source`. To go on with "
        "those, pass as the template a file orpheus.yaml with "
        '`{extends: orpheus, text: ["{source}: {text}", "{text}"]}`'
    )


def read_saved_stride(state: Mapping[str, Any], loader_batch: int, template_or_accelerate: bool) -> int:
    """Return how many items in a row the worker that saved this position was taking.

    Earlier releases did not record that. Their workers took one item at a time, but with a template or under
    Accelerate a whole batch of the loader's.
    """
    if "stride" in state:
        return state["stride"]
    return loader_batch if template_or_accelerate else 1


def make_position_warning(state: Mapping[str, Any], template_or_accelerate: bool) -> str | None:
    """Return the warning that is due if the loader, and not the reader, turns out to make the batches.

    With such a loader, earlier releases counted each batch in `state_dict(done=N)` as one sample. A saved
    state does not say whether it was made that way. Return None if the state is beyond doubt.
    """
    if "stride" in state or template_or_accelerate or not state["position"]:
        return None
    return (
        f"the reader goes on after {count(state['position'], 'item')}, as an earlier release saved it. "
        "If that was with state_dict(done=N) and the DataLoader's own batch_size, it counted each batch as "
        "one item, and samples will repeat: start the next epoch with set_epoch instead"
    )
